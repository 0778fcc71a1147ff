import io
import json
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from monai import bundle

import monai_apps
from monai_apps import classify, copy, detect, export
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.datasets.records import Record
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.readers.formats import read_volume
from tests.helpers.runs import (
    BREAST,
    LUNG,
    SHORT_LUNG,
    get_error_message,
    have_equal_weights,
    read_documented_example,
    train_breast,
    train_lung,
    write_override_file,
)

WITHOUT_THE_PACKAGE = """
import json, sys
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
from monai.bundle import run
for arguments in json.loads(sys.argv[1]):
    run(**arguments)
assert "zoo" in sys.modules["monai_apps"].__file__
"""


@pytest.fixture(scope="module")
def zoo(lung_model, breast_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("zoo")
    export(LUNG, directory, lung_model)
    export(BREAST, directory, breast_model)
    return directory


def load_exported_models(directory):
    session = onnxruntime.InferenceSession(directory / "models/model.onnx")
    script = torch.jit.load(directory / "models/model.ts")
    return [
        lambda x: session.run(None, {"image": x})[0],
        lambda x: script(torch.from_numpy(x)).detach().numpy(),
    ]


def check_lung_graphs(directory, hu):
    inputs = hu[None, None].astype(np.float32)
    expected = (
        NoduleDetector.load(directory / "models/described.pt")
        .network.eval()
        .cpu()(torch.from_numpy(inputs))
        .detach()
    )
    for graph in load_exported_models(directory):
        np.testing.assert_allclose(graph(inputs), expected, atol=2e-3)


def check_breast_graphs(directory, paths, tmp_path):
    table = classify(paths, tmp_path, directory / "models/described.pt", precision="float32")
    for graph in load_exported_models(directory):
        rows = np.concatenate(
            [graph(np.asarray(Record(path, "", "").load().image, np.float32)[None, None]) for path in paths]
        )
        # A few resized pixels round the other way.
        np.testing.assert_allclose(rows[:, 0], table["malignancy"], atol=0.005)
        np.testing.assert_allclose(rows[:, 1], table["ood_score"], atol=0.03, rtol=0.01)
        assert (rows[:, 2] <= 0.05).tolist() == table["is_ood"].tolist()
        np.testing.assert_allclose(rows[:, 3:], table.filter(like="probability_"), atol=0.005)


def test_exports_train_and_infer_in_one_process_without_package(
    zoo, lung_dataset_dir, breast_dataset_dir, lung_model, breast_model, tmp_path
):
    scan, images = lung_dataset_dir / "images/phantom_00.nii.gz", breast_dataset_dir / "images"
    runs = [
        (LUNG, "inference", "inference", scan, {}),
        (BREAST, "inference", "inference", images, {}),
        (LUNG, "training", "train", lung_dataset_dir, SHORT_LUNG),
        (BREAST, "training", "train", breast_dataset_dir, {"max_epochs": 2, "outline_steps": 2}),
    ]
    arguments = [
        {
            "run_id": run_id,
            "config_file": f"{zoo}/{name}/configs/{file}.json",
            "dataset_dir": str(data),
            "output_dir": name,
            **settings,
        }
        for name, run_id, file, data, settings in runs
    ]
    subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, json.dumps(arguments)], cwd=tmp_path, check=True
    )
    nodules = pd.read_csv(tmp_path / LUNG / "nodules.csv", dtype={"category": str, "note": str}).fillna(
        {"note": ""}
    )
    pd.testing.assert_frame_equal(nodules, detect(scan, tmp_path, lung_model), check_dtype=False)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / BREAST / "predictions.csv"),
        classify(images, tmp_path, breast_model),
        atol=1e-5,
        check_dtype=False,
    )
    assert have_equal_weights(tmp_path / LUNG / "model.pt", train_lung(lung_dataset_dir, tmp_path / "a"))
    assert have_equal_weights(
        tmp_path / BREAST / "model.pt", train_breast(breast_dataset_dir, tmp_path / "b", outline_steps=2)
    )


@pytest.mark.parametrize(("name", "data"), [(LUNG, "lung_dataset_dir"), (BREAST, "breast_dataset_dir")])
def test_export_passes_monai_bundle_checks(request, zoo, tmp_path, monkeypatch, name, data):
    monkeypatch.syspath_prepend(zoo / name)
    configs = zoo / name / "configs"
    files = {"config_file": str(configs / "inference.json"), "meta_file": str(configs / "metadata.json")}
    bundle.verify_net_in_out("network_def", n=2, **files)
    bundle.ckpt_export(
        "network_def", str(tmp_path / "model.ts"), str(zoo / name / "models/model.pt"), **files
    )
    for kind, file in (("train", "train.json"), ("infer", "inference.json")):
        paths = {"dataset_dir": request.getfixturevalue(data), "output_dir": tmp_path}
        short_settings = {"outline_steps": 1} if (name, kind) == (BREAST, "train") else {}
        workflow = bundle.create_workflow(
            config_file=str(configs / file), workflow_type=kind, **paths | short_settings
        )
        assert workflow.check_properties() == []


@pytest.mark.parametrize("name", [LUNG, BREAST])
def test_export_zip_downloads_and_loads_weights(zoo, tmp_path, name):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=zoo)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        bundle.download(
            name, bundle_dir=tmp_path, url=f"http://127.0.0.1:{server.server_port}/{name}.zip", progress=False
        )
        server.shutdown()
    network = bundle.load(name, bundle_dir=tmp_path, device="cpu")
    expected = torch.load(zoo / name / "models/described.pt", weights_only=True)["model"]
    torch.testing.assert_close(dict(network.state_dict()), expected)


def iterate_nested_files(name, content):
    """Yield the name and bytes of a file and, recursively, of its archive members."""
    yield name, content
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from iterate_nested_files(f"{name}/{member}", archive.read(member))


@pytest.mark.parametrize("name", [LUNG, BREAST])
def test_export_contains_no_local_paths(zoo, name):
    directories = [zoo.parent, Path(monai_apps.__file__).parent, Path(torch.__file__).parents[1]]
    files = dict(iterate_nested_files(name, (zoo / f"{name}.zip").read_bytes()))
    assert any("model.ts/" in file for file in files)
    assert not [
        file
        for file, content in files.items()
        if any(bytes(directory) in content for directory in directories)
    ]


def test_export_documents_describe_custom_model(zoo):
    metadata = json.loads((zoo / BREAST / "configs/metadata.json").read_text())
    assert list(metadata["network_data_format"]["outputs"]["pred"]["channel_def"].values()) == [
        "oval",
        "spiculated",
        "bright",
    ]
    assert metadata["eval_metrics"] and "BrEaST" not in (zoo / BREAST / "docs/README.md").read_text()


@pytest.mark.parametrize("name", [LUNG, BREAST])
def test_export_metadata_matches_schema(real_data_dir, zoo, name):
    bundle.verify_metadata(
        str(zoo / name / "configs/metadata.json"), str(real_data_dir / "monai/meta_schema_20240725.json")
    )
    metadata = json.loads((zoo / name / "configs/metadata.json").read_text())
    assert metadata["version"] in metadata["changelog"]
    assert (zoo / name / "LICENSE").is_file() and (zoo / name / "docs/data_license.txt").is_file()


def test_exported_models_match_pytorch_at_other_sizes(zoo, tmp_path):
    check_lung_graphs(zoo / LUNG, create_chest_phantom(0)[0].array)
    paths = [tmp_path / f"{kind}.png" for kind in ("oval", "spiculated", "striped")]
    for path in paths:
        create_lesion_phantom(path.stem, 900)[0].save(path)
    check_breast_graphs(zoo / BREAST, paths, tmp_path)


@pytest.mark.slow
def test_exported_pretrained_models_match_pytorch_on_real_data(real_data_dir, tmp_path):
    check_lung_graphs(
        export(LUNG, tmp_path), read_volume(next((real_data_dir / "ct/nodule_cubes").glob("01469037*"))).array
    )
    paths = [
        real_data_dir / "us/fetal_head/000_HC.png",
        *sorted(real_data_dir.glob("us/BrEaST/*/case00[1-4].png")),
    ]
    check_breast_graphs(export(BREAST, tmp_path), paths, tmp_path)
    assert "model.onnx" in (tmp_path / BREAST / "large_files.yml").read_text()


@pytest.mark.parametrize("name", [LUNG, BREAST])
def test_export_supports_monai_network(lung_dataset_dir, breast_dataset_dir, tmp_path, name):
    if name == LUNG:
        override_files = [
            write_override_file(
                tmp_path,
                read_documented_example("lung network") + "  blocks_down: [1, 1]\n  blocks_up: [1]\n",
            )
        ]
        model = train_lung(
            lung_dataset_dir, tmp_path, override_files, batch_size=2, mined_scans=0, score="peak"
        )
        check_lung_graphs(
            directory := export(name, tmp_path, model), create_chest_phantom(0)[0].array[:24, :24, :24]
        )
    else:
        small_settings = {
            "image_size": 32,
            "batch_size": 4,
            "steps_per_epoch": 2,
            "val_share": 0.4,
            "calibration_folds": 0,
        }
        model = train_breast(
            breast_dataset_dir,
            tmp_path,
            [write_override_file(tmp_path, read_documented_example("breast network"))],
            **small_settings,
        )
        check_breast_graphs(
            directory := export(name, tmp_path, model), [breast_dataset_dir / "images/000.png"], tmp_path
        )
    assert {LUNG: "SegResNet", BREAST: "DenseNet"}[name] in (directory / "configs/train.json").read_text()
    assert bundle.load(name, bundle_dir=tmp_path, device="cpu") is not None


def test_export_rejects_directory_of_bundle_copy(tmp_path):
    copy(LUNG, tmp_path)
    assert "not a recorded output" in get_error_message(export, LUNG, tmp_path)


def test_copy_runs_with_own_weights_and_is_not_overwritten(lung_dataset_dir, lung_model, tmp_path):
    directory = copy(LUNG, tmp_path)
    (directory / "models/model.pt").write_bytes(lung_model.read_bytes())
    scan = lung_dataset_dir / "images/phantom_00.nii.gz"
    bundle.run(
        "inference",
        config_file=str(directory / "configs/inference.yaml"),
        dataset_dir=scan,
        output_dir=tmp_path,
    )
    assert pd.read_csv(tmp_path / "nodules.csv")["probability"][0] == pytest.approx(
        detect(scan, tmp_path, lung_model)["probability"][0]
    )
    assert "exists already" in get_error_message(copy, LUNG, tmp_path)

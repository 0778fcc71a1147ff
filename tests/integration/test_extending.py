"""The extension points of the bundles, with the examples in docs/extending.md and docs/reuse.md."""

import json
import re
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from monai import bundle
from monai.data import DataLoader
from monai.engines import Evaluator, SupervisedTrainer
from monai.transforms import Compose, LoadImage
from monai.utils import set_determinism

from monai_apps import classify, detect
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.config.bundles import get_bundle_directory, run_bundle
from monai_apps.geometry.rasterization import rasterize_sphere
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.metrics.froc import compute_hit_matrix
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.readers.formats import write_nifti
from monai_apps.lung.training.cased import find_false_positives
from monai_apps.serialization.networks import build_monai_network
from tests.helpers.runs import (
    BREAST,
    LUNG,
    get_error_message,
    have_equal_weights,
    read_documented_example,
    train_breast,
    train_lung,
    write_override_file,
)

TRAININGS = {
    LUNG: ("lung_dataset_dir", train_lung, {}),
    BREAST: ("breast_dataset_dir", train_breast, {"calibration_folds": 2}),
}
SHAPE = {"spatial_dims": 3, "in_channels": 1}
UNET = {"_target_": "UNet", **SHAPE, "out_channels": 2, "channels": [4, 8], "strides": [2]}
DYNUNET = {
    "_target_": "DynUNet", **SHAPE, "out_channels": 1, "kernel_size": [3] * 3, "strides": [1, 2, 2],
    "upsample_kernel_size": [2, 2], "filters": [2, 4, 4], "deep_supervision": True,
}  # fmt: skip
CUSTOM_NETWORK = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 1, "kernel_size": 1}
LOW_THRESHOLD_SETTINGS = {"candidate_threshold": 0.02, "score": "peak", "mined_scans": 0, "batch_size": 2}


def read_candidates(output_directory):
    """Return the candidates of a successful run, of which there must be some."""
    assert pd.read_csv(output_directory / "inputs.csv")["status"].tolist() == ["ok"]
    candidates = pd.read_csv(output_directory / "candidates.csv")
    assert candidates["probability"].nunique() > 1
    return candidates


@pytest.fixture(params=TRAININGS)
def train(request, tmp_path):
    fixture, function, settings = TRAININGS[request.param]
    data = request.getfixturevalue(fixture)
    return lambda name, *override_files, **overrides: function(
        data, tmp_path / name, override_files, **settings | overrides
    )


@pytest.mark.parametrize("name", [LUNG, BREAST])
@pytest.mark.parametrize(
    ("kind", "file"), [("train", "train"), ("infer", "inference"), ("infer", "evaluate")]
)
def test_configs_have_required_bundle_properties(request, tmp_path, name, kind, file):
    path = get_bundle_directory(name) / f"configs/{file}.yaml"
    files = [str(path), *([str(path.with_name("demo.yaml"))] if kind == "train" else [])]
    directories = {"dataset_dir": request.getfixturevalue(TRAININGS[name][0]), "output_dir": tmp_path}
    settings = directories | ({"outline_steps": 1} if (name, kind) == (BREAST, "train") else {})
    workflow = bundle.create_workflow(config_file=files, workflow_type=kind, logging_file=False, **settings)
    assert workflow.check_properties() == []


@pytest.mark.parametrize("network", [UNET, DYNUNET], ids=lambda network: network["_target_"])
def test_detect_rebuilds_monai_network_as_config_defines_it(lung_dataset_dir, tmp_path, network):
    model = train_lung(
        lung_dataset_dir,
        tmp_path,
        [write_override_file(tmp_path, {"network_def": network})],
        **LOW_THRESHOLD_SETTINGS,
    )
    assert type(NoduleDetector.load(model).network.unwrapped_module).__name__ == network["_target_"]
    detect(scan := lung_dataset_dir / "images/phantom_00.nii.gz", tmp_path / "out", model)
    settings = {"dataset_dir": scan, "output_dir": tmp_path / "run", "model": model, "network_def": network}
    run_bundle(LUNG, "inference", **settings)
    pd.testing.assert_frame_equal(read_candidates(tmp_path / "out"), read_candidates(tmp_path / "run"))


def test_custom_network_warns_and_loads_only_from_config(lung_dataset_dir, tmp_path, caplog):
    override_files = [write_override_file(tmp_path, {"network_def": CUSTOM_NETWORK})]
    get_error_message(train_lung, tmp_path / "absent", tmp_path, override_files)
    assert "Conv3d cannot be stored" in caplog.text
    model, scan = (
        train_lung(lung_dataset_dir, tmp_path, override_files, **LOW_THRESHOLD_SETTINGS),
        lung_dataset_dir / "images/phantom_00.nii.gz",
    )
    assert "expected a built-in one" in get_error_message(detect, scan, model=model)
    content = torch.load(model)
    for name, value in content["model"].items():  # a threshold at -300 HU, which segments solid nodules
        value.fill_(10 if name.endswith("weight") else 0)
    torch.save(content, model)
    run_bundle(LUNG, "inference", override_files, dataset_dir=scan, output_dir=tmp_path, model=model)
    assert compute_hit_matrix(
        read_candidates(tmp_path)[POSITION_COLUMNS].to_numpy(), create_chest_phantom(0)[1]
    ).any()


@pytest.mark.parametrize(
    "name", ["os.mkdir", "monai.networks.nets.unet.torch.load", "monai.networks.nets.unet.nn.Identity"]
)
def test_build_monai_network_rejects_other_callables(name):
    assert "expected a built-in one" in get_error_message(build_monai_network, name, {})


def test_training_rejects_network_of_wrong_shape_before_reading_data(tmp_path):
    override_files = [
        write_override_file(tmp_path, {"network_def": UNET | {"out_channels": 3, "spatial_dims": 2}})
    ]
    assert "network_def: does not take patches" in get_error_message(
        train_lung, tmp_path / "absent", tmp_path, override_files
    )


def test_training_applies_documented_transform_schedule_and_handler(train, tmp_path):
    short_settings = {"max_epochs": 1, "steps_per_epoch": 4}
    baseline = train("baseline", **short_settings)
    saver = {"_target_": "CheckpointSaver", "save_dir": "@output_dir", "save_dict": {"o": "@optimizer"}}
    handlers = yaml.safe_load(read_documented_example("handler"))["+train#handlers"] + [
        saver | {"save_final": True}
    ]
    assert have_equal_weights(
        baseline,
        train("handler", write_override_file(tmp_path, {"+train#handlers": handlers}), **short_settings),
    )
    assert list(tmp_path.glob("handler/*final*"))
    assert not have_equal_weights(
        baseline,
        train(
            "transform", write_override_file(tmp_path, read_documented_example("transform")), **short_settings
        ),
    )
    train(
        "schedule",
        write_override_file(tmp_path, read_documented_example("schedule")),
        learning_rate=0.04,
        **short_settings,
    )
    [group] = torch.load(tmp_path / "schedule/checkpoint.pt")["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ({"train_transforms": {"_target_": "Compose"}}, "train_transforms"),
        ({"train#postprocessing": {"_target_": "Compose"}}, "train#postprocessing"),
        ({"scheduler": "$@optimizer"}, "scheduler"),
        ({"lr_scheduler#warmup": 3}, "lr_scheduler#warmup"),
    ],
)
def test_training_rejects_unused_override_key(train, tmp_path, content, name):
    assert f"Unknown setting --{name}." in get_error_message(
        train, "out", write_override_file(tmp_path, content)
    )


def test_training_logs_loss_to_mlflow(request, train, tmp_path):
    pytest.importorskip("mlflow")
    data = request.getfixturevalue(TRAININGS[request.node.callspec.id][0])
    train(
        "out",
        dataset_dir=str(data),
        output_dir=str(tmp_path / "out"),
        tracking="mlflow",
        max_epochs=1,
        steps_per_epoch=3,
    )
    query = "SELECT step FROM metrics WHERE key = 'train_loss' ORDER BY step"
    assert sqlite3.connect(tmp_path / "out/mlruns.db").execute(query).fetchall() == [(1,), (2,), (3,)]


def test_lung_training_keeps_datalist_splits(tmp_path):
    items = []
    for seed in range(4):
        volume, nodules = create_chest_phantom(seed)
        rasterize_sphere(mask := volume.with_array(np.zeros(volume.array.shape, np.uint8)), nodules[0], 1)
        items.append({"image": f"{seed}/ct.nii", "label": f"{seed}/mask.nii"})
        for path, content in zip(items[-1].values(), (volume, mask), strict=True):
            write_nifti(tmp_path / path, content)
    lists = {"training": items[:2], "validation": items[2:3], "test": [items[3], {"image": "unlabelled.nii"}]}
    (tmp_path / "dataset.json").write_text(json.dumps(lists))
    model = train_lung(tmp_path, tmp_path / "out", test_folds=None, val_folds=None)
    assert [NoduleDetector.load(model).training[name] for name in ("scans", "validation_scans")] == [2, 1]
    run_bundle(
        LUNG, "evaluation", dataset_dir=tmp_path / "dataset.json", output_dir=model.parent, model=model
    )
    assert pd.read_csv(tmp_path / "out/seriesuids.csv")["seriesuid"].tolist() == ["3/ct"]


def test_breast_training_keeps_datalist_splits(breast_dataset_dir, tmp_path):
    directory = shutil.copytree(breast_dataset_dir, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    table = (
        pd.read_csv(breast_dataset_dir / "manifest.csv").query("subtype != 'striped'").drop(columns="unseen")
    )
    items = table.rename(columns={"subtype": "label"}).to_dict("records")
    lists = {"training": items[:30], "validation": items[30:50], "test": items[50:]}
    (directory / "dataset.json").write_text(json.dumps(lists))
    model = train_breast(directory, tmp_path / "out", calibration_folds=0)
    assert (
        pd.read_csv(model.with_name("split.csv"))["split"].tolist()
        == ["train"] * 30 + ["val"] * 20 + ["test"] * 10
    )
    assert classify(create_lesion_phantom("spiculated", 900)[0], model=model)["malignancy"][0] > 0.5


def test_inference_run_equals_python_api_on_in_memory_images(
    lung_dataset_dir, lung_model, breast_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    [code] = re.findall(
        r"```python\n(.*?)```",
        (get_bundle_directory(LUNG).parents[1] / "docs/extending.md").read_text(),
        re.S,
    )
    scan, ultrasound_image = (
        LoadImage()(lung_dataset_dir / "images/phantom_00.nii.gz"),
        create_lesion_phantom("oval", 900)[0],
    )
    for name, image, model, function in (
        (LUNG, scan, lung_model, detect),
        (BREAST, ultrasound_image, breast_model, classify),
    ):
        names = {"image": image, "CONFIG": [str(get_bundle_directory(name) / "configs/inference.yaml")]}
        names["CONFIG"].append(str(write_override_file(tmp_path, {"model": str(model)})))
        exec(code, names)
        assert isinstance(names["workflow"].evaluator, Evaluator) and len(names["table"])
        assert isinstance(names["workflow"].preprocessing, Compose)
        pd.testing.assert_frame_equal(names["table"], function(image, model=model), atol=1e-4)


def test_inference_run_keeps_other_keys_of_in_memory_images(breast_model, tmp_path):
    config = str(get_bundle_directory(BREAST) / "configs/inference.yaml")
    workflow = bundle.create_workflow(
        config_file=config, workflow_type="infer", output_dir=tmp_path, model=breast_model
    )
    workflow.dataset = [{"image": create_lesion_phantom("oval", seed)[0], "seed": seed} for seed in (7, 8)]
    workflow.initialize()
    workflow.run()
    assert [item["seed"] for item in workflow.evaluator.inputs] == [7, 8]


def test_inference_run_applies_appended_transform(
    lung_dataset_dir, breast_dataset_dir, breast_model, tmp_path
):
    def run_without_and_with(name, path, model, transform):
        change = write_override_file(tmp_path, {"+preprocessing#transforms": [transform | {"keys": "image"}]})
        settings = {"dataset_dir": path, "output_dir": tmp_path, "model": model}
        return [
            run_bundle(name, "inference", override_files, **settings) for override_files in ([], [change])
        ]

    lung_model = Path(__file__).parents[1] / "formats/lung_3.pt"
    flip = {"_target_": "Flipd", "spatial_axis": 2}
    baseline, flipped = run_without_and_with(
        LUNG, lung_dataset_dir / "images/phantom_00.nii.gz", lung_model, flip
    )
    truth = create_chest_phantom(0)[1]
    assert len(truth) and len(baseline) and len(flipped)
    assert all(
        compute_hit_matrix(table[POSITION_COLUMNS].to_numpy(), truth).any(axis=0).all()
        for table in (baseline, flipped)
    )
    assert not flipped.equals(baseline)
    baseline, blurred = run_without_and_with(
        BREAST,
        breast_dataset_dir / "images/000.png",
        breast_model,
        {"_target_": "GaussianSmoothd", "sigma": 2},
    )
    assert abs(baseline["ood_score"][0] - blurred["ood_score"][0]) > 0.1


def create_speck_sample(rng):
    """Return an image with one small foreground square and two background bars of equal intensity."""
    image, label = rng.normal(0, 0.1, (1, 192, 192)).astype(np.float32), np.zeros((1, 192, 192), np.float32)
    for row, column in rng.integers(10, 170, (2, 2)):
        image[0, row : row + 3, column : column + 14] += 1
    row, column = rng.integers(10, 180, 2)
    image[0, row : row + 3, column : column + 3] += 1
    label[0, row : row + 3, column : column + 3] = 1
    return {"image": image, "label": label}


def test_hard_negative_miner_reduces_false_positives_on_2d_task():
    [text] = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/reuse.md").read_text(), re.S)
    rng = np.random.default_rng(0)
    images, test_images = (
        [create_speck_sample(rng) for _ in range(6)],
        [create_speck_sample(rng) for _ in range(6)],
    )

    def count_false_positives(use_miner):
        set_determinism(0)
        parser = bundle.ConfigParser(yaml.safe_load(text) | {"images": images})
        layers = [
            layer
            for width in (1, 8, 8, 8)
            for layer in (torch.nn.Conv2d(width, 8, 3, padding=1), torch.nn.ReLU())
        ]
        network = torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 1, 1))
        SupervisedTrainer(
            "cpu", 40, DataLoader(parser.get_parsed_content("dataset"), batch_size=16), network,
            torch.optim.Adam(network.parameters(), 0.01), torch.nn.BCEWithLogitsLoss(),
            train_handlers=[parser.get_parsed_content("miner")] * use_miner, decollate=False,
        ).run()  # fmt: skip
        set_determinism(None)
        pairs = [
            (network(torch.from_numpy(sample["image"]))[0].detach().numpy(), sample["label"][0])
            for sample in test_images
        ]
        assert all(logits[label > 0].max() > 0 for logits, label in pairs)
        return sum(len(find_false_positives(logits, label, 0.5)) for logits, label in pairs)

    assert 5 * count_false_positives(use_miner=True) < count_false_positives(use_miner=False)

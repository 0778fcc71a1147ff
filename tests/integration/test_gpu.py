"""Choosing devices, and training on CUDA. Without a GPU, what needs settings is skipped."""

import io
import pickle

import numpy as np
import pytest
import torch

from monai_apps import classify, detect
from monai_apps.config.bundles import run_bundle
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.distributed import init_process_group
from monai_apps.runtime.threads import prefetch_map
from tests.helpers.runs import BREAST, LUNG, get_error_message, train_breast, train_lung

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TRAININGS = [("lung_dataset_dir", train_lung), ("breast_dataset_dir", train_breast)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPU cannot be used")
def test_device_context_falls_back_to_cpu_with_warning(monkeypatch, caplog):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand more")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert DeviceContext().device.type == "cpu" and caplog.messages[0].endswith(
        "no kernel image is available"
    )


def test_init_process_group_rejects_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert (
        get_error_message(init_process_group, "auto")
        == "--nproc-per-node is 4; expected at most 2, the GPU count."
    )


def test_prefetch_map_keeps_order_and_bounds_lookahead():
    started = []
    results = prefetch_map(lambda item: started.append(item) or -item, range(100), thread_count=3)
    assert next(results) == 0 and len(started) <= 4
    assert list(results) == [-item for item in range(1, 100)]


@cuda
@pytest.mark.parametrize(("data", "train"), TRAININGS)
def test_float16_training_resumes_gradient_scaler(request, tmp_path, data, train):
    directory, options = request.getfixturevalue(data), {"device": "cuda", "precision": "float16"}
    train(directory, tmp_path, max_epochs=1, **options)
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    checkpoint["scaler"]["scale"] = 8.0
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    assert train(directory, tmp_path, max_epochs=2, **options).is_file()
    assert torch.load(tmp_path / "checkpoint.pt")["scaler"]["scale"] <= 8


@cuda
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_gpu_results_match_cpu(lung_dataset_dir, breast_dataset_dir, lung_model, breast_model, precision):
    options = [{"device": "cpu", "precision": "float32"}, {"device": "cuda", "precision": precision}]
    exact, fast = (
        detect(lung_dataset_dir / "images/phantom_00.nii.gz", model=lung_model, **settings)[:2]
        for settings in options
    )
    np.testing.assert_allclose(
        np.sort(fast[POSITION_COLUMNS], axis=0), np.sort(exact[POSITION_COLUMNS], axis=0), atol=0.5
    )
    np.testing.assert_allclose(fast["probability"], exact["probability"], atol=0.03)
    exact, fast = (
        classify(breast_dataset_dir / "images", model=breast_model, **settings) for settings in options
    )
    np.testing.assert_allclose(fast["malignancy"], exact["malignancy"], atol=0.03)


@cuda
def test_training_converges_on_gpu(lung_dataset_dir, breast_dataset_dir, tmp_path):
    model = train_lung(
        lung_dataset_dir, tmp_path / "lung", device="cuda", max_epochs=4, steps_per_epoch=50, num_workers=2
    )
    assert torch.load(model)["training"]["validation_cpm"]["scans"] > 0.5
    model = train_breast(breast_dataset_dir, tmp_path / "breast", device="cuda")
    assert torch.load(model)["training"]["held_out"]["mask"]["macro_f1"] > 0.8


@pytest.mark.parametrize(("bundle", "data"), [(LUNG, "lung_dataset_dir"), (BREAST, "breast_dataset_dir")])
def test_pickled_training_dataset_contains_no_parameters(request, tmp_path, bundle, data):
    """Those would be CUDA tensors, which a worker can neither be buffer on Windows nor use after a fork."""
    settings = {"dataset_dir": request.getfixturevalue(data), "output_dir": tmp_path}
    settings |= {"training": ["@train#dataset"]} | ({"outline_steps": 1} if bundle == BREAST else {})
    batches, pickled_types = run_bundle(bundle, "training", ["demo.yaml"], **settings), set()

    class TypeRecordingPickler(pickle.Pickler):
        def persistent_id(self, value):
            pickled_types.add(type(value))

    TypeRecordingPickler(buffer := io.BytesIO()).dump(batches)
    assert torch.nn.Parameter not in pickled_types and type(batches) in pickled_types
    assert torch.equal(pickle.loads(buffer.getvalue())[3]["image"], batches[3]["image"])

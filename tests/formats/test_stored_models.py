"""Model files that a release wrote must keep giving the same results. Add a pair for each format version."""

from pathlib import Path

import numpy as np
import pytest
import torch

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.errors import OutputError
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.scan import Scan
from monai_apps.runtime.devices import DeviceContext
from monai_apps.serialization.model_file import FORMAT_VERSION
from tests.helpers.runs import get_error_message, train_breast, train_lung

HERE = Path(__file__).parent
EXACT = DeviceContext("cpu", "float32")
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_lung_model_finds_phantom_nodule(version):
    volume, [truth] = create_chest_phantom(99, nodules=1)
    pipeline = LungPipeline(NoduleDetector.load(HERE / f"lung_{version}.pt", EXACT))
    best = pipeline.predict_volume(Scan("phantom", Path("phantom")), volume).nodules[0]
    assert np.linalg.norm(best.center_lps - truth[:3]) < 1.5
    assert best.probability == pytest.approx({1: 0.923, 2: 0.933, 3: 0.914, 4: 0.898}[version], abs=0.01)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_breast_model_reproduces_scores(version):
    [(prediction, _)] = LesionClassifier.load(HERE / f"breast_{version}.pt", EXACT)(
        [PreprocessedImage(create_lesion_phantom("spiculated", 999)[0])]
    )
    assert prediction["subtype"] == "spiculated"
    expected = {3: (0.935, -0.891), 4: (0.763, -1.031)}.get(version, (0.924, -0.645))
    assert (prediction["malignancy"], prediction["ood_score"]) == pytest.approx(expected, abs=0.01)
    assert version < 3 or prediction["long_axis_px"] == pytest.approx({3: 54.1, 4: 51.8}[version], abs=1)


@pytest.mark.parametrize(
    ("name", "data", "train", "settings"),
    [
        ("lung", "lung_dataset_dir", train_lung, {"steps_per_epoch": 50, "network_def#widths": [4, 8, 8]}),
        ("breast", "breast_dataset_dir", train_breast, {"outline_steps": 1}),
    ],
)
def test_training_resumes_format_2_checkpoint(request, tmp_path, name, data, train, settings):
    directory, stored = request.getfixturevalue(data), torch.load(HERE / f"{name}_checkpoint_2.pt")
    torch.save(stored | {"recipe": stored["recipe"] | {"data": "0"}}, tmp_path / "checkpoint.pt")
    assert "other data" in get_error_message(train, directory, tmp_path, error_type=OutputError, **settings)
    del stored["recipe"]["learning_rate"]  # a negligible one keeps the restored weights recognizable
    torch.save(stored, tmp_path / "checkpoint.pt")
    train(directory, tmp_path, max_epochs=2, learning_rate=1e-9, **settings)
    after = torch.load(tmp_path / "checkpoint.pt")
    assert (after["epoch"], after["format_version"]) == (2, FORMAT_VERSION)
    weights = [key for key in stored["model"] if key.endswith("weight")]
    torch.testing.assert_close(*([content["model"][key] for key in weights] for content in (after, stored)))
    assert name == "breast" or after["optimizer"]["state"][0]["step"] == 100

"""Splits and annotation conventions, through the bundle's runs and `froc`."""

import json

import numpy as np
import pandas as pd
import pytest

from monai_apps import froc
from monai_apps.config.bundles import run_bundle
from monai_apps.errors import InputError
from monai_apps.geometry.rasterization import rasterize_sphere
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.runs import LUNG, get_error_message, train_lung


@pytest.fixture(scope="module")
def datalist_directory(tmp_path_factory):
    """Scans 0 to 3 are listed for training, 4 for validation and 5 for test. Scan i is in fold i % 4."""
    directory, items = tmp_path_factory.mktemp("datalist"), []
    for seed in range(6):
        volume, nodules = create_chest_phantom(seed, nodules=1)
        rasterize_sphere(mask := volume.with_array(np.zeros(volume.array.shape, np.uint8)), nodules[0], 1)
        items.append({"image": f"{seed}.nii", "label": f"{seed}_mask.nii", "fold": seed % 4})
        write_nifti(directory / items[-1]["image"], volume)
        write_nifti(directory / items[-1]["label"], mask)
    splits = {"training": items[:4], "validation": items[4:5], "test": items[5:]}
    (directory / "dataset.json").write_text(json.dumps(splits))
    return directory


@pytest.mark.parametrize(
    ("settings", "expected_training"),
    [
        ({"val_folds": 2}, "013"),
        ({"test_folds": 2}, "013"),
        ({"test_folds": []}, "0123"),
        ({"test_folds": 2, "val_folds": 3}, "01"),
        ({"fold": 2}, "014"),
        ({"test_folds": [], "member": 3, "search_widths": [2, 2, 2]}, "01234"),
    ],
)
def test_training_never_uses_datalist_test_patients(
    datalist_directory, tmp_path, settings, expected_training
):
    data = run_bundle(
        LUNG, "training", dataset_dir=datalist_directory, output_dir=tmp_path, training=["@data"], **settings
    )
    assert "".join(scan.case.uid for scan in data.scans) == expected_training
    assert "5" not in [scan.case.uid for scan in data.val_scans]


@pytest.fixture(scope="module", params=["centered", "off-center"])
def ras_directory(request, tmp_path_factory):
    """Phantoms with RAS annotations, which lie inside a scan that is centered on the origin."""
    directory, rows = tmp_path_factory.mktemp("ras"), []
    for seed in range(40, 44):
        volume, nodules = create_chest_phantom(seed)
        shift = np.eye(4)
        shift[:3, 3] = -volume.get_corners_lps().mean(axis=0) + 200 * (request.param == "off-center")
        write_nifti(directory / f"images/{seed}.nii", volume.apply_transform(shift))
        rows += [(seed, *(nodule[:3] + shift[:3, 3]) * (-1, -1, 1), nodule[3]) for nodule in nodules]
    columns = ["seriesuid", "coordX", "coordY", "coordZ", "diameter_mm"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "annotations.csv", index=False)
    return directory


def test_training_rejects_ras_annotations(ras_directory, tmp_path):
    assert "RAS" in get_error_message(train_lung, ras_directory, tmp_path)


def test_evaluation_rejects_ras_annotations(ras_directory, lung_model, tmp_path):
    settings = {"dataset_dir": ras_directory, "output_dir": tmp_path, "model": lung_model}
    assert "RAS" in get_error_message(run_bundle, LUNG, "evaluation", **settings)
    assert not (tmp_path / "froc.json").exists()


def test_froc_rejects_ras_annotations(tmp_path):
    header = "seriesuid,coordX,coordY,coordZ"
    (tmp_path / "candidates.csv").write_text(f"{header},probability\na1,56,86,-115,0.9\n")
    (tmp_path / "annotations.csv").write_text(f"{header},diameter_mm\na1,-56,-86,-115,20\n")
    (tmp_path / "scans.csv").write_text("a1\n")
    with pytest.raises(InputError, match="RAS"):
        froc(*(tmp_path / name for name in ("candidates.csv", "annotations.csv", "scans.csv", "output")))

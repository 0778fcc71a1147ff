"""Orientation, laterality, respiratory motion and effusion, in modified copies of a real scan."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from monai_apps import compare, detect
from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume, apply_affine, create_translation
from monai_apps.lung.analysis.lung_masks import find_lungs
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.spheres import insert_sphere, mock_detector

TUMOR_LPS = np.array([56.2, 86.3, -115.9])  # in the left lung
TUMOR_MM = 22
TABLE_OFFSET = create_translation((0, 0, 1000))


@pytest.fixture(scope="module")
def lidc_volume(lidc_series):
    """LIDC-IDRI-0001 at half its in-plane resolution."""
    volume = find_scans([lidc_series]).scans[0].read()
    return Volume(volume.array[:, ::2, ::2].copy(), volume.affine @ np.diag([1, 2, 2, 1]))


def run_detect(directory, volume):
    """Return the findings and the scan's warnings."""
    write_nifti(directory / "scan.nii", volume)
    findings = detect(directory / "scan.nii", directory / "out")
    return findings, pd.read_csv(directory / "out/worklist.csv", na_filter=False)["warnings"][0]


def run_compare(directory, prior, current):
    write_nifti(directory / "prior.nii", prior)
    write_nifti(directory / "current.nii", current.apply_transform(TABLE_OFFSET))
    return compare(directory / "prior.nii", directory / "current.nii", directory / "out", days=200)


@pytest.mark.parametrize(
    ("matrix", "has_warning", "expected_side"),
    [
        (np.eye(4), False, "left"),
        (np.diag([-1, -1, 1, 1]), True, "left"),
        (np.diag([1, -1, 1, 1]), True, "left"),
        (np.diag([-1, 1, 1, 1]), True, "right"),
        (np.eye(4)[[1, 0, 2, 3]], True, "left"),
    ],
    ids=["correct", "LPS as RAS", "y negated", "x negated", "x and y exchanged"],
)
def test_detect_checks_orientation_against_anatomy(
    lidc_volume, tmp_path, monkeypatch, matrix, has_warning, expected_side
):
    mock_detector(monkeypatch, [(apply_affine(matrix, TUMOR_LPS), TUMOR_MM)])
    findings, warnings = run_detect(tmp_path, lidc_volume.apply_transform(matrix))
    assert ("orientation" in warnings) == has_warning and "motion" not in warnings
    assert findings["side"].tolist() == [expected_side]


def test_detect_gives_endobronchial_tumor_side_of_its_bronchus(lidc_volume, tmp_path, monkeypatch):
    volume, left_main_bronchus_lps = (
        lidc_volume.with_array(lidc_volume.array.copy()),
        np.array([9, 26, -120]),
    )
    insert_sphere(volume, left_main_bronchus_lps, 15)
    mock_detector(monkeypatch, [(left_main_bronchus_lps, 10)])
    assert run_detect(tmp_path, volume)[0]["side"].tolist() == ["left"]


def test_compare_does_not_report_growth_from_respiratory_motion(lidc_volume, tmp_path, monkeypatch):
    slice_indices = np.r_[:90, 84 : len(lidc_volume.array) - 6]
    current_lps = apply_affine(TABLE_OFFSET, TUMOR_LPS)
    mock_detector(
        monkeypatch, [(TUMOR_LPS, TUMOR_MM), (current_lps, 20), (current_lps + np.array([0, 0, 15]), 20)]
    )
    changes = run_compare(tmp_path, lidc_volume, lidc_volume.with_array(lidc_volume.array[slice_indices]))
    [row] = changes.to_dict("records")
    assert row["change"] == "stable" and "motion" in row["note"]
    assert "motion" in (tmp_path / "out/inputs.csv").read_text()


@pytest.mark.parametrize("is_effusion_current", [True, False])
def test_compare_does_not_measure_nodule_in_effusion(lidc_volume, tmp_path, monkeypatch, is_effusion_current):
    effusion = lidc_volume.with_array(lidc_volume.array.copy())
    fluid = effusion.crop_around([70, 100, -115], np.array([55, 30, 50]))
    fluid.array[fluid.array < 10] = 10
    tumor_lps = TUMOR_LPS if is_effusion_current else apply_affine(TABLE_OFFSET, TUMOR_LPS)
    mock_detector(monkeypatch, [(tumor_lps, TUMOR_MM)])
    volumes = (lidc_volume, effusion) if is_effusion_current else (effusion, lidc_volume)
    [row] = run_compare(tmp_path, *volumes).to_dict("records")
    assert (row["change"], row["category"]) == ("not covered", "4B") and "fluid" in row["note"]


@pytest.mark.parametrize(("nodule_count", "is_flagged"), [(6, False), (400, True)])
def test_detect_flags_dense_nodules_that_detector_misses(
    lidc_volume, tmp_path, monkeypatch, nodule_count, is_flagged
):
    volume = lidc_volume.with_array(lidc_volume.array.copy())
    lungs = find_lungs(resample_volume(volume, 2), "scan").aerated
    centers_lps = lungs.to_lps(3 * np.argwhere(ndimage.binary_erosion(lungs.array)[::3, ::3, ::3]))
    centers_lps = np.random.default_rng(0).permutation(centers_lps)[:nodule_count]
    for center_lps in centers_lps:
        insert_sphere(volume, center_lps, 8)
    mock_detector(monkeypatch, [(center_lps, 7) for center_lps in centers_lps[:6]])
    assert ("cannot count" in run_detect(tmp_path, volume)[1]) == is_flagged

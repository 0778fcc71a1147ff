"""`compare` with the shipped model, on a phantom that is moved and breathes, with spheres that change."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_apps import compare
from monai_apps.cli.main import main
from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import Volume, apply_affine, create_translation
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.longitudinal.changes import compute_change_limit
from monai_apps.lung.longitudinal.correlation import find_best_shift
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.runs import get_error_message

# From the middle of the prior scan: where each ball is, and its diameter at each visit.
SPHERES = {
    "grown": ((-31, 0, 22), 7, 11),
    "new": ((-31, -12, 0), 0, 7),
    "stable": ((-31, 8, -20), 9, 9),
    "shrunk": ((33, -10, 14), 12, 7),
    "gone": ((31, 5, -18), 8, 0),
}
MOTION = create_translation((120, -80, 300))
MOTION[:3, :3] = Rotation.from_euler("zx", (5, 3), degrees=True).as_matrix() * (1, 1, 1.05)


def create_time_point(number, seed=3, spheres=SPHERES):
    chest = create_chest_phantom(seed, nodules=0)[0]
    chest = chest.apply_transform(create_translation(-chest.get_corners_lps().mean(axis=0)))
    texture = 500 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=chest.array.shape), 1.2)
    motion = MOTION if number else np.eye(4)
    grid = chest.apply_transform(create_translation(motion[:3, 3]))
    hu = resample_to_grid(
        chest.with_array(chest.array + texture * (chest.array < -600)).apply_transform(motion), grid, -1000
    )
    for center, *diameters in spheres.values():
        distance = np.linalg.norm(grid.get_points_lps() - apply_affine(motion, center), axis=-1)
        if diameters[number]:
            hu += np.clip((diameters[number] / 2 - distance) / 1.5 + 0.5, 0, 1) * np.maximum(30 - hu, 0)
    return grid.with_array(
        (hu + np.random.default_rng(number).normal(0, 15, hu.shape)).clip(-1024).astype(np.int16)
    )


def write_scan_pair(directory, *volumes):
    for number, volume in enumerate(volumes):
        write_nifti(directory / f"{number}.nii", volume)
    return directory / "0.nii", directory / "1.nii"


def get_change_row(table, name):
    distance = np.linalg.norm(table[POSITION_COLUMNS] - apply_affine(MOTION, SPHERES[name][0]), axis=1)
    [row] = table[distance < 7].to_dict("records")
    return row


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    directory = tmp_path_factory.mktemp("visits")
    for number, date in enumerate(["20200101", "20200719"]):
        tags = {"StudyDate": date, "PatientName": "Secret", "SeriesDescription": "<i>low dose"}
        save_series(
            create_ct_slices(create_time_point(number), f"1.2.{number}", **tags),
            directory / f"Secret-{number}",
        )
    return directory / "Secret-0", directory / "Secret-1"


def test_compare_command_reports_change_sizes_doubling_time_and_category(series, tmp_path):
    assert main(["compare", *map(str, series), "--report", "-o", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "changes.csv")
    assert list(table)[:4] == [*POSITION_COLUMNS, "change"] and table["change"][0] == "grown"
    for name, (_, *sizes) in SPHERES.items():
        row = get_change_row(table, name)
        assert row["change"] == name
        assert np.nan_to_num([row["prior_mm"], row["current_mm"]]) == pytest.approx(sizes, abs=1.5)
    assert [get_change_row(table, name)["category"] for name in SPHERES] == ["4B", "4A", "3", "3", "1"]
    assert get_change_row(table, "grown")["doubling_days"] == pytest.approx(
        200 / np.log2((11 / 7) ** 3), rel=0.2
    )
    assert get_change_row(table, "shrunk")["doubling_days"] < 0 and np.isnan(
        get_change_row(table, "stable")["doubling_days"]
    )
    page = re.sub(r"data:image/[^\"]+", "", (tmp_path / "report.html").read_text())
    assert page.count('class="plane"') == 6 * len(table) and "200 days" in page
    assert "&lt;i&gt;low" in page and "Secret" not in page and "2020-" not in page


@pytest.mark.parametrize("fault", ["doubts it", "misses it", "outlines a part"])
def test_compare_reports_stable_despite_detector_fault_in_one_scan(tmp_path, monkeypatch, fault):
    search = LungPipeline.extract_candidates

    def extract_with_fault(pipeline, inputs, *arguments):
        found, image = search(pipeline, inputs, *arguments), inputs.image
        if image.contains(np.zeros(3)) and fault == "outlines a part":
            return [
                replace(
                    candidate, logits=candidate.logits.with_array(candidate.logits.array - 3 * candidate.peak)
                )
                for candidate in found
            ]
        if image.contains(np.zeros(3)):
            return [replace(candidate, probability=0.5) for candidate in found if fault == "doubts it"]
        return found

    monkeypatch.setattr(LungPipeline, "extract_candidates", extract_with_fault)
    spheres = {"stable": (SPHERES["stable"][0], 14, 14)}
    row = get_change_row(
        compare(
            *write_scan_pair(
                tmp_path, create_time_point(0, spheres=spheres), create_time_point(1, spheres=spheres)
            )
        ),
        "stable",
    )
    assert row["change"] == "stable" and row["prior_mm"] == pytest.approx(row["current_mm"], abs=1)


def test_compare_reports_uncovered_nodules_as_not_covered(tmp_path):
    current = create_time_point(1)
    paths = write_scan_pair(
        tmp_path, create_time_point(0), current.crop((slice(21, 48), slice(0, 80), slice(0, 112)))
    )
    table = compare(*map(sitk.ReadImage, paths), days=100)
    assert [get_change_row(table, name)["change"] for name in ("grown", "stable", "gone")] == [
        "grown",
        *["not covered"] * 2,
    ]
    assert (
        get_change_row(table, "grown")["doubling_days"] < 70
        and "current scan" in get_change_row(table, "gone")["note"]
    )


def test_compare_rejects_other_patient_without_patient_id(tmp_path):
    paths = write_scan_pair(tmp_path, create_time_point(0), create_time_point(1, seed=4))
    assert "cannot be registered" in get_error_message(compare, *paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compare_rejects_incompatible_headers(series, tmp_path):
    prior, current = series
    other_patient = save_series(create_ct_slices(create_time_point(1), PatientID="another"), tmp_path)
    assert "different patient ids" in get_error_message(compare, prior, other_patient)
    assert "Give the earlier scan first" in get_error_message(compare, current, prior)
    assert "--days is -5" in get_error_message(compare, prior, current, days=-5)
    assert "contains 2 CT scans" in get_error_message(compare, prior.parent, current)


def test_compute_change_limit_is_lung_rads_limit_or_relative_repeatability():
    assert [compute_change_limit(diameter_mm) for diameter_mm in (5, 15, 30)] == [1.5, 1.5, 3]


def test_find_best_shift_has_subvoxel_accuracy_with_missing_values():
    search_region = 1000 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(22, 22, 22)), 1.5)
    grid = Volume.from_axis_vectors(np.empty((12, 12, 12)), np.eye(3), (6.5, 3, 5))
    block = 2 * resample_to_grid(Volume(search_region, np.eye(4)), grid) - 300
    block[:4], search_region[:, :, :6] = np.nan, np.nan
    shift, correlation = find_best_shift(block, search_region)
    assert shift == pytest.approx([1.5, -2, 0], abs=0.15) and correlation > 0.9

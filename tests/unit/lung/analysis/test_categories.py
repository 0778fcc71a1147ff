"""A category is never too low because of metal, an uncertain type, a cavity or the nodule's orientation."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_apps import detect
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.measurements import measure_mask
from monai_apps.lung.analysis.segmentation import refine_mask
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.spheres import insert_sphere, mock_detector

ORIGIN = np.zeros(3)


def build_ellipsoid_mask(diameters_mm, angles=(0, 0, 0), voxel_mm=0.42):
    grid = Volume.create_cube(ORIGIN, round(np.max(diameters_mm) / voxel_mm) + 6, voxel_mm)
    points = grid.get_points_lps() @ Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return grid.with_array(np.linalg.norm(2 * points / diameters_mm, axis=-1) < 1)


def build_scan(*spheres, slice_mm=1.25):
    """Return lung with (diameter_mm, hu) or (diameter_mm, hu, center_lps) spheres, in insertion order."""
    steps = [(0, 0, slice_mm), (0, 0.7, 0), (0.7, 0, 0)]
    scan = Volume.from_axis_vectors(
        np.full((round(70 / slice_mm) + 1, 101, 101), -850.0), steps, (-35, -35, -35)
    )
    for diameter_mm, hu, *center in spheres:
        insert_sphere(scan, np.array(center[0]) if center else ORIGIN, diameter_mm, hu)
    return scan.with_array(ndimage.gaussian_filter(scan.array, 0.3).clip(max=3071).astype(np.int16))


@pytest.mark.parametrize("angles", [(0, 0, 0), (0, 90, 0), (90, 0, 0), (0, 45, 0), (30, 60, 40)])
@pytest.mark.parametrize("diameters_mm", [(12, 5.4, 5.4), (9, 9, 4)])
def test_measure_outline_gives_same_category_in_any_orientation(diameters_mm, angles):
    nodule = measure_mask(build_ellipsoid_mask(diameters_mm, angles), build_scan((14, 40)))
    assert (nodule.long_axis_mm, nodule.short_axis_mm) == pytest.approx(diameters_mm[:2], abs=0.7)
    assert nodule.category == "4A"


def test_measure_outline_discounts_elongation_by_thick_slices():
    nodule = measure_mask(build_ellipsoid_mask((5, 5, 8.5)), build_scan((9, 40), slice_mm=5))
    assert nodule.mean_diameter_mm == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize(
    ("diameter_mm", "inclusion", "expected_category"),
    [(20, (7, 5000), "4B"), (9, (7, 5000), "4A"), (16, (7, 1200), "4B"), (10, (10, 420), "4A")],
    ids=["marker", "marker fills nodule", "partial calcification", "contrast enhancement"],
)
def test_measure_outline_does_not_give_category_1_to_dense_tumor(diameter_mm, inclusion, expected_category):
    nodule = measure_mask(build_ellipsoid_mask(diameter_mm), build_scan((diameter_mm, 40), inclusion))
    assert nodule.category == expected_category


@pytest.mark.parametrize(
    ("diameter_mm", "hu", "expected_category", "has_note"),
    [(7, -330, "3", True), (12, -620, "2", False), (9, 900, "1", False)],
)
def test_measure_outline_raises_category_only_if_type_is_uncertain(
    diameter_mm, hu, expected_category, has_note
):
    nodule = measure_mask(build_ellipsoid_mask(diameter_mm), build_scan((diameter_mm, hu), slice_mm=2.5))
    assert (nodule.category, bool(nodule.to_row().get("note"))) == (expected_category, has_note)


def test_measure_outline_finds_solid_component_outside_largest_slice():
    nodule = measure_mask(build_ellipsoid_mask(30), build_scan((30, -600), (7, 40, (0, 0, 10.5))))
    assert (nodule.type, nodule.solid_mm) == ("part-solid", pytest.approx(7, abs=1.2))


@pytest.mark.parametrize("cavity_mm", [0, 17, 22])
@pytest.mark.parametrize("is_hollow", [False, True])
def test_fit_to_scan_keeps_outer_size_of_cavitary_nodule(cavity_mm, is_hollow):
    scan, mask = (
        build_scan((26, 40), (cavity_mm, -980 if cavity_mm else 40)),
        build_ellipsoid_mask(26, voxel_mm=0.6),
    )
    if is_hollow:
        mask.array[np.linalg.norm(mask.get_points_lps(), axis=-1) < cavity_mm / 2] = False
    nodule = measure_mask(refine_mask(mask, scan), scan)
    assert (nodule.mean_diameter_mm, nodule.diameter_mm) == pytest.approx((26, 26), abs=1.2)
    assert (nodule.type, nodule.category) == ("solid", "4B")


def test_fit_to_scan_keeps_volume_of_mass_on_chest_wall():
    scan, mask = build_scan((45, 40)), build_ellipsoid_mask(45, voxel_mm=1.25)
    scan.array[scan.get_points_lps()[..., 0] > 15] = 40
    nodule = measure_mask(refine_mask(mask, scan), scan)
    assert nodule.volume_mm3 == pytest.approx(np.pi / 6 * 45**3, rel=0.1)


def test_detect_reports_metal_marker_in_table_worklist_and_report(tmp_path, monkeypatch):
    chest = create_chest_phantom(99, nodules=0)[0]
    center_lps = chest.get_corners_lps().mean(axis=0) + np.array([31, 0, 0])
    insert_sphere(chest, center_lps, 18)
    insert_sphere(chest, center_lps, 7, hu=3071)
    mock_detector(monkeypatch, [(center_lps, 17)])
    [row] = detect(
        save_series(create_ct_slices(chest), tmp_path / "ct"), tmp_path / "out", report=True
    ).to_dict("records")
    assert (row["type"], row["category"]) == ("solid", "4B") and "metal" in row["note"]
    assert "metal" in pd.read_csv(tmp_path / "out/worklist.csv")["warnings"][0]
    assert "Note: metal" in (tmp_path / "out/report.html").read_text()


def test_detect_flags_scan_with_too_many_findings(tmp_path, monkeypatch):
    chest = create_chest_phantom(99, nodules=0)[0]
    offsets = np.array(list(np.ndindex(2, 4, 4))) * (62, 10, 10) - (31, 15, 15)
    mock_detector(monkeypatch, [(chest.get_corners_lps().mean(axis=0) + offset, 3.5) for offset in offsets])
    detect(save_series(create_ct_slices(chest), tmp_path / "ct"), tmp_path / "out")
    assert "cannot count" in pd.read_csv(tmp_path / "out/worklist.csv", na_filter=False)["warnings"][0]

"""Sizes, types, sides and slice numbers, on shapes whose answers are known."""

import numpy as np
import pytest
from scipy import ndimage

from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.anatomy import Anatomy
from monai_apps.lung.analysis.measurements import get_size_band, measure_mask
from monai_apps.lung.analysis.segmentation import refine_mask
from monai_apps.lung.analysis.sides import determine_side
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.reporting.nodule_table import describe_slice_numbering, get_slice_number
from monai_apps.lung.reporting.projections import position_labels
from tests.helpers.dicom_files import create_ct_slices, create_enhanced_ct, save_series
from tests.helpers.runs import get_error_message
from tests.unit.lung.readers.test_discovery import create_axial_volume

FINE = Volume.create_cube(np.zeros(3), 72, 0.42)
SCAN = Volume.from_axis_vectors(
    np.empty((41, 61, 61)), [(0, 0, 1.25), (0, 0.7, 0), (0.7, 0, 0)], (-21, -21, -25)
)


def create_ellipsoid(grid, diameters):
    """Its long axis is turned by 30 degrees in the axial plane."""
    rotation = [[0.866, -0.5, 0], [0.5, 0.866, 0], [0, 0, 1]]
    return grid.with_array(np.linalg.norm(2 * grid.get_points_lps() @ rotation / diameters, axis=-1) < 1)


def create_scan(*layers, wall=False):
    hu = np.full(SCAN.array.shape, -850.0)
    for diameters, value in layers:
        hu[create_ellipsoid(SCAN, diameters).array] = value
    hu[wall & (SCAN.get_points_lps()[..., 0] > 4)] = 40
    return SCAN.with_array(ndimage.gaussian_filter(hu, 0.6).astype(np.int16))


def test_nodule_category_uses_mean_of_axes():
    nodule = measure_mask(create_ellipsoid(FINE, (11, 6, 4)), create_scan(((11, 6, 4), 40)))
    assert (nodule.long_axis_mm, nodule.short_axis_mm) == pytest.approx((11, 6), abs=0.4)
    assert nodule.diameter_mm == pytest.approx(np.cbrt(11 * 6 * 4), abs=0.1)
    assert (get_size_band(nodule.mean_diameter_mm), nodule.category) == ("8 to 15 mm", "4A")


def test_refine_mask_moves_boundary_to_edge():
    scan = create_scan(((12, 7, 7), 40))
    nodule = measure_mask(refine_mask(create_ellipsoid(FINE, 10), scan), scan)
    assert (nodule.long_axis_mm, nodule.short_axis_mm) == pytest.approx((12, 7.5), abs=0.7)


def test_refine_mask_retains_ground_glass_rim():
    scan = create_scan((20, -650), (11, 40))
    assert measure_mask(
        refine_mask(create_ellipsoid(FINE, 20), scan), scan
    ).mean_diameter_mm == pytest.approx(20, abs=1)


def test_refine_mask_excludes_chest_wall():
    fitted = refine_mask(create_ellipsoid(FINE, 10), create_scan((10, 40), wall=True))
    assert 4 < fitted.get_points_lps()[fitted.array][:, 0].max() < 5.2


@pytest.mark.parametrize(
    ("layers", "wall", "kind", "solid_mm", "core_hu"),
    [
        ([(6, 40)], False, "solid", 6, 40),
        ([(12, 40)], True, "solid", 12, 40),
        ([(12, 150)], False, "solid", 12, 150),
        ([(8, 700)], False, "calcified", 8, 700),
        ([(14, -600)], False, "ground-glass", 0, -600),
        ([(18, -600), (7, 40)], False, "part-solid", 7, None),
    ],
)
def test_measure_mask_reports_type_solid_size_and_attenuation(layers, wall, kind, solid_mm, core_hu):
    nodule = measure_mask(create_ellipsoid(FINE, layers[0][0]), create_scan(*layers, wall=wall))
    assert nodule.type == kind and nodule.solid_mm == pytest.approx(solid_mm, abs=0.8)
    assert core_hu is None or nodule.mean_hu == pytest.approx(core_hu, abs=20)


def test_measure_at_point_works_with_and_without_candidate():
    detector, point = NoduleDetector.load(), np.array([1.0, 0, 0])
    found, nothing = (
        LungPipeline(detector).measure_at_point(scan, point) for scan in (create_scan((9, 40)), create_scan())
    )
    assert found.probability > 0.5 and found.mean_diameter_mm == pytest.approx(9, abs=1)
    assert np.isnan(nothing.probability) and nothing.diameter_mm == pytest.approx(4, abs=0.3)
    assert "outside the scan" in get_error_message(
        LungPipeline(detector).measure_at_point, create_scan(), 100 * point
    )


def create_torso(septum_x, lungs=(-1, 1)):
    """Far from the origin, with a spine at x = 300, and lungs that meet at `septum_x` from it."""
    grid = Volume.from_axis_vectors(np.empty((40, 80, 130)), 2.5 * np.eye(3)[::-1], (140, -100, 0))
    x, y, _ = np.moveaxis(grid.get_points_lps() - (300, 0, 0), -1, 0)
    hu = np.where(np.hypot(x / 155, y / 95) < 1, 30, -1000)
    for side in lungs:
        hu[(np.hypot(x / 135, y / 80) < 1) & (side * (x - septum_x) > 2) & (y < 30)] = -850
    hu[np.hypot(x, y - 60) < 22] = 400
    return grid.with_array(hu)


@pytest.mark.parametrize(
    ("volume", "x", "side"),
    [
        (create_torso(0), -80, "right"),
        (create_torso(0), 10, "left"),
        (create_torso(25), 12, "right"),
        (create_torso(25), 35, "left"),
        (create_torso(0, lungs=[1]), 20, "left"),
    ],
)
def test_determine_side_follows_lung_across_midline(volume, x, side):
    assert determine_side(Anatomy(volume), np.array([300 + x, -20, 50.0])) == side


def create_numbered_slices(numbers):
    slices = create_ct_slices(create_axial_volume())
    for data, number in zip(slices, numbers, strict=True):
        data.InstanceNumber = number
    return slices


@pytest.mark.parametrize(
    ("series", "number", "counting"),
    [
        (create_numbered_slices(range(112, 100, -1)), 109, "instance numbers"),
        (create_numbered_slices([1] * 12), 4, "from 1, starting at the feet"),
        (
            [create_enhanced_ct(create_axial_volume())],
            list(np.random.default_rng(0).permutation(12)).index(3) + 1,
            "frame numbers",
        ),
    ],
)
def test_get_slice_number_uses_unique_dicom_numbers(tmp_path, series, number, counting):
    [scan] = find_scans([save_series(series, tmp_path)]).scans
    assert get_slice_number(scan, scan.read(), create_axial_volume().to_lps([3.2, 5, 5])) == number
    assert counting in describe_slice_numbering(scan, scan.read())


def test_get_slice_number_uses_stored_order_of_volume(tmp_path):
    coronal = Volume.from_axis_vectors(np.empty((9, 20, 9)), [(0, 1, 0), (0, 0, -2), (1, 0, 0)], (0, 0, 0))
    scan = Scan("ct", tmp_path / "ct.nii")
    assert get_slice_number(scan, coronal, np.array([3, 3, -10])) == 6
    assert describe_slice_numbering(scan, coronal).endswith("the head")


def test_position_labels_avoids_overlap_and_border():
    labels = position_labels(np.array([[285.0, 100, 7]] * 6), 300, 300)[:, :2]
    gaps = np.linalg.norm(labels[:, None] - labels, axis=-1)[np.triu_indices(6, 1)]
    assert gaps.min() >= 20 and labels.max() <= 290

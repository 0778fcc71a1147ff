"""Every finding is present in masks, SEGs and Label's label volumes."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from monai_apps import detect
from monai_apps.errors import InputError
from monai_apps.geometry.rasterization import rasterize_findings, select_slices
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.measurements import measure_mask
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.pipeline import LungPipeline
from tests.helpers.dicom_files import create_ct_slices, save_series

THICK_GRID = Volume.from_axis_vectors(np.zeros((4, 9, 9), np.uint8), np.diag([8, 1, 1]), (0, 0, 0))


def build_cube_mask(center_lps, side_mm=3):
    grid = Volume.create_cube(np.array(center_lps, float), side_mm, 1)
    return grid.with_array(np.ones_like(grid.array))


def test_rasterize_findings_assigns_nearest_voxel_between_slices():
    labels = rasterize_findings(THICK_GRID, [(build_cube_mask((11, 4, 4)), 2)])
    assert np.argwhere(labels.array == 2).tolist() == [[1, 4, 4]]


def test_rasterize_findings_rejects_mask_outside_grid():
    with pytest.raises(InputError):
        rasterize_findings(THICK_GRID, [(build_cube_mask((11, 30, 4)), 2)])


@pytest.mark.parametrize(
    "cubes",
    [
        [((8, 4, 4), 3), ((8, 4, 4), 7)],
        [((11, 4, 4), 3), ((5, 4, 4), 3)],
        [((8, 4, 4), 3), ((8, 4, 4), 3)],
    ],
    ids=["nested", "same nearest voxel", "identical"],
)
def test_rasterize_findings_retains_overlapping_findings(cubes):
    findings = [(build_cube_mask(*cube), value) for value, cube in zip((1, 300), cubes, strict=True)]
    assert np.unique(rasterize_findings(THICK_GRID, findings).array).tolist() == [0, 1, 300]


@pytest.mark.parametrize(("value", "row"), [(1, 7), (2, 2)], ids=["same value", "same position"])
def test_select_slices_retains_component_in_unselected_slice(value, row):
    labels = THICK_GRID.with_array(THICK_GRID.array.copy())
    labels.array[0, 2, 2], labels.array[1, row, 2] = 1, value
    selected = select_slices(labels, np.array([0, 2, 3]))
    assert sorted(selected[selected > 0]) == [1, value]


def test_detect_writes_finding_between_thick_slices_to_mask_and_seg(tmp_path, monkeypatch):
    chest = create_chest_phantom(99, nodules=0)[0]
    chest = Volume(chest.array[::4], chest.affine @ np.diag([4, 1, 1, 1]))
    nodule = measure_mask(build_cube_mask(chest.to_lps([5.5, 40, 30])), chest)
    monkeypatch.setattr(LungPipeline, "infer", lambda *_: [[]])
    monkeypatch.setattr(LungPipeline, "measure_nodules", lambda *_: [replace(nodule, probability=0.9)])
    detect(save_series(create_ct_slices(chest), tmp_path / "ct"), tmp_path / "out", masks=True, dicom=True)
    [mask_path], [seg_path] = tmp_path.glob("out/masks/*"), tmp_path.glob("out/dicom/*_seg.dcm")
    assert sitk.GetArrayFromImage(sitk.ReadImage(mask_path)).max() == 1
    assert pydicom.dcmread(seg_path).pixel_array.any()

"""The coded content of the measurement report for each nodule type."""

from dataclasses import replace

import highdicom as hd
import numpy as np
import pytest

from monai_apps.lung.analysis.lung_rads import NoduleType
from monai_apps.lung.analysis.measurements import measure_mask
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.reporting.dicom_results import write_dicom
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.unit.lung.readers.test_discovery import create_axial_volume


@pytest.mark.parametrize(
    ("nodule_type", "expected_code"),
    [
        (NoduleType.SOLID, ("RADLEX", "RID50151")),
        (NoduleType.PART_SOLID, ("RADLEX", "RID50152")),
        (NoduleType.GROUND_GLASS, ("RADLEX", "RID50153")),
        (NoduleType.CALCIFIED, ("DCM", "112145")),
    ],
)
def test_write_dicom_codes_composition_and_solid_component(tmp_path, nodule_type, expected_code):
    [scan] = find_scans([save_series(create_ct_slices(create_axial_volume()), tmp_path / "ct")]).scans
    volume = scan.read()
    mask = volume.with_array(np.zeros(volume.array.shape, np.uint8))
    mask.array[3, 5, 5] = 1
    nodule = measure_mask(mask.with_array(mask.array > 0), volume)
    write_dicom(tmp_path, scan, mask, [replace(nodule, probability=0.5, type=nodule_type)], "model")
    [group] = hd.sr.srread(next(tmp_path.glob("*_sr.dcm"))).content.get_volumetric_roi_measurement_groups()
    [composition] = [
        item.value for item in group.get_qualitative_evaluations() if item.name.value == "RID39409"
    ]
    assert (composition.scheme_designator, composition.value) == expected_code
    has_solid_component = "RID50154" in [item.name.value for item in group.get_measurements()]
    assert has_solid_component == (nodule_type is NoduleType.PART_SOLID)

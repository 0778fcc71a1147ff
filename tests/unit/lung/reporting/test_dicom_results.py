import shutil
import subprocess
import warnings
import zipfile
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest

from monai_apps import detect
from monai_apps.errors import QualityFlag
from monai_apps.lung.analysis.measurements import measure_mask
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.reporting.dicom_results import select_source_frames, write_dicom
from tests.helpers.dicom_files import create_ct_slices, create_enhanced_ct, save_series
from tests.helpers.runs import get_error_message
from tests.unit.lung.readers.test_discovery import create_axial_volume

SR_CODES = {
    "diameter_mm": "81827009",
    "long_axis_mm": "103339001",
    "short_axis_mm": "103340004",
    "volume_mm3": "118565006",
    "mean_hu": "112031",
    "mean_diameter_mm": "RID50155",
}


def test_detect_seg_and_sr_match_table_despite_missing_slice(tmp_path):
    volume, _ = create_chest_phantom(99)
    slices = create_ct_slices(volume, "1.2.3")
    del slices[3]
    table = detect(save_series(slices[::-1], tmp_path / "ct"), tmp_path / "out", dicom=True)
    seg, report = (
        hd.seg.segread(tmp_path / "out/dicom/1.2.3_seg.dcm"),
        hd.sr.srread(tmp_path / "out/dicom/1.2.3_sr.dcm"),
    )
    labels = seg.get_pixels_by_source_instance(
        [data.SOPInstanceUID for data in slices], assert_missing_frames_are_empty=True
    )
    center = np.argwhere(labels[..., 0]).mean(axis=0) + np.array([1, 0, 0])
    np.testing.assert_allclose(volume.to_lps(center), table[POSITION_COLUMNS].iloc[0], atol=1)
    groups = report.content.get_volumetric_roi_measurement_groups()
    assert [group.tracking_uid for group in groups] == [item.TrackingUID for item in seg.SegmentSequence]
    for group, row in zip(groups, table.to_dict("records"), strict=True):
        measured = {item.name.value: item for item in group.get_measurements()}
        assert {name: measured[code].value for name, code in SR_CODES.items()} == {
            name: row[name] for name in SR_CODES
        }
        [image] = measured["RID50155"].referenced_images
        assert {data.SOPInstanceUID: data.InstanceNumber for data in slices}[
            image.referenced_sop_instance_uid
        ] == row["slice"]
        assert group.finding_sites[0].laterality.meaning.lower() == row["side"]
        meanings = [item.value.meaning for item in group.get_qualitative_evaluations()]
        assert meanings[-2:] == ["solid pulmonary nodule", f"Lung-RADS {row['category']}"]
    assert report.VerificationFlag == "UNVERIFIED" and report.StudyInstanceUID == slices[0].StudyInstanceUID


BROKEN_TAGS = {
    "PatientName": "Secret",
    "ReferringPhysicianName": "Dr Secret",
    "PatientSex": "U",
    "PatientBirthDate": "19500230",
    "PatientAge": "70",
    "PatientWeight": "0",
    "StudyDate": "2020.01.31",
    "StudyTime": "11:20:00",
    "AccessionNumber": "9" * 20,
    "StudyDescription": "long " * 20,
    "SliceThickness": None,
    "SpacingBetweenSlices": -2,
    "PatientIdentityRemoved": "YES",
}


def create_invalid_slices(volume):
    with warnings.catch_warnings(action="ignore"):
        slices = create_ct_slices(volume, **BROKEN_TAGS)
    for index, data in enumerate(slices):
        data.ImageOrientationPatient = [1, 1e-4 * (index % 3), 0, 0, 0.9999, 0]
        del data.FrameOfReferenceUID
    return slices


def write_results(tmp_path, make_series, count):
    """The SR and any SEG for single-voxel findings on the first slices."""
    volume = create_axial_volume()
    [scan] = find_scans([save_series(make_series(volume), tmp_path / "ct")]).scans
    mask = scan.read().with_array(np.zeros(volume.array.shape, np.uint8))
    mask.array[range(count), 5, 5] = range(1, count + 1)
    nodule = measure_mask(mask.with_array(np.pad([[[True]]], 1)), scan.read())
    write_dicom(
        tmp_path / "out",
        scan,
        mask,
        [replace(nodule, probability=0.5)] * count,
        "model",
        [QualityFlag("note", "take care")],
    )
    return sorted((tmp_path / "out").iterdir(), reverse=True)


def list_validation_errors(path):
    output = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
    assert ("Segmentation" if path.stem.endswith("seg") else "Comprehensive3DSR") in output
    return [line for line in output.splitlines() if line.startswith("Error")]


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize(
    "make_series", [create_ct_slices, create_invalid_slices, lambda volume: [create_enhanced_ct(volume)]]
)
@pytest.mark.filterwarnings("ignore:The value length")
def test_write_dicom_is_valid_for_any_finding_count(tmp_path, make_series, count):
    paths = write_results(tmp_path, make_series, count)
    report = hd.sr.srread(paths[0])
    groups = report.content.get_volumetric_roi_measurement_groups()
    assert (len(paths), len(groups)) == (1 + bool(count), count)
    assert ("without findings" in str(report)) == (count == 0)
    assert "take care" in report.ContentSequence[-1].ContentSequence[0].TextValue
    for path in paths[1:]:
        frames = hd.seg.segread(path).PerFrameFunctionalGroupsSequence
        assert sorted(frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames) == [
            -300 + 2 * index for index in range(count)
        ]
    if shutil.which("dciodvfy"):
        assert [line for path in paths for line in list_validation_errors(path)] == []


def test_write_dicom_sanitizes_tags_and_never_logs_names(tmp_path, recwarn, caplog):
    for result in map(pydicom.dcmread, write_results(tmp_path, create_invalid_slices, 1)):
        assert (result.PatientName, result.PatientID) == ("Secret", "phantom")
        assert (result.StudyDate, result.StudyTime, result.PatientSex) == ("20200131", "112000", "")
    assert "Secret" not in caplog.text + str([str(warning.message) for warning in recwarn])


def test_select_source_frames_moves_interpolated_plane_to_source_frame(tmp_path):
    slices = create_ct_slices(create_axial_volume())
    del slices[5]
    [scan] = find_scans([save_series(slices, tmp_path)]).scans
    mask = create_axial_volume().with_array(np.zeros(create_axial_volume().array.shape, np.uint8))
    mask.array[5, 7, 8] = 1
    assert np.argwhere(select_source_frames(scan, mask)[1]).tolist() == [[4, 7, 8]]


def test_detect_rejects_dicom_output_for_other_formats(lung_dataset_dir, lung_model, tmp_path):
    assert "is not DICOM" in get_error_message(
        detect, lung_dataset_dir / "images/phantom_00.nii.gz", tmp_path, lung_model, dicom=True
    )
    assert (tmp_path / "nodules.csv").exists()


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy, from Debian's dicom3tools")
def test_detect_output_for_zipped_scan_passes_dciodvfy(lidc_series, tmp_path):
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as archive:
        for path in lidc_series.iterdir():
            archive.write(path, path.name)
    assert len(detect(tmp_path / "study.zip", tmp_path, false_positives=0.125, dicom=True, report=True)) == 1
    assert [list_validation_errors(path) for path in tmp_path.glob("dicom/*")] == [[], []]

import copy
import random
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, dcmread, encaps, uid
from scipy.spatial.transform import Rotation

from monai_apps import Refusal
from monai_apps.errors import collect_warnings
from monai_apps.geometry.volume import Volume
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_itk, write_nifti
from tests.helpers.dicom_files import (
    create_ct_slices,
    create_enhanced_ct,
    create_image_dataset,
    save_series,
    save_without_preamble,
)


def create_random_volume(seed=0):
    """Any orientation, spacing and origin."""
    rng = np.random.default_rng(seed)
    steps = Rotation.random(random_state=seed).as_matrix() * rng.uniform(0.5, 3, (3, 1))
    return Volume.from_axis_vectors(
        rng.integers(-1000, 1000, (12, 34, 36), np.int16), steps, rng.uniform(-300, 300, 3)
    )


def create_axial_volume():
    return Volume.from_axis_vectors(
        create_random_volume().array, [(0, 0, 2), (0, 0.7, 0), (0.8, 0, 0)], (-10, 20, -300)
    )


def read_scan(path):
    found = find_scans([path])
    if found.failed:
        raise Refusal(" ".join(found.failed.values()))
    [scan] = found.scans
    return scan.read()


def assert_same_voxels(actual, expected):
    index = np.argwhere(np.ones(expected.array.shape))
    actual_index = actual.to_index(expected.to_lps(index))
    assert actual.array.size == expected.array.size
    np.testing.assert_allclose(actual_index, actual_index.round(), atol=0.02)
    np.testing.assert_array_equal(
        actual.array[tuple(actual_index.round().astype(int).T)], expected.array.ravel()
    )


def save_with_itk(path, volume):
    write_itk(path, volume, compress=False)
    return path


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["scan.mhd", "scan.mha", "scan.nrrd", "scan.nii.gz", "dicom"])
def test_read_preserves_geometry_in_every_format(tmp_path, name, seed):
    volume, path = create_random_volume(seed), tmp_path / "päth" / name
    path.parent.mkdir()
    assert_same_voxels(
        read_scan(
            save_series(create_ct_slices(volume), path) if name == "dicom" else save_with_itk(path, volume)
        ),
        volume,
    )


def test_write_nifti_geometry_matches_itk(tmp_path):
    volume = create_random_volume()
    write_nifti(tmp_path / "a.nii.gz", volume)
    point = sitk.ReadImage(tmp_path / "a.nii.gz").TransformIndexToPhysicalPoint((3, 2, 1))
    np.testing.assert_allclose(point, volume.to_lps([1, 2, 3]), atol=1e-3)


def shuffle_numbers(slices):
    for data, number in zip(slices, random.Random(0).sample(range(len(slices)), len(slices)), strict=True):
        data.InstanceNumber = number
    random.Random(1).shuffle(slices)


def duplicate_slice(slices):
    slices.append(copy.deepcopy(slices[4]))


def add_localizer(slices):
    slices.append(copy.deepcopy(slices[0]))
    slices[-1].update(
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    )


def add_radiograph(slices):
    slices.append(
        create_image_dataset(np.ones((40, 40), np.uint16), Modality="DX", SeriesInstanceUID="1.2.9")
    )


def rescale_each_slice(slices):
    for index, data in enumerate(slices):
        data.set_pixel_data((data.pixel_array + index).astype(np.uint16) * 2, "MONOCHROME2", 16)
        data.RescaleSlope, data.RescaleIntercept = 0.5, -1024 - index


def acquire_in_blocks(slices):
    for index, data in enumerate(slices):
        data.AcquisitionNumber = index // 4


def jitter_position(slices):
    slices[5].ImagePositionPatient[2] += 0.01


@pytest.mark.parametrize(
    "change",
    [
        shuffle_numbers,
        duplicate_slice,
        add_localizer,
        add_radiograph,
        rescale_each_slice,
        acquire_in_blocks,
        jitter_position,
    ],
)
def test_read_tolerates_common_series_variations(tmp_path, change):
    slices = create_ct_slices(create_axial_volume())
    change(slices)
    save_series(slices, tmp_path, name="IM{}")
    (tmp_path / "notes.txt").write_text("not DICOM")
    assert_same_voxels(read_scan(tmp_path), create_axial_volume())
    assert len(find_scans([tmp_path]).skipped) == (change in (add_localizer, add_radiograph))


@pytest.mark.parametrize("syntax", ["RLE", "JPEG", "JPEGLS", "JPEG2000"])
def test_read_decodes_compressed_series(tmp_path, syntax):
    import gdcm

    name = {"RLE": "RLELossless", "JPEG": "JPEGLosslessProcess14_1"}.get(syntax, f"{syntax}Lossless")
    for path in save_series(create_ct_slices(create_axial_volume()), tmp_path).iterdir():
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, name)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write() and dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert_same_voxels(read_scan(tmp_path), create_axial_volume())


def test_read_preserves_gantry_tilt(tmp_path):
    tilted = Volume.from_axis_vectors(
        create_axial_volume().array,
        [(0, 0, 2), (0, 0.7 * np.cos(0.26), 0.7 * np.sin(0.26)), (0.8, 0, 0)],
        (0, 0, 0),
    )
    assert_same_voxels(read_scan(save_series(create_ct_slices(tilted), tmp_path)), tilted)


def test_read_sorts_enhanced_ct_frames(tmp_path):
    assert_same_voxels(
        read_scan(save_series([create_enhanced_ct(create_axial_volume())], tmp_path)), create_axial_volume()
    )


def test_read_interpolates_one_missing_slice(tmp_path, caplog):
    volume, slices = create_axial_volume(), create_ct_slices(create_axial_volume())
    del slices[5]
    volume.array[5] = np.rint(volume.array[[4, 6]].mean(axis=0))
    assert_same_voxels(read_scan(save_series(slices, tmp_path)), volume)
    assert "after z = -292.0 mm" in caplog.text


def test_read_converts_padding_to_air(tmp_path):
    volume = create_axial_volume()
    volume.array[:, 0] = -3024
    assert (read_scan(save_series(create_ct_slices(volume), tmp_path)).array[:, 0] == -1024).all()


def drop_slices(slices):
    del slices[4:7]


def overlap_slices(slices):
    slices[3].ImagePositionPatient = slices[4].ImagePositionPatient


def remove_position(slices):
    del slices[3].ImagePositionPatient


def make_mr(slices):
    for data in slices:
        data.Modality = "MR"


def interleave_acquisitions(slices):
    for index, data in enumerate(slices):
        data.AcquisitionNumber = index % 2 + 1


def randomize_series_uids(slices):
    for data in slices:
        data.SeriesInstanceUID = uid.generate_uid()


def store_as_htj2k(slices):
    for data in slices:
        data.PixelData = encaps.encapsulate([b"\xff\x4f\xff\x51"])
        data.file_meta.TransferSyntaxUID = uid.HTJ2KLossless


def set_excessive_size(slices):
    slices[0].Rows = slices[0].Columns = 60000


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (drop_slices, "gap of 8 mm"),
        (overlap_slices, "different images at one position"),
        (remove_position, "3.dcm: has no position"),
        (make_mr, "is modality MR"),
        (interleave_acquisitions, "2 acquisitions interleave"),
        (randomize_series_uids, "^[^.]*each of 12 slices has its own SeriesInstanceUID[^:]*$"),
        (store_as_htj2k, "stored as High-Throughput JPEG 2000"),
        (set_excessive_size, "past the limit"),
    ],
)
def test_read_rejects_invalid_series(tmp_path, change, cause):
    slices = create_ct_slices(create_axial_volume())
    change(slices)
    with pytest.raises(Refusal, match=cause):
        read_scan(save_series(slices, tmp_path))


@pytest.mark.parametrize("kept_bytes", [0, 200, 1500])
@pytest.mark.parametrize("name", ["{}.dcm", "IM{}"])
def test_read_rejects_series_with_truncated_end_slice(tmp_path, name, kept_bytes):
    path = save_series(create_ct_slices(create_axial_volume()), tmp_path, name) / name.format(11)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(Refusal, match=path.name + ":"):
        read_scan(tmp_path)


def test_read_bridges_gap_if_requested(tmp_path):
    slices = create_ct_slices(create_axial_volume())
    drop_slices(slices)
    [scan] = find_scans([save_series(slices, tmp_path)]).scans
    with collect_warnings() as warnings:
        volume = replace(scan, bridge_gaps=True).read()
    np.testing.assert_array_equal(volume.array[7:], create_axial_volume().array[7:])
    assert "gap of up to 8 mm" in warnings[0].message


def test_read_warns_once_about_lossy_compression(tmp_path):
    with collect_warnings() as warnings:
        read_scan(save_series(create_ct_slices(create_axial_volume(), LossyImageCompression="01"), tmp_path))
    assert ["lossy" in warning.message for warning in warnings] == [True]


@pytest.mark.parametrize("name", ["IM{}", "{}.dcm", "{}.img"])
def test_read_accepts_series_without_preamble(tmp_path, name):
    for index, data in enumerate(create_ct_slices(create_axial_volume())):
        save_without_preamble(data, tmp_path / name.format(index))
    assert_same_voxels(read_scan(tmp_path), create_axial_volume())


@pytest.mark.parametrize(
    ("tags", "is_slab"),
    [
        ({"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]}, True),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "MIN_IP"]}, True),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"], "SliceThickness": 10}, True),
        ({"ImageType": ["DERIVED", "SECONDARY", "MPR"], "SeriesDescription": "Lung_MinIP"}, True),
        ({"VolumeBasedCalculationTechnique": "MAX_IP"}, True),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"]}, False),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesDescription": "Thins for MIP"}, False),
    ],
)
def test_find_scans_skips_slabs_but_not_thin_reformats(tmp_path, tags, is_slab):
    found = find_scans(
        [
            save_series(
                create_ct_slices(create_axial_volume(), "1.1")
                + create_ct_slices(create_axial_volume(), "1.2", **tags),
                tmp_path,
            )
        ]
    )
    assert (len(found.scans), len(found.skipped), found.failed) == (2 - is_slab, is_slab, {})


@pytest.mark.parametrize(
    "storage",
    [uid.RawDataStorage, uid.XRayRadiationDoseSRStorage, uid.MediaStorageDirectoryStorage, "1.3.9.9"],
)
@pytest.mark.parametrize("tags", [{}, {"SeriesInstanceUID": "1.2.3.4.5"}])
def test_find_scans_skips_objects_without_image(tmp_path, storage, tags):
    other = Dataset()
    other.update({"SOPClassUID": storage, "SOPInstanceUID": "1.9", "Modality": "CT", **tags})
    other.save_as(tmp_path / "other.dcm", enforce_file_format=True, implicit_vr=True, little_endian=True)
    (tmp_path / "notes.txt").symlink_to("gone")
    assert_same_voxels(
        read_scan(save_series(create_ct_slices(create_axial_volume()), tmp_path)), create_axial_volume()
    )
    assert {path.name for path in find_scans([tmp_path]).skipped} == {"other.dcm", "notes.txt"}


@pytest.mark.parametrize("arguments", [["."], ["a.img"], ["a.hdr"], ["a.hdr", "a.img"]])
def test_find_scans_pairs_nifti_files_and_rejects_analyze(tmp_path, arguments):
    image = nibabel.load(save_with_itk(tmp_path / "a.nii", create_axial_volume()), mmap=False)
    voxels = np.asarray(image.dataobj)
    (tmp_path / "a.nii").unlink()
    nibabel.save(nibabel.Nifti1Pair(voxels, image.affine), tmp_path / "a.img")
    found = find_scans([tmp_path / name for name in arguments])
    assert ([scan.uid for scan in found.scans], found.failed) == (["a"], {})
    assert_same_voxels(found.scans[0].read(), create_axial_volume())
    nibabel.save(nibabel.AnalyzeImage(voxels, image.affine), tmp_path / "a.img")
    with pytest.raises(Refusal, match="is Analyze"):
        found.scans[0].read()


def test_read_rejects_mirrored_qform_and_sform(tmp_path):
    image = nibabel.Nifti1Image(np.zeros((8, 8, 8), np.int16), np.diag([2, 2, 2, 1]))
    image.set_qform(np.diag([-2, 2, 2, 1]), 1)
    nibabel.save(image, tmp_path / "a.nii")
    with pytest.raises(Refusal, match="mirror images"):
        read_scan(tmp_path / "a.nii")


def test_find_scans_separates_series_in_one_directory(tmp_path):
    save_series(
        create_ct_slices(create_axial_volume(), "1.1") + create_ct_slices(create_axial_volume(), "1.2"),
        tmp_path,
    )
    assert sorted(scan.uid for scan in find_scans([tmp_path]).scans) == ["1.1", "1.2"]


@pytest.mark.parametrize(
    ("array", "affine", "cause"),
    [
        (np.full((8, 8, 8), np.nan), np.eye(4), "NaN"),
        (np.zeros((8, 8, 8)), None, "no voxel spacing or position"),
        (np.zeros((8, 8, 8)), np.eye(4), "identity affine"),
        (np.zeros((8, 8, 8)), np.diag([-1, -1, 1, 1]), "identity affine"),
        (np.zeros((8, 8, 8, 2)), np.eye(4), "one 3D volume"),
        (np.zeros((8, 8, 8)), np.diag([0.001, 0.001, 0.001, 1]), "voxels measure"),
    ],
)
def test_read_rejects_invalid_nifti(tmp_path, array, affine, cause):
    nibabel.save(nibabel.Nifti1Image(array, affine), tmp_path / "a.nii")
    with pytest.raises(Refusal, match=cause):
        read_scan(tmp_path / "a.nii")


def test_read_accepts_4d_nifti_with_one_volume(tmp_path):
    nibabel.save(
        nibabel.Nifti1Image(np.zeros((4, 5, 6, 1), np.int16), np.diag([2, 2, 2, 1])), tmp_path / "a.nii"
    )
    assert read_scan(tmp_path / "a.nii").array.shape == (6, 5, 4)


def test_read_rejects_truncated_raw_data(tmp_path):
    save_with_itk(tmp_path / "a.mhd", create_axial_volume())
    (tmp_path / "a.raw").write_bytes(b"\0" * 100)
    with pytest.raises(Refusal, match="is complete"):
        read_scan(tmp_path / "a.mhd")


def test_read_matches_itk_on_real_series(lidc_series):
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(lidc_series)))
    volume = read_scan(lidc_series)
    np.testing.assert_array_equal(volume.array, sitk.GetArrayFromImage(expected).clip(-1024, 3071))
    np.testing.assert_allclose(
        volume.to_lps([100, 200, 300]), expected.TransformIndexToPhysicalPoint((300, 200, 100)), atol=1e-3
    )


@pytest.mark.parametrize(
    ("syntax", "parses"),
    [
        (uid.ImplicitVRLittleEndian, 1),
        (uid.ExplicitVRLittleEndian, 1),
        (uid.DeflatedExplicitVRLittleEndian, 2),
    ],
)
def test_read_parses_header_once_unless_deflated(tmp_path, monkeypatch, syntax, parses):
    slices, calls = create_ct_slices(create_axial_volume()), []
    for data in slices:
        data.file_meta.TransferSyntaxUID = syntax
    monkeypatch.setattr(
        "pydicom.dcmread", lambda *arguments, **options: calls.append(1) or dcmread(*arguments, **options)
    )
    assert_same_voxels(read_scan(save_series(slices, tmp_path)), create_axial_volume())
    assert len(calls) == parses * len(slices)

"""Real images, saved in other forms, give the same findings."""

import copy
import random
import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from monai_apps import classify, detect
from monai_apps.geometry.volume import Volume
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.dicom_files import create_ct_slices, create_image_dataset, save_series
from tests.unit.breast.test_reader import forms
from tests.unit.lung.readers.test_discovery import (
    add_localizer,
    duplicate_slice,
    save_with_itk,
    shuffle_numbers,
)


def volume_of(series):
    return find_scans([series]).scans[0].read()


def archive_folder(series, folder):
    """Shuffled, extensionless and with a repeat, beside a localizer, a radiograph, XML, and a SEG and SR."""
    slices = [pydicom.dcmread(path) for path in series.glob("*.dcm")]
    for change in (shuffle_numbers, duplicate_slice, add_localizer):
        change(slices)
    save_series(slices, folder / "study/ct", name="IM{}")
    save_series(
        [create_image_dataset(np.ones((64, 64), np.uint16), Modality="DX", SeriesInstanceUID="1.2.9")],
        folder / "study/dx",
    )
    (folder / "study/ct/069.xml").write_text("<LidcReadMessage/>")
    for modality, kind in (("SEG", uid.SegmentationStorage), ("SR", uid.EnhancedSRStorage)):
        other = copy.deepcopy(slices[0])
        other.update({"Modality": modality, "SOPClassUID": kind, "SeriesInstanceUID": uid.generate_uid()})
        save_series([other], folder / "study" / modality)
    return folder


def nifti(series, folder):
    write_nifti(folder / "ct.nii", volume_of(series))
    return folder


def flipped_metaimage(series, folder):
    volume = volume_of(series)
    steps = volume.affine[:3, :3].T * [[1], [-1], [-1]]
    return save_with_itk(
        folder / "ct.mhd",
        Volume.from_axis_vectors(volume.array[:, ::-1, ::-1], steps, volume.to_lps([0, 511, 511])),
    )


def coronal_dicom(series, folder):
    volume = volume_of(series)
    return save_series(
        create_ct_slices(Volume(volume.array.swapaxes(0, 1), volume.affine[:, [1, 0, 2, 3]])), folder
    )


def compressed(series, folder):
    slices = [pydicom.dcmread(path) for path in series.glob("*.dcm")]
    for data in slices:
        data.compress(random.Random(str(data.InstanceNumber)).choice([uid.RLELossless, uid.JPEGLSLossless]))
    return save_series(slices, folder)


@pytest.fixture(scope="module")
def series(lidc_series, tmp_path_factory):
    """The 10 cm around its nodule."""
    folder = tmp_path_factory.mktemp("slab")
    for path in lidc_series.glob("*.dcm"):
        if abs(pydicom.dcmread(path, stop_before_pixels=True).ImagePositionPatient[2] + 116) < 50:
            shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def clean(series):
    nodules = detect(series, precision="float32")
    assert nodules["diameter_mm"].max() == pytest.approx(23, abs=2)  # two empty tables would be equal too
    return nodules


@pytest.mark.parametrize("form", [archive_folder, nifti, flipped_metaimage, coronal_dicom, compressed])
def test_the_lidc_series_gives_the_same_nodules_in_every_form(series, clean, tmp_path, form):
    found = detect(form(series, tmp_path), tmp_path / "out", precision="float32")
    columns = [*POSITION_COLUMNS, "diameter_mm"]
    pd.testing.assert_frame_equal(found[columns], clean[columns], atol=0.05)
    np.testing.assert_allclose(found["probability"], clean["probability"], atol=1e-3)


def test_a_real_ultrasound_image_gives_the_same_scores_in_every_form(real_data_dir, tmp_path):
    source = real_data_dir / "us/BrEaST/BrEaST-Lesions_USG-images_and_masks/case002.png"
    for name, write in forms(Image.open(source).convert("L")).items():
        write(tmp_path / name)
    table = classify([source, tmp_path], tmp_path / "out", precision="float32")
    assert len(table) == 14 and np.ptp(table[["malignancy", "ood_score"]].to_numpy(), axis=0).max() < 1e-3

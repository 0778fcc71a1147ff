"""`detect` as a batch job, with the shipped model on phantoms."""

import os
import shutil
import signal
import threading

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk
import torch
from monai.transforms import LoadImage

from monai_apps import detect
from monai_apps.cli.main import main
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.runs import get_error_message

CHEST = create_chest_phantom(99)[0]


@pytest.fixture
def scan(tmp_path):
    write_nifti(path := tmp_path / "in/ct.nii", CHEST)
    return path


@pytest.fixture
def mock_empty_inference(monkeypatch):
    """Spares the network's time where its findings do not matter."""
    monkeypatch.setattr(LungPipeline, "infer", lambda *_: [[]])


def test_detect_gives_same_table_for_in_memory_images(scan, monkeypatch):
    monkeypatch.chdir(scan.parent)
    table = detect([scan, sitk.ReadImage(scan), LoadImage(ensure_channel_first=True)(scan)])
    found = {uid: rows.drop(columns="seriesuid").to_numpy() for uid, rows in table.groupby("seriesuid")}
    np.testing.assert_array_equal(found["image_2"], found["ct"])
    np.testing.assert_array_equal(found["image_3"], found["ct"])
    assert list(scan.parent.iterdir()) == [scan]


@pytest.mark.parametrize(
    ("image", "cause"),
    [(CHEST.array, "no voxel spacing"), (sitk.GetImageFromArray(CHEST.array), "identity affine")],
)
def test_detect_rejects_image_without_geometry(image, cause):
    assert cause in get_error_message(detect, image)


def test_detect_rejects_masks_without_output_dir(scan):
    assert "output_dir is None" in get_error_message(detect, scan, masks=True)


def test_detect_reports_archive_path_and_warnings_in_all_outputs(tmp_path, mock_empty_inference):
    slices = create_ct_slices(CHEST, "1.2.3")
    del slices[3]
    (save_series(slices, tmp_path / "study/ct").parent / "other.mgz").touch()
    archive, out = shutil.make_archive(tmp_path / "study", "zip", tmp_path / "study"), tmp_path / "out"
    assert "study.zip/other.mgz" in get_error_message(
        detect, archive, out, dicom=True, report=True, identify=True
    )
    rows = pd.read_csv(out / "inputs.csv")
    assert rows["input"].tolist() == [f"{archive}/ct", f"{archive}/other.mgz"]
    assert (
        rows["status"].tolist() == ["ok", "failed"] and f"{archive}/ct" in (out / "report.html").read_text()
    )
    comment = pydicom.dcmread(out / "dicom/1.2.3_sr.dcm").ContentSequence[-1]
    for text in (rows["message"][0], (out / "report.html").read_text(), comment.to_json()):
        assert "unevenly spaced slices" in text


def test_detect_deduplicates_ids_without_directory_names(tmp_path, mock_empty_inference):
    for name in ("Secret-1/ct.nii", "Secret-2/ct.nii", "Secret-3/CT.nii.gz"):
        write_nifti(tmp_path / "in" / name, CHEST)
    detect(tmp_path / "in", tmp_path / "out", masks=True, report=True)
    uids = pd.read_csv(tmp_path / "out/inputs.csv")["seriesuid"].tolist()
    masks = [path.name for path in tmp_path.glob("out/masks/*")]
    assert len(masks) == 3 and set(masks) == {f"{uid}_nodules.nii.gz" for uid in uids}
    assert "Secret" not in str(uids) + (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 2), (1, 0), (0, 4)])
def test_detect_mask_preserves_qform_and_sform(scan, tmp_path, mock_empty_inference, qform_code, sform_code):
    image = nibabel.load(scan, mmap=False)
    image.set_qform(np.diag([-1.25, -1.25, 2, 1]), qform_code)
    image.set_sform(image.get_sform(), sform_code)
    nibabel.save(image, tmp_path / "a.nii")
    detect(tmp_path / "a.nii", tmp_path / "out", masks=True)
    mask = nibabel.load(tmp_path / "out/masks/a_nodules.nii.gz")
    np.testing.assert_equal(mask.get_qform(coded=True), image.get_qform(coded=True))
    np.testing.assert_equal(mask.get_sform(coded=True), image.get_sform(coded=True))


def test_detect_preserves_user_masks_on_repeated_runs(scan, tmp_path, mock_empty_inference):
    write_nifti(user_mask := tmp_path / "masks/ct.nii.gz", CHEST)
    for _ in range(2):
        detect(scan.parent, tmp_path, masks=True)
    assert user_mask.exists()
    assert [path.name for path in tmp_path.glob("previous/*/masks/*")] == ["ct_nodules.nii.gz"]


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda: torch.empty(2**58), "not enough memory"), (lambda: {}[0], "unexpected")]
)
def test_detect_isolates_error_to_its_scan(scan, tmp_path, monkeypatch, fault, cause):
    shutil.copy(scan, scan.with_name("bad.nii"))
    monkeypatch.setattr(
        LungPipeline, "infer", lambda *args: fault() if args[-1][0].scan.path.stem == "bad" else [[]]
    )
    assert cause in get_error_message(detect, scan.parent, tmp_path / "out")
    assert pd.read_csv(tmp_path / "out/inputs.csv")["status"].tolist() == ["failed", "ok"]


def test_detect_leaves_no_output_directory_after_sigterm(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(LungPipeline, "infer", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["detect", str(scan), "--masks", "-o", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_detect_in_parallel_gives_same_table_and_restores_thread_count(scan, monkeypatch):
    write_nifti(scan.with_name("other.nii"), create_chest_phantom(98)[0])
    monkeypatch.setattr("monai_apps.runtime.threads.get_cpu_count", lambda: 2)
    search, workers, tables, default_thread_count = LungPipeline.infer, set(), [], torch.get_num_threads()
    monkeypatch.setattr(
        LungPipeline, "infer", lambda *arguments: workers.add(threading.get_ident()) or search(*arguments)
    )
    for threads in (1, 2):
        torch.set_num_threads(threads)
        tables.append(detect(scan.parent, device="cpu"))
    final_thread_count = torch.get_num_threads()
    torch.set_num_threads(default_thread_count)
    assert (final_thread_count, len(workers)) == (2, 3) and len(tables[0]) and tables[0].equals(tables[1])

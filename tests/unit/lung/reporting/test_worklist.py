"""`worklist.csv`, the top of the report, and the printed report, with the shipped model on phantoms."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pydicom
import pytest

from monai_apps import detect
from monai_apps.config.bundles import run_bundle
from monai_apps.geometry.volume import AIR_HU
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.runs import LUNG, get_error_message

CHEST = create_chest_phantom(99, nodules=0)[0]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    for name, nodules in (("a_empty", 0), ("b_two", 2)):
        write_nifti(directory / f"in/{name}.nii", create_chest_phantom(99, nodules)[0])
    (directory / "in/Secret-1").mkdir()
    (directory / "in/Secret-1/c_broken.nii").write_bytes(b"partly copied")
    save_series(create_ct_slices(CHEST), directory / "in/Secret-2").joinpath("5.dcm").write_bytes(b"")
    get_error_message(detect, directory / "in", directory / "out", report=True)
    return directory


def test_worklist_sorts_by_priority_without_directory_names(batch):
    worklist, nodules = (pd.read_csv(batch / f"out/{name}.csv") for name in ("worklist", "nodules"))
    assert worklist["status"].tolist() == ["ok", "failed", "failed", "failed", "ok"]
    assert {"c_broken", "5.dcm"} < set(worklist["seriesuid"])
    first, last = worklist.iloc[0], worklist.iloc[-1]
    assert (first["seriesuid"], first["category"], first["findings"]) == ("b_two", "4A", 2)
    assert first["largest_mm"] == nodules["mean_diameter_mm"].max()
    assert (last["seriesuid"], last["category"], last["findings"]) == ("a_empty", "1", 0)
    page = (batch / "out/report.html").read_text()
    assert page.index("b_two") < page.index("c_broken") < page.index("a_empty")
    assert "Secret" not in page + worklist.to_csv()
    assert nodules["finding"].tolist() == [1, 2] and set(nodules["side"]) == {"left", "right"}


def test_inference_run_writes_same_tables_as_detect(batch, tmp_path):
    get_error_message(run_bundle, LUNG, "inference", dataset_dir=batch / "in", output_dir=tmp_path)
    for name in ("worklist.csv", "nodules.csv"):
        assert (tmp_path / name).read_text() == (batch / "out" / name).read_text()


@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("pdftotext")), reason="needs Chromium and Poppler"
)
def test_printed_report_starts_on_page_1_and_does_not_split_findings(batch, tmp_path):
    printing = [
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path}",
        f"--print-to-pdf={tmp_path}/a.pdf",
    ]
    subprocess.run(
        ["chromium", *printing, (batch / "out/report.html").as_uri()], check=True, capture_output=True
    )
    pages = subprocess.check_output(["pdftotext", tmp_path / "a.pdf", "-"], text=True).split("\f")
    assert "b_two" in pages[0] and len(pages) > 2
    headings = [len(re.findall(r"Finding \d:", page)) for page in pages]
    assert headings == [page.count("Position, LPS") for page in pages] and sum(headings) == 2


def create_narrow_field_slices():
    distance = np.linalg.norm(
        (CHEST.get_points_lps() - CHEST.get_corners_lps().mean(axis=0))[..., :2], axis=-1
    )
    return create_ct_slices(CHEST.with_array(np.where(distance < 48, CHEST.array, AIR_HU)))


@pytest.mark.parametrize(
    ("series", "warning"),
    [
        (lambda: create_ct_slices(CHEST, SliceThickness=2.5), ""),
        (lambda: create_ct_slices(CHEST, SliceThickness=3), "thicker"),
        (lambda: create_ct_slices(CHEST, SliceThickness=None)[::2], "thicker"),
        (lambda: create_ct_slices(CHEST)[8:], "ends inside the lungs"),
        (create_narrow_field_slices, "field of view"),
    ],
)
def test_worklist_gives_category_0_to_thick_or_truncated_scan(tmp_path, monkeypatch, series, warning):
    monkeypatch.setattr(LungPipeline, "infer", lambda *_: [[]])
    detect(save_series(series(), tmp_path / "ct"), tmp_path, report=True, dicom=True)
    [row] = pd.read_csv(tmp_path / "worklist.csv", na_filter=False).to_dict("records")
    assert row["category"] == (0 if warning else 1) and warning in row["warnings"]
    assert ("not a negative result" in (tmp_path / "report.html").read_text()) == bool(warning)
    report = str(pydicom.dcmread(next(tmp_path.glob("dicom/*_sr.dcm"))))
    assert f"Lung-RADS {row['category']}" in report and ("Not all algorithms" in report) == bool(warning)


def test_worklist_gives_category_0_to_real_scan_without_lung_bases(real_data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(LungPipeline, "infer", lambda *_: [[]])
    detect(next(real_data_dir.glob("ct/luna16/*/*.487745546557477250336016826588.mhd")), tmp_path)
    assert pd.read_csv(tmp_path / "worklist.csv")["category"].tolist() == [0]

"""The lung reports as Chromium prints them."""

import re
import shutil
import subprocess

import pytest

from monai_apps import compare, detect
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_nifti
from tests.helpers.dicom_files import create_ct_slices, save_series

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("pdftotext")), reason="needs Chromium and Poppler"
)

LONG_UID = "1.3.6.1.4.1.14519.5.2.1.6279.6001.17904937363643870505972060319"


def print_pages(directory):
    options = ["--headless", "--no-sandbox", f"--user-data-dir={directory}/profile"]
    command = ["chromium", *options, f"--print-to-pdf={directory}/report.pdf"]
    subprocess.run([*command, (directory / "report.html").as_uri()], check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", directory / "report.pdf", "-"], text=True)
    return [" ".join(page.split()) for page in text.split("\f")[:-1]]


def write_series(directory, index, patient_id):
    volume = create_chest_phantom(99, nodules=12)[0]
    tags = {"PatientID": patient_id, "SeriesDescription": "Chest", "StudyDate": f"202{index}0101"}
    return save_series(create_ct_slices(volume, f"{LONG_UID}{index}", **tags), directory / str(index))


def test_detect_report_names_exactly_one_scan_on_each_page(lung_model, tmp_path):
    for index in range(2):
        write_series(tmp_path / "in", index, f"patient-{index}")
        write_nifti(tmp_path / f"in/site_{index}/ct.nii.gz", create_chest_phantom(index, nodules=0)[0])
    detect(tmp_path / "in", tmp_path / "out", lung_model, report=True, identify=True)
    pages = print_pages(tmp_path / "out")[1:]
    titles = [re.findall(r"Scan \d: (.*?\))", page) for page in pages]
    assert [len(page_titles) for page_titles in titles] == [1] * len(pages)
    distinct_titles = {title for [title] in titles}
    assert len(distinct_titles) == 4 < len(pages)
    assert "patient-0 · 2020-01-01 · Chest (…20603190)" in distinct_titles


def test_compare_report_names_scans_on_each_page_and_labels_doubling_time(lung_model, tmp_path):
    prior, current = (write_series(tmp_path, index, "patient-0") for index in range(2))
    compare(prior, current, tmp_path / "out", lung_model, report=True, identify=True)
    pages = print_pages(tmp_path / "out")
    assert len(pages) > 1 and all("Current: patient-0" in page for page in pages)
    assert "<th>Volume doubling time" in (tmp_path / "out/report.html").read_text()

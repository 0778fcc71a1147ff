import errno
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from monai_apps.io import archives
from monai_apps.io.dicom.files import read_dicom
from monai_apps.io.file_types import FileType, detect_file_type
from monai_apps.io.input_scanner import InputScanner
from monai_apps.io.input_status import InputStatusTable
from tests.helpers.dicom_files import create_image_dataset, save_without_preamble


def create_zip_bytes(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def get_statuses(path):
    statuses = InputStatusTable()
    with InputScanner() as scanner:
        for file, file_type in scanner.find_files(path).items():
            scanner.record_unsupported_file(file, file_type, "Give DICOM.", failing_types={FileType.VOLUME})
        scanner.append_status_rows(statuses)
    assert all(row["message"].startswith(row["input"]) for row in statuses.rows)
    return {Path(row["input"]).relative_to(path).as_posix(): row["status"] for row in statuses.rows}


def test_scanner_reports_every_possible_scan(tmp_path, monkeypatch):
    failed = ["a.tar.gz", "b.7z", "c.mgz", "d.dcm.gz", "damaged.zip"]
    skipped = ["clip.mp4", "what.xyz", ".hidden.nii"]
    for name in [*failed, *skipped, "notes.xml", "labels.csv.gz", ".DS_Store"]:
        (tmp_path / name).write_text("content")
    for name in ("notes.txt", "patient"):
        (tmp_path / name).symlink_to("gone")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "locked").mkdir()
    iterdir = Path.iterdir

    def iterate_unless_locked(directory):  # permissions would not stop root
        if directory.name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", iterate_unless_locked)
    expected = dict.fromkeys([*failed, "patient", "locked"], "failed")
    assert get_statuses(tmp_path) == expected | dict.fromkeys([*skipped, "notes.txt"], "skipped")


def test_scanner_extracts_zips_temporarily_with_display_paths(tmp_path):
    path = tmp_path / "study.zip"
    path.write_bytes(
        create_zip_bytes(
            {"../../a.png": "a", f"{tmp_path}/b.png": "b", "in.zip": create_zip_bytes({"c.png": "c"})}
        )
    )
    with InputScanner() as scanner:
        files = {file.read_text(): file for file in scanner.find_files(path)}
        assert scanner.to_display_path(files["a"]) == str(path / "a.png")
        assert scanner.to_display_path(files["c"]) == str(path / "in.zip/c.png")
    assert list(tmp_path.iterdir()) == [path]
    assert [file.exists() for file in files.values()] == [False] * 3


@pytest.mark.parametrize("limit", ["MAX_ZIP_BYTES", "MAX_ZIP_FILES"])
def test_scanner_rejects_oversized_zip_before_extraction(tmp_path, monkeypatch, limit):
    (tmp_path / "a.zip").write_bytes(create_zip_bytes({"a.png": "a", "b.png": "b"}))
    monkeypatch.setattr(archives, limit, 1)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with InputScanner() as scanner:
        assert scanner.find_files(tmp_path) == {}
    assert "expected at most" in scanner.failed[tmp_path / "a.zip"]


@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("name", ["IM1", "1.2.840.7", "scan.img", "scan.txt"])
def test_read_dicom_accepts_file_without_preamble_under_any_name(tmp_path, name, implicit):
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8)
    save_without_preamble(create_image_dataset(pixels), tmp_path / name, implicit)
    assert detect_file_type(tmp_path / name) is FileType.DICOM
    np.testing.assert_array_equal(read_dicom(tmp_path / name).pixel_array, pixels)


def test_detect_file_type_ignores_voxels_with_dicom_signature(tmp_path):
    np.full(5000, 8, np.int16).tofile(tmp_path / "a.raw")
    assert detect_file_type(tmp_path / "a.raw") is FileType.VOLUME

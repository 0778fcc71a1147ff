import errno

import pytest

from monai_apps.errors import OutputError
from monai_apps.io.files import atomic_write, create_cache_directory, move_to_backup


def test_atomic_write_keeps_existing_file_on_full_disk(tmp_path):
    (tmp_path / "a").write_text("good")
    with pytest.raises(OutputError, match="No space"), atomic_write(tmp_path / "a") as temporary_path:
        temporary_path.write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["good"]


def test_move_to_backup_keeps_every_version(tmp_path):
    for text in ("first", "second"):
        (tmp_path / "a").write_text(text)
        move_to_backup(tmp_path, ["a", "absent"])
    assert sorted(path.read_text() for path in tmp_path.glob("previous/*/a")) == ["first", "second"]


def test_create_cache_directory_restricts_existing_default_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "monai_apps/lung").mkdir(parents=True)
    (tmp_path / "monai_apps").chmod(0o755)
    assert create_cache_directory(None, "lung").parent.stat().st_mode & 0o777 == 0o700

"""Extracts zip archives within size limits."""

import shutil
import zipfile
from pathlib import Path

from monai_apps.errors import InputError, wrap_errors

MAX_ZIP_BYTES = 20 * 10**9
MAX_ZIP_FILES = 200_000


def extract_zip(path: Path, directory: Path) -> None:
    """Extract the archive `path` into the new `directory`.

    Raises:
        InputError: If it is damaged, has duplicate member names, or exceeds the limits or the free space.
    """
    with wrap_errors(path, "cannot be unpacked", "If it is truncated or damaged, copy it again."):
        directory.mkdir(parents=True)
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            _validate_size(path, members, shutil.disk_usage(directory).free)
            # `extract` confines each name to `directory`, and writes no more than the declared size.
            if len({archive.extract(member, directory) for member in members}) < len(members):
                raise InputError(f"{path}: contains duplicate file names. Unpack it, keeping every file.")


def _validate_size(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    size_bytes = sum(member.file_size for member in members)
    if size_bytes > MAX_ZIP_BYTES or len(members) > MAX_ZIP_FILES:
        raise InputError(
            f"{path}: contains {len(members):,} files and {size_bytes / 1e9:,.1f} GB; expected at most "
            f"{MAX_ZIP_FILES:,} files and {MAX_ZIP_BYTES / 1e9:g} GB in a zip. Unpack it first."
        )
    if size_bytes > free_bytes / 2:
        raise InputError(
            f"{path}: contains {size_bytes / 1e9:.1f} GB; expected at most half of the temporary directory's "
            f"{free_bytes / 1e9:.1f} GB of free space. Set TMPDIR to a larger disk, or unpack it first."
        )

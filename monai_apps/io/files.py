"""Atomic writes, backups, hashes and cache directories."""

import hashlib
import json
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from monai_apps.errors import InputError, OutputError

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_RETAINED_NAME_LENGTH = 32  # characters: enough for any extension, and within a file name's 255 bytes
_MAX_STEM_BYTES = 230  # leaves 25 of those bytes for a suffix


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid4().hex[:12]}-{path.name[-_RETAINED_NAME_LENGTH:]}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise OutputError(f"{path}: cannot be written ({cause}). Check the disk.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Write indented JSON atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal hash of a file's content."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def move_to_backup(directory: Path, names: Iterable[str]) -> None:
    """Move those of the relative paths `names` that exist into `directory/previous/TIMESTAMP`.

    In a directory that may contain the user's files, use `OutputDirectory` instead.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if existing_names := [name for name in names if (directory / name).exists()]:
        backup_directory = create_backup_directory(directory)
        for name in existing_names:
            (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(directory / name, backup_directory / name)
        logger.info("Moved earlier results to %s", backup_directory)


def create_backup_directory(directory: Path) -> Path:
    """Create and return a new, timestamped subdirectory of `directory/previous`."""
    (directory / "previous").mkdir(exist_ok=True)
    timestamp = time.strftime("%Y-%m-%d_%H%M%S_")
    backup_directory = Path(tempfile.mkdtemp(prefix=timestamp, dir=directory / "previous"))
    backup_directory.chmod(directory.stat().st_mode)
    return backup_directory


def create_private_directory(directory: Path) -> Path:
    """Create `directory` if needed, remove the group's and others' permissions from it, and return it.

    Raises:
        PermissionError: If another user owns it.
    """
    directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    directory.chmod(stat.S_IMODE(directory.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))
    return directory


def shorten_file_stem(stem: str) -> str:
    """Return `stem`, or if it exceeds 230 bytes, its start followed by a hash of all of it."""
    encoded_stem = os.fsencode(stem)
    if len(encoded_stem) <= _MAX_STEM_BYTES:
        return stem
    suffix = f"-{hashlib.sha256(encoded_stem).hexdigest()[:8]}"
    return encoded_stem[: _MAX_STEM_BYTES - len(suffix)].decode(errors="ignore") + suffix


def list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the files below it in a stable order, except hidden ones."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    files: list[Path] = []
    visited = set()
    for directory, directory_names, file_names in path.walk(follow_symlinks=True):
        if (resolved_directory := directory.resolve()) in visited:
            directory_names.clear()
            continue
        visited.add(resolved_directory)
        directory_names[:] = sorted(
            name for name in directory_names if not name.startswith((".", "__MACOSX"))
        )
        files += [directory / name for name in sorted(file_names) if not name.startswith(".")]
    return files


def create_cache_directory(cache_dir: Path | None, name: str) -> Path:
    """Return the subdirectory `name` of a cache. Caches contain patient images, so a new one is private.

    Args:
        cache_dir: The user's choice, in which an existing subdirectory keeps its permissions, so that a
            group can share it. None selects `$XDG_CACHE_HOME/monai_apps`, which is always private.
        name: The application.
    """
    if cache_dir is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache_dir = create_private_directory(cache_home / "monai_apps")
    (cache_dir / name).mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    return cache_dir / name

"""Writes a run's outputs into a directory that may contain other runs' outputs and the user's files."""

import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self
from uuid import uuid4

from filelock import FileLock, Timeout

from monai_apps.errors import OutputError, Refusal
from monai_apps.io.files import (
    PathLike,
    create_backup_directory,
    create_private_directory,
    hash_file,
    move_to_backup,
)
from monai_apps.io.output_manifest import Manifest, ManifestEntry, read_manifest, write_manifest

logger = logging.getLogger(__name__)

RESUME_DIRECTORY_NAME = "monai-apps-unfinished"

_LOCK_NAME = ".monai-apps.lock"
_STAGING_NAME = "results"
_TEMPORARY_PREFIX = ".partial-"
# Several commands write these names, with unrelated content. Each maps to the file that it moves with.
_SHARED_NAMES = {"inputs.csv": "inputs.csv", "report.html": "report.html", "report_pages": "report.html"}


class OutputDirectory:
    """The output directory of one run. A file that is not in its manifest is never moved or overwritten.

    Outputs are staged, and then replace the same command's earlier outputs, which move to `previous/`:

    ```python
    with OutputDirectory(path, "detect", ["nodules.csv", "masks/"]) as output:
        staging_directory = output.open()  # validates the directory, so call it before any work
        write_csv(staging_directory / "nodules.csv", table)
        output.publish()
    ```

    Leaving the block without `publish` changes nothing. Under `torchrun`, call the methods on rank 0; any
    rank may write into the staging directory. Training updates its files in place instead: see `reserve`.

    Args:
        path: The directory. It need not exist.
        command: The command or run id. Other commands' outputs stay, unless this run writes the same name.
            If that name is `inputs.csv` or `report.html`, this run's file goes into `COMMAND/` instead.
        names: The relative paths that the run writes. A directory with a trailing slash is shared with the
            user, file by file. A directory without one is a single output.
        legacy_markers: For a command that had no manifest in release 0.3.0. If all these paths exist and the
            manifest has no entry of `command`, the existing `names` are taken as that release's outputs.

    Attributes:
        is_published: Whether `publish` has succeeded.
    """

    def __init__(
        self, path: PathLike, command: str, names: Iterable[str], legacy_markers: Sequence[str] = ()
    ) -> None:
        self.path, self.command, self.names = Path(path), command, list(names)
        self.is_published = False
        self._legacy_markers = legacy_markers
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def open(self, resume: bool = False) -> Path:
        """Validate the directory and return an empty staging directory that only this user can read.

        Args:
            resume: Keep the result cache directory after the run, unless another run is using it.

        Raises:
            OutputError: If the directory is not writable, or one of `names` is a file of the user's.
        """
        with self._wrap_write_errors():
            for directory in reversed([self.path, *self.path.parents]):
                if not directory.exists():
                    self._cleanup.callback(_remove_if_empty, directory)
            self.path.mkdir(parents=True, exist_ok=True)
            work_directory = (resume and self._acquire_resume_directory()) or self._create_work_directory()
            self._staging_directory = work_directory / _STAGING_NAME
            self._staging_directory.mkdir()
            self._remove_abandoned_work_directories()
            if any(os.path.lexists(self.path / name) for name in self.names):
                with _create_lock(self.path / _LOCK_NAME):
                    self.validate_names(self.names)
        return self._staging_directory

    def validate(self) -> None:
        """Raise what `open` would raise, and leave nothing behind. Call it before a long computation."""
        with self:
            self.open()

    def validate_names(self, names: Iterable[str]) -> None:
        """Raise `OutputError` if writing these relative paths would overwrite a file of the user's."""
        manifest = self._read_manifest()
        for name in names:
            destination = self._get_destination(name, manifest)
            path = self.path / destination
            if name.endswith("/") and path.is_dir():
                if not os.access(path, os.W_OK | os.X_OK):
                    raise OutputError(f"{path}: is not writable. Choose another output directory.")
            elif os.path.lexists(path) and destination not in manifest:
                raise OutputError(
                    f"{path}: {self.command} would overwrite it, and it is not a recorded output of "
                    "monai-apps. Move it, or choose another output directory."
                )

    def contains_output(self, name: str) -> bool:
        """Return whether the relative path `name` exists and is in the manifest."""
        return name in self._read_manifest() and (self.path / name).exists()

    def get_output_path(self, name: str) -> Path:
        """Return where `publish` puts the staged file `name`."""
        return self.path / self._get_destination(name, self._read_manifest())

    def publish(self) -> None:
        """Move the superseded outputs to `previous/` and the staged ones into the directory.

        Raises:
            OutputError: If that fails. The message names the directory that keeps the staged outputs.
        """
        try:
            with self._wrap_write_errors(), _create_lock(self.path / _LOCK_NAME):
                staged_names = list(self._iterate_staged_names(self._staging_directory))
                self.validate_names(staged_names)
                self._replace_outputs(staged_names)
        except Refusal as error:
            recovery_directory = self.path / time.strftime(f"results_%Y-%m-%d_%H%M%S_{uuid4().hex[:4]}")
            self._staging_directory.rename(recovery_directory)
            raise OutputError(f"{error} This run's results are in {recovery_directory}.") from error
        self.is_published = True

    def reserve(self, resume: bool) -> None:
        """Record `names` in the manifest, for a run that writes them in place. End it with `record_hashes`.

        Args:
            resume: Keep this command's files, and copy to `previous/` each one that does not have its
                recorded hash. Otherwise move them there, as always for another command's.
        """
        with self._wrap_write_errors(), _create_lock(self.path / _LOCK_NAME):
            self.validate_names(self.names)
            manifest = self._read_manifest()
            existing_names = [name for name in self.names if (self.path / name).exists()]
            resumed_names = [
                name for name in existing_names if resume and manifest[name].command in (self.command, None)
            ]
            move_to_backup(self.path, [name for name in existing_names if name not in resumed_names])
            unverified_names = [
                name for name in resumed_names if manifest[name].sha256 != hash_file(self.path / name)
            ]
            if unverified_names:
                backup_directory = create_backup_directory(self.path)
                for name in unverified_names:
                    shutil.copy2(self.path / name, backup_directory / name)
                logger.info("Copied %s to %s", ", ".join(unverified_names), backup_directory)
            write_manifest(self.path, manifest | dict.fromkeys(self.names, ManifestEntry(self.command)))

    def record_hashes(self) -> None:
        """Record the hashes of the reserved files, and release the names that were not written."""
        with self._wrap_write_errors(), _create_lock(self.path / _LOCK_NAME):
            manifest = read_manifest(self.path)
            for name in self.names:
                manifest.pop(name, None)
                if (self.path / name).is_file():
                    manifest[name] = ManifestEntry(self.command, hash_file(self.path / name))
            write_manifest(self.path, manifest)

    @staticmethod
    def get_result_cache_directory(staging_directory: Path) -> Path:
        """Return the directory for per-input results beside `staging_directory`. It is never published."""
        return staging_directory.with_name("inputs")

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"{self.path}: cannot be written ({error.strerror}). Choose another output directory."
            ) from error

    def _read_manifest(self) -> Manifest:
        manifest = read_manifest(self.path)
        has_markers = self._legacy_markers and all(
            (self.path / name).exists() for name in self._legacy_markers
        )
        if has_markers and all(entry.command != self.command for entry in manifest.values()):
            existing_names = [name for name in self.names if (self.path / name).exists()]
            return dict.fromkeys(existing_names, ManifestEntry(self.command)) | manifest
        return manifest

    def _get_destination(self, name: str, manifest: Manifest) -> str:
        shared_name = _SHARED_NAMES.get(name.partition("/")[0], "")
        is_foreign = shared_name in manifest and manifest[shared_name].command not in (self.command, None)
        return f"{self.command}/{name}" if is_foreign and (self.path / shared_name).exists() else name

    def _iterate_staged_names(self, directory: Path) -> Iterator[str]:
        for path in sorted(directory.iterdir()):
            name = path.relative_to(self._staging_directory).as_posix()
            if path.is_file() or name in self.names:
                yield name
            else:
                yield from self._iterate_staged_names(path)

    def _replace_outputs(self, staged_names: list[str]) -> None:
        manifest = self._read_manifest()
        staged_by_destination = {self._get_destination(name, manifest): name for name in staged_names}
        superseded_names = {
            name for name, entry in manifest.items() if entry.command == self.command
        } | staged_by_destination.keys()
        move_to_backup(self.path, sorted(superseded_names))
        for name in superseded_names:
            for parent in Path(name).parents[:-1]:
                _remove_if_empty(self.path / parent)
        # The manifest is written first, so that a kill during the moves leaves no output unrecorded.
        retained = {name: entry for name, entry in manifest.items() if name not in superseded_names}
        write_manifest(
            self.path, retained | dict.fromkeys(staged_by_destination, ManifestEntry(self.command))
        )
        for destination, name in staged_by_destination.items():
            (self.path / destination).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._staging_directory / name, self.path / destination)
            if destination != name and name in _SHARED_NAMES:
                message = "Wrote %s, because %s is an output of %s"
                logger.warning(message, self.path / destination, self.path / name, manifest[name].command)

    def _create_work_directory(self) -> Path:
        work_directory = self.path / f"{_TEMPORARY_PREFIX}{uuid4().hex}"
        _lock_directory(work_directory, self._cleanup)
        self._cleanup.callback(shutil.rmtree, work_directory, ignore_errors=True)
        return create_private_directory(work_directory)

    def _acquire_resume_directory(self) -> Path | None:
        """Return the resume directory, or None if another run is using it or another user owns it."""
        work_directory = self.path / RESUME_DIRECTORY_NAME
        try:
            _lock_directory(work_directory, self._cleanup)
            create_private_directory(work_directory)
        except Timeout, PermissionError:
            return None
        staging_directory = work_directory / _STAGING_NAME
        for directory in (work_directory, self.get_result_cache_directory(staging_directory)):
            self._cleanup.callback(_remove_if_empty, directory)
        self._cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        shutil.rmtree(staging_directory, ignore_errors=True)
        return work_directory

    def _remove_abandoned_work_directories(self) -> None:
        for work_directory in self.path.glob(_TEMPORARY_PREFIX + "[0-9a-f]" * 32):
            with suppress(OSError), ExitStack() as cleanup:  # `Timeout` is an `OSError`
                _lock_directory(work_directory, cleanup)
                shutil.rmtree(work_directory)


def _lock_directory(directory: Path, cleanup: ExitStack) -> None:
    """Lock `directory` until `cleanup` closes or the process ends, or raise `Timeout`."""
    lock_path = Path(f"{directory}.lock")
    lock = _create_lock(lock_path)
    lock.acquire(blocking=False)
    cleanup.callback(_remove_lock_file, lock_path)
    cleanup.callback(lock.release)


def _remove_lock_file(lock_path: Path) -> None:
    with suppress(OSError):  # on Windows, another run may have opened it
        lock_path.unlink()


def _create_lock(lock_path: Path) -> FileLock:
    return FileLock(lock_path, mode=0o666, thread_local=False)  # several users may share the directory


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()

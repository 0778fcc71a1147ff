"""Input discovery. Every file that may contain an image is either returned or reported."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, cast

from monai_apps.errors import InputError, Refusal
from monai_apps.io.archives import extract_zip
from monai_apps.io.file_types import FileType, detect_file_type, get_file_type_from_name
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.output_directory import RESUME_DIRECTORY_NAME
from monai_apps.io.output_manifest import list_output_paths
from monai_apps.io.signals import exit_on_termination_signals

_MAX_ZIP_DEPTH = 2
_IGNORED_PREFIXES = ("__MACOSX", "._", ".partial-", ".DS_Store", ".git", ".monai-apps", RESUME_DIRECTORY_NAME)


def to_source_list(sources: object) -> list[object]:
    """Convert one path or in-memory image, or an iterable of them, to a non-empty list."""
    is_image = hasattr(sources, "GetDirection") or getattr(sources, "ndim", 1) > 1  # iterable too
    is_collection = isinstance(sources, Iterable) and not (is_image or isinstance(sources, str))
    if not (source_list := list(cast(Iterable, sources)) if is_collection else [sources]):
        raise InputError("No input was given. Expected at least one file or directory.")
    return source_list


class InputScanner:
    """Lists the files under some paths, and records a message for each one that is not used.

    ```python
    with InputScanner() as scanner:
        for path, file_type in scanner.find_files(directory).items():
            if file_type is FileType.IMAGE:
                statuses.add_ok_row(scanner.to_display_path(path))
            else:
                scanner.record_unsupported_file(path, file_type, "Expected PNG.", {FileType.VIDEO})
        scanner.append_status_rows(statuses)
    ```

    Zips are extracted into a temporary directory, which is deleted when the block ends. Outputs that a
    directory's manifest lists are ignored, unless `find_files` receives their own path or subdirectory.

    Args:
        unzip: If False, zips are listed like other files, and no `with` block is needed.

    Attributes:
        skipped: A message for each path that is not an input for this command.
        failed: A message for each path that may contain an image, but cannot be read.
    """

    def __init__(self, unzip: bool = True) -> None:
        self.skipped: dict[Path, str] = {}
        self.failed: dict[Path, str] = {}
        self._unzip = unzip
        self._directory_by_zip: dict[Path, Path] = {}
        self._source_by_directory: dict[Path, Path] = {}
        self._temporary_directory: Path | None = None
        self._archive_indices = itertools.count()
        self._display_prefixes: dict[str, str] = {}
        self._output_paths: set[Path] = set()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(exit_on_termination_signals())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def find_files(self, path: Path) -> dict[Path, FileType]:
        """Return the file `path`, or the readable files below it in a stable order, with their types.

        Missing paths, unreadable directories, broken links and damaged zips are recorded in `failed`.
        """
        files: dict[Path, FileType] = {}
        self._output_paths.clear()
        self._visit_path(path, files, visited=set(), zip_depth=0)
        if path in self.skipped:  # an explicit argument must not be skipped
            self.failed[path] = self.skipped.pop(path)
        return files

    def record_unsupported_file(
        self, path: Path, file_type: FileType, fix: str, failing_types: Collection[FileType] = ()
    ) -> None:
        """Record a file that the command does not read as skipped or failed. Documents are ignored.

        Args:
            path: A result of `find_files`.
            file_type: Its type.
            fix: A sentence that names the expected formats.
            failing_types: The types that may contain an input for this command. Archives always fail.
        """
        if file_type in (FileType.ZIP, FileType.ARCHIVE):
            self.failed[path] = f"{path}: is {file_type}, and may contain a scan. Unpack it."
        elif file_type is not FileType.DOCUMENT:
            messages = self.failed if file_type in failing_types else self.skipped
            messages[path] = f"{path}: is {file_type}, in an unsupported format. {fix}"

    def to_display_path(self, text: object) -> str:
        """Replace each extraction directory in a path or message by its zip, as in `study.zip/ct/1.dcm`."""
        if self._temporary_directory is None:
            return str(text)
        separator = re.escape(os.sep)
        pattern = rf"{re.escape(str(self._temporary_directory))}{separator}(\d+){separator}?"
        return re.sub(pattern, lambda match: self._display_prefixes[match[1]], str(text))

    def get_source_file(self, path: Path) -> Path:
        """Return the outermost zip from which `path` was extracted, or else `path`."""
        sources = self._source_by_directory
        return (
            next((sources[parent] for parent in path.parents if parent in sources), path) if sources else path
        )

    def append_status_rows(self, statuses: InputStatusTable) -> None:
        """Add a row to `statuses` for each skipped or failed path."""
        for status, messages in (("skipped", self.skipped), ("failed", self.failed)):
            for path, message in messages.items():
                statuses.add_row(self.to_display_path(path), status, self.to_display_path(message))

    def _visit_path(
        self, path: Path, files: dict[Path, FileType], visited: set[Path], zip_depth: int
    ) -> None:
        try:
            if path.is_dir():
                if (resolved_path := path.resolve()) not in visited:
                    visited.add(resolved_path)
                    with suppress(Refusal):  # without a valid manifest, every file is an input
                        self._output_paths |= list_output_paths(path)
                    for entry in self._list_entries(path):
                        self._visit_path(entry, files, visited, zip_depth)
            elif path.is_symlink() and not path.exists():
                self._record_unreadable_path(path, "is a broken link. Restore its target, or delete it.")
            elif not path.exists():
                self._record_unreadable_path(path, "no such file or directory. Check the path.")
            elif not path.is_file():
                self.skipped[path] = f"{path}: is not a regular file. Save its content to one."
            else:
                file_type = detect_file_type(path)
                if file_type is FileType.ZIP and self._unzip and zip_depth < _MAX_ZIP_DEPTH:
                    previous_counts = len(files), len(self.failed)
                    self._visit_path(self._extract_archive(path), files, visited, zip_depth + 1)
                    if previous_counts == (len(files), len(self.failed)):
                        self.skipped[path] = f"{path}: contains no file. Create the zip again."
                else:
                    files[path] = file_type
        except OSError as error:
            self._record_unreadable_path(path, f"cannot be read ({error.strerror}). Check its permissions.")
        except Refusal as error:
            self.failed[path] = str(error)

    def _list_entries(self, directory: Path) -> list[Path]:
        """Return the files and then the subdirectories, and record hidden ones as skipped."""
        entries = []
        for entry in sorted(directory.iterdir(), key=lambda path: (path.is_dir(), path.name)):
            if entry.name.startswith(_IGNORED_PREFIXES) or entry in self._output_paths:
                continue
            if not entry.name.startswith("."):
                entries.append(entry)
            elif get_file_type_from_name(entry) is not FileType.DOCUMENT:
                self.skipped[entry] = f"{entry}: is hidden. To read it, pass its path as an input."
        return entries

    def _record_unreadable_path(self, path: Path, problem: str) -> None:
        is_document = get_file_type_from_name(path) is FileType.DOCUMENT and not path.is_dir()
        (self.skipped if is_document else self.failed)[path] = f"{path}: {problem}"

    def _extract_archive(self, path: Path) -> Path:
        """Extract a zip into `TEMPORARY_DIRECTORY/INDEX/NAME.zip/`, once, and return that directory."""
        if path in self._directory_by_zip:
            return self._directory_by_zip[path]
        if self._temporary_directory is None:
            temporary_directory = tempfile.TemporaryDirectory(prefix="monai-apps-")
            self._temporary_directory = Path(self._cleanup.enter_context(temporary_directory))
        index = str(next(self._archive_indices))
        self._display_prefixes[index] = self.to_display_path(path).removesuffix(path.name)
        directory = self._temporary_directory / index / path.name
        with ExitStack() as rollback:
            rollback.callback(shutil.rmtree, directory.parent, ignore_errors=True)
            extract_zip(path, directory)
            rollback.pop_all()
        self._directory_by_zip[path] = directory
        self._source_by_directory[directory] = self.get_source_file(path)
        return directory

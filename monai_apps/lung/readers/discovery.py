"""Discovery of the CT scans under input paths, with a status for every other file."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_apps.errors import InputError, Refusal
from monai_apps.io.file_types import FileType
from monai_apps.io.input_scanner import InputScanner
from monai_apps.lung.readers import dicom, formats
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.readers.series import MIN_SLICES
from monai_apps.runtime.progress import track_progress

_FORMATS = "Expected DICOM, NIfTI, MetaImage or NRRD of a chest CT."
_PREAMBLE_BYTES = 132


@dataclass
class ScanSearchResult:
    """The scans that were found, and a message for each skipped or failed path."""

    scans: list[Scan] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    failed: dict[Path, str] = field(default_factory=dict)


def find_scans(paths: Iterable[Path]) -> ScanSearchResult:
    """Find the scans of a dataset under `paths`. Zip archives are reported as failed, not extracted.

    Scans with the same name have their paths as ids.
    """
    scanner = InputScanner(unzip=False)
    scans = _deduplicate_ids(_search_paths(paths, scanner), lambda scan: scan.path.as_posix())
    return ScanSearchResult(scans, scanner.skipped, scanner.failed)


def gather_scans(sources: Iterable[object], scanner: InputScanner) -> list[Scan]:
    """Return the scans of a batch. Their ids contain no directory names.

    Args:
        sources: Files and directories to search, and in-memory images, whose ids are `image_1` and so on.
        scanner: Records skipped and failed files, and keeps extracted archives until it is closed.
    """
    paths, images = [], []
    for number, source in enumerate(sources, start=1):
        if isinstance(source, str | os.PathLike):
            paths.append(Path(source))
        else:
            images.append(Scan(f"image_{number}", Path(f"image_{number}"), image=source))

    def append_path_hash(scan: Scan) -> str:
        display_path = os.fsencode(scanner.to_display_path(scan.slices[0].path if scan.slices else scan.path))
        return f"{scan.uid}-{hashlib.sha256(display_path).hexdigest()[:8]}"

    return _deduplicate_ids(_search_paths(paths, scanner) + images, append_path_hash)


def find_single_scan(source: object, scanner: InputScanner) -> Scan:
    """Return the only scan in `source`, a path or in-memory image, or raise `InputError`."""
    scans = gather_scans([source], scanner)
    if len(scans) != 1:
        count_message = f"{source}: contains {len(scans)} CT scans. Expected the file or directory of one."
        raise InputError(
            scanner.to_display_path(
                count_message if scans else next(iter(scanner.failed.values()), count_message)
            )
        )
    return scans[0]


def _deduplicate_ids(scans: list[Scan], rename: Callable[[Scan], str]) -> list[Scan]:
    """Rename the scans whose output files would collide, also on a case-insensitive file system."""
    counts = Counter(scan.file_name.casefold() for scan in scans)
    return [
        replace(scan, uid=rename(scan)) if counts[scan.file_name.casefold()] > 1 else scan for scan in scans
    ]


def _search_paths(paths: Iterable[Path], scanner: InputScanner) -> list[Scan]:
    files: dict[Path, FileType] = {}
    files_by_input: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(paths):
        failure_count = len(scanner.failed)
        files |= (listed := scanner.find_files(path))
        if len(scanner.failed) == failure_count:
            files_by_input[path] = list(listed)
    headers, damaged = _read_headers(files)
    scanner.failed |= damaged
    volumes = _create_volume_scans(file for file, kind in files.items() if kind is FileType.VOLUME)
    used = {file for scan in volumes for file in scan.files}
    for file, kind in files.items():
        if not (file in used or file in headers or file in damaged):
            scanner.record_unsupported_file(file, kind, _FORMATS, failing_types={FileType.VOLUME})
    used |= {file for file, header in headers.items() if header.slices} | scanner.failed.keys()
    scans = volumes + _group_series(headers, {file.parent for file in damaged}, scanner)
    for path, input_files in files_by_input.items():
        if used.isdisjoint(input_files):
            kinds = sorted({headers[file].kind for file in input_files if file in headers})
            content = f"no CT series, only DICOM that is {' or '.join(kinds)}" if kinds else "no CT scan"
            scanner.skipped.pop(path, None)
            scanner.failed[path] = f"{path}: contains {content}. {_FORMATS}"
    return scans


def _create_volume_scans(files: Iterable[Path]) -> list[Scan]:
    """Return a scan for each file in a supported format. An `.img` file resolves to its header."""
    headers = (
        file if formats.get_volume_name(file) else formats.find_paired_file(file) or file for file in files
    )
    return [Scan(name, file) for file in dict.fromkeys(headers) if (name := formats.get_volume_name(file))]


def _read_headers(files: dict[Path, FileType]) -> tuple[dict[Path, dicom.FileHeader], dict[Path, str]]:
    """Return the header of each DICOM file, and an error message for each damaged one."""
    headers, damaged = {}, {}
    listed = [file for file, kind in files.items() if kind is FileType.DICOM]
    for file in track_progress(listed, "Reading headers", len(listed)):
        try:
            headers[file] = dicom.read_header(file)
        except Refusal as error:
            damaged[file] = str(error)
    # A file that is truncated before the DICOM prefix can only be recognized by its name.
    patterns = {_get_name_pattern(file) for file, header in headers.items() if header.slices}
    for file in (file for file, kind in files.items() if kind is FileType.UNKNOWN):
        if _get_name_pattern(file) in patterns and file.stat().st_size < _PREAMBLE_BYTES:
            damaged[file] = f"{file}: is named like the slices beside it, but is empty. {dicom.COPY_AGAIN}"
    return headers, damaged


def _get_name_pattern(file: Path) -> Path:
    return file.with_name(re.sub(r"\d+", "#", file.name))


def _group_series(
    headers: dict[Path, dicom.FileHeader], damaged_directories: set[Path], scanner: InputScanner
) -> list[Scan]:
    groups = defaultdict(list)
    for file, header in headers.items():
        groups[header.series or str(file), header.patient, header.kind].append(file)
    scans = []
    for (uid, patient, kind), files in groups.items():
        first = files[0]
        if kind != "CT":
            subject = f"series {uid} " if headers[first].series else ""
            scanner.skipped[first] = f"{first}: {subject}is {kind}, not a CT volume."
        elif directories := damaged_directories.intersection(file.parent for file in files):
            _record_failure(
                scanner,
                min(directories),
                first,
                f"a damaged file here may belong to series {uid}. Copy it again.",
            )
        else:
            slices = tuple(item for file in files for item in headers[file].slices)
            scans.append(Scan(uid, first.parent, patient, slices))
    return _reject_split_series(scans, scanner)


def _reject_split_series(scans: list[Scan], scanner: InputScanner) -> list[Scan]:
    """Remove each stack whose slices all have different series UIDs, and record one failure for it."""
    single_slice_scans = [scan for scan in scans if len(scan.slices) == 1]
    counts_by_directory = Counter(scan.path for scan in single_slice_scans)
    stacks = defaultdict(list)
    for scan in single_slice_scans:
        # An archive that sorts by series has put each slice into its own directory.
        stacks[scan.path if counts_by_directory[scan.path] > 1 else scan.path.parent, scan.patient].append(
            scan
        )
    rejected = set()
    for (directory, _), stack in stacks.items():
        if len({scan.slices[0].position for scan in stack}) >= MIN_SLICES:
            problem = (
                f"each of {len(stack)} slices has its own SeriesInstanceUID, as a faulty anonymizer leaves "
                "them. Export the series again with one UID for all its slices."
            )
            _record_failure(scanner, directory, stack[0].slices[0].path, problem)
            rejected.update(stack)
    return [scan for scan in scans if scan not in rejected]


def _record_failure(scanner: InputScanner, directory: Path, file: Path, problem: str) -> None:
    """Record a failed series under its directory, or under `file` if that key is in use."""
    scanner.failed[file if directory in scanner.failed else directory] = f"{directory}: {problem}"

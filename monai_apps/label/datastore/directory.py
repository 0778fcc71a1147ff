"""The study source for a directory."""

import json
import logging
import weakref
from contextlib import ExitStack, suppress
from itertools import chain, count, groupby
from operator import attrgetter
from pathlib import Path
from threading import Lock

from filelock import FileLock

from monai_apps.breast.datasets.directories import pair_with_masks
from monai_apps.breast.readers.images import EXPORT_HINT, is_image
from monai_apps.errors import InputError, Refusal, isolate_input_errors, wrap_errors
from monai_apps.io.dicom.files import read_dicom
from monai_apps.io.file_types import FileType, detect_file_type, get_file_type_from_name
from monai_apps.io.files import list_files, shorten_file_stem, write_json
from monai_apps.io.input_scanner import InputScanner
from monai_apps.label.datastore.entry import DETAIL_TAGS, StudyEntry, compute_signature
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.modalities.ct import CtStudy
from monai_apps.label.modalities.study import Study
from monai_apps.label.modalities.ultrasound import UltrasoundStudy
from monai_apps.lung.readers.discovery import find_scans

logger = logging.getLogger(__name__)

_CT_FILE_TYPES = (FileType.DICOM, FileType.VOLUME, FileType.UNKNOWN)


class DirectorySource:
    """The studies in a directory and its zips. An id, once assigned, is never assigned to another source.

    Args:
        root: The directory.
        label_directory: Excluded from the search. `study_ids.json` in it maps each source to its id.

    Attributes:
        entries: The studies by id, as of the last `refresh`.
        problems: A message for each file that could not be listed.
    """

    def __init__(self, root: Path, label_directory: Path) -> None:
        self.root, self._label_directory = root, label_directory
        self.entries: dict[str, StudyEntry] = {}
        self.problems: list[str] = []
        self._id_path = label_directory / "study_ids.json"
        self._file_statuses: dict[Path, tuple[int, ...]] = {}
        self._lock = Lock()

    def refresh(self) -> None:
        """Search the directory again if the status of any file has changed."""
        with self._lock:
            statuses = {
                path: _get_file_status(path)
                for path in list_files(self.root)
                if not path.is_relative_to(self._label_directory)
                and get_file_type_from_name(path) is not FileType.DOCUMENT
            }
            if statuses != self._file_statuses:
                self._search_directory()
                self._file_statuses = statuses

    def read_assigned_ids(self) -> dict[str, str]:
        """Return the id of every source that has ever been listed, by series UID or relative path."""
        with wrap_errors(self._id_path, "is not valid JSON", "Restore it from a backup."):
            return json.loads(self._id_path.read_bytes()) if self._id_path.exists() else {}

    def _search_directory(self) -> None:
        # Earlier searches' extracted zips are deleted only when no request refers to their studies.
        lease, inputs = ExitStack(), InputScanner()
        weakref.finalize(lease, inputs.__exit__, None, None, None)
        files = inputs.find_files(self.root)
        files = {path: kind for path, kind in files.items() if not path.is_relative_to(self._label_directory)}
        with FileLock(self._label_directory / ".study_ids.lock"):
            ids, entries = self.read_assigned_ids(), {}
            used_ids, id_count = set(ids.values()), len(ids)
            for path, uid, study in _find_studies(files, inputs, lease):
                relative_path = Path(inputs.to_display_path(path)).relative_to(self.root)
                source = f"series {uid}"
                if not uid or ids.get(source) in entries:
                    source = f"{relative_path.as_posix()} {uid}".rstrip()
                if source not in ids:
                    ids[source] = _create_id(relative_path, uid, used_ids)
                    used_ids.add(ids[source])
                entries[ids[source]] = _create_entry(study)
            if len(ids) > id_count:
                write_json(self._id_path, ids)
        self.entries = entries
        self.problems = [
            decode_surrogates(inputs.to_display_path(message)) for message in inputs.failed.values()
        ]
        for problem in self.problems:
            logger.warning("Not listed: %s", problem)


def load_single_study(path: Path) -> Study:
    """Return the study at `path`, or raise `InputError` unless there is exactly one."""
    inputs = InputScanner(unzip=False)
    results = _find_studies(inputs.find_files(path), inputs, lease=None)
    if not results and inputs.failed:
        raise InputError(next(iter(inputs.failed.values())))
    if len(results) != 1:
        raise InputError(f"{path.name}: contains {len(results)} scans or images. Expected one.")
    return results[0][2]


def _find_studies(
    files: dict[Path, FileType], inputs: InputScanner, lease: object
) -> list[tuple[Path, str, Study]]:
    """Return each study with its path and, for a DICOM CT series, its UID. Errors go to `inputs.failed`."""

    def get_signature(paths: list[Path]) -> str:
        origins = dict.fromkeys(map(inputs.get_source_file, paths))
        return compute_signature(
            [inputs.to_display_path(paths[0]), len(paths), *map(_get_file_status, origins)]
        )

    records = pair_with_masks([path for path, kind in files.items() if is_image(path, kind)])
    patient_ids = {record.path: _read_ultrasound_patient_id(record.path, inputs) for record in records}
    search = find_scans(
        path for path, kind in files.items() if kind in _CT_FILE_TYPES and patient_ids.get(path) is None
    )
    inputs.failed |= search.failed
    results: list[tuple[Path, str, Study]] = []
    for scan in search.scans:
        try:
            with isolate_input_errors(scan.path):
                study = CtStudy(scan.files, scan.patient, get_signature(scan.files), lease, scan)
            results.append((scan.path, scan.file_name if scan.slices else "", study))
        except Refusal as error:
            inputs.failed[scan.path] = str(error)
    for path, group in groupby(records, attrgetter("path")):
        if (patient_id := patient_ids[path]) is not None:
            image = UltrasoundStudy([path], patient_id, get_signature([path]), lease, tuple(group))
            results.append((path, "", image))
    for path, kind in files.items():
        if kind not in _CT_FILE_TYPES and not is_image(path, kind):
            inputs.record_unsupported_file(
                path, kind, EXPORT_HINT, failing_types={FileType.VIDEO, FileType.IMAGE}
            )
    return results


def _create_id(relative_path: Path, uid: str, used_ids: set[str]) -> str:
    """Return the first unused of: the UID or the path without extension, the path, and numbered paths."""
    name = decode_surrogates("__".join(relative_path.parts))
    stem = name.removesuffix(".gz").rpartition(".")[0] if relative_path.suffix else name
    for candidate in chain([uid or stem, name], (f"{name}_{number}" for number in count(2))):
        if (study_id := shorten_file_stem(candidate)) and study_id not in used_ids:
            break
    return study_id


def _get_file_status(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def _read_ultrasound_patient_id(path: Path, inputs: InputScanner) -> str | None:
    """Return the patient id (possibly empty), or None if `path` is DICOM but not an ultrasound image."""
    try:
        with wrap_errors(path, "damaged DICOM file", "Copy it again."):
            if detect_file_type(path) is not FileType.DICOM:
                return ""
            data = read_dicom(path, specific_tags=["Modality", "PatientID", "Rows"], stop_before_pixels=True)
            if data.get("Modality") == "US" and "Rows" in data:
                return str(data.get("PatientID") or "")
    except Refusal as error:
        inputs.failed[path] = str(error)
    return None


def _create_entry(study: Study) -> StudyEntry:
    path, details = study.files[0], {}
    with (
        suppress(Refusal),
        isolate_input_errors(path),
    ):  # the pixels may be readable although these tags are not
        if detect_file_type(path) is FileType.DICOM:
            data = read_dicom(path, specific_tags=DETAIL_TAGS, stop_before_pixels=True)
            details = {name: str(data.get(name)) for name in DETAIL_TAGS if data.get(name)}
    return StudyEntry(study.kind, study.signature, lambda: study, details, study.slice_count)

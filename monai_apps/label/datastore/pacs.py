"""The study source for a PACS."""

import json
import re
import tempfile
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from pathlib import Path
from threading import Lock

from monai_apps.errors import InputError, Refusal, collect_warnings, get_messages, wrap_errors
from monai_apps.io.dicom.files import get_numeric_value, read_dicom
from monai_apps.io.files import create_private_directory, write_json
from monai_apps.label.background import run_in_background
from monai_apps.label.datastore.dicomweb import DicomWebClient, PacsError, wrap_pacs_errors
from monai_apps.label.datastore.directory import load_single_study
from monai_apps.label.datastore.entry import DETAIL_TAGS, StudyEntry, compute_signature
from monai_apps.label.modalities.study import Study
from monai_apps.lung.readers.series import MIN_SLICES

_SEARCH_TIMEOUT_SECONDS = 0.4
_COOLDOWN_FACTOR = 5  # times the duration of a search that exceeded the timeout
_SCOUT_DESCRIPTION = re.compile(
    r"scout|topogram|locali[sz]er|surview|scanogram|dose (report|info|record)|patient protocol", re.IGNORECASE
)


class PacsSource:
    """CT series and ultrasound images, latest first. A series is downloaded on demand, and again if changed.

    The id is the series UID, with `_2`, `_3`, ... appended for further images of an ultrasound series.

    Args:
        url: The DICOMweb URL.
        output_directory: Contains the download cache `.series`, and `labels/image_numbers.json`.

    Attributes:
        entries: The studies by id, as of the last successful search.
        problems: Why the last search failed or is incomplete.
    """

    def __init__(self, url: str, output_directory: Path) -> None:
        self.client = DicomWebClient(url)
        self.entries: dict[str, StudyEntry] = {}
        self.problems: list[str] = []
        self._cache_directory = output_directory / ".series"
        self._numbering_path = output_directory / "labels" / "image_numbers.json"
        self._search: Future[None] | None = None
        self._cooldown_end = 0.0
        self._lock = Lock()
        self._series_locks: defaultdict[str, Lock] = defaultdict(Lock)

    def refresh(self, blocking: bool = False) -> None:
        """Search again. Unless `blocking`, a slow search continues in the background and has a cooldown."""
        if blocking and self._search:
            wait([self._search])  # it may have started before the requested series arrived
        with self._lock:
            is_due = blocking or time.monotonic() >= self._cooldown_end
            if is_new := self._search is None or (self._search.done() and is_due):
                self._search = run_in_background(self._search_all)
            search = self._search
        assert search is not None
        if wait([search], None if blocking else is_new * _SEARCH_TIMEOUT_SECONDS).done:
            search.result()

    def refresh_entry(self, study_id: str) -> StudyEntry:
        """Query one series and return its current entry, or raise `PacsError` if the PACS lacks it."""
        uid = study_id.partition("_")[0]
        for series in self.client.search_series(SeriesInstanceUID=uid, Modality=self.entries[study_id].kind):
            if series.get("SeriesInstanceUID") == uid:
                entries = self._create_entries(series, self._read_numbering())
                self.entries = self.entries | entries
                if study_id in entries:
                    return entries[study_id]
        raise PacsError(f"The PACS no longer lists {study_id}.")

    def _search_all(self) -> None:
        start_time = time.monotonic()
        try:
            with collect_warnings() as warnings:
                results = list(filter(_is_study, self.client.search_series()))
        except PacsError as error:
            self.problems = [str(error)]
            raise
        numbering = self._read_numbering()
        entries: dict[str, StudyEntry] = {}
        results.sort(key=lambda series: (series.get("StudyDate", ""), series["SeriesInstanceUID"]))
        for series in reversed(results):
            entries |= self._create_entries(series, numbering)
        self.entries, self.problems = entries, get_messages(warnings)
        if (duration := time.monotonic() - start_time) > _SEARCH_TIMEOUT_SECONDS:
            self._cooldown_end = time.monotonic() + _COOLDOWN_FACTOR * duration

    def _create_entries(self, series: dict[str, str], numbering: dict[str, list]) -> dict[str, StudyEntry]:
        uid, kind, signature = series["SeriesInstanceUID"], series["Modality"], compute_signature(series)
        instance_count = int(series.get("NumberOfSeriesRelatedInstances", 0))
        details = {name: series[name] for name in DETAIL_TAGS if name in series}
        fetch_study = partial(self._fetch_study, series, self._cache_directory / f"{uid}_{signature}")
        if kind == "CT":  # one instance may contain all slices
            slice_count = instance_count if instance_count > 1 else 0
            return {uid: StudyEntry(kind, signature, fetch_study, details, slice_count, is_remote=True)}
        image_count = max(1, instance_count, len(numbering.get(uid, ())))
        return {
            f"{uid}_{number}" if number > 1 else uid: StudyEntry(
                kind,
                signature,
                partial(fetch_study, number),
                details | ({"image": f"{number} of {image_count}"} if image_count > 1 else {}),
                is_remote=True,
            )
            for number in range(1, image_count + 1)
        }

    def _fetch_study(self, series: dict[str, str], directory: Path, image_number: int | None = None) -> Study:
        with self._series_locks[uid := series["SeriesInstanceUID"]]:
            if not directory.is_dir():
                self._download_series(series, directory)
            try:
                return self._load_study(uid, directory, image_number, directory.stat().st_mtime_ns)
            except Refusal as error:  # the cache path means nothing to the user
                path_pattern = re.escape(str(directory)) + r"(.\d+\.dcm)?"
                raise InputError(re.sub(path_pattern, "The series", str(error))) from None

    def _download_series(self, series: dict[str, str], directory: Path) -> None:
        uid = series["SeriesInstanceUID"]
        expected_count = max(1, int(series.get("NumberOfSeriesRelatedInstances", 0)))
        create_private_directory(self._cache_directory)
        with (
            tempfile.TemporaryDirectory(dir=self._cache_directory) as temporary_directory,
            wrap_pacs_errors(uid, "the download failed", "Try again."),
        ):
            (partial_directory := Path(temporary_directory, "series")).mkdir()
            count = 0
            for count, instance in enumerate(self.client.retrieve_series(series["StudyInstanceUID"], uid), 1):
                instance.save_as(partial_directory / f"{count}.dcm")
            if count < expected_count:
                raise ValueError(f"received {count} of {expected_count} instances")
            partial_directory.rename(directory)

    @lru_cache(256)  # noqa: B019 (one instance exists, for the lifetime of the process)
    def _load_study(self, uid: str, directory: Path, image_number: int | None, mtime_ns: int) -> Study:
        if image_number is None:
            return load_single_study(directory)
        headers = {path: read_dicom(path, stop_before_pixels=True) for path in directory.iterdir()}
        instances = sorted(
            (get_numeric_value(data, "InstanceNumber"), data.SOPInstanceUID, path)
            for path, data in headers.items()
        )
        paths = {str(instance_uid): path for _, instance_uid, path in instances}
        with self._lock:  # numbers are part of the id, so they must not change as the series grows
            numbering = self._read_numbering()
            instance_uids = list(dict.fromkeys([*numbering.get(uid, ()), *paths]))
            if instance_uids != numbering.get(uid):
                write_json(self._numbering_path, numbering | {uid: instance_uids})
        if image_number > len(instance_uids) or instance_uids[image_number - 1] not in paths:
            raise InputError(f"{uid}: image {image_number} is no longer in the PACS.")
        return load_single_study(paths[instance_uids[image_number - 1]])

    def _read_numbering(self) -> dict[str, list[str]]:
        with wrap_errors(path := self._numbering_path, "is not valid JSON", "Restore it from a backup."):
            return json.loads(path.read_bytes()) if path.exists() else {}


def _is_study(series: dict[str, str]) -> bool:
    """Return false for invalid UIDs, other modalities, and CT series that are recognizably scouts."""
    uids = (series.get("StudyInstanceUID", ""), series.get("SeriesInstanceUID", ""))
    is_short = int(series.get("NumberOfSeriesRelatedInstances", MIN_SLICES)) < MIN_SLICES
    is_scout = is_short and _SCOUT_DESCRIPTION.search(series.get("SeriesDescription", ""))
    is_supported = series.get("Modality") == "US" or (series.get("Modality") == "CT" and not is_scout)
    return is_supported and all(re.fullmatch(r"\d[\d.]*", uid) for uid in uids)

"""The read side of the datastore: all study sources, and the labels that are valid for their images."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

from monai_apps.errors import InputError, Refusal, collect_warnings, isolate_input_errors
from monai_apps.io.files import atomic_write, create_private_directory
from monai_apps.label.datastore.bindings import BindingValidator
from monai_apps.label.datastore.dicomweb import PacsError
from monai_apps.label.datastore.directory import DirectorySource
from monai_apps.label.datastore.entry import StudyEntry
from monai_apps.label.datastore.label_store import FINAL_TAG, LabelStore, StoredLabel
from monai_apps.label.datastore.pacs import PacsSource
from monai_apps.label.datastore.uploads import UploadRegistry
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.modalities.study import Study
from monai_apps.lung.readers.formats import write_itk


class StudyIndex:
    """The studies of a directory, or of a PACS and its uploads.

    Args:
        source: The directory, or the DICOMweb URL.
        output_directory: For labels, uploads and caches.
        is_pacs: Whether `source` is a URL.
    """

    def __init__(self, source: str, output_directory: Path, is_pacs: bool) -> None:
        self.output_directory, self.store = output_directory, LabelStore(output_directory)
        self.pacs = PacsSource(source, output_directory) if is_pacs else None
        root = output_directory / "uploads" if is_pacs else Path(source)
        root.mkdir(exist_ok=True)
        self.directory = DirectorySource(root, self.store.directory)
        self.uploads = UploadRegistry(self.directory, self.store)
        self._validator = BindingValidator(self.store)
        self._read_errors: dict[tuple[str, str], str] = {}
        self._cache_locks: defaultdict[str, Lock] = defaultdict(Lock)
        self.refresh(blocking=True)
        self.get_labels()  # binds unbound labels before any image can change

    @property
    def entries(self) -> dict[str, StudyEntry]:
        """The studies by id, as of the last `refresh`."""
        return self.pacs.entries | self.directory.entries if self.pacs else self.directory.entries

    def refresh(self, blocking: bool = False) -> None:
        """Reload the labels and list the studies again. For `blocking`, see `PacsSource.refresh`."""
        self.store.reload()
        self.directory.refresh()
        if self.pacs:
            self.pacs.refresh(blocking)

    def resolve_id(self, name: str, client_id: str | None = None, search_pacs: bool = True) -> str:
        """Return the id that `name` refers to: the client's own upload, else that id, else any upload.

        Args:
            name: A study id, or the name of an upload.
            client_id: The sender of the request.
            search_pacs: Whether to search the PACS for changes even if it already lists `name`.
        """
        self.directory.refresh()
        upload_ids = self.uploads.find_ids(name)
        if self.pacs and name in self.pacs.entries and search_pacs:
            with suppress(PacsError):  # a downloaded series can still be read and labeled
                self.pacs.refresh()
        elif self.pacs and not upload_ids and name not in self.entries:
            self.pacs.refresh(blocking=True)
        own_ids, entries = [] if client_id is None else self.uploads.find_ids(name, client_id), self.entries
        for study_id in (*own_ids, name, *upload_ids):
            if study_id in entries:
                return study_id
        raise InputError(f"There is no CT series or ultrasound image with the id {name!r}.")

    def get_entry(self, study_id: str) -> StudyEntry:
        """Return a study's entry, or raise `InputError` if it is not listed."""
        if (entry := self.entries.get(study_id)) is None:
            raise InputError(f"{study_id}: is no longer listed. Choose another study.")
        return entry

    def fetch_study(self, study_id: str) -> Study:
        """Return a study, downloading it if necessary."""
        return self.get_entry(study_id).fetch_study()

    @contextmanager
    def open_study(self, study_id: str) -> Iterator[Study]:
        """Yield a study, and record for `get_read_error` whether the block could use it."""
        key = study_id, self.get_entry(study_id).signature
        try:
            with isolate_input_errors(study_id):
                yield self.fetch_study(study_id)
        except Refusal as error:
            if not isinstance(error, PacsError):
                self._read_errors[key] = decode_surrogates(str(error))
            raise
        self._read_errors.pop(key, None)

    def get_read_error(self, study_id: str, entry: StudyEntry) -> str:
        """Return why the study could not be read when last opened, or an empty string."""
        return self._read_errors.get((study_id, entry.signature), "")

    def get_labels(self, tag: str = FINAL_TAG) -> dict[str, StoredLabel]:
        """Return the labels under `tag` that were made for their study's current image, by id."""
        return self._validator.get_valid_labels(self.entries, tag)

    def get_label(self, study_id: str, tag: str = FINAL_TAG) -> StoredLabel | None:
        """Return a study's label under `tag`, if it was made for the current image."""
        entries = {study_id: entry} if (entry := self.entries.get(study_id)) else {}
        return self._validator.get_valid_labels(entries, tag, verify_remote=True).get(study_id)

    def list_problems(self) -> list[str]:
        """Return a message for each unlisted file, incomplete search, and label of a changed image."""
        labels = self.get_labels()
        outdated = [
            f"{study_id}: the image differs from the labeled one, so {label.path.name} is not used."
            for study_id in self.entries
            if study_id not in labels and (label := self.store.get_label(study_id, FINAL_TAG))
        ]
        return [*(self.pacs.problems if self.pacs else ()), *self.directory.problems, *outdated]

    def get_cached_nrrd(self, study_id: str) -> Path:
        """Return the study as NRRD, converted by the bundle's reader so that masks fit what viewers show."""
        with self._cache_locks[study_id], self.open_study(study_id) as study, collect_warnings():
            directory = self.output_directory / ".viewer" / f"{study_id}.cache"
            if not (path := directory / study.signature / f"{study_id}.nrrd").exists():
                shutil.rmtree(directory, ignore_errors=True)
                create_private_directory(directory.parent)
                with atomic_write(path) as temporary_path:
                    write_itk(temporary_path, study.get_volume())
        return path

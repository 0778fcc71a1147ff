"""The label store: files in `labels/TAG/`, and their index in `.labels.json`, in MONAI Label's format."""

import glob
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from typing import Any

from filelock import FileLock

from monai_apps.errors import InputError, wrap_errors
from monai_apps.io.files import atomic_write, create_backup_directory, write_json
from monai_apps.label.modalities.annotations import REVIEW_SUFFIX

FINAL_TAG = "final"
SKIPPED_TAG = "skipped"

_LABEL_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".json")
_EMPTY_INDEX = {"name": "", "description": "", "images_dir": ".viewer", "labels_dir": "labels"}


@dataclass(frozen=True)
class StoredLabel:
    """A label file, and its entry in the index."""

    path: Path
    info: dict[str, Any]

    @property
    def version(self) -> str:
        """A token that changes whenever the label is replaced."""
        return str(self.path.stat().st_mtime_ns)


class LabelStore:
    """Stores labels atomically, for any number of threads and processes.

    A label consists of up to two files and an index entry. They are staged in `.labels.pending/`, and writing
    `transaction.json` there commits them. `lock` completes a transaction that a killed process has left.

    Attributes:
        index: The content of `.labels.json` as of the last `lock`. It is replaced, never modified.
    """

    def __init__(self, output_directory: Path) -> None:
        self.directory = output_directory / "labels"
        self.index: dict[str, Any] = {}
        self._index_path = output_directory / ".labels.json"
        self._transaction_path = output_directory / ".labels.pending" / "transaction.json"
        self._thread_lock, self._file_lock = RLock(), FileLock(output_directory / ".labels.lock")
        with wrap_errors(self.directory, "cannot be created", "Choose another --output-dir."):
            (self.directory / FINAL_TAG).mkdir(parents=True, exist_ok=True)
        self.reload()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude writers, and load other processes' changes. The lock is reentrant."""
        with self._thread_lock, self._file_lock:
            self._apply_transaction()
            self.index = self._read_index()
            yield

    def reload(self) -> None:
        """Load other processes' changes, and label files that were added or deleted manually."""
        with self.lock():
            pass

    @contextmanager
    def edit_records(self) -> Iterator[dict[str, Any]]:
        """Yield a copy of the index's records by study id, and write it back."""
        with self._thread_lock, self._file_lock:
            self._apply_transaction()
            index = self._read_index()
            yield index["objects"]
            write_json(self._index_path, index)
            self.index = index

    def get_label(self, study_id: str, tag: str) -> StoredLabel | None:
        """Return a study's label under `tag`, whichever image it was made for."""
        label = self.index["objects"].get(study_id, {}).get("labels", {}).get(tag)
        return label and StoredLabel(self.directory / tag / (study_id + label["ext"]), label["info"])

    def get_image_info(self, study_id: str) -> dict[str, Any]:
        """Return the metadata that clients have stored for a study."""
        return self.index["objects"].get(study_id, create_record())["image"]["info"]

    def has_backup(self, study_id: str, tag: str) -> bool:
        """Return whether a label of this study has ever been replaced or removed."""
        return any((self.directory / tag).glob(f"previous/*/{glob.escape(study_id)}.info"))

    def store_label(self, study_id: str, tag: str, path: Path, info: dict[str, Any]) -> None:
        """Store the label file `path` with the review file next to it, and back up the previous label."""
        sources = [source for source in (path, path.with_suffix(REVIEW_SUFFIX)) if source.exists()]
        info = info | {"ts": int(time.time()), "name": study_id + path.suffix}
        self._commit_transaction(study_id, tag, sources, {"ext": path.suffix, "info": info})

    def remove_label(self, study_id: str, tag: str) -> None:
        """Move a label to `previous/`, if it exists."""
        if self.get_label(study_id, tag):
            self._commit_transaction(study_id, tag, [], None)

    def update_image_info(self, study_id: str, info: dict[str, Any]) -> None:
        """Merge `info` into a study's metadata."""
        with self.edit_records() as records:
            records.setdefault(study_id, create_record())["image"]["info"].update(info)

    def update_label_info(self, study_id: str, tag: str, info: dict[str, Any]) -> None:
        """Merge `info` into a label's metadata."""
        with self.edit_records() as records:
            if tag not in records.get(study_id, create_record())["labels"]:
                raise InputError(f"{study_id}: has no label with the tag {tag!r}.")
            records[study_id]["labels"][tag]["info"].update(info)

    def _list_files(self, study_id: str, tag: str) -> list[Path]:
        paths = (self.directory / tag / (study_id + suffix) for suffix in (*_LABEL_SUFFIXES, REVIEW_SUFFIX))
        return [path for path in paths if path.exists()]

    def _commit_transaction(self, study_id: str, tag: str, sources: list[Path], label: dict | None) -> None:
        with self.lock():
            for source in sources:
                with atomic_write(
                    self._transaction_path.with_name(f"label{source.suffix}")
                ) as temporary_path:
                    shutil.copyfile(source, temporary_path)
            if previous := self.get_label(study_id, tag):
                backup_directory = create_backup_directory(previous.path.parent)
                for path in self._list_files(study_id, tag):
                    shutil.copy2(path, backup_directory)
                write_json(backup_directory / f"{study_id}.info", previous.info)  # has the segment names
            suffixes = [source.suffix for source in sources]
            write_json(self._transaction_path, [study_id, tag, suffixes, label])
            self._apply_transaction()

    def _apply_transaction(self) -> None:
        """Apply the committed transaction, if there is one. Every step is idempotent."""
        if not self._transaction_path.exists():
            return
        study_id, tag, suffixes, label = json.loads(self._transaction_path.read_bytes())
        (self.directory / tag).mkdir(parents=True, exist_ok=True)
        for path in self._list_files(study_id, tag):
            if path.suffix not in suffixes:
                path.unlink()
        for suffix in suffixes:
            with atomic_write(self.directory / tag / (study_id + suffix)) as temporary_path:
                shutil.copyfile(self._transaction_path.with_name(f"label{suffix}"), temporary_path)
        index = self._read_index()
        if label:
            index["objects"][study_id]["labels"][tag] = label
        write_json(self._index_path, index)
        self.index = index
        self._transaction_path.unlink()
        shutil.rmtree(self._transaction_path.parent)

    def _read_index(self) -> dict[str, Any]:
        """Read the index, with exactly the labels whose files exist."""
        with wrap_errors(self._index_path, "is not a valid label index", "Restore it from a backup."):
            content = self._index_path.read_bytes() if self._index_path.exists() else b"{}"
            index = _EMPTY_INDEX | {"objects": {}} | json.loads(content, parse_constant=lambda _: None)
            records = {key: record | {"labels": {}} for key, record in index["objects"].items()}
            for path in self.directory.glob("*/*"):
                suffix = next(filter(path.name.endswith, _LABEL_SUFFIXES), None)
                if suffix and not path.name.startswith("."):
                    study_id, tag = path.name.removesuffix(suffix), path.parent.name
                    label = index["objects"].get(study_id, {}).get("labels", {}).get(tag, {"info": {}})
                    records.setdefault(study_id, create_record())["labels"][tag] = label | {"ext": suffix}
        return index | {"objects": records}


def create_record() -> dict[str, Any]:
    """Return the index record of a study without metadata or labels."""
    return {"image": {"ext": ".nrrd", "info": {}}, "labels": {}}

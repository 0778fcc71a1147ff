"""Uploaded studies.

Slicer ignores the id that an upload receives and keeps using the volume's name, such as `3: CHEST 1.25mm`,
which other patients' volumes have too. Names are therefore resolved per client.
"""

import math
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import SimpleITK as sitk

from monai_apps.breast.readers.images import decode_in_memory_frames
from monai_apps.errors import InputError, Refusal, wrap_errors
from monai_apps.geometry.volume import Volume
from monai_apps.io.files import atomic_write, list_files
from monai_apps.label.datastore.directory import DirectorySource, load_single_study
from monai_apps.label.datastore.label_store import LabelStore
from monai_apps.label.modalities.label_files import check_self_contained, open_itk_reader


def get_client_id(request: Mapping[str, Any]) -> str:
    """Return the sender: the user name in Slicer's settings, or a tab of the review page."""
    return str(request.get("client_id", ""))


@contextmanager
def open_upload(path: Path) -> Iterator[Path]:
    """Validate an upload, and yield a path for the readers. A volume of one slice becomes a PNG image."""
    for file_path in list_files(path):
        check_self_contained(file_path)
    reader = None
    if path.name.lower().endswith((".nii", ".nii.gz", ".nrrd", ".mha")):
        with suppress(RuntimeError):  # the CT reader either reads it or reports the cause
            reader = open_itk_reader("The upload", path)
    if reader is None or math.prod(reader.GetSize()[2:]) > 1:
        yield path
        return
    with wrap_errors("The upload", "cannot be read", "Send it again."):
        pixels = sitk.GetArrayFromImage(reader.Execute())
    if pixels.min() < 0:
        raise InputError("The upload is a single CT slice. Expected the whole series.")
    frame = next(decode_in_memory_frames(Path("The upload"), pixels.squeeze()))
    with tempfile.TemporaryDirectory() as directory:
        (frame.color or frame.gray).save(image_path := Path(directory, "upload.png"))
        yield image_path


class UploadRegistry:
    """Copies uploads into `source`, and records in `store` which client uses which name for each."""

    def __init__(self, source: DirectorySource, store: LabelStore) -> None:
        self._source, self._store, self._lock = source, store, Lock()

    def add_upload(self, name: str, path: Path, info: dict[str, Any], reserved_ids: Collection[str]) -> str:
        """Store an upload unless an identical one exists, and return its id: `name`, sanitized and unique."""
        stem = re.sub(r"[^\w -]+", "_", name).encode()[:200].decode(errors="ignore")[:100].strip() or "upload"
        with open_upload(path) as upload_path, self._lock:
            volume = load_single_study(upload_path).read_volume()
            self._source.refresh()
            file_stems = (file_path.name.partition(".")[0] for file_path in self._source.root.iterdir())
            assigned_ids = self._source.read_assigned_ids().values()
            used_ids = {study_id.casefold() for study_id in (*reserved_ids, *assigned_ids, *file_stems)}
            study_id = next(
                candidate
                for candidate in (f"{stem}_{number}" if number > 1 else stem for number in count(1))
                if candidate.casefold() not in used_ids or self._has_volume(candidate, volume)
            )
            if study_id.casefold() not in used_ids:
                suffix = ".nii.gz" if upload_path.name.lower().endswith(".nii.gz") else upload_path.suffix
                with atomic_write(self._source.root / (study_id + suffix)) as temporary_path:
                    shutil.copyfile(upload_path, temporary_path)
                self._source.refresh()
        claim = {"uploaded_as": name, "claimed_by": get_client_id(info), "ts": time.time()}
        self._store.update_image_info(study_id, info | claim)
        return study_id

    def find_ids(self, name: str, client_id: str | None = None) -> list[str]:
        """Return the ids of the uploads that `client_id`, or any client, calls `name`, latest first."""
        infos = {key: record["image"]["info"] for key, record in self._store.index["objects"].items()}
        study_ids = [
            study_id
            for study_id, info in infos.items()
            if info.get("uploaded_as") == name and client_id in (None, info.get("claimed_by"))
        ]
        return sorted(study_ids, key=lambda study_id: -infos[study_id].get("ts", 0))

    def release_name(self, name: str, client_id: str) -> None:
        """Stop resolving `name` to an upload for `client_id`."""
        for study_id in self.find_ids(name, client_id):
            self._store.update_image_info(study_id, {"claimed_by": None})

    def _has_volume(self, study_id: str, volume: Volume) -> bool:
        try:
            stored = self._source.entries[study_id].fetch_study().read_volume()
        except KeyError, Refusal:
            return False
        return np.array_equal(stored.array, volume.array) and np.allclose(
            stored.affine, volume.affine, atol=0.01
        )

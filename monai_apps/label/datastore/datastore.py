"""MONAI Label's datastore interface. Upstream's datastores skip DICOM directories and PACS ultrasound."""

import json
import re
import tempfile
import zipfile
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from monai_apps.errors import InputError, Refusal, collect_warnings, isolate_input_errors, wrap_errors
from monai_apps.geometry.volume import Volume
from monai_apps.label.datastore.bindings import BINDING_KEY, create_binding
from monai_apps.label.datastore.dicomweb import PacsError
from monai_apps.label.datastore.index import StudyIndex
from monai_apps.label.datastore.label_store import FINAL_TAG, SKIPPED_TAG, StoredLabel, create_record
from monai_apps.label.datastore.uploads import get_client_id
from monai_apps.label.modalities.annotations import REVIEW_SUFFIX, Review
from monai_apps.label.modalities.label_files import check_self_contained
from monai_apps.label.modalities.study import Study
from monai_apps.lung.readers.formats import write_itk

# Metadata that the server derives, and ignores in a client's request.
_DERIVED_KEYS = (BINDING_KEY, "summary", "segments", "frames", "is_empty", "unsent", "uploaded_as", "ts")


class LabelConflictError(Refusal):
    """A label would replace `version`, which its client has not seen."""

    def __init__(self, message: str, version: str) -> None:
        super().__init__(message)
        self.version = version


class StudyDatastore(StudyIndex):
    """The methods of `monailabel.interfaces.datastore.Datastore` that the endpoints call."""

    def __init__(self, source: str, output_directory: Path, is_pacs: bool) -> None:
        super().__init__(source, output_directory, is_pacs)
        # Slicer sends neither the label version nor the image digest, so both are tracked by client and id.
        self._seen_versions: dict[tuple[str, str], str | None] = {}
        self._seen_digests: dict[tuple[str, str], str] = {}
        self._save_locks: defaultdict[str, Lock] = defaultdict(Lock)

    def record_sample(self, study_id: str, client_id: str) -> None:
        """Record that a client has received a study from a strategy, with its current label."""
        self.uploads.release_name(study_id, client_id)
        self._record_version(study_id, client_id)
        self._seen_digests.pop((client_id, study_id), None)

    def record_inference(self, study_id: str, client_id: str, study: Study) -> None:
        """Record the image that a client's next label is based on."""
        self._seen_digests[client_id, study_id] = study.get_pixel_digest()

    def list_images(self) -> list[str]:
        """Return every id."""
        return list(self.entries)

    def get_labeled_images(self, *_: Any) -> list[str]:
        """Return the ids that have a final label."""
        return list(self.get_labels())

    def get_unlabeled_images(self, *_: Any) -> list[str]:
        """Return the ids that are neither labeled nor skipped."""
        done = self.get_labels() | self.get_labels(SKIPPED_TAG)
        return [study_id for study_id in self.entries if study_id not in done]

    def status(self) -> dict[str, Any]:
        """Return the counts for viewers' progress bars."""
        counts = {tag: len(labels) for tag, labels in self._get_labels_by_tag().items()}
        return {"total": len(self.entries), "completed": counts.get(FINAL_TAG, 0), "label_tags": counts}

    def json(self) -> dict[str, Any]:
        """Return MONAI Label's index of every study and its valid labels."""
        records = {study_id: create_record() for study_id in self.entries}
        for study_id, record in records.items():
            record["image"]["info"] = self.store.get_image_info(study_id)
        for tag, labels in self._get_labels_by_tag().items():
            for study_id in labels.keys() & records.keys():
                label = labels[study_id]
                extension = label.path.name.removeprefix(study_id)
                records[study_id]["labels"][tag] = {"ext": extension, "info": label.info}
        return self.store.index | {"objects": records}

    def datalist(self) -> list[dict[str, str]]:
        """Return the image and label path of each labeled study."""
        return [
            {"image": str(self.get_cached_nrrd(study_id)), "label": str(label.path)}
            for study_id, label in self.get_labels().items()
        ]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        """Return the path of a zip with the first `limit_cases` items of `datalist`, and the index."""
        with tempfile.NamedTemporaryFile(delete=False) as stream, zipfile.ZipFile(stream, "w") as archive:
            for item in self.datalist()[: limit_cases or None]:
                for key, path in item.items():
                    archive.write(path, f"{key}/{Path(path).name}")
            archive.writestr("metadata.json", json.dumps(self.json()))
        return stream.name

    def get_image_uri(self, image_id: str) -> str:
        """Return the path of the study as NRRD."""
        return str(self.get_cached_nrrd(self.resolve_id(image_id)))

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        """Return a study's metadata. Slicer caches downloads by `name`, which so includes the signature."""
        entry = self.get_entry(study_id := self.resolve_id(image_id, search_pacs=False))
        name = f"{study_id}-{entry.signature}.nrrd"
        return deepcopy(self.store.get_image_info(study_id)) | entry.details | {"name": name}

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        """Merge `info` into a study's metadata."""
        study_id = image_id if image_id in self.entries else self.resolve_id(image_id)
        self.store.update_image_info(study_id, _drop_derived_keys(info))

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        """Add an upload to the studies, and return its id."""
        reserved_ids = {*self.entries, *self.store.index["objects"]}
        with isolate_input_errors("The upload"):
            study_id = self.uploads.add_upload(image_id, Path(image_filename), image_info, reserved_ids)
        self._seen_versions.setdefault((get_client_id(image_info), study_id), None)  # it may have a label
        return study_id

    def remove_image(self, image_id: str) -> None:
        """Raise `InputError`: the studies are the user's files."""
        raise InputError(f"{image_id}: this server deletes no study. Remove it from the directory or PACS.")

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        """Return a label's path, or an empty string."""
        return str(label.path) if (label := self._find_label(label_id, label_tag)) else ""

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        """Return a label's metadata, or an empty dictionary."""
        return label.info if (label := self._find_label(label_id, label_tag)) else {}

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        """Merge `info` into a label's metadata."""
        self.store.update_label_info(label_id, label_tag, _drop_derived_keys(info))

    def remove_label(self, label_id: str, label_tag: str) -> None:
        """Move a label to `previous/`."""
        if not self.store.get_label(label_id, label_tag):
            raise InputError(f"{label_id}: has no label with the tag {label_tag!r}.")
        self.store.remove_label(label_id, label_tag)

    def save_label(
        self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]
    ) -> str:
        """Validate and store a label, and return the study id. A PACS also receives a final label as a SEG.

        Args:
            image_id: A study id, or the name of an upload.
            label_filename: A label volume, Slicer's boxes, or a review.
            label_tag: `final`; `skipped`, which ignores the file and removes the final label; or another tag.
            label_info: Metadata. `replaces` is the label version, and `grid` the pixel digest, that the
                client has seen.

        Raises:
            LabelConflictError: If another client has saved a label that this client has not seen.
            PacsError: If the label was stored locally, but not in the PACS.
        """
        if not re.fullmatch(r"[\w-]{1,64}", tag := str(getattr(label_tag, "value", label_tag))):
            raise InputError(f"tag is {tag!r}. Expected up to 64 letters, digits, - and _.")
        info = _drop_derived_keys(label_info)
        study_id = self.resolve_id(image_id, client_id := get_client_id(info), search_pacs=False)
        is_decision = tag in (FINAL_TAG, SKIPPED_TAG)
        with self._save_locks[study_id], tempfile.TemporaryDirectory() as directory:
            entry, pacs_error = self.get_entry(study_id), None
            if self.pacs and entry.is_remote and is_decision:
                try:  # a SEG with outdated patient data would re-create that patient
                    entry = self.pacs.refresh_entry(study_id)
                except PacsError as error:
                    pacs_error = error
            with isolate_input_errors("The label"), collect_warnings():
                study = entry.fetch_study()
                check_pixel_digest(study, info.pop("grid", self._seen_digests.get((client_id, study_id))))
                label, path = _prepare_label(study, Path(label_filename), tag, info, Path(directory))
                info[BINDING_KEY] = create_binding(entry, study)
                needs_seg = is_decision and entry.is_remote and study.supports_seg()
            previous = self.get_label(study_id)
            if needs_seg and info["is_empty"]:  # an empty SEG only serves to supersede an earlier one
                has_label = self.store.get_label(study_id, FINAL_TAG) is not None
                needs_seg = has_label or self.store.has_backup(study_id, FINAL_TAG)
            if is_decision:
                self._check_conflict(study_id, previous, info)
            self.store.store_label(study_id, tag, path, info | {"unsent": needs_seg})
            self._seen_digests.pop((client_id, study_id), None)
            if is_decision:
                self.store.remove_label(study_id, SKIPPED_TAG if tag == FINAL_TAG else FINAL_TAG)
                self._record_version(study_id, client_id)
            if needs_seg:
                self._send_seg(study_id, tag, study, label, info, pacs_error)
        return study_id

    def _record_version(self, study_id: str, client_id: str) -> None:
        label = self.get_label(study_id)
        self._seen_versions[client_id, study_id] = label.version if label else None

    def _send_seg(
        self, study_id: str, tag: str, study: Study, label: Volume, info: dict, error: PacsError | None
    ) -> None:
        assert self.pacs
        try:
            if error:
                raise error
            with wrap_errors(study_id, "cannot be converted to a SEG", "Check its DICOM headers."):
                self.pacs.client.store_instance(study.create_seg(label, info))
        except Refusal as cause:
            raise PacsError(f"The label is saved on this server, but not in the PACS. {cause}") from cause
        self.store.update_label_info(study_id, tag, {"unsent": False})

    def _check_conflict(self, study_id: str, previous: StoredLabel | None, info: dict[str, Any]) -> None:
        """The review page states the version that it `replaces`. Slicer may repeat a rejected request."""
        key, version = (get_client_id(info), study_id), previous.version if previous else None
        seen_version = info.pop("replaces", self._seen_versions.get(key, version))
        if previous and version != seen_version and get_client_id(previous.info) != key[0]:
            self._seen_versions[key] = version
            raise LabelConflictError(
                "Another reader has saved a label for this study since you opened it "
                f"({previous.info.get('summary', 'as a file')}). Look at theirs before you replace it.",
                previous.version,
            )

    def _find_label(self, name: str, tag: str) -> StoredLabel | None:
        self.directory.refresh()
        return self.get_label(name if name in self.entries else [*self.uploads.find_ids(name), name][0], tag)

    def _get_labels_by_tag(self) -> dict[str, dict[str, StoredLabel]]:
        tags = {tag for record in self.store.index["objects"].values() for tag in record["labels"]}
        return {tag: self.get_labels(tag) for tag in sorted(tags)}


def check_pixel_digest(study: Study, expected_digest: str | None) -> None:
    """Raise `InputError` if a client's annotations were made for other pixels than those of `study`."""
    if expected_digest and expected_digest != study.get_pixel_digest():
        raise InputError("The study's images have changed since it was opened. Open it again.")


def _drop_derived_keys(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _DERIVED_KEYS}


def _prepare_label(
    study: Study, path: Path, tag: str, info: dict[str, Any], directory: Path
) -> tuple[Volume, Path]:
    """Validate the upload `path`, complete `info`, and return the label and the file to store."""
    check_self_contained(path)
    review = None
    if tag == SKIPPED_TAG:
        label = study.get_volume().with_array(np.zeros(study.get_volume().array.shape, np.uint8))
    elif path.suffix == REVIEW_SUFFIX:
        label, review_info = study.rasterize_review(review := Review.read(path))
        info.update(review_info)
    else:
        label = study.read_label(path)
    if tag in (FINAL_TAG, SKIPPED_TAG):
        info.update(study.summarize_label(label, info))
    if path.suffix != ".json":
        write_itk(path := directory / "label.nrrd", label)
    if review:
        review.write_for_label(path)
    return label, path

"""Binds each label to its image's content, so that it never applies to another image with the same id."""

from collections.abc import Mapping
from typing import Any

from monai_apps.errors import Refusal, collect_warnings, isolate_input_errors
from monai_apps.label.datastore.dicomweb import PacsError
from monai_apps.label.datastore.entry import StudyEntry
from monai_apps.label.datastore.label_store import LabelStore, StoredLabel
from monai_apps.label.modalities.study import Study

BINDING_KEY = "image_binding"


def create_binding(entry: StudyEntry, study: Study) -> dict[str, str]:
    """Return the value of `BINDING_KEY` for a new label of `study`."""
    return {
        "signature": entry.signature,
        "files": study.get_file_digest(),
        "pixels": study.get_pixel_digest(),
    }


class BindingValidator:
    """Selects the labels whose image is unchanged: it has the same signature, file bytes or pixels.

    A label without a binding (added manually, or by release 0.3.0 or earlier) is bound to the current file.
    In a PACS, where the id is a UID, it remains unbound.
    """

    def __init__(self, store: LabelStore) -> None:
        self._store = store
        self._mismatches: set[tuple[str, str]] = set()

    def get_valid_labels(
        self, entries: Mapping[str, StudyEntry], tag: str, verify_remote: bool = False
    ) -> dict[str, StoredLabel]:
        """Return the valid labels of `entries` under `tag`. Only images with a new signature are read.

        With `verify_remote`, so are images in a PACS, whose signature does not cover the pixels.
        """
        labels, updates = {}, {}
        for study_id, entry in entries.items():
            label = self._store.get_label(study_id, tag)
            if (
                label
                and (binding := self._get_binding(entry, label.info.get(BINDING_KEY), verify_remote))
                is not False
            ):
                labels[study_id] = label
                if binding != label.info.get(BINDING_KEY):
                    updates[study_id] = binding
        if updates:
            with self._store.edit_records() as records:
                for study_id, binding in updates.items():
                    current = records.get(study_id, {}).get("labels", {}).get(tag)
                    if current and current["info"] == labels[study_id].info:  # not replaced meanwhile
                        current["info"][BINDING_KEY] = binding
        return labels

    def _get_binding(self, entry: StudyEntry, binding: dict[str, str] | None, verify_remote: bool) -> Any:
        """Return the up-to-date binding, or False if the image has changed."""
        if (key := (entry.signature, str(binding))) in self._mismatches:
            return False
        has_same_signature = binding is not None and binding["signature"] == entry.signature
        if (has_same_signature and not (verify_remote and entry.is_remote)) or (
            entry.is_remote and not binding
        ):
            return binding
        try:
            with isolate_input_errors("The image"), collect_warnings():
                study = entry.fetch_study()
                binding = binding or {"files": study.get_file_digest()}
                has_same_files = study.get_file_digest() == binding["files"]
                if has_same_files or study.get_pixel_digest() == binding.get("pixels"):
                    return binding | {"signature": entry.signature}
        except PacsError:  # not recorded as a mismatch, so it is checked again
            return has_same_signature and binding
        except Refusal:
            pass
        self._mismatches.add(key)
        return False

"""Segment names for ultrasound. Viewers show no classification, so a segment's name encodes the class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_apps.breast.datasets.records import MALIGNANCY_LABELS
from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.errors import InputError
from monai_apps.geometry.volume import Volume
from monai_apps.label.modalities.label_files import get_segment_names

# The lower bound of each malignancy band.
MALIGNANCY_SEGMENTS = {
    "malignancy under 10%": 0.0,
    "malignancy 10 to 50%": 0.1,
    "malignancy 50 to 90%": 0.5,
    "malignancy 90% and over": 0.9,
}
OOD_SEGMENT = "UNFAMILIAR: needs review"
INDICATOR_SEGMENTS = (*MALIGNANCY_SEGMENTS, OOD_SEGMENT)  # model output that is ignored in a saved label
NO_LESION = "no lesion"


def get_subtype_segments(subtypes: Subtypes) -> dict[str, str]:
    """Return each subtype's segment name, such as `NST (malignant)`."""
    if not subtypes.malignant or set(subtypes.names) == set(MALIGNANCY_LABELS):
        return {name: name for name in subtypes.names}
    return {
        name: f"{name} ({'malignant' if is_malignant else 'benign'})"
        for name, is_malignant in zip(subtypes.names, subtypes.malignant, strict=True)
    }


def get_segment_values(subtypes: Subtypes) -> dict[str, int]:
    """Return the label value of each subtype, of `benign` and `malignant`, and of each indicator."""
    names = dict.fromkeys([*get_subtype_segments(subtypes).values(), *MALIGNANCY_LABELS, *INDICATOR_SEGMENTS])
    return {name: value for value, name in enumerate(names, start=1)}


def parse_segment_name(name: str) -> tuple[str, str]:
    """Return a segment's subtype and group (`benign` or `malignant`). Either is empty if unknown."""
    subtype, _, group = name.removesuffix(")").rpartition(" (")
    return (subtype, group) if group in MALIGNANCY_LABELS else (name, "")


def get_frame_labels(label: Volume, info: Mapping[str, Any]) -> dict[int, tuple[str, np.ndarray]]:
    """Return the segment name and lesion mask of each labeled frame. An empty name means no lesion.

    A frame without a lesion is labeled only if `info["frames"]` lists it. An empty label without that key
    labels the first frame.

    Raises:
        InputError: If a frame has several subtypes or an unnamed segment, or only malignancy bands remain.
    """
    names, frame_labels = get_segment_names(label, info), {}
    for index, plane in enumerate(label.array):
        values = [value for value in names if names[value] not in INDICATOR_SEGMENTS and value in plane]
        if len(values) > 1 or not all(names[value] for value in values):
            raise InputError(
                f"Frame {index + 1} of the label has the segments {[names[value] for value in values]}. "
                "Expected the lesion in exactly one segment, named after its subtype."
            )
        if values or index in info.get("frames", ()):
            frame_labels[index] = (names[values[0]], plane == values[0]) if values else ("", plane < 0)
    if not frame_labels and set(names.values()) - {OOD_SEGMENT}:
        raise InputError(
            f"The label has only the segments {list(names.values())}. Expected the lesion in exactly one "
            "subtype's segment, or no segment at all if there is no lesion."
        )
    return frame_labels or {0: ("", label.array[0] < 0)}

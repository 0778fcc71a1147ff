"""A worklist entry, as every study source lists it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from monai_apps.label.modalities.study import Study

DETAIL_TAGS = (
    "PatientID", "PatientName", "StudyDate", "SeriesNumber", "SeriesDescription", "StudyInstanceUID",
)  # fmt: skip


@dataclass(frozen=True)
class StudyEntry:
    """What is known about a study without reading its pixels.

    Attributes:
        kind: The DICOM modality, `CT` or `US`.
        signature: Changes when the source reports any change to the study.
        fetch_study: Returns the study, downloading it if necessary.
        details: The values of those `DETAIL_TAGS` that it has.
        slice_count: The number of slices of a DICOM CT series, or 0 if unknown.
        is_remote: Whether it is in a PACS.
    """

    kind: str
    signature: str
    fetch_study: Callable[[], Study]
    details: dict[str, str]
    slice_count: int = 0
    is_remote: bool = False


def compute_signature(value: object) -> str:
    """Return a short hash of `ascii(value)`."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]

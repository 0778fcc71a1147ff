"""A scan with its annotations."""

from dataclasses import dataclass, field

import numpy as np

from monai_apps.lung.datasets.lidc import AxialGeometry
from monai_apps.lung.readers.scan import Scan


def create_empty_findings() -> np.ndarray:
    """Return an empty array of x, y, z and diameter rows."""
    return np.empty((0, 4))


@dataclass(frozen=True, eq=False)
class Case:
    """An annotated scan, or a sub-volume of one around a nodule.

    Attributes:
        scan: The source of its voxels.
        uid: The scan's id. For a sub-volume, the id of the original scan.
        patient: The patient's id, by which cases are split.
        nodules: Rows of LPS x, y, z and diameter, in millimeters.
        excluded: Rows of the same form, for findings that are neither trained on nor scored.
        fold: Its cross-validation fold, once assigned.
        mask: The user's nodule mask.
        geometry: The native geometry for LIDC's contours, if it differs from the scan's header.
        is_subvolume: Whether it is a sub-volume, which has no lung masks.
        is_partly_marked: Whether it may contain unannotated nodules.
        split: `train`, `val` or `test`, from a datalist.
        vendor: The scanner's manufacturer, if known.
    """

    scan: Scan
    uid: str
    patient: str
    nodules: np.ndarray = field(default_factory=create_empty_findings)
    excluded: np.ndarray = field(default_factory=create_empty_findings)
    fold: int | None = None
    mask: Scan | None = None
    geometry: AxialGeometry | None = None
    is_subvolume: bool = False
    is_partly_marked: bool = False
    split: str = ""
    vendor: str = ""

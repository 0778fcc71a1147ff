"""The rows of `nodules.csv`, and the slice numbers in them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.datasets.findings import CANDIDATE_COLUMNS
from monai_apps.lung.readers.dicom import SliceHeader
from monai_apps.lung.readers.scan import Scan

COLUMNS = [
    *CANDIDATE_COLUMNS, "diameter_mm", "long_axis_mm", "volume_mm3", "mean_hu", "finding", "side", "slice",
    "short_axis_mm", "type", "solid_mm", "category", "mean_diameter_mm", "note",
]  # fmt: skip

_BY_INSTANCE = "DICOM instance numbers"
_BY_FRAME = "DICOM frame numbers"
_FIRST_SLICES = [("patient's right", "patient's left"), ("front", "back"), ("feet", "head")]


def create_finding_rows(scan: Scan, volume: Volume, nodules: Sequence[Nodule]) -> list[dict[str, Any]]:
    """Return a row for each of `nodules`. `volume` is the result of `scan.read`."""
    return [
        {"seriesuid": scan.uid, "finding": number, "slice": get_slice_number(scan, volume, nodule.center_lps)}
        | nodule.to_row()
        for number, nodule in enumerate(nodules, start=1)
    ]


def describe_slice_numbering(scan: Scan, volume: Volume) -> str:
    """Return the convention of `get_slice_number`, as a phrase that completes "Slices are"."""
    if len(scan.slices) > 1 and len(scan.files) == 1:
        return _BY_FRAME
    if scan.slices and len({item.instance for item in scan.stack}) == len(scan.stack):
        return _BY_INSTANCE
    axis_vector = volume.affine[:3, 0 if scan.slices else _get_axial_axis(volume)]
    axis = np.abs(axis_vector).argmax()
    return f"counted from 1, starting at the {_FIRST_SLICES[axis][int(axis_vector[axis] < 0)]}"


def get_slice_number(scan: Scan, volume: Volume, point_lps: np.ndarray) -> int:
    """Return the instance or frame number of the slice nearest to `point_lps`, or else its index from 1."""
    if not scan.slices:
        axis = _get_axial_axis(volume)
        return int(np.clip(round(volume.to_index(point_lps)[axis]) + 1, 1, volume.array.shape[axis]))
    nearest = find_nearest_slice(scan, volume, point_lps)
    numbers = {_BY_FRAME: nearest.frame + 1, _BY_INSTANCE: nearest.instance}
    return numbers.get(describe_slice_numbering(scan, volume), scan.stack.index(nearest) + 1)


def find_nearest_slice(scan: Scan, volume: Volume, point_lps: np.ndarray) -> SliceHeader:
    """Return the slice of a DICOM series that is nearest to `point_lps`."""
    slice_indices = volume.to_index([item.position for item in scan.stack])[:, 0]
    return scan.stack[np.abs(slice_indices - volume.to_index(point_lps)[0]).argmin()]


def _get_axial_axis(volume: Volume) -> int:
    return int(np.abs(volume.affine[2, :3] / volume.spacing_mm).argmax())

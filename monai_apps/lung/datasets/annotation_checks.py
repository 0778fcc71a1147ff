"""Detecting annotations whose coordinates are not patient LPS millimeters."""

from collections.abc import Callable, Mapping

import numpy as np

from monai_apps.errors import InputError
from monai_apps.geometry.volume import Volume
from monai_apps.lung.datasets.case import Case

_RAS_TO_LPS = np.array([-1, -1, 1, 1])
_MIN_RAS_MATCH_FRACTION = 0.25


def check_nodules_inside(case: Case, scan: Volume) -> None:
    """Raise `InputError` if an annotated nodule of `case` is outside its `scan`."""
    for x, y, z, _ in case.nodules[~scan.contains(case.nodules[:, :3])]:
        raise InputError(
            f"{case.scan.path}: the nodule at ({x:.1f}, {y:.1f}, {z:.1f}) is outside the scan. "
            "Expected patient LPS millimeters, not RAS or voxel indices."
        )


def check_not_ras[Key](
    nodules: Mapping[Key, np.ndarray], count_matches: Callable[[Key, np.ndarray], int]
) -> None:
    """Raise `InputError` if the annotations match far better as RAS than as LPS.

    RAS coordinates often fall inside the scan, and even inside the opposite lung.

    Args:
        nodules: For each scan, rows of x, y, z and diameter.
        count_matches: Returns how many of the rows of a scan coincide with evidence of a nodule.
    """
    nodules = {key: rows for key, rows in nodules.items() if len(rows)}
    lps_count = sum(count_matches(key, rows) for key, rows in nodules.items())
    ras_count = sum(count_matches(key, rows * _RAS_TO_LPS) for key, rows in nodules.items())
    total_count = sum(map(len, nodules.values()))
    if ras_count > 2 * lps_count and ras_count >= _MIN_RAS_MATCH_FRACTION * total_count:
        raise InputError(
            f"The annotations appear to be RAS: {lps_count} of {total_count} nodules match as given, and "
            f"{ras_count} with coordX and coordY negated. Expected LPS: negate both columns."
        )

"""Validation of a CT volume's size and geometry. `source` names the input in error messages."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from monai_apps.errors import InputError, QualityFlag, warn
from monai_apps.geometry.volume import Volume

# The code of a `QualityFlag` with which the absence of findings is not a negative result.
INCOMPLETE_SCAN = "incomplete_scan"

MAX_VOXELS = 2**31
MAX_SIDE = 20_000
MAX_FIELD_LITERS = 1_500
MAX_SPACING_MM = 10.0
MIN_SPACING_MM = 0.05

MAX_SCREENING_SLICE_MM = 2.5

_MIN_ALTERNATING_SLICES = 8


def is_complete(warnings: Iterable[QualityFlag]) -> bool:
    """Return whether a scan with these `warnings` can rule out a nodule."""
    return all(warning.code != INCOMPLETE_SCAN for warning in warnings)


def is_thick(slice_mm: float) -> bool:
    """Return whether slices of this thickness or spacing can hide a nodule that screening should find."""
    return round(slice_mm, 1) > MAX_SCREENING_SLICE_MM


def warn_if_thick(slice_mm: float) -> None:
    """Flag the scan as incomplete if `is_thick(slice_mm)`."""
    if is_thick(slice_mm):
        problem = f"slices of {slice_mm:.3g} mm are thicker than screening's {MAX_SCREENING_SLICE_MM} mm"
        warn(f"{problem}, so small nodules may be missed, and sizes and types are rough", INCOMPLETE_SCAN)


def check_shape(source: object, shape: Sequence[int]) -> None:
    """Raise `InputError` if `shape` is too large. Call it before reading any voxel."""
    if math.prod(map(int, shape)) > MAX_VOXELS or max(shape) > MAX_SIDE:
        size = " x ".join(map(str, shape))
        raise InputError(
            f"{source}: {size} voxels is past the limit of {MAX_VOXELS:,}, or {MAX_SIDE:,} per side. "
            "Crop it to the chest."
        )


def check_geometry(source: object, volume: Volume) -> None:
    """Raise `InputError` for a geometry that no CT scanner produces, which usually indicates other units."""
    spacing = volume.spacing_mm
    if not np.isfinite(volume.affine).all() or volume.voxel_mm3 <= 0.1 * spacing.prod():
        raise InputError(f"{source}: its axes do not span a volume. Export it again with its geometry.")
    if spacing.min() < MIN_SPACING_MM or spacing.max() > MAX_SPACING_MM:
        raise InputError(
            f"{source}: voxels measure {' x '.join(f'{side:.3g}' for side in spacing)} mm. "
            f"Expected a spacing between {MIN_SPACING_MM} and {MAX_SPACING_MM:g} mm."
        )
    if np.ptp(volume.get_corners_lps(), axis=0).prod() > MAX_FIELD_LITERS * 1e6:
        raise InputError(f"{source}: covers more than {MAX_FIELD_LITERS:,} liters. Crop it to the chest.")


def check_not_identity(source: object, volume: Volume) -> None:
    """Raise `InputError` for the default affine of a plain array, in any axis order and direction."""
    if np.isin(volume.affine[:3, :3], (-1, 0, 1)).all() and not volume.affine[:3, 3].any():
        raise InputError(
            f"{source}: has no geometry, only the identity affine (1 mm voxels at the origin), so sizes and "
            "sides would be wrong. Save it with the scan's own spacing, direction and origin."
        )


def check_not_interleaved(source: object, hu: np.ndarray) -> None:
    """Raise `InputError` if slices are more similar at a distance of two than of one."""
    sample = hu[:, ::4, ::4].astype(np.int32)
    adjacent_difference, second_difference = (
        np.abs(sample[step:] - sample[:-step]).mean(axis=(1, 2)) for step in (1, 2)
    )
    is_alternating = (
        np.minimum(adjacent_difference[1:], adjacent_difference[:-1]) > 1.25 * second_difference + 1
    )
    if is_alternating.sum() >= _MIN_ALTERNATING_SLICES:
        raise InputError(
            f"{source}: its slices alternate, as when two acquisitions interleave. "
            "Export one acquisition on its own."
        )

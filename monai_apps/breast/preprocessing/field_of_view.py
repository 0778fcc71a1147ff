"""Locating the ultrasound field in a screen capture, and detecting split views."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

Window = tuple[int, int, int, int]  # left, top, right and bottom, as Pillow crops
_Area = tuple[slice, slice]
_LineTest = Callable[[np.ndarray], np.ndarray]

_FLAT_SIDE, _FLAT_RANGE = 5, 4
_TEXT_HEIGHT = 25
_MIN_PANE_FRACTION = 0.4
_EDGE_STEP, _EDGE_NOISE = 8, 6
_SEAM_RATIO, _STRETCHES = 1.5, 10


def find_ultrasound_field(gray: np.ndarray) -> Window:
    """Return the window around the ultrasound field, without borders, scale bars and their text.

    It grows from the speckle until it meets a line of background, so dark depths and shadows stay in.
    """
    core = _find_speckle_area(gray)
    if core is None:
        return 0, 0, gray.shape[1], gray.shape[0]
    values, whole = gray.astype(np.int16), (slice(0, gray.shape[0]), slice(0, gray.shape[1]))
    # What lies beyond a plain background is set aside first, so that it cannot sway the search for edges.
    rows, columns = _grow_area(values, core, _grow_area(values, core, whole, _is_constant), _is_beyond_edge)
    return columns.start, rows.start, columns.stop, rows.stop


def has_two_panes(gray: np.ndarray) -> bool:
    """Return whether a gap or a straight seam crosses the field near its center."""
    return any(_is_split(lines.astype(np.int16)) for lines in (gray, gray.T))


def _find_speckle_area(gray: np.ndarray) -> _Area | None:
    """Return the rows and columns just inside the large textured areas."""
    ranges = _apply_extremum_filter(np.maximum, gray, _FLAT_SIDE) - _apply_extremum_filter(
        np.minimum, gray, _FLAT_SIDE
    )
    textured = _apply_extremum_filter(np.minimum, ranges > _FLAT_RANGE, _FLAT_SIDE)
    # Lines of text and gray scales are too narrow to survive this.
    areas, count = ndimage.label(_apply_extremum_filter(np.minimum, textured, _TEXT_HEIGHT, "constant"))
    if not count:
        return None
    sizes = np.bincount(areas.ravel())
    sizes[0] = 0
    return ndimage.find_objects((sizes >= _MIN_PANE_FRACTION * sizes.max()).astype(np.uint8)[areas])[0]


def _apply_extremum_filter(
    extreme: np.ufunc, values: np.ndarray, side: int, border: Any = "edge"
) -> np.ndarray:
    """Apply a square minimum or maximum filter. For 8 bits it is much faster than SciPy's."""
    values = np.pad(values, side // 2, border)
    for _ in range(2):
        covered = 1
        while step := min(covered, side - covered):
            values, covered = extreme(values[:-step], values[step:]), covered + step
        values = values.T
    return values


def _grow_area(values: np.ndarray, core: _Area, limits: _Area, is_background: _LineTest) -> _Area:
    """Move each side of the core outwards, up to the first line of background."""

    def extend(lines: np.ndarray, axis: int) -> slice:
        inner, outer = core[axis], limits[axis]
        outwards = lines[outer.start : inner.start + 1][::-1], lines[inner.stop - 1 : outer.stop]
        before, after = (int(np.argmax(np.r_[is_background(side), True])) for side in outwards)
        return slice(inner.start - before, inner.stop + after)

    rows, columns = core
    for _ in range(3):  # a longer line may turn out not to be background after all
        before, rows = columns, extend(values[:, columns], 0)
        if (columns := extend(values[rows].T, 1)) == before:
            break
    return rows, columns


def _is_constant(lines: np.ndarray) -> np.ndarray:
    """Return which of the lines after the first are constant."""
    return np.ptp(lines[1:], axis=1) == 0


def _is_beyond_edge(lines: np.ndarray) -> np.ndarray:
    """As `_is_constant`, for a compressed or annotated background: low noise after a sharp step."""
    level = np.median(lines[1:], axis=1, keepdims=True)
    padded = np.pad(lines, ((2, 2), (0, 0)), "edge")
    earlier, further = padded[:-5], padded[5:]
    noise = np.quantile(np.maximum(abs(lines[1:] - level), abs(further - level)), 0.8, axis=1)
    step = np.median(np.maximum(abs(lines[:-1] - level), abs(earlier - level)), axis=1)
    return _is_constant(lines) | (noise <= _EDGE_NOISE) & (step >= _EDGE_STEP + 3 * noise)


def _is_split(lines: np.ndarray) -> bool:
    middle = lines[round(0.35 * len(lines)) : round(0.65 * len(lines))]
    if _is_constant(middle).any():
        quarter = len(lines) // 4
        return not (_is_constant(lines[:quarter]).any() or _is_constant(lines[-quarter:]).any())
    # Judged in stretches, because a Doppler box or a caliper's line makes a step too, but ends on the way.
    stretches = np.array_split(abs(middle[2:] - middle[:-2]), _STRETCHES, axis=1)
    steps = np.column_stack([stretch.mean(axis=1) for stretch in stretches])
    baseline = ndimage.median_filter(steps, (15, 1))
    is_step = steps > _SEAM_RATIO * baseline + 1
    is_too_dark_to_tell = baseline < 1.5
    runs_through = (is_step | is_too_dark_to_tell).sum(axis=1) >= _STRETCHES - 1
    is_long = is_step.sum(axis=1) > _STRETCHES / 2
    # One stripe among many is no seam.
    is_unique = steps.mean(axis=1) > _SEAM_RATIO * np.quantile(steps.mean(axis=1), 0.85)
    return bool((is_step[:, 0] & runs_through & is_long & is_unique).any())

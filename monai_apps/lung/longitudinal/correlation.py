"""Masked normalized cross-correlation (Padfield 2012)."""

import numpy as np
from scipy import fft

_MIN_OVERLAP = 0.4  # as a fraction of the largest overlap
_MIN_VOXELS = 150


def find_best_shift(block: np.ndarray, search_region: np.ndarray) -> tuple[np.ndarray, float]:
    """Locate `block` in the larger array `search_region`, ignoring NaN values.

    Returns:
        The shift from the region's center in voxels, and the correlation there. If too few values overlap,
        a zero shift and NaN.
    """
    if min(np.isfinite(array).sum() for array in (block, search_region)) < _MIN_VOXELS:
        return np.zeros(block.ndim), np.nan
    shift_counts = np.subtract(search_region.shape, block.shape) + 1
    block_spectra, region_spectra = (
        _compute_moment_spectra(array, search_region.shape) for array in (block, search_region)
    )
    products = np.stack(
        [
            block_spectra[i].conj() * region_spectra[j]
            for i, j in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1))
        ]
    )
    count, *sums = fft.irfftn(products, search_region.shape)[:, *map(slice, shift_counts)]
    if not (has_overlap := count >= max(_MIN_VOXELS, _MIN_OVERLAP * count.max())).any():
        return np.zeros(block.ndim), np.nan
    x, y, xx, yy, xy = sums / np.maximum(count, 1)
    # The 1 keeps a flat region's rounding errors from correlating.
    scores = np.where(has_overlap, (xy - x * y) / np.sqrt((abs(xx - x * x) + 1) * (abs(yy - y * y) + 1)), -1)
    peak = np.unravel_index(scores.argmax(), scores.shape)
    return peak + _refine_peak(scores, peak) - (shift_counts - 1) / 2, float(scores[peak])


def _compute_moment_spectra(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the spectra of the validity mask, the centered values and their squares."""
    is_valid = np.isfinite(values)
    centered = np.where(is_valid, values - values[is_valid].mean(), 0)
    return fft.rfftn(np.stack([is_valid, centered, centered**2], dtype=np.float32), shape)


def _refine_peak(scores: np.ndarray, peak: tuple[np.intp, ...]) -> np.ndarray:
    """Return the offset of the vertex of a parabola through the peak and its neighbors, along each axis."""
    offsets = np.zeros(scores.ndim)
    for axis, index in enumerate(peak):
        line = np.moveaxis(scores, axis, -1)[peak[:axis] + peak[axis + 1 :]]
        if 0 < index < len(line) - 1:
            before, top, after = line[index - 1 : index + 2]
            offsets[axis] = (after - before) / (2 * max(2 * top - before - after, 1e-9))
    return offsets

"""Segmentation of the aerated lung from room air, the table and bowel gas, in HU at about 2.5 mm."""

import numpy as np
from scipy import ndimage

from monai_apps.geometry.morphology import dilate_mask

AERATED_HU = -400

_PURE_AIR_HU = -930
_MAX_INSERTION_POINTS = 4096


def segment_aerated_lung(hu: np.ndarray) -> np.ndarray:
    """Return the mask of air components inside the body that are large, or remnants of a diseased lung."""
    enclosure_counts = _count_enclosing_sides(hu)
    # A narrow field of view cuts the lungs open on one side. Air beside the neck or between the arms is
    # open on one side too, but contains no tissue.
    air = (hu <= AERATED_HU) & ((enclosure_counts == 4) | ((enclosure_counts == 3) & (hu > -970)))
    core = _erode_mask(air, axes=(0, 1, 2))
    # The diaphragm is thin enough for the bowel's gas to join the lungs, but their cores stay apart.
    bowel = _find_bowel_gas(hu, core)
    if bowel.any():
        air &= ~dilate_mask(bowel, 3) | dilate_mask(core & ~bowel, 2)
        core &= air
    components, count = ndimage.label(air)
    sizes, (mean_hu, mean_slice, enclosed) = _compute_component_means(
        components, count, core, hu[core], _list_slice_indices(core), enclosure_counts[core] == 4
    )
    if not sizes.any():
        return core
    is_large = (sizes == sizes.max()) | (
        (sizes > 0.2 * sizes.max()) & ((enclosed > 0.5) | (mean_hu > _PURE_AIR_HU))
    )
    low, high = np.percentile(_list_slice_indices(is_large[components]), [20, 100])
    is_remnant = (sizes > 200) & (mean_hu > _PURE_AIR_HU) & (mean_slice > low) & (mean_slice < high)
    if is_remnant.any():
        # Air under a blanket or a shield opens into the room somewhere.
        is_remnant[components[dilate_mask((hu <= -900) & (enclosure_counts < 4) & ~air, 1)]] = False
    return (is_large | is_remnant)[components]


def sample_insertion_points(hu: np.ndarray, lung: np.ndarray) -> np.ndarray:
    """Return random points in `lung`, shape (N, 4): the index, and the depth below the pleura in voxels."""
    # Closing makes vessels part of the lung, so that some points lie against them.
    inside = ndimage.binary_closing(lung & (hu < -500), iterations=2)
    if not inside.any():
        return np.empty((0, 4))
    airways = ndimage.binary_opening(hu < np.median(hu[inside]) - 60, np.ones((2, 2, 2)))
    index = np.argwhere(inside & (hu < -300) & ~ndimage.binary_dilation(airways, iterations=2))
    index = np.random.default_rng(0).permutation(index)[:_MAX_INSERTION_POINTS]
    return np.column_stack([index, ndimage.distance_transform_edt(inside)[tuple(index.T)] - 0.5])


def _count_enclosing_sides(hu: np.ndarray) -> np.ndarray:
    """Return the number of in-plane directions, 0 to 4, in which each voxel is enclosed by the body."""
    # Erosion removes blankets, and separates the body from the table.
    components, _ = ndimage.label(solid := _erode_mask(hu > AERATED_HU, axes=(1, 2)))
    sizes = np.bincount(components[solid], minlength=1)
    body = (sizes > 0.2 * sizes.max())[components]
    enclosure_counts = np.zeros(hu.shape, np.uint8)
    for axis in (1, 2):
        enclosure_counts += np.maximum.accumulate(body, axis)
        enclosure_counts += np.flip(np.maximum.accumulate(np.flip(body, axis), axis), axis)
    return enclosure_counts


def _find_bowel_gas(hu: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Return small air components that are less dense than the lungs, and at or below their lowest third."""
    if not core.any():
        return core
    components, count = ndimage.label(core)
    sizes, (mean_hu, mean_slice) = _compute_component_means(
        components, count, core, hu[core], slice_indices := _list_slice_indices(core)
    )
    is_pure = mean_hu < min(_PURE_AIR_HU, mean_hu[sizes.argmax()] - 60)
    return (is_pure & (mean_slice < np.percentile(slice_indices, 33)) & (sizes < 0.2 * sizes.max()))[
        components
    ]


def _compute_component_means(
    components: np.ndarray, count: int, core: np.ndarray, *values: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the voxel count of each component's `core`, and its mean of each array in `values`."""
    component_ids = components[core]
    sizes = np.bincount(component_ids, minlength=count + 1)
    return sizes, [np.bincount(component_ids, value, count + 1) / np.maximum(sizes, 1) for value in values]


def _list_slice_indices(mask: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(mask)), np.count_nonzero(mask, axis=(1, 2)))


def _erode_mask(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Erode `mask` by one voxel along `axes`, several times faster than SciPy."""
    for axis in axes:
        mask = mask & np.roll(mask, 1, axis) & np.roll(mask, -1, axis)
    return mask

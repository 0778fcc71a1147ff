"""Binary morphology and connected components."""

import numpy as np
from scipy import ndimage


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate `mask` by a cube of `radius` voxels, several times faster than SciPy."""
    for axis in range(mask.ndim):
        source = np.moveaxis(mask, axis, 0)
        dilated = source.copy(order="K")
        for shift in range(1, radius + 1):
            dilated[shift:] |= source[:-shift]
            dilated[:-shift] |= source[shift:]
        mask = np.moveaxis(dilated, 0, axis)
    return mask


def get_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest face-connected component of the boolean `mask`."""
    components, _ = ndimage.label(mask)
    return mask & (components == np.bincount(components[mask], minlength=1).argmax())


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with every hole filled that is enclosed in a slice along any of its three axes."""
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    filled = mask.copy()
    for box in ndimage.find_objects(mask.view(np.uint8)):
        for axis in range(3):
            slices = np.moveaxis(filled[box], axis, 0)
            components, count = ndimage.label(~slices, in_plane)
            is_enclosed = np.ones(count + 1, bool)
            is_enclosed[components[:, [0, -1]]] = is_enclosed[components[:, :, [0, -1]]] = False
            slices |= is_enclosed[components]
    return filled

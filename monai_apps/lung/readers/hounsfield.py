"""Conversion of stored values to Hounsfield units (HU), with padding replaced by air."""

import math
from itertools import product

import numpy as np
import pydicom

from monai_apps.errors import InputError
from monai_apps.geometry.volume import AIR_HU, MAX_HU
from monai_apps.io.dicom.files import get_numeric_value

_AERATED_HU = -500
_MAX_AIR_HU = -990
_WRAPPED_HU = 2**16 - 2**13  # extended scales for metal end near 31,000
_MIN_BORDER_VOXELS = 6


def convert_to_hu(stored: np.ndarray, slope: float = 1, intercept: float = 0) -> np.ndarray:
    """Rescale to int16 HU. Padding, below air or wrapped around by an unsigned type, becomes air."""
    if (
        stored.dtype == np.int16 and slope == 1 and intercept in (0, -1000, -1024)
    ):  # the common case, and faster
        return stored.clip(AIR_HU - int(intercept), MAX_HU - int(intercept)) + int(intercept)
    values = stored.astype(np.float32)
    values *= slope
    values += intercept
    values[values > _WRAPPED_HU] = AIR_HU
    return np.rint(values.clip(AIR_HU, MAX_HU, out=values), out=values).astype(np.int16)


def find_declared_padding(data: pydicom.Dataset, stored: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """Return the mask of a slice's pixels that match its `PixelPaddingValue` and are not yet air."""
    if data.get("PixelPaddingValue") is None:
        return np.zeros(stored.shape, bool)
    keywords = [key for key in ("PixelPaddingValue", "PixelPaddingRangeLimit") if data.get(key) is not None]
    # Scanners mix up signed and unsigned, so only the stored bits of these values count.
    span, minimum = 2**data.BitsStored, -data.PixelRepresentation * 2 ** (data.BitsStored - 1)
    bounds = [(get_numeric_value(data, keyword) - minimum) % span + minimum for keyword in keywords]
    is_padding = (hu > AIR_HU) & (stored >= math.ceil(min(bounds))) & (stored <= math.floor(max(bounds)))
    if not is_padding.any():
        return is_padding
    from skimage.segmentation import clear_border

    # Tissue may have the same value, but padding reaches the edge.
    return is_padding & ~clear_border(is_padding)


def clear_constant_border(hu: np.ndarray) -> None:
    """Set any constant region that is connected to a corner of `hu` to air, in place.

    Resampling and registration leave such borders, usually at 0 HU. Measured voxels are never constant.
    """
    for directions in product((1, -1), repeat=3):
        view = hu[tuple(slice(None, None, direction) for direction in directions)]
        corner = view[:_MIN_BORDER_VOXELS, :_MIN_BORDER_VOXELS, :_MIN_BORDER_VOXELS] == view[0, 0, 0]
        edges = corner[:, 0, 0], corner[0, :, 0], corner[0, 0, :]
        if view[0, 0, 0] > _MAX_AIR_HU and sum(edge.all() for edge in edges) >= 2:
            from skimage.segmentation import flood

            view[flood(view == view[0, 0, 0], (0, 0, 0), connectivity=1)] = AIR_HU


def check_hounsfield(source: object, hu: np.ndarray) -> None:
    """Raise `InputError` if the whole scan `hu` lacks air or soft tissue. `source` is its name."""
    sample = hu[::2, ::4, ::4]
    air, lung, tissue, shifted_tissue = (
        np.mean((sample >= low) & (sample < high))
        for low, high in ((AIR_HU, _AERATED_HU), (-950, _AERATED_HU), (-200, 200), (900, 1200))
    )
    # A scanner's stored values are about 1,024 too high, and only their padding looks like air.
    if min(air, tissue) < 0.005 or (shifted_tissue > 0.02 and lung < shifted_tissue / 5):
        low, high = np.percentile(sample, [25, 90])
        raise InputError(
            f"{source}: most values lie between {low:.0f} and {high:.0f}, not between air (-1000) and soft "
            "tissue (about 50), so this is not a chest CT in HU. Export it with its rescale applied."
        )

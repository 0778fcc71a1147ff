"""The long and short axes of a mask, in an axial slice or in any plane."""

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import Volume

_IN_PLANE = ndimage.generate_binary_structure(2, 1)[None]
# Ratios of the longest to the shortest principal axis, between which the oblique measurement is blended in.
_ELONGATION_RANGE = (1.2, 1.5)
_MIN_VOXEL_COUNT = 8


def measure_axes(mask: Volume, slice_spacing_mm: float = 0.0) -> tuple[float, float]:
    """Return the long and short axes in millimeters, in any plane, as Lung-RADS v2022 allows.

    A round nodule is measured in an axial slice, because a search over planes would only add noise. An
    elongated or flat nodule is measured in the plane of its two longest principal axes if that gives more.

    Args:
        mask: A boolean mask whose first array axis is the patient's z axis.
        slice_spacing_mm: The scan's spacing along z, which corrects for partial volume averaging.
    """
    axial_axes = measure_axial_axes(mask)
    points = np.argwhere(mask.array) * mask.spacing_mm
    if len(points) < _MIN_VOXEL_COUNT or not np.ptp(points[:, 0]):
        return axial_axes
    # An ellipsoid's squared extent is 20 times its variance. Slice thickness and interpolation add to it.
    scale = np.array([np.sqrt(max(1 - 2 * slice_spacing_mm**2 / (20 * points[:, 0].var()), 0.1)), 1, 1])
    points *= scale
    variances, directions = np.linalg.eigh(np.cov(points.T))
    weight = np.interp(np.sqrt(variances[2] / max(variances[0], 1e-6)), _ELONGATION_RANGE, (0, 1))
    if not weight:
        return axial_axes
    coordinates, step_mm = points @ directions, mask.spacing_mm.min()
    shape = np.ceil(np.ptp(coordinates, axis=0) / step_mm).astype(int) + 5
    origin = directions @ (coordinates.min(axis=0) - 2 * step_mm)
    grid = Volume.from_axis_vectors(np.empty(shape, bool), step_mm * directions.T, origin)
    source = Volume.from_axis_vectors(
        mask.array.astype(np.float32), np.diag(mask.spacing_mm * scale), np.zeros(3)
    )
    oblique_axes = max(
        axial_axes, measure_axial_axes(grid.with_array(resample_to_grid(source, grid) > 0.5)), key=sum
    )
    long_mm, short_mm = weight * np.array(oblique_axes) + (1 - weight) * np.array(axial_axes)
    return float(long_mm), float(short_mm)


def measure_axial_axes(mask: Volume) -> tuple[float, float]:
    """Return the longest chord in any slice and the longest perpendicular one there, in millimeters."""
    edges = mask.array & ~ndimage.binary_erosion(mask.array, _IN_PLANE)
    spacing_mm = mask.spacing_mm[1:]
    axes = (
        _measure_2d_axes(np.argwhere(edge) * spacing_mm, spacing_mm.mean()) for edge in edges if edge.any()
    )
    return max(axes, default=(0.0, 0.0))


def _measure_2d_axes(edge_mm: np.ndarray, pixel_mm: float) -> tuple[float, float]:
    distances = cdist(edge_mm, edge_mm)
    first, second = np.unravel_index(distances.argmax(), distances.shape)
    along = edge_mm @ (edge_mm[first] - edge_mm[second]) / max(distances.max(), pixel_mm)
    across = distances[np.abs(along[:, None] - along) <= pixel_mm / 2]
    # Pixel centers lie half a pixel inside the contour at each end.
    return float(distances.max() + pixel_mm), float(across.max() + pixel_mm)

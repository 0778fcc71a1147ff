"""Resampling, reorienting and sampling volumes."""

import numpy as np
from scipy import ndimage, sparse

from monai_apps.geometry.volume import AIR_HU, Volume

_SLAB_SLICE_COUNT = 4  # slices per matrix product, to fit the CPU cache
_MAX_COSINE_ERROR = 0.02  # direction cosines within about a degree of the patient's axes
_ZYX = np.eye(3)[::-1]


def resample_volume(volume: Volume, spacing_mm: float) -> Volume:
    """Resample HU to isotropic int16 voxels, with axes toward superior, posterior and left.

    The field of view is preserved and divided into whole voxels, so the spacing is only near `spacing_mm`,
    but the affine is exact. The result is independent of the stored axis order. Downsampling uses a triangle
    filter, which prevents aliasing of sharp kernels' noise.
    """
    volume = reorient_volume(volume)
    old_shape = np.array(volume.array.shape)
    # The small offset keeps an exact half from rounding differently in different file formats.
    new_shape = np.maximum(1, np.floor(old_shape * volume.spacing_mm / spacing_mm + 0.501)).astype(int)
    slice_filter, row_filter, column_filter = map(_create_triangle_filter, old_shape, new_shape, strict=True)
    planes = np.empty((old_shape[0], *new_shape[1:]), np.float32)
    for index, image in enumerate(volume.array):
        plane = image.astype(np.float32)
        planes[index] = (
            plane if plane.shape == planes.shape[1:] else (column_filter @ (row_filter @ plane).T).T
        )
    array = np.empty(new_shape, np.int16)
    for start in range(0, new_shape[0], _SLAB_SLICE_COUNT):
        slab = slice_filter[start : start + _SLAB_SLICE_COUNT] @ planes.reshape(old_shape[0], -1)
        array[start : start + _SLAB_SLICE_COUNT] = np.rint(slab, out=slab).reshape(-1, *new_shape[1:])
    ratio = old_shape / new_shape
    result = Volume.from_axis_vectors(
        array, (volume.affine[:3, :3] * ratio).T, volume.to_lps((ratio - 1) / 2)
    )
    is_aligned = np.abs(result.affine[:3, :3] / result.spacing_mm - _ZYX).max() < _MAX_COSINE_ERROR
    return result if is_aligned else _align_to_patient_axes(result, spacing_mm)


def resample_to_grid(source: Volume, grid: Volume, outside: float = 0) -> np.ndarray:
    """Return `source` linearly interpolated at the voxels of `grid` as float32, and `outside` beyond it."""
    return ndimage.affine_transform(
        source.array,
        np.linalg.inv(source.affine) @ grid.affine,
        output_shape=grid.array.shape,
        output=np.float32,
        order=1,
        mode="grid-constant",
        cval=outside,
    )


def _create_triangle_filter(old_size: int, new_size: int) -> sparse.csr_array:
    """Return the matrix that resizes one axis like PyTorch's antialiased `interpolate`, which is slower."""
    scale = old_size / new_size
    centers = (np.arange(new_size) + 0.5) * scale - 0.5
    weights = np.maximum(0, 1 - np.abs(np.arange(old_size) - centers[:, None]) / max(scale, 1))
    return sparse.csr_array(weights / weights.sum(axis=1, keepdims=True), dtype=np.float32)


def reorient_volume(volume: Volume) -> Volume:
    """Return a view whose array axes are closest to +z, +y and +x."""
    axis_vectors = volume.affine[:3, :3].T
    alignment = np.abs(axis_vectors[:, ::-1]) / volume.spacing_mm[:, None]
    orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]
    order = list(max(orders, key=lambda axes: alignment[axes, range(3)].sum()))
    array, axis_vectors = volume.array.transpose(order), axis_vectors[order]
    is_flipped = np.diag(axis_vectors[:, ::-1]) < 0
    origin = volume.affine[:3, 3] + (is_flipped * (np.array(array.shape) - 1)) @ axis_vectors
    array = np.flip(array, tuple(np.flatnonzero(is_flipped)))
    return Volume.from_axis_vectors(array, np.where(is_flipped[:, None], -axis_vectors, axis_vectors), origin)


def _align_to_patient_axes(volume: Volume, spacing_mm: float) -> Volume:
    """Resample an oblique or sheared volume along the patient's axes."""
    corners = volume.get_corners_lps()
    shape = np.ceil(np.ptp(corners, axis=0)[::-1] / spacing_mm).astype(int)
    grid = Volume.from_axis_vectors(
        np.empty(shape, np.int16), _ZYX * spacing_mm, corners.min(axis=0) + spacing_mm / 2
    )
    grid.array[:] = np.rint(resample_to_grid(volume, grid, outside=AIR_HU))
    return grid


def downsample_volume(volume: Volume, factor: int) -> Volume:
    """Return the mean of each block of `factor` voxels per side, as float32."""
    array = volume.array
    for axis in range(3):
        lines = np.moveaxis(array, axis, 0)
        total = lines[::factor].astype(np.float32)
        for part in (lines[offset::factor] for offset in range(1, factor)):
            total[: len(part)] += part
        total[-1] *= factor / (len(lines) % factor or factor)  # the last block may be smaller
        array = np.moveaxis(total, 0, axis)
    origin = volume.to_lps((np.minimum(factor, volume.array.shape) - 1) / 2)
    return Volume.from_axis_vectors(
        np.divide(array, factor**3, order="C"), volume.affine[:3, :3].T * factor, origin
    )


def sample_nearest(volume: Volume, points_lps: np.ndarray) -> np.ndarray:
    """Return the value of the voxel nearest to each of `points_lps`, shape (..., 3)."""
    index = np.clip(np.rint(volume.to_index(points_lps)).astype(int), 0, np.array(volume.array.shape) - 1)
    return volume.array[tuple(np.moveaxis(index, -1, 0))]

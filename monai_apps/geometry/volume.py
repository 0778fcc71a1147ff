"""A 3D array with its position in the patient, and operations on affines and blocks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

AIR_HU = -1024
MAX_HU = 3071

Box = tuple[slice, ...]

_CORNERS = np.argwhere(np.ones((2, 2, 2)))


@dataclass(frozen=True)
class Volume:
    """A voxel array and its geometry.

    Attributes:
        array: Indexed by (slice, row, column).
        affine: The 4 x 4 matrix from an index to the voxel's center in patient LPS millimeters (x, y, z).
    """

    array: np.ndarray
    affine: np.ndarray

    @classmethod
    def from_axis_vectors(
        cls, array: np.ndarray, axis_vectors_lps: ArrayLike, origin_lps: ArrayLike
    ) -> Volume:
        """Create a volume from its origin and the LPS step along each array axis, one per row."""
        affine = np.eye(4)
        affine[:3, :3] = np.transpose(axis_vectors_lps)
        affine[:3, 3] = origin_lps
        return cls(array, affine)

    @classmethod
    def create_cube(cls, center_lps: np.ndarray, side: int, voxel_mm: float) -> Volume:
        """Return an uninitialized grid of `side` voxels per axis, toward superior, posterior and left."""
        origin = center_lps - (side - 1) / 2 * voxel_mm
        return cls.from_axis_vectors(np.empty((side,) * 3, bool), voxel_mm * np.eye(3)[::-1], origin)

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel spacing along each array axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return abs(float(np.linalg.det(self.affine[:3, :3])))

    def to_lps(self, index: ArrayLike) -> np.ndarray:
        """Convert fractional indices of shape (..., 3) to LPS millimeters."""
        return apply_affine(self.affine, index)

    def to_index(self, point_lps: ArrayLike) -> np.ndarray:
        """Convert LPS millimeters of shape (..., 3) to fractional indices."""
        return (np.asarray(point_lps) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def contains(self, point_lps: ArrayLike) -> np.ndarray:
        """Return whether each point of shape (..., 3) is inside a voxel."""
        index = self.to_index(point_lps)
        return ((index >= -0.5) & (index <= np.array(self.array.shape) - 0.5)).all(axis=-1)

    def get_points_lps(self) -> np.ndarray:
        """Return the center of every voxel, shape (D, H, W, 3)."""
        return self.to_lps(np.moveaxis(np.indices(self.array.shape), 0, -1))

    def get_corners_lps(self) -> np.ndarray:
        """Return the outer corners, shape (8, 3)."""
        return self.to_lps(_CORNERS * self.array.shape - 0.5)

    def get_bounding_box(self, points_lps: ArrayLike) -> Box:
        """Return the smallest box that covers `points_lps`, shape (N, 3), clipped to the array."""
        index = self.to_index(points_lps)
        start = np.clip(np.floor(index.min(axis=0)), 0, self.array.shape).astype(int)
        stop = np.clip(np.ceil(index.max(axis=0)) + 1, 0, self.array.shape).astype(int)
        return tuple(map(slice, start, stop, strict=True))

    def crop(self, box: Box) -> Volume:
        """Return a view of `box`, with its position in the patient preserved."""
        origin = self.to_lps([side.start for side in box])
        return Volume.from_axis_vectors(self.array[box], self.affine[:3, :3].T, origin)

    def crop_around(self, point_lps: ArrayLike, radius_mm: float | np.ndarray) -> Volume:
        """Return a view of the voxels within `radius_mm` of `point_lps` along each patient axis."""
        return self.crop(self.get_bounding_box(np.asarray(point_lps) + radius_mm * (2 * _CORNERS - 1)))

    def crop_to_foreground(self, border: int) -> Volume:
        """Return a copy of the nonzero voxels' bounding box, padded by `border` zeros per side."""
        voxels = np.argwhere(self.array)
        start, stop = voxels.min(axis=0) - border, voxels.max(axis=0) + 1 + border
        block = read_block(self.array, start, stop - start, fill=0)
        return Volume.from_axis_vectors(block, self.affine[:3, :3].T, self.to_lps(start))

    def apply_transform(self, matrix_lps: np.ndarray) -> Volume:
        """Return the same array, with its geometry mapped by the 4 x 4 `matrix_lps`."""
        return Volume(self.array, matrix_lps @ self.affine)

    def with_array(self, array: np.ndarray) -> Volume:
        """Return `array` with this volume's affine."""
        return Volume(array, self.affine)


def apply_affine(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Map `points` of shape (..., 3) by the 4 x 4 `matrix`."""
    return np.asarray(points) @ matrix[:3, :3].T + matrix[:3, 3]


def create_translation(shift: ArrayLike) -> np.ndarray:
    """Return the 4 x 4 matrix that translates by `shift`."""
    matrix = np.eye(4)
    matrix[:3, 3] = shift
    return matrix


def read_block(array: np.ndarray, start: ArrayLike, shape: ArrayLike, fill: int | None = None) -> np.ndarray:
    """Copy `shape` voxels from the index `start`. Beyond `array`, reflect it or use the constant `fill`."""
    begin = np.asarray(start)
    end = begin + np.asarray(shape)
    if (begin >= 0).all() and (end <= array.shape).all():
        return np.array(array[tuple(map(slice, begin, end, strict=True))])
    if fill is not None:
        block = np.full(end - begin, fill, array.dtype)
        low, high = np.clip(begin, 0, array.shape), np.clip(end, 0, array.shape)
        if (low < high).all():
            block[tuple(map(slice, low - begin, high - begin, strict=True))] = array[
                tuple(map(slice, low, high, strict=True))
            ]
        return block
    indices = [np.arange(*ends) for ends in zip(begin, end, strict=True)]
    indices = [
        np.minimum(index % (2 * size), (-1 - index) % (2 * size))
        for index, size in zip(indices, array.shape, strict=True)
    ]
    block = array[tuple(slice(index.min(), index.max() + 1) for index in indices)]
    for axis, index in enumerate(indices):
        block = block.take(index - index.min(), axis)
    return block


def compute_sphere_diameter(volume: float) -> float:
    """Return the diameter of the sphere of this `volume`, which is LUNA16's nodule size."""
    return float(np.cbrt(6 * volume / np.pi))

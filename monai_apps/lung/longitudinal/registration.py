"""Deformable registration of two chest CT scans.

Blocks of lung are matched by normalized cross-correlation (NCC) on a pyramid from the whole chest to its
vessels, and a spline interpolates the matches. NCC is invariant to the lung's density change with breathing.
Vessels match only within one patient, so their NCC also detects a failed registration.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

from monai_apps.geometry.morphology import dilate_mask
from monai_apps.geometry.resampling import resample_to_grid, resample_volume
from monai_apps.geometry.volume import Volume, apply_affine, create_translation
from monai_apps.lung.analysis.lung_masks import LungMasks
from monai_apps.lung.longitudinal.correlation import find_best_shift
from monai_apps.runtime.threads import parallel_map

Warp = Callable[[np.ndarray], np.ndarray]

MIN_MEDIAN_NCC = 0.5

_LUNG_HU = (-1000, -200)  # ribs slide over the lungs, so they must look like the rest of the wall
_MIN_CORRELATION = 0.3
_MIN_RELATIVE_CORRELATION = 0.7
_MIN_MATCHES = 8
_NEIGHBOR_COUNT = 8
_SPLINE_SMOOTHING = 2.0
_MIN_POINT_SPACING_MM = 20.0
_MAX_HINT_DISTANCE_MM = 15.0
_FINITE_DIFFERENCE_MM = 10.0


@dataclass(frozen=True)
class _Level:
    """A pyramid level: `blocks` of `side` voxels of `voxel_mm`, each matched within `radius` voxels."""

    voxel_mm: float
    side: int
    radius: int
    blocks: int = 1


_CHEST_LEVEL = _Level(10, 36, 14)
_LOBE_LEVEL = _Level(5, 15, 6, 50)
_VESSEL_LEVELS = (_Level(2.5, 14, 5, 100), _Level(2.5, 14, 3, 120))
_NODULE_LEVEL = _Level(1.25, 23, 4)


class RegistrationImage:
    """A resampled scan and its lung masks, preprocessed for registration.

    Attributes:
        image: HU from `resample_volume`.
        pyramid: Low-resolution copies by voxel spacing, in which the lungs' shape dominates.
        vessels: The interior of the lungs, with NaN elsewhere.
        lung_points: The LPS positions of a subsample of the lung voxels, shape (N, 3).
    """

    def __init__(self, image: Volume, lungs: LungMasks) -> None:
        self.image = image
        fine = resample_volume(lungs.crop(image, 30), _VESSEL_LEVELS[0].voxel_mm)
        self.pyramid = {
            level.voxel_mm: resample_volume(fine, level.voxel_mm) for level in (_CHEST_LEVEL, _LOBE_LEVEL)
        }
        air = resample_to_grid(lungs.aerated.with_array(lungs.aerated.array.view(np.uint8)), fine) > 0.5
        inner = ~dilate_mask(~dilate_mask(air, 1), 2)  # closes over the vessels, and erodes the pleura
        self.vessels = fine.with_array(np.where(inner, fine.array, np.float32("nan")))
        self.lung_points = fine.to_lps(2 * np.argwhere(air[::2, ::2, ::2]))

    def sample_points(self, count: int) -> np.ndarray:
        """Return about `count` LPS points that are evenly distributed in the lungs."""
        cell_mm = max(
            _MIN_POINT_SPACING_MM, np.cbrt(1.5 * len(self.lung_points) * 8 * self.vessels.voxel_mm3 / count)
        )
        _, cells, sizes = np.unique(
            self.lung_points // cell_mm, axis=0, return_inverse=True, return_counts=True
        )
        centers = np.column_stack([np.bincount(cells, values) / sizes for values in self.lung_points.T])
        return centers[sizes >= np.percentile(sizes, 30)]


@dataclass(frozen=True)
class Registration:
    """The mapping from positions in `source` to positions in `target`.

    Attributes:
        pairs: Corresponding LPS points of the source and the target, shape (2, N, 3).
        median_ncc: The median NCC of the vessels around them.
    """

    source: RegistrationImage
    target: RegistrationImage
    pairs: np.ndarray
    median_ncc: float

    def invert(self) -> Registration:
        """Return the mapping from the target to the source."""
        return Registration(self.target, self.source, self.pairs[::-1], self.median_ncc)

    def locate_nodule(
        self, point_lps: np.ndarray, size_mm: float, hints_lps: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Refine the mapping around a nodule, which is masked at first because it may have changed.

        Args:
            point_lps: The nodule's center in the source.
            size_mm: Its diameter.
            hints_lps: Points in the target, shape (N, 3). Those near the predicted position are also tried.

        Returns:
            The local 4 x 4 matrix into the target, and whether the surrounding tissue confirms it.
        """
        [affine] = _linearize_warp(_fit_spline(self.pairs), point_lps[None])
        wide_level = replace(_NODULE_LEVEL, voxel_mm=max(_NODULE_LEVEL.voxel_mm, size_mm / 12))
        narrow_level, expected = replace(wide_level, radius=2), apply_affine(affine, point_lps)

        def create_affine(position: np.ndarray) -> np.ndarray:
            return create_translation(position - expected) @ affine

        def refine_position(
            position: np.ndarray, level: _Level, masked_radius_mm: float
        ) -> tuple[np.ndarray, float]:
            images = self.source.image, self.target.image
            matched_position, score = _match_block(
                *images, point_lps, create_affine(position), level, masked_radius_mm
            )
            return (matched_position, score) if score >= MIN_MEDIAN_NCC else (position, 0.0)

        nearby_hints = hints_lps[np.linalg.norm(hints_lps - expected, axis=1) < _MAX_HINT_DISTANCE_MM]
        starts = [(expected, wide_level), *((hint, narrow_level) for hint in nearby_hints)]
        position, score = max(
            (refine_position(*start, size_mm / 2 + 2) for start in starts), key=lambda pair: pair[1]
        )
        return create_affine(refine_position(position, narrow_level, 0)[0]), score > 0


def register_scans(source: RegistrationImage, target: RegistrationImage) -> Registration:
    """Register `source` to `target`. It has failed if its `median_ncc` is below `MIN_MEDIAN_NCC`."""
    # Two scans share no origin, so start from the lungs' centroids.
    center = source.lung_points.mean(axis=0)
    initial_affine = create_translation(target.lung_points.mean(axis=0) - center)
    position, _ = _match_block(
        source.pyramid[_CHEST_LEVEL.voxel_mm],
        target.pyramid[_CHEST_LEVEL.voxel_mm],
        center,
        initial_affine,
        _CHEST_LEVEL,
    )
    warp: Warp = (position - center).__add__
    for level in (_LOBE_LEVEL, *_VESSEL_LEVELS):
        source_volume, target_volume = (
            image.pyramid.get(level.voxel_mm, image.vessels) for image in (source, target)
        )
        points = source.sample_points(level.blocks)
        starts = list(zip(points, _linearize_warp(warp, points), strict=True))
        positions, correlations = _match_blocks(source_volume, target_volume, starts, level)
        # Blocks that fluid or consolidation obscures in one scan match worse, and at a wrong position.
        median_correlation = np.median(np.nan_to_num(correlations))
        is_inlier = correlations >= max(_MIN_CORRELATION, _MIN_RELATIVE_CORRELATION * median_correlation)
        if is_inlier.sum() >= _MIN_MATCHES:
            is_inlier[is_inlier] = _find_inliers(
                points[is_inlier], (positions - warp(points))[is_inlier], level.voxel_mm
            )
        pairs = np.array([points[is_inlier], positions[is_inlier]])
        if is_inlier.sum() < _MIN_MATCHES:
            return Registration(source, target, pairs, 0.0)
        warp = _fit_spline(pairs)
    return Registration(source, target, pairs, float(np.nanmedian(correlations)))


def _match_blocks(
    source: Volume, target: Volume, starts: list[tuple[np.ndarray, np.ndarray]], level: _Level
) -> list[np.ndarray]:
    with parallel_map(
        lambda start: _match_block(source, target, start[0], start[1], level), starts
    ) as matches:
        return [np.array(column) for column in zip(*matches, strict=True)]


def _match_block(
    source: Volume,
    target: Volume,
    point: np.ndarray,
    initial_affine: np.ndarray,
    level: _Level,
    masked_radius_mm: float = 0,
) -> tuple[np.ndarray, float]:
    """Return the best position of the block around `point` near `initial_affine`, and its NCC or NaN."""
    block_grid, search_grid = (
        Volume.create_cube(point, side, level.voxel_mm)
        for side in (level.side, level.side + 2 * level.radius)
    )
    block = resample_to_grid(source, block_grid, np.nan).clip(*_LUNG_HU)
    if masked_radius_mm:
        block[np.linalg.norm(block_grid.get_points_lps() - point, axis=-1) < masked_radius_mm] = np.nan
    shift, correlation = find_best_shift(
        block, resample_to_grid(target, search_grid.apply_transform(initial_affine), np.nan).clip(*_LUNG_HU)
    )
    return search_grid.apply_transform(initial_affine).to_lps(
        search_grid.to_index(point) + shift
    ), correlation


def _find_inliers(points: np.ndarray, shifts: np.ndarray, voxel_mm: float) -> np.ndarray:
    """Return whether each shift is near its neighbors' median, relative to their dispersion."""
    neighbor_shifts = shifts[KDTree(points).query(points, _NEIGHBOR_COUNT)[1][:, 1:]]
    median_shift = np.median(neighbor_shifts, axis=1)
    dispersion = np.median(np.linalg.norm(neighbor_shifts - median_shift[:, None], axis=-1), axis=1)
    return np.linalg.norm(shifts - median_shift, axis=1) <= 2 * dispersion + voxel_mm


def _fit_spline(pairs: np.ndarray) -> Warp:
    return RBFInterpolator(*pairs, kernel="linear", degree=1, smoothing=_SPLINE_SMOOTHING)


def _linearize_warp(warp: Warp, points: np.ndarray) -> np.ndarray:
    """Return the affine that linearizes `warp` at each point, shape (N, 4, 4)."""
    affines = np.tile(np.eye(4), (len(points), 1, 1))
    for axis, step in enumerate(_FINITE_DIFFERENCE_MM * np.eye(3)):
        affines[:, :3, axis] = (warp(points + step) - warp(points - step)) / (2 * _FINITE_DIFFERENCE_MM)
    affines[:, :3, 3] = warp(points) - np.einsum("nij,nj->ni", affines[:, :3, :3], points)
    return affines

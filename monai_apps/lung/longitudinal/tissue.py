"""Measuring a nodule's tissue in two scans in one region, at one resolution and without their own masks."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.lung.analysis.segmentation import estimate_lung_hu, fill_cavities
from monai_apps.lung.longitudinal.matching import Match

_MAX_GRID_SIDE = 64
_MIN_GRID_SPACING_MM = 0.7
_MARGIN_MM = 1.5  # blur moves tissue this far outside a mask
_SHELL_MM, _SURROUNDINGS_MM = 5.0, 8.0
_MIN_AERATED_SHELL_FRACTION = 0.4
_BLUR_PER_VOXEL = 0.4  # the standard deviation of a scan's point spread function, per voxel spacing
_MAX_TISSUE_HU = 100  # contrast agent and calcium must not count as more tissue
_BACKGROUND_ERROR_HU = 25.0  # of the lung's attenuation around a nodule, between two breaths
_AERATED_HU, _OPAQUE_HU = -600, -150
_MIN_CORE_INCREASE_HU, _MIN_MASS_INCREASE = 150, 0.2
_MIN_REMNANT_RADIUS_MM = 1.8


@dataclass(frozen=True)
class TissueComparison:
    """A match's two scans on one grid in the source's coordinates, blurred to the same resolution.

    Attributes:
        mask: The union of the match's nodule masks.
        distance_mm: Each voxel's distance from `mask`.
        source_hu, target_hu: The attenuation, with cavities filled.
        source_excess, target_excess: The attenuation above that of the surrounding lung, in HU.
    """

    mask: Volume
    distance_mm: np.ndarray
    source_hu: np.ndarray
    target_hu: np.ndarray
    source_excess: np.ndarray
    target_excess: np.ndarray

    @classmethod
    def from_match(cls, match: Match) -> TissueComparison:
        """Resample the scans around the nodules of `match`."""
        observations = (match.source, np.eye(4)), (match.target, match.affine)
        masks = [
            item.mask.apply_transform(np.linalg.inv(affine)) for item, affine in observations if item.nodule
        ]
        points_lps = np.concatenate([mask.to_lps(np.argwhere(mask.array)) for mask in masks])
        low, high = points_lps.min(axis=0) - _SURROUNDINGS_MM, points_lps.max(axis=0) + _SURROUNDINGS_MM
        spacing_mm = max(_MIN_GRID_SPACING_MM, (high - low).max() / _MAX_GRID_SIDE)
        shape = np.ceil((high - low)[::-1] / spacing_mm).astype(int) + 1
        grid = Volume.from_axis_vectors(np.zeros(shape, bool), spacing_mm * np.eye(3)[::-1], low)
        for mask in masks:
            grid.array[resample_to_grid(mask.with_array(mask.array.view(np.uint8)), grid) >= 0.5] = True
        if not grid.array.any():  # the masks lie between the voxel centers
            grid.array[tuple(shape // 2)] = True
        distance_mm = ndimage.distance_transform_edt(~grid.array, spacing_mm)
        scans = [item.time_point.anatomy.scan for item, _ in observations]
        blurs_mm = _BLUR_PER_VOXEL * np.array([scan.spacing_mm for scan in scans])
        hu_arrays, excess_arrays = [], []
        for scan, (_, affine), blur_mm in zip(scans, observations, blurs_mm, strict=True):
            sigma_mm = np.sqrt(blurs_mm.max(axis=0) ** 2 - blur_mm**2 + _BLUR_PER_VOXEL**2)
            hu = np.minimum(resample_to_grid(scan, grid.apply_transform(affine), AIR_HU), _MAX_TISSUE_HU)
            hu = fill_cavities(ndimage.gaussian_filter(hu, sigma_mm / spacing_mm), distance_mm <= _MARGIN_MM)
            hu_arrays.append(hu)
            shell_hu = hu[(distance_mm > _MARGIN_MM) & (distance_mm < _SHELL_MM)]
            # A nodule that extends beyond its mask fills the shell, and leaves only partial-volume voxels.
            if np.mean(shell_hu < _AERATED_HU) < _MIN_AERATED_SHELL_FRACTION:
                shell_hu = hu[distance_mm > _MARGIN_MM]
            excess_arrays.append(hu - estimate_lung_hu(shell_hu))
        return cls(grid, distance_mm, *hu_arrays, *excess_arrays)

    def swap_scans(self) -> TissueComparison:
        """Return the comparison with source and target exchanged, on the same grid."""
        return TissueComparison(
            self.mask,
            self.distance_mm,
            self.target_hu,
            self.source_hu,
            self.target_excess,
            self.source_excess,
        )

    @property
    def retained_fraction(self) -> float:
        """The target's tissue inside `mask`, as a fraction of the source's."""
        inside = self.mask.array
        return float(self.target_excess[inside].sum() / max(self.source_excess[inside].sum(), 1))

    @property
    def lost_fraction(self) -> float:
        """The fraction of the source nodule's mass that the target lacks, beyond the background's error.

        Mass does not depend on blur, and vessels and the chest wall cancel in the difference.
        """
        inside, region = self.mask.array, self.distance_mm <= _MARGIN_MM
        difference = self.source_excess - self.target_excess
        mass = self.source_excess[inside].sum() + max(difference[region & ~inside].sum(), 0)
        lost_mass = difference[region].sum() - _BACKGROUND_ERROR_HU * region.sum()
        return float(np.clip(lost_mass / max(mass, 1), 0, 1))

    @property
    def diameter_ratio(self) -> float:
        """The target nodule's diameter relative to the source's, at most 1, as `lost_fraction` implies."""
        return float(np.cbrt(1 - self.lost_fraction))

    @property
    def opacified_fraction(self) -> float:
        """The fraction of the source's aerated lung around `mask` that is opaque in the target."""
        is_shell = (self.distance_mm > 2 * _MARGIN_MM) & (self.distance_mm < _SURROUNDINGS_MM)
        is_aerated = is_shell & (self.source_hu < _AERATED_HU) & (self.source_hu > AIR_HU + 4)
        return float(
            (self.target_hu[is_aerated] > _OPAQUE_HU).sum() / max(is_aerated.sum(), is_shell.sum() / 10)
        )

    @property
    def is_source_denser(self) -> bool:
        """Whether the source's densest fifth is denser than the target's, and its mass is larger."""
        source, target = (
            np.sort(excess[self.mask.array]) for excess in (self.source_excess, self.target_excess)
        )
        core_increase_hu = (source - target)[int(0.8 * len(source)) :].mean()
        return bool(core_increase_hu > _MIN_CORE_INCREASE_HU and self.lost_fraction > _MIN_MASS_INCREASE)

    @property
    def has_target_remnant(self) -> bool:
        """Whether the target has solid tissue inside `mask` that is thicker than a peripheral vessel."""
        is_solid = self.mask.array & (self.target_hu > _OPAQUE_HU)
        depth_mm = ndimage.distance_transform_edt(is_solid, self.mask.spacing_mm)
        return bool(depth_mm.max() >= _MIN_REMNANT_RADIUS_MM)

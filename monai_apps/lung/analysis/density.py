"""The type of a nodule, from the attenuation of the scan's own voxels."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from monai_apps.geometry.morphology import get_largest_component
from monai_apps.geometry.rasterization import rasterize_mask
from monai_apps.geometry.resampling import reorient_volume, resample_to_grid
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.lung.analysis.axes import measure_axes, measure_axial_axes
from monai_apps.lung.analysis.lung_rads import NoduleType
from monai_apps.lung.analysis.segmentation import fill_cavities

# The log odds, for equal priors, that LIDC's radiologists rate a nodule subsolid, from `Density.features`.
# benchmarks/lung_measurements.py fits them.
SUBSOLID_WEIGHTS = (21.49, -0.63, -4.03, -1.13, 1.27)
# Solid nodules are ten times as common, so about one in five is still solid at these log odds.
_CERTAIN_SUBSOLID_LOG_ODDS = 3.5
_MAX_PARTIAL_VOLUME_MM = 4.5  # the most by which blur shrinks the solid component of a solid nodule

_GAS_HU = -800
_TISSUE_HU = 50
_SOLID_HU = -300  # midway between ground glass and tissue
_CALCIUM_VOXEL_HU = 200
_CALCIFIED_CORE_HU, _CERTAIN_CALCIFIED_CORE_HU = 350, 500  # above a contrast-enhanced tumor, and vessel
_CALCIFIED_FRACTION, _CERTAIN_CALCIFIED_FRACTION = 0.5, 0.75
_METAL_HU = 2800
_MIN_SOLID_MM = 2.0  # a smaller component is a vessel or noise
_MIN_SOLID_DIAMETER_RATIO = 0.9
_MIN_CAVITY_FRACTION = 0.1
_SMOOTHING_MM = 0.5
_RIM_MM = 1.5
_BORDER_MM = 3.0


@dataclass(frozen=True)
class Density:
    """The attenuation of a nodule. The first five attributes describe the slice with the most tissue.

    Attributes:
        core_hu: The mean attenuation of the inner half, without metal or a cavity.
        edge_hu_per_mm: The median gradient at the boundary with the lung.
        slice_solid_mm: The mean diameter of the largest solid component.
        slice_diameter_mm: The mean diameter of the whole nodule, in the same pixels.
        pixel_mm: The pixel spacing.
        solid_mm: The mean diameter of the largest solid component; if subsolid, in any slice and plane.
        calcium_fraction: The fraction of the volume, without the rim, that is above 200 HU.
        has_metal: Whether a voxel in or beside the nodule is denser than calcium can be.
        has_cavity: Whether enclosed gas occupies at least a tenth of the volume.
    """

    core_hu: float
    edge_hu_per_mm: float
    slice_solid_mm: float
    slice_diameter_mm: float
    pixel_mm: float
    solid_mm: float
    calcium_fraction: float
    has_metal: bool
    has_cavity: bool

    @property
    def features(self) -> list[float]:
        """Subsolid nodules have a low core and gradient, but so do solid nodules that span few pixels."""
        core = min(self.core_hu, _TISSUE_HU) / 100
        return [1, core, np.log(self.edge_hu_per_mm + 10), self.pixel_mm, 1 / self.slice_diameter_mm]

    @property
    def type(self) -> NoduleType:
        """The most probable type."""
        if self.core_hu > _CALCIFIED_CORE_HU:
            is_calcified = self.calcium_fraction >= _CALCIFIED_FRACTION and not self.has_metal
            return NoduleType.CALCIFIED if is_calcified else NoduleType.SOLID
        is_solid_throughout = self.slice_solid_mm >= _MIN_SOLID_DIAMETER_RATIO * self.slice_diameter_mm
        if is_solid_throughout or np.dot(self.features, SUBSOLID_WEIGHTS) < 0:
            return NoduleType.SOLID
        return NoduleType.PART_SOLID if self.solid_mm >= _MIN_SOLID_MM else NoduleType.GROUND_GLASS

    @property
    def may_be_solid(self) -> bool:
        """Whether `type` is not solid, but the evidence does not exclude a solid nodule."""
        if self.type is NoduleType.SOLID:
            return False
        if self.type is NoduleType.CALCIFIED:
            return (
                self.core_hu < _CERTAIN_CALCIFIED_CORE_HU
                or self.calcium_fraction < _CERTAIN_CALCIFIED_FRACTION
            )
        has_wide_rim = self.slice_diameter_mm - self.slice_solid_mm > _MAX_PARTIAL_VOLUME_MM
        if self.type is NoduleType.PART_SOLID and has_wide_rim:
            return False
        return bool(np.dot(self.features, SUBSOLID_WEIGHTS) < _CERTAIN_SUBSOLID_LOG_ODDS)


def measure_density(mask: Volume, scan: Volume) -> Density:
    """Measure the attenuation inside `mask`, a boolean volume on any grid with an empty border."""
    corners = mask.get_corners_lps()
    region = reorient_volume(scan.crop_around(corners.mean(axis=0), np.ptp(corners, axis=0) / 2 + _BORDER_MM))
    region_mask = region.with_array(np.zeros(region.array.shape, bool))
    rasterize_mask(region_mask, mask, True)
    if not region_mask.array.any():  # the mask lies between the voxel centers
        region_mask.array[tuple(np.array(region.array.shape) // 2)] = True
    near_metal = ndimage.binary_dilation(region.array >= _METAL_HU, iterations=2)
    filled_hu = fill_cavities(region.array, ndimage.binary_dilation(region_mask.array))
    is_cavity = (filled_hu != region.array) & (region.array < _GAS_HU)
    has_cavity = bool(is_cavity.sum() >= _MIN_CAVITY_FRACTION * region_mask.array.sum())
    region_hu = filled_hu if has_cavity else region.array

    slice_index = ((region_hu - float(AIR_HU) + 1) * region_mask.array).sum(axis=(1, 2)).argmax()
    hu, inside, spacing = (
        region_hu[slice_index].astype(float),
        region_mask.array[slice_index],
        region.spacing_mm[1:],
    )
    depth_mm = ndimage.distance_transform_edt(inside, spacing) - spacing.min() / 2
    core = depth_mm >= depth_mm.max() / 2
    core_without_metal = core & ~near_metal[slice_index]
    smoothed = ndimage.gaussian_filter(hu, _SMOOTHING_MM / spacing)
    gradient = np.hypot(*np.gradient(smoothed, *spacing))
    # Against the chest wall or a vessel, even a solid nodule has no edge.
    edge = inside & ndimage.binary_dilation(~inside & (smoothed < _SOLID_HU))
    slice_solid_mm, slice_diameter_mm = (
        float(np.mean(measure_axial_axes(region.with_array(component[None]))))
        for component in (get_largest_component(inside & (smoothed > _SOLID_HU)), inside)
    )
    mask_hu = resample_to_grid(region.with_array(region_hu), mask, AIR_HU)
    mask_depth_mm = ndimage.distance_transform_edt(mask.array, mask.spacing_mm)
    interior = mask_depth_mm >= min(_RIM_MM, mask_depth_mm.max() / 2)
    density = Density(
        core_hu=float(hu[core_without_metal if core_without_metal.any() else core].mean()),
        edge_hu_per_mm=float(np.median(gradient[edge])) if edge.any() else 0.0,
        slice_solid_mm=slice_solid_mm,
        slice_diameter_mm=slice_diameter_mm,
        pixel_mm=float(spacing.mean()),
        solid_mm=slice_solid_mm,
        calcium_fraction=float(np.mean(mask_hu[interior] > _CALCIUM_VOXEL_HU)),
        has_metal=bool((near_metal & region_mask.array).any()),
        has_cavity=has_cavity,
    )
    if density.type in (NoduleType.SOLID, NoduleType.CALCIFIED):
        return density
    solid_mm = _measure_solid_component(mask, mask_hu, region.spacing_mm[0])
    return replace(density, solid_mm=max(slice_solid_mm, solid_mm))


def _measure_solid_component(mask: Volume, hu: np.ndarray, slice_spacing_mm: float) -> float:
    """Return the mean diameter in millimeters of the largest solid component, without thin vessels."""
    is_solid = mask.array & (ndimage.gaussian_filter(hu, _SMOOTHING_MM / mask.spacing_mm) > _SOLID_HU)
    radii = np.maximum(1, np.rint(_MIN_SOLID_MM / 2 / mask.spacing_mm)).astype(int)
    ball = np.linalg.norm(np.moveaxis(np.indices(tuple(2 * radii + 1)), 0, -1) / radii - 1, axis=-1) <= 1
    component = get_largest_component(ndimage.binary_opening(is_solid, ball))
    return float(np.mean(measure_axes(mask.with_array(component), slice_spacing_mm)))

"""Segmentation of nodules into masks on small grids that are finer than the network's."""

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from monai_apps.geometry.morphology import fill_holes, get_largest_component
from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import AIR_HU, Volume, compute_sphere_diameter, read_block
from monai_apps.lung.analysis.lung_segmentation import AERATED_HU
from monai_apps.lung.model.candidates import Candidate

_MAX_GRID_VOXELS = 250_000
_BORDER_VOXELS = 2  # voxels by which a mask may exceed its component
_OUTSIDE_LOGIT = -50

_CAVITY_HU = -500
_SURROUNDINGS_MM = 4.5
_SMOOTHING_MM = 0.4
_DEFAULT_LUNG_HU = -850.0
_MIN_CONTRAST_HU = 100.0
# By diameter in mm: the attenuation at LIDC's contours, from the lung's (0) to the nodule core's (1).
_EDGE_FRACTIONS = {5: 0.47, 15: 0.37}
_ATTACHED_FRACTION = 0.7
_MM_PER_FRACTION = 10.0
_RIM_MM = (1.0, 2.0)
_MAX_INWARD_MM, _MAX_OUTWARD_MM = 3.0, 1.5


def segment_candidate(candidate: Candidate, offset_mm: float = 0.0) -> Volume:
    """Return the network's mask of `candidate`, with sub-voxel precision.

    Args:
        candidate: Its core is where the probability exceeds half of its peak.
        offset_mm: The mask is the level set of the logits whose diameter exceeds the core's by this much,
            which corrects a bias of the training labels. It does not apply to masses.
    """
    logits = candidate.logits
    start = np.array([side.start for side in candidate.box]) - _BORDER_VOXELS
    allowed = ndimage.maximum_filter(np.pad(candidate.mask, _BORDER_VOXELS), size=2 * _BORDER_VOXELS + 1)
    block = np.where(allowed, read_block(logits.array, start, allowed.shape, _OUTSIDE_LOGIT), _OUTSIDE_LOGIT)
    axis_vectors = logits.affine[:3, :3].T
    factor = int(np.clip(np.cbrt(_MAX_GRID_VOXELS / block.size), 1, 3))
    fine_grid = Volume.from_axis_vectors(
        np.empty(np.array(block.shape) * factor, bool),
        axis_vectors / factor,
        logits.to_lps(start + (1 / factor - 1) / 2),
    )
    values = resample_to_grid(
        Volume.from_axis_vectors(block, axis_vectors, logits.to_lps(start)), fine_grid, _OUTSIDE_LOGIT
    )
    core = values >= logit(expit(values.max()) / 2)
    growth = 1 + (0 if candidate.is_mass else offset_mm) / compute_sphere_diameter(
        core.sum() * fine_grid.voxel_mm3
    )
    count = np.clip(round(core.sum() * growth**3), 1, np.count_nonzero(values > _OUTSIDE_LOGIT))
    return fine_grid.with_array(values >= np.partition(values.ravel(), -count)[-count])


def refine_mask(mask: Volume, scan: Volume) -> Volume:
    """Return `mask` with its boundary moved to the edge in the HU of `scan`, and with cavities filled.

    The network's masks are too round, and too large for small nodules. Each boundary point moves in
    proportion to its difference from the edge's attenuation, but never outward into attached tissue.
    """
    grid = mask.crop_to_foreground(int(np.ceil(_SURROUNDINGS_MM / mask.spacing_mm.min())))
    grid = grid.with_array(fill_holes(grid.array))
    hu = ndimage.gaussian_filter(resample_to_grid(scan, grid, AIR_HU), _SMOOTHING_MM / grid.spacing_mm)
    signed_distance_mm = _compute_distance_map(~grid.array, grid) - _compute_distance_map(grid.array, grid)
    hu = fill_cavities(hu, signed_distance_mm < _MAX_OUTWARD_MM)
    lung_hu = estimate_lung_hu(hu[signed_distance_mm > _MAX_OUTWARD_MM])
    core_hu = min(np.median(hu[signed_distance_mm <= signed_distance_mm.min() / 2]), 0)
    if signed_distance_mm.min() < -2 * _RIM_MM[1]:
        rim_hu = np.median(hu[(signed_distance_mm < -_RIM_MM[0]) & (signed_distance_mm > -_RIM_MM[1])])
        core_hu = (
            rim_hu if rim_hu < min(AERATED_HU, core_hu) else core_hu
        )  # a part-solid nodule ends in ground glass
    tissue_fraction = (hu - lung_hu) / max(core_hu - lung_hu, _MIN_CONTRAST_HU)
    edge_fraction = np.interp(
        compute_mask_diameter(mask), list(_EDGE_FRACTIONS), list(_EDGE_FRACTIONS.values())
    )
    shift_mm = np.clip(_MM_PER_FRACTION * (tissue_fraction - edge_fraction), -_MAX_INWARD_MM, _MAX_OUTWARD_MM)
    clearance_mm = _MAX_OUTWARD_MM + 1
    if (is_attached := (tissue_fraction > _ATTACHED_FRACTION) & (signed_distance_mm > clearance_mm)).any():
        np.minimum(shift_mm, 0, out=shift_mm, where=_compute_distance_map(~is_attached, grid) < clearance_mm)
    refined = fill_holes(get_largest_component(signed_distance_mm < shift_mm))
    return grid.with_array(refined) if refined.any() else mask


def fill_cavities(hu: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `hu` with the gas that the tissue in `mask` encloses set to that tissue's median attenuation."""
    is_wall = mask & (hu > _CAVITY_HU)
    is_cavity = fill_holes(is_wall) & ~is_wall
    if not is_cavity.any():
        return hu
    wall_hu = np.median(hu[is_wall]).astype(hu.dtype)
    return np.where(is_cavity, wall_hu, hu)


def estimate_lung_hu(surrounding_hu: np.ndarray) -> float:
    """Return the median attenuation of the aerated lung in `surrounding_hu`, or a default without any."""
    aerated = surrounding_hu[(surrounding_hu < -500) & (surrounding_hu > AIR_HU + 4)]
    return float(np.median(aerated)) if len(aerated) > 20 else _DEFAULT_LUNG_HU


def compute_mask_diameter(mask: Volume) -> float:
    """Return the diameter in millimeters of the sphere with the volume of `mask`."""
    return compute_sphere_diameter(mask.array.sum() * mask.voxel_mm3)


def segment_at_point(scan: Volume, point_lps: np.ndarray) -> Volume:
    """Return the opacity within 6 mm of `point_lps` in `scan`, or a 4 mm sphere if there is none."""
    grid = Volume.create_cube(point_lps, 41, 0.6)
    hu = ndimage.gaussian_filter(resample_to_grid(scan, grid, AIR_HU), 1)
    distance = np.linalg.norm(grid.get_points_lps() - point_lps, axis=-1)
    peak = np.unravel_index(np.where(distance <= 1.5, hu, -np.inf).argmax(), hu.shape)
    lung_hu, peak_hu = np.percentile(hu, 25), min(hu[peak], 50)
    if peak_hu - lung_hu < _MIN_CONTRAST_HU:
        return grid.with_array(distance <= 2)
    components, _ = ndimage.label((hu > (lung_hu + peak_hu) / 2) & (distance <= 6))
    return grid.with_array(components == components[peak])


def _compute_distance_map(mask: np.ndarray, grid: Volume) -> np.ndarray:
    return ndimage.distance_transform_edt(mask, grid.spacing_mm)

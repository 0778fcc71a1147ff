"""The laterality of a finding."""

from typing import Literal

import numpy as np
from scipy import ndimage

from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.anatomy import Anatomy
from monai_apps.lung.analysis.lung_segmentation import AERATED_HU

Side = Literal["left", "right"]

_MAX_CROSSING_MM = 45.0  # how far a lung may extend across the midline
_GRID_SPACING_MM = 2.0

_AIRWAY_HALF_EXTENT_MM = np.array([70.0, 60.0, 45.0])
_AIRWAY_OFFSET_MM = np.array([0.0, 0.0, 25.0])  # toward the trachea
_LUMEN_HU = -700
_MAX_LUMEN_AREA_MM2 = 1000.0
_MIN_TRACHEA_AREA_MM2 = 80.0
_MIN_TRACHEA_LENGTH_MM = 20.0
_WALL_MM = 2.0


def determine_side(anatomy: Anatomy, point_lps: np.ndarray) -> Side:
    """Return the side of the body that a finding at `point_lps` belongs to.

    Far from the midline, that is the side of the midline. Near it, a finding in a central airway takes its
    side of the trachea, and any other finding the side of the nearest lung.
    """
    offset_mm = point_lps[0] - anatomy.midline_x
    if abs(offset_mm) < _MAX_CROSSING_MM and anatomy.scan.contains(point_lps):
        offset_mm = (
            _measure_offset_from_trachea(anatomy, point_lps)
            or _find_nearest_lung(anatomy, point_lps)
            or offset_mm
        )
    return "left" if (offset_mm > 0) != anatomy.is_rotated else "right"


def _crop_mediastinum(anatomy: Anatomy, point_lps: np.ndarray, half_extent_mm: np.ndarray) -> Volume:
    return resample_volume(
        anatomy.scan.crop_around([anatomy.midline_x, *point_lps[1:]], half_extent_mm), _GRID_SPACING_MM
    )


def _measure_offset_from_trachea(anatomy: Anatomy, point_lps: np.ndarray) -> float:
    """Return the x offset in millimeters from the trachea's lower end, or 0 outside the central airways."""
    region = _crop_mediastinum(anatomy, point_lps + _AIRWAY_OFFSET_MM, _AIRWAY_HALF_EXTENT_MM)
    is_air, pixel_mm2 = region.array < _LUMEN_HU, region.spacing_mm[1:].prod()
    # In an axial slice, an airway is a small component of air that does not touch the region's border.
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    sections, _ = ndimage.label(is_air, in_plane)
    areas_mm2 = np.bincount(sections.ravel()) * pixel_mm2
    areas_mm2[np.r_[0, sections[:, [0, -1]].ravel(), sections[:, :, [0, -1]].ravel()]] = np.inf
    is_lumen = (areas_mm2 < _MAX_LUMEN_AREA_MM2)[sections]
    points_lps = region.get_points_lps()
    is_trachea = is_lumen & (areas_mm2 > _MIN_TRACHEA_AREA_MM2)[sections]
    is_trachea &= points_lps[..., 2] > point_lps[2] + _MIN_TRACHEA_LENGTH_MM
    components, _ = ndimage.label(is_lumen)
    if not is_trachea.any():
        return 0.0
    is_airway = components == np.bincount(components[is_trachea]).argmax()
    is_trachea &= is_airway
    if is_trachea.any(axis=(1, 2)).sum() * region.spacing_mm[0] < _MIN_TRACHEA_LENGTH_MM:
        return 0.0
    distances_mm = np.linalg.norm(points_lps - point_lps, axis=-1)
    if distances_mm[is_airway].min() > distances_mm[is_air & ~is_lumen].min(initial=np.inf) + _WALL_MM:
        return 0.0
    return float(point_lps[0] - np.median(points_lps[is_trachea][:, 0]))


def _find_nearest_lung(anatomy: Anatomy, point_lps: np.ndarray) -> int:
    """Return 1 for left, -1 for right or 0 for no air, from a watershed that is seeded in both lungs."""
    from skimage.segmentation import watershed  # slow to import

    region = _crop_mediastinum(anatomy, point_lps, np.array([_MAX_CROSSING_MM + 15, 90, 16]))
    points_lps, is_air = region.get_points_lps(), region.array < AERATED_HU
    offsets_mm = points_lps[..., 0] - anatomy.midline_x
    seeds = np.where(is_air & (np.abs(offsets_mm) > _MAX_CROSSING_MM), np.sign(offsets_mm), 0).astype(int)
    sides = watershed(-ndimage.distance_transform_edt(is_air), seeds, mask=is_air)
    distances_mm = np.where(sides != 0, np.linalg.norm(points_lps - point_lps, axis=-1), np.inf)
    return int(sides.flat[distances_mm.argmin()])

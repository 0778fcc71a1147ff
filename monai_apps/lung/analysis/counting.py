"""Detecting scans that have more nodules than the detector can count."""

import numpy as np
from scipy import ndimage

from monai_apps.errors import warn
from monai_apps.geometry.morphology import dilate_mask
from monai_apps.geometry.resampling import sample_nearest
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.anatomy import Anatomy, subsample_volume
from monai_apps.lung.analysis.lung_segmentation import AERATED_HU
from monai_apps.lung.model.candidates import Candidate
from monai_apps.lung.readers.validation import INCOMPLETE_SCAN

_MAX_FINDING_COUNT = 25
_MIN_FINDING_COUNT = 5  # with fewer findings, the opacities are not counted
_MAX_OPACITY_COUNT = 100  # vessels account for up to about 50
_SAMPLE_SPACING_MM = 2.0
_MAX_CORE_EXTENT_MM = 12.0
_MAX_CORE_ELONGATION = 2.1


def check_finding_count(candidates: list[Candidate], default_threshold: float, scan: Volume) -> None:
    """Warn if the scan has so many nodules that the detector misses or merges many of them.

    The detector's scores fall as nodules become dense, so round opacities are also counted without it.

    Args:
        candidates: The detector's output.
        default_threshold: The score above which a candidate counts.
        scan: HU on the scan's own grid.
    """
    finding_count = sum(candidate.probability > default_threshold for candidate in candidates)
    if finding_count > _MAX_FINDING_COUNT or (
        finding_count >= _MIN_FINDING_COUNT and _count_round_opacities(scan) > _MAX_OPACITY_COUNT
    ):
        problem = "the detector cannot count this many nodules, so many may be missed, merged or undersized"
        warn(problem, INCOMPLETE_SCAN)


def _count_round_opacities(scan: Volume) -> int:
    """Return the number of small, compact components in the lungs that survive an erosion by 2 mm."""
    anatomy = Anatomy(scan)
    sample, lungs = subsample_volume(anatomy.scan, _SAMPLE_SPACING_MM), anatomy.lungs
    cores, _ = ndimage.label(ndimage.binary_erosion(sample.array > AERATED_HU), np.ones((3, 3, 3)))
    bounds = np.reshape(
        [[(side.start, side.stop) for side in box] for box in ndimage.find_objects(cores)], (-1, 3, 2)
    )
    extents_mm = np.ptp(bounds, axis=2) * sample.spacing_mm
    is_round = extents_mm.max(axis=1) <= np.minimum(
        _MAX_CORE_EXTENT_MM, _MAX_CORE_ELONGATION * extents_mm.min(axis=1)
    )
    closed_lungs = lungs.with_array(~dilate_mask(~dilate_mask(lungs.array, 1), 1))
    return int(
        np.count_nonzero(is_round & sample_nearest(closed_lungs, sample.to_lps(bounds.mean(axis=2) - 0.5)))
    )

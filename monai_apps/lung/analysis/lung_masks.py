"""The lung masks of a scan, and the regions in which nodules and masses are detected."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from monai_apps.errors import InputError, warn
from monai_apps.geometry.morphology import dilate_mask
from monai_apps.geometry.resampling import downsample_volume, sample_nearest
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.lung.analysis.lung_segmentation import AERATED_HU, segment_aerated_lung
from monai_apps.lung.readers.validation import INCOMPLETE_SCAN

LOW_RESOLUTION_FACTOR = 3  # an 8 cm mass is then as many voxels wide as a 27 mm nodule
MIN_MASS_MM = 25.0  # detected at low resolution; slightly below the 30 mm that defines a mass

_MIN_LUNG_ML = 50.0
_MAX_AIRWAY_CM2 = 10.0  # the trachea leaves every scan, and takes up to about 5
_MAX_TRUNCATED_CM2 = 15.0
_MARGIN_MM = 15.0
_LOW_RESOLUTION_MARGIN_MM = 45.0
_PROXIMITY_MM = 5.0
_CLOSING_RADIUS_MM = 45.0


class NoLungsError(InputError):
    """The scan is a CT without lungs."""


@dataclass(frozen=True)
class LungMasks:
    """The lungs, on a grid with twice the network's spacing.

    Attributes:
        aerated: The aerated lung and the large airways.
        proximity: 1 within 5 mm of `aerated`, -1 adjacent to other gas such as the bowel's, otherwise 0.
    """

    aerated: Volume
    proximity: Volume

    def crop(self, volume: Volume, margin_mm: float = _MARGIN_MM) -> Volume:
        """Return the bounding box of both lungs in `volume`, the input of `find_lungs`, plus `margin_mm`.

        Nothing is masked, so a nodule on the chest wall or beside consolidation remains complete.
        """
        margin = round(margin_mm / (2 * volume.spacing_mm.mean()))
        [bounding_box] = ndimage.find_objects(self.aerated.array.view(np.uint8))
        return volume.crop(
            tuple(slice(2 * max(side.start - margin, 0), 2 * (side.stop + margin)) for side in bounding_box)
        )

    def create_low_resolution_volume(self, volume: Volume) -> Volume:
        """Return a wider, downsampled crop of `volume`, in which masses have the size of nodules."""
        return downsample_volume(self.crop(volume, _LOW_RESOLUTION_MARGIN_MM), LOW_RESOLUTION_FACTOR)

    def contains_finding(self, points_lps: np.ndarray) -> bool:
        """Return whether the voxels `points_lps`, shape (N, 3), reach a lung and do not border other gas."""
        values = sample_nearest(self.proximity, points_lps)
        lung_count, gas_count = np.count_nonzero(values > 0), np.count_nonzero(values < 0)
        # That gas may be the finding's own cavity.
        return bool(
            lung_count > 0 if 3 * gas_count <= lung_count else self.compute_fraction_inside(points_lps) >= 0.5
        )

    def compute_fraction_inside(self, points_lps: np.ndarray) -> float:
        """Return the fraction of `points_lps`, shape (N, 3), inside `filled`."""
        return float(np.mean(sample_nearest(self.filled, points_lps) > 0))

    @cached_property
    def filled(self) -> Volume:
        """1 in the right lung and 2 in the left, including concavities from masses or consolidation."""
        air_fraction = downsample_volume(self.aerated, 2)
        air, radius = air_fraction.array > 0.5, _CLOSING_RADIUS_MM / air_fraction.spacing_mm.mean()
        result, pad = np.zeros(air.shape, np.uint8), int(radius) + 2
        is_left = np.arange(air.shape[2]) > _find_midline(air)
        for value, lung in ((1, air & ~is_left), (2, air & is_left)):
            for box in ndimage.find_objects(lung.view(np.uint8)):
                # Morphological closing by a sphere.
                is_distant = ndimage.distance_transform_edt(~np.pad(lung[box], pad)) > radius
                inside = ndimage.distance_transform_edt(~is_distant) > radius
                result[box][inside[pad:-pad, pad:-pad, pad:-pad]] = value
        return air_fraction.with_array(result)


def find_lungs(volume: Volume, source: object) -> LungMasks:
    """Segment the lungs, and warn if the scan truncates them.

    Args:
        volume: HU from `resample_volume`.
        source: The scan's name in error messages.

    Raises:
        NoLungsError: If the scan has less than 50 ml of aerated lung.
    """
    downsampled = downsample_volume(volume, 2)
    hu = downsampled.array
    lung = segment_aerated_lung(hu)
    if np.count_nonzero(lung) * downsampled.voxel_mm3 < _MIN_LUNG_ML * 1000:
        raise NoLungsError(f"{source}: no lungs were found. Expected a CT of the chest.")
    radius = max(1, round(_PROXIMITY_MM / downsampled.spacing_mm.mean()))
    gas = dilate_mask((hu < AERATED_HU) & ~dilate_mask(lung, 1), 1) & ~lung
    neighborhood = dilate_mask(lung, radius)
    _warn_if_truncated(downsampled, lung, neighborhood)
    proximity = (neighborhood & ~gas).astype(np.int8) - gas
    return LungMasks(downsampled.with_array(lung), downsampled.with_array(proximity))


def _warn_if_truncated(scan: Volume, lung: np.ndarray, neighborhood: np.ndarray) -> None:
    """Warn if the lungs touch the first or last slice, the image border, or padding."""
    face_cm2 = scan.spacing_mm[1:].prod() / 100
    area = np.count_nonzero(lung, axis=(1, 2)) * face_cm2
    # Resampling can leave empty slices beyond what was scanned.
    first, last = np.flatnonzero((scan.array > AERATED_HU).any(axis=(1, 2)))[[0, -1]]
    if max(area[first], area[last]) > min(_MAX_AIRWAY_CM2, 0.25 * area.max()):
        warn("the scan ends inside the lungs, so nodules beyond it cannot be found", INCOMPLETE_SCAN)
    padding = (dilate_mask(neighborhood, 1) & ~lung & (scan.array <= AIR_HU + 1))[first : last + 1]
    truncated_count = sum(map(np.count_nonzero, (padding, lung[:, [0, -1]], lung[:, :, [0, -1]])))
    if truncated_count * face_cm2 > _MAX_TRUNCATED_CM2:
        warn(
            "the field of view cuts off part of the lungs, so nodules there cannot be found", INCOMPLETE_SCAN
        )


def _find_midline(air: np.ndarray) -> int:
    """Return the index of the sagittal plane near the lungs' center that intersects the least air."""
    profile = air.sum(axis=(0, 1))
    first, last = np.flatnonzero(profile)[[0, -1]] if profile.any() else (0, 0)
    start = first + (last - first) // 4
    return int(start + profile[start : last - (last - first) // 4 + 1].argmin())

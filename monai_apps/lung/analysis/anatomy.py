"""Scan-level anatomy: the midline, and checks of the header's orientation and of respiratory motion."""

from functools import cached_property

import numpy as np
from scipy import ndimage

from monai_apps.errors import warn
from monai_apps.geometry.resampling import reorient_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.lung_segmentation import AERATED_HU, segment_aerated_lung

_SAMPLE_SPACING_MM = 5.0
_BONE_HU = 200
_MIN_SKELETON_ML = 100.0
_MIN_LUNG_ML = 1000.0  # with less aerated lung, the orientation is not checked

_DIRECTIONS = {"posterior": (0, 1), "anterior": (0, -1), "left": (1, 0), "right": (-1, 0)}
_SPINE_HALF_WIDTH_MM = 30.0
_MIN_SPINE_AREA_MM2 = 200.0
_MIN_SPINE_AREA_RATIO = 1.15
_HEART_HALF_WIDTH_MM = 80.0
# Limits of `Anatomy.heart_asymmetry`: for a warning on its own, and to confirm an anterior spine.
_MIRRORED_ASYMMETRY, _ROTATED_ASYMMETRY = -0.2, -0.1

_MOTION_SPACING_MM = 1.25
_NEIGHBOR_OFFSET_MM = 2.5
_MAX_REPETITION_MM = 25.0
_MAX_REPETITION_RATIO = 0.7
_MIN_NEIGHBOR_DIFFERENCE_HU = 30.0
_MIN_LUNG_SAMPLES = 200
_LUNG_WINDOW_HU = (-1000, -200)


def subsample_volume(volume: Volume, spacing_mm: float) -> Volume:
    """Return every n-th voxel along each axis, with n chosen to approximate `spacing_mm`."""
    strides = np.maximum(1, np.rint(spacing_mm / volume.spacing_mm)).astype(int)
    array = volume.array[*(slice(None, None, stride) for stride in strides)]
    return Volume(np.ascontiguousarray(array), volume.affine @ np.diag([*strides, 1]))


class Anatomy:
    """Lazily computed properties of one scan, from voxels sampled about 5 mm apart.

    Args:
        scan: HU on any grid.
    """

    def __init__(self, scan: Volume) -> None:
        self.scan = reorient_volume(scan)
        self._sample = subsample_volume(self.scan, _SAMPLE_SPACING_MM)
        self._strides = np.rint(self._sample.spacing_mm / self.scan.spacing_mm).astype(int)

    @cached_property
    def lungs(self) -> Volume:
        """The boolean mask of the aerated lung."""
        return self._sample.with_array(segment_aerated_lung(self._sample.array))

    @cached_property
    def midline_x(self) -> float:
        """The skeleton's median x coordinate, which a collapsed or resected lung does not displace."""
        hu = self._sample.array
        mask = hu > _BONE_HU
        if mask.sum() * self._sample.voxel_mm3 < _MIN_SKELETON_ML * 1000:
            mask = hu >= min(AERATED_HU, hu.max())
        return float(np.median(self._sample.to_lps(np.argwhere(mask))[:, 0]))

    @cached_property
    def spine_direction(self) -> str:
        """Where the header places the spine relative to the lungs; `posterior` without contrary evidence.

        Unlike the sternum, the ribs and contrast agent, the spine is present in every slice of the lungs.
        """
        if self._lung_bounds is None:
            return "posterior"
        center, half_extent = self._lung_bounds
        bone_indices = np.argwhere(self._sample.array > _BONE_HU)
        offsets = (self._sample.to_lps(bone_indices) - center)[:, :2]
        has_lung, areas_mm2 = self.lungs.array.any(axis=(1, 2)), {}
        for name, (x, y) in _DIRECTIONS.items():
            is_peripheral = offsets / half_extent[:2] @ (x, y) > 0.4
            in_band = np.abs((offsets - (self.midline_x - center[0], 0)) @ (y, x)) < _SPINE_HALF_WIDTH_MM
            counts = np.bincount(bone_indices[is_peripheral & in_band, 0], minlength=len(has_lung))
            areas_mm2[name] = np.percentile(counts[has_lung], 20) * self._sample.spacing_mm[1:].prod()
        areas_mm2["posterior"] = max(_MIN_SPINE_AREA_RATIO * areas_mm2["posterior"], _MIN_SPINE_AREA_MM2)
        return max(areas_mm2, key=areas_mm2.__getitem__)

    @cached_property
    def heart_asymmetry(self) -> float:
        """(right - left) / (right + left) of the lung volume beside the heart; positive for a left heart."""
        if self._lung_bounds is None:
            return 0.0
        center, half_extent = self._lung_bounds
        x, y, z = (self._sample.to_lps(np.argwhere(self.lungs.array)) - (self.midline_x, *center[1:])).T
        is_ventral = y > 0 if self.spine_direction == "anterior" else y < 0
        beside_heart = is_ventral & (np.abs(x) < _HEART_HALF_WIDTH_MM) & (z < 10) & (z > -half_extent[2] / 2)
        return float(-np.sign(x[beside_heart]).sum() / max(beside_heart.sum(), 1))

    @property
    def is_rotated(self) -> bool:
        """Whether both the spine and the heart show that the header's x and y axes are negated."""
        return self.spine_direction == "anterior" and self.heart_asymmetry < _ROTATED_ASYMMETRY

    @cached_property
    def motion_ranges(self) -> list[tuple[float, float]]:
        """The z ranges in millimeters in which the lungs match a distant slice better than a near one."""
        z_stride = max(1, round(_MOTION_SPACING_MM / self.scan.spacing_mm[0]))
        step_mm = z_stride * self.scan.spacing_mm[0]
        neighbor_lag, max_lag = (
            max(1, round(_NEIGHBOR_OFFSET_MM / step_mm)),
            int(_MAX_REPETITION_MM / step_mm),
        )
        slices = self._sample_slices(z_stride)
        lung_masks = ndimage.binary_closing(self.lungs.array, np.ones((1, 3, 3)))  # includes the vessels
        min_count = max(_MIN_LUNG_SAMPLES, lung_masks.sum(axis=(1, 2)).max() / 4)
        is_repeated = np.zeros(len(slices), bool)
        for index in range(len(slices) - 2 * neighbor_lag):
            lung_mask = lung_masks[index * z_stride // self._strides[0]]
            if np.count_nonzero(lung_mask) < min_count:
                continue
            hu = slices[index : index + max_lag + 1, lung_mask]
            differences = np.abs(hu - hu[0]).mean(axis=1)
            lag = 2 * neighbor_lag + differences[2 * neighbor_lag :].argmin()
            if differences[neighbor_lag] > max(
                _MIN_NEIGHBOR_DIFFERENCE_HU, differences[lag] / _MAX_REPETITION_RATIO
            ):
                is_repeated[index : index + lag + 1] = True
        row, column = np.array(self.scan.array.shape[1:]) / 2
        z = self.scan.to_lps([(index * z_stride, row, column) for index in range(len(slices))])[:, 2]
        spans = ndimage.find_objects(ndimage.label(is_repeated)[0])
        return [(float(z[span][0]), float(z[span][-1])) for (span,) in spans]

    def warn_about_scan(self) -> None:
        """Warn if the anatomy contradicts the header's orientation, or shows respiratory motion."""
        if self.is_rotated:
            warn(
                "the header's orientation places the spine anteriorly and the heart on the right, as when "
                "LPS coordinates are stored as RAS; sides follow the anatomy, but coordinates and pictures "
                "follow the header"
            )
        elif self.spine_direction != "posterior":
            warn(
                f"the header's orientation gives the spine's position as {self.spine_direction} instead of "
                "posterior, as when LPS and RAS or two axes are exchanged, so left and right may be wrong"
            )
        elif self.heart_asymmetry < _MIRRORED_ASYMMETRY:
            warn(
                "the header's orientation places the heart on the right; unless disease or dextrocardia "
                "explains this, left and right are exchanged"
            )
        for start_z, stop_z in self.motion_ranges:
            warn(
                f"respiratory motion repeats the anatomy from z = {start_z:.0f} to {stop_z:.0f} mm, "
                "so findings there may be false, duplicated or elongated"
            )

    @cached_property
    def _lung_bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The center and half extent in LPS of the lungs' 10th to 90th percentiles."""
        if self.lungs.array.sum() * self._sample.voxel_mm3 < _MIN_LUNG_ML * 1000:
            return None
        low, high = np.percentile(self._sample.to_lps(np.argwhere(self.lungs.array)), [10, 90], axis=0)
        return (low + high) / 2, np.maximum((high - low) / 2, _SAMPLE_SPACING_MM)

    def _sample_slices(self, z_stride: int) -> np.ndarray:
        """Return every `z_stride`-th slice on the sample's in-plane grid, as means of 2 x 2 pixels."""
        total = np.zeros((len(self.scan.array[::z_stride]), *self._sample.array.shape[1:]), np.float32)
        for row, column in np.ndindex(2, 2):
            pixels = self.scan.array[::z_stride, row :: self._strides[1], column :: self._strides[2]]
            total[:, : pixels.shape[1], : pixels.shape[2]] += pixels
        return (total / 4).clip(*_LUNG_WINDOW_HU)

"""Rasterization of findings on a scan's grid, such that every finding has at least one voxel."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from monai_apps.errors import InputError
from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import Volume


def rasterize_findings(grid: Volume, findings: Iterable[tuple[Volume, int]]) -> Volume:
    """Return a label volume that contains every finding, even one between two slices.

    Where masks overlap, the smaller mask has priority.

    Args:
        grid: The shape and geometry of the result.
        findings: Pairs of a boolean mask on any grid and its positive label value.

    Raises:
        InputError: If a mask lies outside `grid`.
    """
    by_volume = sorted(findings, key=lambda finding: finding[0].array.sum() * finding[0].voxel_mm3)
    max_value = max((value for _, value in by_volume), default=0)
    labels = grid.with_array(np.zeros(grid.array.shape, np.min_scalar_type(max_value)))
    for mask, value in by_volume:
        centroid_lps = mask.to_lps(np.argwhere(mask.array).mean(axis=0))
        region = labels.crop(labels.get_bounding_box(mask.get_corners_lps()))
        coverage = region.with_array(np.zeros(region.array.shape, bool))
        rasterize_mask(coverage, mask, True)
        if not (coverage.array.any() or grid.contains(centroid_lps)):
            raise InputError(
                f"The mask at LPS {centroid_lps.round(1).tolist()} lies outside the image. "
                "Move it into the image, or remove it."
            )
        _assign_label(region, coverage.array, value, centroid_lps)
    return labels


def select_slices(labels: Volume, slice_indices: np.ndarray) -> np.ndarray:
    """Return `labels.array[slice_indices]` without losing a finding.

    A connected component that lies entirely in unselected slices is projected onto the nearest selected one.
    """
    selected = labels.array[slice_indices]
    if len(np.unique(slice_indices)) == len(labels.array):
        return selected
    from skimage.measure import label as label_components  # slow to import

    components = label_components(labels.array)
    for component_id, box in enumerate(ndimage.find_objects(components), start=1):
        slice_distances = np.abs(slice_indices - (box[0].start + box[0].stop - 1) / 2)
        nearest = slice_distances.argmin()
        if box[0].start <= slice_indices[nearest] < box[0].stop:
            continue
        component = components == component_id
        centroid_lps = labels.to_lps([0, *np.argwhere(component).mean(axis=0)[1:]])
        target = labels.with_array(selected[nearest : nearest + 1])
        _assign_label(target, component.any(axis=0, keepdims=True), labels.array[component][0], centroid_lps)
    return selected


def _assign_label(labels: Volume, mask: np.ndarray, value: int, centroid_lps: np.ndarray) -> None:
    """Set the background voxels of `mask` to `value` or, if there are none, the one nearest the centroid."""
    is_background = labels.array == 0
    if (assigned := mask & is_background).any():
        labels.array[assigned] = value
    else:
        distances_mm = np.linalg.norm(labels.get_points_lps() - centroid_lps, axis=-1)
        labels.array.flat[np.where(is_background, distances_mm, np.inf).argmin()] = value


def rasterize_mask(target: Volume, mask: Volume, value: int) -> None:
    """Set `target` to `value` inside `mask`, which may be on another grid, in at least one voxel."""
    region = target.crop(target.get_bounding_box(mask.get_corners_lps()))
    if region.array.size:
        coverage = resample_to_grid(mask.with_array(mask.array.astype(np.float32)), region)
        if coverage.any():
            region.array[coverage >= min(0.5, coverage.max())] = value


def rasterize_sphere(target: Volume, sphere: np.ndarray, value: int) -> None:
    """Set `target` to `value` inside `sphere` (x, y, z, diameter), or at least at its center's voxel."""
    center, radius = sphere[:3], sphere[3] / 2
    region = target.crop_around(center, radius)
    if region.array.size:
        distance = np.linalg.norm(region.get_points_lps() - center, axis=-1)
        region.array[distance <= max(radius, distance.min() if target.contains(center) else 0)] = value

"""Voxel labels from LIDC's contours, masks or spheres."""

from pathlib import Path
from typing import Literal

import numpy as np

from monai_apps.errors import InputError
from monai_apps.geometry.rasterization import rasterize_mask, rasterize_sphere
from monai_apps.geometry.volume import Volume
from monai_apps.lung.datasets import lidc
from monai_apps.lung.datasets.case import Case, create_empty_findings
from monai_apps.lung.readers.formats import read_volume

LabelSource = Literal["outlines", "intersection", "spheres"]

BACKGROUND, NODULE, IGNORED = 0, 1, -1


def rasterize_labels(
    case: Case, scan: Volume, grid: Volume, labels: LabelSource, min_readers: int
) -> np.ndarray:
    """Label every voxel of `grid` as background, nodule or ignored.

    Args:
        case: The annotations.
        scan: The scan on its own grid.
        grid: The grid to label.
        labels: `outlines` uses the user's mask or the 50% consensus of LIDC's contours, and spheres for
            nodules that have neither. `intersection` uses the contours' intersection instead, as in the
            paper. `spheres` uses only centers and diameters (CASED-Sphere).
        min_readers: LIDC nodules outlined by fewer radiologists are ignored, unless annotated.
    """
    target = grid.with_array(np.full(grid.array.shape, BACKGROUND, np.int8))
    for finding in case.excluded:
        rasterize_sphere(target, finding, IGNORED)
    # A sub-volume's header lacks the original scan's origin, which the contours require.
    use_lidc = case.uid in lidc.load_patient_ids() and (case.geometry if case.is_subvolume else not case.mask)
    if labels != "spheres" and use_lidc:
        spheres = _rasterize_contours(
            target, case, case.geometry or lidc.AxialGeometry.from_volume(scan), labels, min_readers
        )
    elif labels != "spheres" and case.mask:
        _rasterize_mask_file(target, case.mask.path, scan)
        spheres = create_empty_findings()
    else:
        spheres = case.nodules
    for nodule in spheres:
        rasterize_sphere(target, nodule, NODULE)
    return target.array


def _rasterize_contours(
    target: Volume, case: Case, geometry: lidc.AxialGeometry, labels: LabelSource, min_readers: int
) -> np.ndarray:
    """Rasterize LIDC's contours into `target`, and return the annotated nodules that they do not cover."""
    is_covered = np.zeros(len(case.nodules), bool)
    for nodule in lidc.load_annotated_nodules(case.uid, geometry):
        is_annotated = (
            np.linalg.norm(case.nodules[:, :3] - nodule.center_lps, axis=1) < case.nodules[:, 3] / 2
        )
        if nodule.reader_count >= min_readers and (
            is_annotated.any() or nodule.reader_count < lidc.MIN_READERS
        ):
            rasterize_mask(target, nodule.intersection if labels == "intersection" else nodule.mask, NODULE)
            is_covered |= is_annotated
    return case.nodules[~is_covered]


def _rasterize_mask_file(target: Volume, path: Path, scan: Volume) -> None:
    mask = read_volume(path)
    corners, expected = (np.sort(volume.get_corners_lps(), axis=0) for volume in (mask, scan))
    if not np.allclose(corners, expected, atol=scan.spacing_mm.max()):
        raise InputError(
            f"{path}: its bounds differ from the scan's by {np.abs(corners - expected).max():.1f} mm; "
            f"expected at most {scan.spacing_mm.max():.1f} mm. Save it with the scan's geometry."
        )
    rasterize_mask(target, mask.with_array(mask.array > 0), NODULE)

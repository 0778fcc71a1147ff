"""Validation samples: held-out nodules in whole scans, in cubes, and pasted into validation scans.

Training inserts tissue fractions. Validation blends the source's HU instead, so that a network gains
nothing here from artifacts of the training insertion.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from scipy import ndimage

from monai_apps.geometry.volume import AIR_HU, Volume, read_block
from monai_apps.lung.datasets import lidc
from monai_apps.lung.datasets.cache import CachedCase
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.training.data import LungTrainingData
from monai_apps.lung.training.templates import InsertionPoints, SourceNodule
from monai_apps.lung.transforms import to_meta_tensor

_PATCH_SIZE = 48
_MASS_COUNT = 12
_MASS_MM = (35, 80)


@dataclass(frozen=True)
class ValidationSample:
    """One item of validation.

    Attributes:
        source: `scans`, `cubes`, `implants` (pasted nodules) or `masses` (pasted and enlarged).
        image: The scan or cube.
        nodule: The central nodule of a cube, or the nodule to paste.
        seed: Seeds the pasting.
    """

    source: str
    image: CachedCase
    nodule: SourceNodule | None = None
    seed: int = 0


def list_validation_samples(data: LungTrainingData) -> list[ValidationSample]:
    """Return a sample for every validation scan, cube and crop, and some masses if those are trained."""
    samples = [ValidationSample("scans", scan) for scan in data.val_scans]
    samples += [ValidationSample("cubes", nodule.source, nodule) for nodule in data.val_cubes]
    targets = [
        scan for scan in data.val_scans if len(scan.load_array("sites")) and not scan.case.is_partly_marked
    ]
    solid = [nodule for nodule in data.val_crops if data.low_resolution_scans and nodule.is_solid]
    largest = sorted(solid, key=lambda nodule: -nodule.diameter_voxels)[:_MASS_COUNT]
    for source, nodules in (("implants", data.val_crops), ("masses", largest)) if targets else ():
        samples += [
            ValidationSample(source, targets[index % len(targets)], nodule, index)
            for index, nodule in enumerate(nodules)
        ]
    return samples


class LoadValidationSampled(MapTransform):
    """Replaces the `ValidationSample` by the output of `CropLungsd`; adds `sample` and `truth`.

    `truth` lists each nodule's x, y, z, diameter, texture and source case.

    Args:
        keys: The one key of the sample.
        crop_lungs: Whether candidates are restricted to the lungs.
    """

    def __init__(self, keys: KeysCollection, crop_lungs: bool = True) -> None:
        super().__init__(keys)
        self.crop_lungs = crop_lungs

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return a transformed copy of `data`."""
        [key] = self.keys
        sample: ValidationSample = data[key]
        cached, nodule, rng = sample.image, sample.nodule, np.random.default_rng(sample.seed)
        image = cached.volume
        context: dict[Hashable, Any] = {}
        if sample.source in ("scans", "masses") and self.crop_lungs:
            context = {"lungs": cached.lungs, "low_resolution": cached.low_resolution.volume}
        if nodule is None:
            truth = [_describe_nodule(cached.case, sphere, sphere) for sphere in cached.case.nodules]
        elif sample.source == "cubes":
            truth = [_describe_nodule(cached.case, nodule.annotation, nodule.annotation)]
        else:
            is_mass = sample.source == "masses"
            diameter_mm = rng.uniform(*_MASS_MM) if is_mass else nodule.annotation[3]
            pasted, center = _paste_nodule(
                nodule, diameter_mm, cached.low_resolution if is_mass else cached, rng
            )
            truth = [_describe_nodule(nodule.source.case, nodule.annotation, np.r_[center, diameter_mm])]
            if is_mass:  # it is only in the low-resolution volume, so a corner replaces the scan
                image, context["low_resolution"] = image.crop((slice(0, 8),) * 3), pasted
            else:
                image = pasted
        return {**data, **context, key: to_meta_tensor(image), "sample": sample, "truth": truth}


def _paste_nodule(
    nodule: SourceNodule, diameter_mm: float, target: CachedCase, rng: np.random.Generator
) -> tuple[Volume, np.ndarray]:
    """Return `target` with the nodule, cropped unless it is low-resolution, and the nodule's LPS center."""
    volume, (hu, mask) = target.volume, nodule.read_context()
    weight = ndimage.gaussian_filter(
        ndimage.binary_dilation(mask, np.ones((3, 3, 3))).astype(np.float32), 0.5
    )
    diameter = diameter_mm / volume.spacing_mm.mean()
    _, point = InsertionPoints({0: target}).sample_point(diameter / 3 if target.prefix else diameter, rng)
    if target.prefix:
        hu, weight = (
            ndimage.zoom(array, diameter / nodule.diameter_voxels, order=1) for array in (hu, weight)
        )
        corner, shape = np.zeros(3, int), volume.array.shape
    else:
        corner, shape = point - _PATCH_SIZE // 2 + rng.integers(-4, 4, 3), (_PATCH_SIZE,) * 3
    start = len(hu) // 2 - (point - corner)
    background = read_block(volume.array, corner, shape).astype(np.float32)
    foreground, weight = read_block(hu, start, shape, AIR_HU), read_block(weight, start, shape, 0)
    blend = background + weight * np.maximum(foreground - background, 0)
    return Volume.from_axis_vectors(blend, volume.affine[:3, :3].T, volume.to_lps(corner)), volume.to_lps(
        point - 0.5
    )


def _describe_nodule(case: Case, annotation: np.ndarray, sphere: np.ndarray) -> tuple[Any, ...]:
    texture = lidc.get_texture(case.uid, case.geometry, tuple(annotation)) if case.geometry else ""
    return *sphere.tolist(), texture if sphere[3] == annotation[3] else "", case

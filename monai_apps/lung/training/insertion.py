"""Copy-paste augmentation: inserting real nodules, and masses made from them, into training patches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor
from torch.nn.functional import grid_sample

from monai_apps.engines.datasets import copy_to_device, create_rng
from monai_apps.lung.analysis.lung_masks import MIN_MASS_MM
from monai_apps.lung.datasets.labels import NODULE
from monai_apps.lung.training import augmentation
from monai_apps.lung.training.data import LungTrainingData
from monai_apps.lung.training.templates import SOFT_TISSUE_HU, InsertionPoints
from monai_apps.lung.training.transforms import Batch
from monai_apps.lung.training.volume_store import VolumeStore

_FAINT_FRACTION = 0.12
_FADED_CONTRAST = (0.15, 0.45)
_MIN_FADED_MM = 5.0  # a smaller faded nodule is indistinguishable from noise
_MAX_MASS_MM = 90.0
_MAX_NEIGHBOR_COUNT = 12


class Insertion(NamedTuple):
    """One template to insert into one patch.

    Attributes:
        patch_index: The patch's index in the batch.
        nodule_index: The template's index in `TrainingData.source_nodules`.
        zoom: Its magnification.
        displacement: Its offset from the patch's sampled voxel, in voxels.
        contrast: The factor on its tissue fraction.
        is_mass: Whether it is a lobe of a homogeneous mass with a sharp margin.
        is_neighbor: Whether its position is random, so that it is dropped unless that is in the lung.
    """

    patch_index: int
    nodule_index: int
    zoom: float = 1.0
    displacement: Sequence[int] = (0, 0, 0)
    contrast: float = 1.0
    is_mass: bool = False
    is_neighbor: bool = False


class RandSelectNodulesd(Randomizable, Transform):
    """Moves some foreground patches to random lung positions, and adds `insertions` for `InsertNodulesd`.

    Args:
        data: The source nodules and the target scans.
        patch_size: The side of a patch, which is also the largest diameter of a full-resolution insertion.
        prob: The probability of moving a foreground patch. It is 1 if no training image has a nodule.
        mass_prob: The probability that the inserted lesion is a mass in a low-resolution volume.
        faint_prob: Otherwise, the probability that it is one of the least dense nodules.
        fade_prob: The probability that it is a solid nodule faded to ground glass.
        enlarge_prob: The probability that it is a nodule enlarged to at least 15 mm, or a mass.
        neighbors_prob: The probability that an inserted nodule gets up to 12 neighbors.
    """

    def __init__(
        self,
        data: LungTrainingData,
        patch_size: int,
        prob: float,
        mass_prob: float = 0.0,
        faint_prob: float = 0.0,
        fade_prob: float = 0.0,
        enlarge_prob: float = 0.0,
        neighbors_prob: float = 0.0,
    ) -> None:
        self.prob = prob if any(len(image.load_array("positives")) for image in data.images) else 1.0
        self.patch_size, self.mass_prob, self.neighbors_prob = patch_size, mass_prob, neighbors_prob
        self.cumulative_probs = np.cumsum([faint_prob, fade_prob, enlarge_prob])
        self.points = InsertionPoints(dict(enumerate(data.scans)))
        self.mass_points = InsertionPoints(
            dict(zip(data.mined_low_resolution_scans, data.low_resolution_scans, strict=True))
        )
        self.spacing_mm = data.scans[0].volume.spacing_mm.mean()
        self.mass_spacing_mm = (
            data.low_resolution_scans[0].volume.spacing_mm.mean() if data.low_resolution_scans else np.nan
        )

        self.nodules = nodules = data.source_nodules
        by_density = sorted(range(len(nodules)), key=lambda index: nodules[index].density)
        solid = [index for index in by_density if nodules[index].is_solid] or by_density[-1:]
        solid.sort(key=lambda index: -nodules[index].diameter_voxels)
        self.faint_indices = by_density[: 1 + int(_FAINT_FRACTION * len(nodules))]
        self.fade_indices = [i for i in solid if nodules[i].annotation[3] >= _MIN_FADED_MM] or solid
        self.large_indices = solid[: 1 + len(solid) // 4]

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        rng, image_indices, centers = create_rng(self), data["image_index"].copy(), data["center"].copy()
        insertions = []
        is_selected = data["is_foreground"] & (rng.random(len(centers)) < self.prob) & bool(self.points)
        for patch_index in np.flatnonzero(is_selected).tolist():
            if self.mass_points and rng.random() < self.mass_prob:
                diameter = _sample_log_uniform(rng, MIN_MASS_MM, _MAX_MASS_MM) / self.mass_spacing_mm
                # Few points are so deep that a whole mass is clear of the pleura.
                points, clearance = self.mass_points, diameter / 3
                insertions += self._sample_mass(patch_index, diameter, rng)
            else:
                points, (lesion, clearance) = self.points, self._sample_lesion(patch_index, rng)
                insertions += lesion + self._sample_neighbors(patch_index, rng)
            image_indices[patch_index], centers[patch_index] = points.sample_point(clearance, rng)
        return {**data, "image_index": image_indices, "center": centers, "insertions": insertions}

    def _sample_lesion(self, patch_index: int, rng: np.random.Generator) -> tuple[list[Insertion], float]:
        """Return the insertions of one full-resolution lesion, and the diameter to keep clear for it."""
        match np.searchsorted(self.cumulative_probs, rng.random(), side="right"):
            case 0:
                insertion = Insertion(patch_index, _sample_index(self.faint_indices, rng))
            case 1:
                contrast = rng.uniform(*_FADED_CONTRAST)
                insertion = Insertion(patch_index, _sample_index(self.fade_indices, rng), contrast=contrast)
            case 2:
                diameter = _sample_log_uniform(
                    rng, min(15 / self.spacing_mm, self.patch_size), self.patch_size
                )
                if rng.random() < 0.5:
                    return self._sample_mass(patch_index, diameter, rng), diameter / 2
                index = _sample_index(self.large_indices, rng)
                zoom = np.clip(diameter / self.nodules[index].diameter_voxels, 1, 2.2)
                insertion = Insertion(patch_index, index, zoom)
            case _:
                insertion = Insertion(patch_index, int(rng.integers(len(self.nodules))))
        return [insertion], insertion.zoom * self.nodules[insertion.nodule_index].diameter_voxels

    def _sample_mass(self, patch_index: int, diameter: float, rng: np.random.Generator) -> list[Insertion]:
        lobe_count, lobes = int(rng.integers(1, 4)), []
        for _ in range(lobe_count):
            nodule = self.nodules[index := _sample_index(self.large_indices, rng)]
            zoom = diameter / nodule.diameter_voxels / lobe_count**0.25
            displacement = rng.normal(0, 0.15 * diameter * (lobe_count > 1), 3).astype(int).tolist()
            lobes.append(Insertion(patch_index, index, zoom, displacement, 1 / nodule.density, is_mass=True))
        return lobes

    def _sample_neighbors(self, patch_index: int, rng: np.random.Generator) -> list[Insertion]:
        if rng.random() >= self.neighbors_prob:
            return []
        count, reach = rng.integers(1, _MAX_NEIGHBOR_COUNT + 1), self.patch_size // 2
        displacements = rng.integers(-reach, reach + 1, (count, 3)).tolist()
        return [
            Insertion(patch_index, index, displacement=displacement, is_neighbor=True)
            for index, displacement in zip(
                rng.integers(len(self.nodules), size=count).tolist(), displacements, strict=True
            )
        ]


class InsertNodulesd(Randomizable, Transform):
    """Adds the `insertions` to `image` and `label`. It follows the spatial transform, to interpolate once.

    A template displaces air and leaves tissue unchanged, so it merges with vessels and the chest wall.

    Args:
        data: The source nodules.
        device: The device of the patches.
        zoom: The range of a template's random magnification. None disables its affine augmentation.
    """

    def __init__(
        self, data: LungTrainingData, device: torch.device, zoom: Sequence[float] | None = None
    ) -> None:
        templates: list = [nodule.template for nodule in data.source_nodules]
        self.stores = [VolumeStore(templates, key, device, fill=0) for key in ("tissue", "label")]
        self.zoom = zoom

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        if not data["insertions"]:
            return data
        image, label = data["image"].clone(), data["label"].clone()
        random = augmentation.BatchRandom(create_rng(self), image.device)
        columns = {
            name: np.array(values)
            for name, values in zip(Insertion._fields, zip(*data["insertions"], strict=True), strict=True)
        }
        patch_indices, rows = np.unique(columns["patch_index"], return_inverse=True)
        patches, targets = (
            copy_to_device(array, image.device, torch.int64) for array in (patch_indices, rows)
        )
        positions = data["offset"][columns["patch_index"]] + columns["displacement"]
        hu = image[patches]
        smooth_hu = augmentation.blur_volumes(hu, 1.5)

        tissue, mask = self._resample_templates(columns, positions, hu, random.rng)
        voxels = np.clip(positions + hu.shape[1] // 2, 0, hu.shape[1] - 1)
        is_in_lung = smooth_hu[targets, *copy_to_device(voxels.T, hu.device, torch.int64)] < -600
        is_kept = (is_in_lung | copy_to_device(~columns["is_neighbor"], hu.device, torch.bool)).view(
            -1, 1, 1, 1
        )
        tissue, mask = (
            torch.zeros_like(hu).index_add_(0, targets, part * is_kept) for part in (tissue, mask)
        )

        has_mass = np.isin(patch_indices, columns["patch_index"][columns["is_mass"]])
        # A mass is homogeneous, so it gets an attenuation and noise of its own. Calcium exceeds 1.
        mass_hu = random.sample_uniform(-10, 90, len(hu)) + random.sample_uniform(
            0, 25, len(hu)
        ) * random.sample_noise(*hu.shape)
        image[patches] = torch.where(
            copy_to_device(has_mass, hu.device, torch.bool).view(-1, 1, 1, 1),
            hu + tissue.clamp(max=1) * (mass_hu - hu).clamp(min=0),
            hu + tissue * (SOFT_TISSUE_HU - hu).clamp(min=0),
        )
        # The part inside the chest wall is invisible, so it is not labeled. Enclosed vessels are.
        is_visible = (hu < -200) | (smooth_hu < -250)
        label[patches] = label[patches].masked_fill((mask > 0) & is_visible, NODULE)
        return {**data, "image": image, "label": label}

    def _resample_templates(
        self, columns: dict[str, np.ndarray], positions: np.ndarray, hu: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the tissue fraction and the mask (0 or 1) of each insertion, on the patch's grid."""
        indices, zooms = columns["nodule_index"], columns["zoom"]
        matrices = np.eye(3) / zooms[:, None, None]
        if self.zoom:
            is_warped = (zooms != 1) | (rng.random(len(zooms)) < 0.6)
            matrices = augmentation.sample_affine(rng, self.zoom, is_warped) @ matrices
        shapes = self.stores[0].shapes[indices]
        size = int(shapes.max())
        templates = torch.stack(
            [store.read_blocks(indices, (shapes - size) // 2, size) for store in self.stores], 1
        )
        grid = augmentation.create_sampling_grid(matrices, positions, hu.shape[1], size, hu.device)
        tissue, coverage = grid_sample(templates, grid, align_corners=False).unbind(1)
        contrast, sharpness, is_mass = (
            copy_to_device(values, hu.device, torch.float32).view(-1, 1, 1, 1)
            for values in (columns["contrast"], np.maximum(zooms, 1), columns["is_mass"])
        )
        tissue = torch.where(contrast < 1, tissue.clamp(max=1), tissue) * contrast
        sharpened = (0.5 + (tissue - 0.5) * sharpness).clamp(0, 1)
        tissue, coverage = (torch.where(is_mass > 0, sharpened, part) for part in (tissue, coverage))
        # A nodule smaller than a voxel keeps its highest-coverage voxel.
        return tissue, (coverage >= coverage.amax((1, 2, 3), keepdim=True).clamp(0.2, 0.5)).float()


def _sample_index(indices: Sequence[int], rng: np.random.Generator) -> int:
    return indices[int(rng.integers(len(indices)))]


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))

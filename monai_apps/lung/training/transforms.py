"""MONAI transforms that build and augment a batch of training patches.

`image` (HU) and `label` have shape (B, D, H, W): the samples take the place of channels. `is_foreground`,
shape (B,), marks the patches that were sampled for a nodule. `offset`, shape (B, 3), is the sampled voxel's
offset from the center of its patch.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor
from torch.nn.functional import grid_sample

from monai_apps.engines.datasets import copy_to_device, create_rng
from monai_apps.lung.datasets.labels import IGNORED, NODULE
from monai_apps.lung.training import augmentation
from monai_apps.lung.training.augmentation import BatchRandom
from monai_apps.lung.training.cased import RandCurriculumCropd
from monai_apps.lung.training.volume_store import VolumeStore

type Batch = Mapping[Hashable, Any]


class RandSampleLocationsd(Randomizable, Transform):
    """Adds `image_index`, `center` and `is_foreground` for a batch, from CASED's sampler at `step`.

    Args:
        crop: Holds the sampler.
        batch_size: The number of patches.
    """

    def __init__(self, crop: RandCurriculumCropd, batch_size: int) -> None:
        self.sampler, self.batch_size = crop.sampler, batch_size

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        cells = self.sampler.draw_batch(data["step"], create_rng(self), self.batch_size)
        centers = cells.corners + self.sampler.cell_size // 2
        return {**data, "image_index": cells.images, "center": centers, "is_foreground": cells.is_foreground}


class RandReadPatchesd(Randomizable, Transform):
    """Adds `image`, `label` and `offset` for each `image_index` and `center`.

    Args:
        crop: Holds the images, the patch size and the jitter.
        device: The device of the patches, and so of all later transforms.
    """

    def __init__(self, crop: RandCurriculumCropd, device: torch.device) -> None:
        self.size, self.jitter = crop.size, crop.jitter
        self.stores = {
            "image": VolumeStore(crop.images, "image", device),
            "label": VolumeStore(crop.images, "label", device, crop.label_fill),
        }

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        offsets = create_rng(self).integers(-self.jitter, self.jitter + 1, data["center"].shape)
        corners = data["center"] - offsets - self.size // 2
        patches: Batch = {
            key: store.read_blocks(data["image_index"], corners, self.size)
            for key, store in self.stores.items()
        }
        return {**data, **patches, "offset": offsets}


class RandAffineElasticd(Randomizable, Transform):
    """Flips each patch, may rotate, scale and deform it, and crops its center.

    Args:
        spatial_size: The side of the output. Labels beyond the input are ignored, so use a larger input.
        prob: The probability of rotation and scaling. Other patches are not interpolated, as at inference.
        zoom: The range of the magnification.
        elastic_prob: The probability that a rotated patch is also deformed.
        elastic_voxels: The standard deviation of the displacement.
    """

    def __init__(
        self,
        spatial_size: int,
        prob: float,
        zoom: Sequence[float],
        elastic_prob: float = 0,
        elastic_voxels: float = 1,
    ) -> None:
        self.size, self.prob, self.zoom = spatial_size, prob, zoom
        self.elastic_prob, self.elastic_voxels = elastic_prob, elastic_voxels

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        image, rng = data["image"], create_rng(self)
        count, source_size = image.shape[:2]
        is_warped = rng.random(count) < self.prob
        matrices = augmentation.sample_affine(rng, self.zoom, is_warped)
        grid = augmentation.create_sampling_grid(
            matrices, np.zeros((count, 3)), self.size, source_size, image.device
        )
        if len(deformed := np.flatnonzero(is_warped & (rng.random(count) < self.elastic_prob))):
            noise = BatchRandom(rng, image.device).sample_smooth_noise(3 * len(deformed), self.size, 4)
            displacements = noise.unflatten(0, (-1, 3)).movedim(1, -1) * (
                2 * self.elastic_voxels / source_size
            )
            grid[copy_to_device(deformed, image.device, torch.int64)] += displacements
        # The shift turns the zero padding into IGNORED.
        label = grid_sample(data["label"][:, None] - IGNORED, grid, "nearest", align_corners=False) + IGNORED
        return {
            **data,
            "image": grid_sample(image[:, None], grid, padding_mode="border", align_corners=False)[:, 0],
            "label": label[:, 0],
            "offset": np.linalg.solve(matrices, data["offset"][..., None])[..., 0].round().astype(int),
        }


class RandParenchymaTextured(Randomizable, Transform):
    """Adds emphysema or diffuse ground-glass opacity to the lung around any nodule.

    Args:
        emphysema_prob: The probability of emphysema.
        ground_glass_prob: The probability of ground-glass opacity.
    """

    def __init__(self, emphysema_prob: float, ground_glass_prob: float) -> None:
        self.probs = {
            augmentation.add_emphysema: emphysema_prob,
            augmentation.add_ground_glass: ground_glass_prob,
        }

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        hu, random = data["image"].clone(), BatchRandom(create_rng(self), data["image"].device)
        for effect, prob in self.probs.items():
            _apply_to_subset(partial(effect, random=random), random.rng.random(len(hu)) < prob, hu)
        return {**data, "image": torch.where(data["label"] == NODULE, data["image"], hu)}


class RandNoduleContentd(Randomizable, Transform):
    """Adds a cavity or a metal marker to the nodule of a foreground patch. Its label is unchanged.

    Args:
        cavity_prob: The probability of a cavity, which only a nodule of at least 200 voxels gets.
        metal_prob: The probability of a metal marker.
    """

    def __init__(self, cavity_prob: float, metal_prob: float) -> None:
        self.probs = {augmentation.add_cavity: cavity_prob, augmentation.add_metal_marker: metal_prob}

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        hu, random = data["image"].clone(), BatchRandom(create_rng(self), data["image"].device)
        mask = (data["label"] == NODULE).float()
        for effect, prob in self.probs.items():
            is_selected = data["is_foreground"] & (random.rng.random(len(hu)) < prob)
            _apply_to_subset(partial(effect, random=random), is_selected, hu, mask)
        return {**data, "image": hu}


class RandAcquisitionArtifactsd(Randomizable, Transform):
    """Simulates other slice thicknesses, doses, reconstruction kernels and levels of inspiration.

    Args:
        thick_prob: The probability of slices 1.4 to 2.4 voxels thick.
        thicker_prob: The probability of slices 2.4 to 4 voxels thick.
        noise_prob: The probability of a lower dose.
        kernel_prob: The probability of a sharper or softer kernel.
    """

    def __init__(self, thick_prob: float, thicker_prob: float, noise_prob: float, kernel_prob: float) -> None:
        self.thick_prob, self.thicker_prob = thick_prob, thicker_prob
        self.noise_prob, self.kernel_prob = noise_prob, kernel_prob

    def __call__(self, data: Batch) -> Batch:
        """Return a transformed copy of `data`."""
        hu, random = data["image"].clone(), BatchRandom(create_rng(self), data["image"].device)
        thickness, noise, kernel = random.rng.random((3, len(hu)))
        simulate_thickness = partial(augmentation.simulate_slice_thickness, random=random)
        for effect, is_selected in (
            (partial(simulate_thickness, thickness_voxels=(1.4, 2.4)), thickness < self.thick_prob),
            (partial(simulate_thickness, thickness_voxels=(2.4, 4)), 1 - thickness < self.thicker_prob),
            (partial(augmentation.add_noise, random=random), noise < self.noise_prob),
            (partial(augmentation.simulate_kernel, random=random), kernel < self.kernel_prob),
        ):
            _apply_to_subset(effect, is_selected, hu)
        # Scaling changes the attenuation of the lung, and leaves soft tissue near 0 HU.
        hu.mul_(random.sample_uniform(0.88, 1.08, len(hu))).add_(random.sample_uniform(-35, 35, len(hu)))
        return {**data, "image": hu}


def _apply_to_subset(
    effect: Callable[..., Tensor], is_selected: np.ndarray, hu: Tensor, *args: Tensor
) -> None:
    """Replace the selected samples of `hu` in place by `effect` of them and of their rows in `args`."""
    if is_selected.any():
        indices = copy_to_device(np.flatnonzero(is_selected), hu.device, torch.int64)
        hu[indices] = effect(hu[indices], *(tensor[indices] for tensor in args))

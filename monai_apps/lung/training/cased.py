"""CASED for any imbalanced segmentation in any number of dimensions: a crop and a mining handler."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.config import KeysCollection
from monai.networks import eval_mode
from monai.transforms import MapTransform, Randomizable
from scipy.special import logit

from monai_apps.engines.datasets import create_rng
from monai_apps.geometry.morphology import dilate_mask
from monai_apps.geometry.volume import read_block
from monai_apps.lung.training.sampler import CurriculumSampler, Decay
from monai_apps.runtime.distributed import all_gather_results, get_rank_shard
from monai_apps.runtime.threads import prefetch_map

_CLEARANCE_VOXELS = 2


class RandCurriculumCropd(Randomizable, MapTransform):
    """Extracts a patch at a cell from `CurriculumSampler`, and adds the cell's `source`.

    The curriculum samples across all images, so they are an argument and not the transform's input. The input
    may contain the `step`; otherwise a `HardNegativeMiner` counts the steps.

    Args:
        keys: The channel-first arrays to crop. They are reflected at their borders.
        images: A dataset of dictionaries with those keys. It is read at every call, so cache it.
        spatial_size: The side of a patch, in voxels.
        label_key: The one-channel label: positive for foreground, negative for ignored voxels.
        cell_size: The side of a sampler's cell, in voxels.
        foreground_share: The schedule of the probability of a foreground cell.
        hard_share: The schedule of the probability of a hard negative among the other cells.
        foreground: For each image, the voxel indices to sample as foreground. None selects all of them.
        jitter: The maximum offset of a patch's center from its cell's, in voxels.
        label_fill: The label outside the image. None reflects the label.
    """

    def __init__(
        self,
        keys: KeysCollection,
        images: Sequence[Mapping[Hashable, Any]],
        spatial_size: int,
        label_key: str = "label",
        cell_size: int = 8,
        foreground_share: Decay = Decay(start=1.0, half_life=150, floor=0.45),  # noqa: B008
        hard_share: Decay = Decay(start=0.85, half_life=5000, floor=0.7),  # noqa: B008
        foreground: Sequence[np.ndarray] | None = None,
        jitter: int = 0,
        label_fill: int | None = None,
    ) -> None:
        MapTransform.__init__(self, keys)
        self.images, self.size, self.jitter, self.step = images, spatial_size, jitter, 0
        self.label_key, self.label_fill = label_key, label_fill
        shapes, voxels = [], []
        for index in range(len(images)):
            label = np.asarray(images[index][label_key])[0]
            shapes.append(label.shape)
            voxels.append(np.argwhere(label > 0) if foreground is None else foreground[index])
        self.sampler = CurriculumSampler(shapes, voxels, cell_size, foreground_share, hard_share)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return `data` with the patches, their `offset` and their `source`."""
        rng = create_rng(self)
        draw = self.sampler.draw(data.get("step", self.step), rng)
        center = np.add(draw.corner, self.sampler.cell_size // 2)
        offset = rng.integers(-self.jitter, self.jitter + 1, len(center))
        corner, shape, image = (
            center - offset - self.size // 2,
            [self.size] * len(center),
            self.images[draw.image],
        )
        patches = {}
        for key in self.keys:
            array, fill = np.asarray(image[key]), self.label_fill if key == self.label_key else None
            patches[key] = read_block(array, [0, *corner], [len(array), *shape], fill)
        return {**data, **patches, "offset": offset, "source": draw.source.value}


class HardNegativeMiner:
    """After each epoch, predicts the next few images and passes their false positives to a crop's sampler.

    The paper mines concurrently with training; alternating keeps a run reproducible. Loader workers have
    copies of the crop, so they must restart each epoch. An image's `searched` mask, if any, restricts mining.

    Args:
        crop: Provides the images and the sampler.
        inferer: Maps a batch of one whole image and the network to one or two logits per voxel.
        images_per_epoch: The number of images to mine. 0 disables mining.
        threshold: The probability above which a background voxel is a false positive.
        cells_per_image: The maximum number of hard cells per image, by descending logit.
        image_indices: The images to mine. None selects all.
        flip: Flip an image differently on each pass, to find orientation-dependent errors.
        image_key: The key of the network's input.
    """

    def __init__(
        self,
        crop: RandCurriculumCropd,
        inferer: Callable[..., torch.Tensor],
        images_per_epoch: int = 2,
        threshold: float = 0.5,
        cells_per_image: int = 300,
        image_indices: Sequence[int] | None = None,
        flip: bool = False,
        image_key: str = "image",
    ) -> None:
        self.crop, self.inferer, self.flip, self.image_key = crop, inferer, flip, image_key
        self.image_indices = range(len(crop.images)) if image_indices is None else image_indices
        self.images_per_epoch = min(images_per_epoch, len(self.image_indices))
        self.threshold, self.cells_per_image = threshold, cells_per_image

    def attach(self, engine: Engine) -> None:
        """Register with the trainer."""
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        """Mine this epoch's images, and add the curriculum's state to the metrics of `engine`."""
        state, sampler = engine.state, self.crop.sampler
        positions = range((state.epoch - 1) * self.images_per_epoch, state.epoch * self.images_per_epoch)
        with eval_mode(engine.network):
            inputs = prefetch_map(
                self._load_image, get_rank_shard(positions), thread_count=int(state.device.type == "cuda")
            )
            false_positives = all_gather_results([self._mine_image(engine, *item) for item in inputs])
        for position, voxels in zip(positions, false_positives, strict=True):
            sampler.update_hard(
                self.image_indices[position % len(self.image_indices)], voxels, self.cells_per_image
            )
        foreground_share = sampler.foreground_share(state.iteration)
        hard_share = sampler.hard_share(state.iteration) if len(sampler.hard) else 0.0
        state.metrics |= {
            "curriculum/foreground_share": foreground_share,
            "curriculum/hard_share": (1 - foreground_share) * hard_share,
            "curriculum/hard_cells": len(sampler.hard),
        }

    def _update_step(self, engine: Engine) -> None:
        self.crop.step = engine.state.iteration

    def _load_image(self, position: int) -> tuple[Mapping[Hashable, Any], tuple[int, ...], torch.Tensor]:
        cycle, index = divmod(position, len(self.image_indices))
        item = self.crop.images[self.image_indices[index]]
        image = np.asarray(item[self.image_key])
        axes = tuple(1 + axis for axis in range(image.ndim - 1) if self.flip and cycle >> axis & 1)
        return item, axes, torch.from_numpy(np.flip(image, axes).astype(np.float32, order="C"))[None]

    def _mine_image(
        self, engine: Any, item: Mapping[Hashable, Any], axes: tuple[int, ...], batch: torch.Tensor
    ) -> np.ndarray:
        output = np.flip(self.inferer(batch.to(engine.state.device), engine.network)[0].cpu().numpy(), axes)
        logits = output[0] if len(output) == 1 else output[1:].max(axis=0) - output[0]
        voxels = find_false_positives(logits, np.asarray(item[self.crop.label_key])[0], self.threshold)
        return voxels[np.asarray(item["searched"])[0][tuple(voxels.T)]] if "searched" in item else voxels


def find_false_positives(logits: np.ndarray, label: np.ndarray, threshold: float) -> np.ndarray:
    """Return the indices of voxels above `threshold` and clear of any nonzero label, highest logit first."""
    is_false_positive = (logits > logit(threshold)) & ~dilate_mask(label != 0, _CLEARANCE_VOXELS)
    voxels = np.unravel_index(np.flatnonzero(is_false_positive), logits.shape)
    return np.column_stack(voxels)[np.argsort(-logits[voxels], kind="stable")]

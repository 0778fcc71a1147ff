"""Training segmentation heads on a frozen backbone's cached features."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from monai.handlers import LrScheduleHandler
from monai.losses import DiceLoss
from monai.optimizers import WarmupCosineSchedule
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.datasets.records import NORMAL
from monai_apps.breast.model.segmentation_head import SegmentationHead
from monai_apps.breast.training.feature_cache import FeatureCache, read_views
from monai_apps.config.monai_compat import suppress_error_logging
from monai_apps.engines.datasets import derive_seed
from monai_apps.io.files import atomic_write
from monai_apps.runtime.distributed import distributed_map
from monai_apps.serialization.model_file import get_cpu_state_dict

_BATCH = 16
_LEARNING_RATE, _WEIGHT_DECAY, _WARMUP = 3e-3, 0.05, 0.1
_FINE_TUNING = 1 / 3  # of the steps and of the learning rate
_PIXEL_WEIGHT, _IMAGE_WEIGHT = 2.0, 0.1
_PEAK_PIXELS = 16


def compute_segmentation_loss(logits: Tensor, labels: dict[str, Tensor]) -> Tensor:
    """Return the sum of pixel cross-entropy, lesion Dice loss, and cross-entropy of each image's peak.

    Args:
        logits: Shape (B, 1, side, side).
        labels: `region`, of that shape, and `lesion`, shape (B,). A lesion without a region, or whose region
            left the view, teaches only the peak.
    """
    region, lesion = (labels[name].to(logits) for name in ("region", "lesion"))
    is_marked = region.flatten(1).any(dim=1)
    pixels = cross_entropy(logits, region, reduction="none").mean(dim=(1, 2, 3)) * (is_marked | (lesion == 0))
    dice = DiceLoss(sigmoid=True, smooth_nr=1, smooth_dr=1, reduction="none")(logits, region).flatten()
    peaks = logits.flatten(1).topk(_PEAK_PIXELS).values.mean(dim=1)
    return (
        _PIXEL_WEIGHT * pixels.mean()
        + (dice * is_marked).sum() / is_marked.sum().clamp(min=1)
        + _IMAGE_WEIGHT * cross_entropy(peaks / 2, lesion)
    )


@dataclass
class SegmentationHeadTrainer:
    """When called with rows, returns segmentation heads trained on those rows. Each is cached on disk.

    Attributes:
        dataset: The images.
        cache: Made `files`.
        files: Each row's views.
        count: How many segmentation heads to train, each from another seed.
        steps: For each.
        seed: The run's.
        start: An earlier model's segmentation heads, to fine-tune instead.
    """

    dataset: ImageDataset
    cache: FeatureCache
    files: dict[int, Path]
    count: int
    steps: int
    seed: int
    start: Sequence[nn.Module] = ()

    def __call__(self, rows: np.ndarray) -> nn.ModuleList:
        """Return the heads trained on `rows`, in evaluation mode."""
        rows = np.array(sorted(rows, key=self.files.__getitem__))
        members = range(len(self.start) or self.count)
        states = distributed_map(
            lambda member: self._load_or_train(rows, member), members, "Learning to outline"
        )
        outliners = nn.ModuleList(self._create_initial_head(member) for member in members)
        for head, state in zip(outliners, states, strict=True):
            head.load_state_dict(state)
        return outliners.eval()

    def _create_initial_head(self, member: int) -> nn.Module:
        return (
            copy.deepcopy(self.start[member]) if self.start else SegmentationHead(self.cache.encoder.channels)
        )

    def _load_or_train(self, rows: np.ndarray, member: int) -> dict[str, Tensor]:
        examples = [(self.files[row], self.dataset.records[row].role != NORMAL) for row in rows]
        # A patient's many images of one lesion count for less than as many patients.
        kinds = 2 * self.dataset.groups[rows] + [lesion for _, lesion in examples]
        weights = np.bincount(kinds)[kinds] ** -0.5
        key = hashlib.sha256(
            repr(([(file.name, lesion) for file, lesion in examples], weights.tolist())).encode()
        )
        key.update(repr((self.steps, self.seed, member)).encode())
        for tensor in self.start[member].state_dict().values() if self.start else ():
            key.update(tensor.numpy().tobytes())
        path = self.cache.directory / f"outliner_{key.hexdigest()[:32]}.pt"
        if not path.is_file():
            with atomic_write(path) as partial, torch.random.fork_rng():
                torch.manual_seed(seed := derive_seed(self.seed, member))
                batches = self._generate_batches(
                    examples, weights / weights.sum(), np.random.default_rng(seed)
                )
                torch.save(
                    get_cpu_state_dict(self._train_head(self._create_initial_head(member), batches)), partial
                )
        return torch.load(path, weights_only=True)

    def _generate_batches(
        self, examples: list[tuple[Path, bool]], probabilities: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        encoder = self.cache.encoder
        while True:
            chosen = [examples[index] for index in rng.choice(len(examples), _BATCH, p=probabilities)]
            view_indices = rng.integers(1 + 2 * self.cache.views, size=_BATCH)
            views = [
                read_views(file, slice(view_index, view_index + 1))
                for (file, _), view_index in zip(chosen, view_indices, strict=True)
            ]
            features, _, regions = map(torch.cat, zip(*views, strict=True))
            lesion = torch.tensor([lesion for _, lesion in chosen])
            yield (
                encoder.get_patch_tokens(features),
                {"region": regions[:, :1] * lesion.view(-1, 1, 1, 1), "lesion": lesion},
            )

    def _train_head(self, head: nn.Module, batches: Iterator[tuple[Tensor, dict[str, Tensor]]]) -> nn.Module:
        compute, share = self.cache.compute, _FINE_TUNING if self.start else 1
        steps = max(1, round(share * self.steps))
        parameters = compute.move_to_device(head).parameters()
        optimizer = torch.optim.AdamW(parameters, share * _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        schedule: Any = WarmupCosineSchedule(optimizer, round(_WARMUP * steps), steps)
        trainer = SupervisedTrainer(
            compute.device,
            1,
            batches,
            head,
            optimizer,
            compute_segmentation_loss,
            epoch_length=steps,
            prepare_batch=lambda batch, *_: (batch[0].to(compute.dtype), batch[1]),
            inferer=compute,  # type: ignore[arg-type]
            amp=compute.dtype == torch.float16,  # for its gradient scaling
            train_handlers=[LrScheduleHandler(schedule, print_lr=False, epoch_level=False)],
            decollate=False,
        )
        suppress_error_logging(trainer)
        trainer.run()
        return head

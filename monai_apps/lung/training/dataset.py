"""The dataset of training batches."""

import ignite.distributed as idist
import torch
from monai.transforms import Compose
from torch import Tensor
from torch.utils.data import Dataset

from monai_apps.engines.datasets import derive_seed

_KEYS = ("image", "label")


class CurriculumPatchDataset(Dataset):
    """`dataset[step]` is the batch of that step: `image` and `label`, each of shape (B, 1, D, H, W).

    A batch depends only on the seed, the step, the rank and the mined cells, so resuming is exact.

    Args:
        batch_transform: Builds all patches from `{"step": step}`, with samples as channels.
        transform: Is then applied to each patch, of shape (1, D, H, W).
        seed: Seeds both.
        device: The device on which `batch_transform` builds the patches.
        margin: Voxels to crop from each side of a label, for a network with valid convolutions.
    """

    def __init__(
        self, batch_transform: Compose, transform: Compose, seed: int, device: torch.device, margin: int = 0
    ) -> None:
        self.batch_transform, self.transform = batch_transform, transform
        self.seed, self.device, self.margin = seed, device, margin
        self.rank = idist.get_rank()  # a spawned worker is in no process group

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        self.batch_transform.set_random_state(derive_seed(self.seed, step, self.rank))
        batch = self.batch_transform({"step": step})
        image, label = (batch[key][:, None] for key in _KEYS)
        if self.transform.transforms:
            self.transform.set_random_state(derive_seed(self.seed, step, self.rank, 1))
            samples = [
                self.transform({"image": patch, "label": patch_label, "step": step})
                for patch, patch_label in zip(image, label, strict=True)
            ]
            image, label = (
                torch.stack([torch.as_tensor(sample[key]).as_subclass(Tensor) for sample in samples]).float()
                for key in _KEYS
            )
        crop = slice(self.margin, label.shape[-1] - self.margin)
        return {"image": image, "label": label[..., crop, crop, crop] if self.margin else label}

"""Training batches that depend only on the seed, the step and the rank."""

import ignite.distributed as idist
import numpy as np
import torch
from monai.transforms import Compose, Randomizable
from torch import Tensor
from torch.utils.data import Dataset


class StepSeededBatchDataset(Dataset):
    """`dataset[step]` is the whole batch of that step, so resuming needs no stored random state.

    Args:
        transform: Creates a batch from `{"step": step}`: `label`, of shape (*batch_shape, classes), and
            `image`, whose first axis is `batch_shape` flattened.
        seed: Seeds every random transform, together with the step and the rank.
        device: The device on which `transform` creates its tensors.
    """

    def __init__(self, transform: Compose, seed: int, device: torch.device | str = "cpu") -> None:
        self.transform, self.seed, self.device = transform, seed, torch.device(device)
        self.rank = idist.get_rank()  # a spawned worker is in no process group

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        self.transform.set_random_state(derive_seed(self.seed, step, self.rank))
        batch = self.transform({"step": step})
        image, label = _to_float_tensor(batch["image"]), _to_float_tensor(batch["label"])
        return {"image": image.unflatten(0, label.shape[:-1]), "label": label}


def derive_seed(*entropy: int) -> int:
    """Return a 32-bit seed that depends on all of the non-negative integers `entropy`."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def create_rng(transform: Randomizable) -> np.random.Generator:
    """Return a NumPy generator that is seeded from the random state of a MONAI transform."""
    return np.random.default_rng(transform.R.randint(2**31))


def copy_to_device(
    array: np.ndarray | Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Copy a small host array to `device`, as `dtype` if set, without waiting for the work queued there."""
    return torch.as_tensor(array, dtype=dtype).to(device, non_blocking=True)


def _to_float_tensor(array: np.ndarray | Tensor) -> Tensor:
    """Return a float32 `Tensor` without metadata. A tensor stays on its device."""
    if isinstance(array, Tensor):
        return array.as_subclass(Tensor).float()
    return torch.as_tensor(np.ascontiguousarray(array, np.float32))

"""The learning rate schedule."""

from monai.optimizers import WarmupCosineSchedule
from torch.optim import Optimizer


def create_lr_schedule(
    optimizer: Optimizer,
    max_epochs: int,
    steps_per_epoch: int,
    warmup_fraction: float,
    warmup_steps: int | None = None,
    cycles: float = 0.5,
) -> WarmupCosineSchedule:
    """Return a linear warm-up and cosine decay over the whole training, to step after every batch.

    Args:
        optimizer: Its learning rate is the peak.
        max_epochs: The number of epochs.
        steps_per_epoch: The number of optimizer steps per epoch.
        warmup_fraction: The fraction of all steps, 0 to 1, that warm up.
        warmup_steps: If set, overrides `warmup_fraction`.
        cycles: The number of cosine periods. 0.5 decays to zero once.
    """
    step_count = max_epochs * steps_per_epoch
    if warmup_steps is None:
        warmup_steps = int(warmup_fraction * step_count)
    return WarmupCosineSchedule(optimizer, warmup_steps, step_count, cycles=cycles)

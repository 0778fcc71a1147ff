"""TriAug's states: the input of each branch in a training step (section 2.1)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor, nn

from monai_apps.breast.model.networks import TriAugNetwork
from monai_apps.breast.training.inputs import Inputs
from monai_apps.engines.datasets import copy_to_device, create_rng

Batch = dict[str, Any]

STATES = ("plain", "varied", "clean", "mixed", "reversed")


def parse_states(branches: Sequence[str]) -> list[tuple[int, str]]:
    """Return (branch, state) pairs from one entry per branch, in which `+` joins several states."""
    return [(branch, state) for branch, entry in enumerate(branches) for state in entry.split("+")]


class RandSampleBatchd(Randomizable, Transform):
    """Samples a batch's `rows`, which the following transforms render in each of the `states`.

    Args:
        inputs: Gives the views.
        targets: `soft_targets` for every row of the dataset.
        rows: The rows to draw from.
        states: See `parse_states`.
        batch_size: Images in a batch, before they are repeated for each state.
        probabilities: Of drawing each of `rows`. By default they are equal.
    """

    def __init__(
        self,
        inputs: Inputs,
        targets: Tensor,
        rows: np.ndarray,
        states: Sequence[str],
        batch_size: int,
        probabilities: np.ndarray | None = None,
    ) -> None:
        self.inputs, self.targets, self.rows, self.batch_size = inputs, targets, rows, batch_size
        self.probabilities = probabilities
        self.states = [state for _, state in parse_states(states)]

    def __call__(self, data: Batch) -> Batch:
        """Add the sampled `rows` and their `targets`."""
        row_count = min(self.batch_size, len(self.rows))
        rows = create_rng(self).choice(self.rows, row_count, replace=False, p=self.probabilities)
        return data | {
            "inputs": self.inputs,
            "rows": rows,
            "targets": self.targets[rows],
            "states": self.states,
            "state_batches": {},
        }


class RandAugmentStated(Randomizable, Transform):
    """The paper's S1, `clean`, with RandAugment; `varied`, without it; and `plain`, which is unaugmented."""

    def __call__(self, data: Batch) -> Batch:
        """Add each unmixed state to `state_batches`."""
        views = {"clean": "strong", "varied": "varied", "plain": "plain"}
        state_batches = {
            state_index: data["inputs"].draw(data["rows"], views[state], data["targets"], create_rng(self))
            for state_index, state in enumerate(data["states"])
            if state in views
        }
        return data | {"state_batches": data["state_batches"] | state_batches}


class RandMixupd(Randomizable, Transform):
    """S2, `mixed`: each image is interpolated with a random partner, by a weight from Beta(alpha, alpha)."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def __call__(self, data: Batch) -> Batch:
        """Add each `mixed` state to `state_batches`, and its pairs and weight to `mixes`."""
        rng, rows = create_rng(self), data["rows"]
        mixes = {
            state_index: (
                data["inputs"].draw(rows, "varied", data["targets"], rng),
                rng.permutation(len(rows)),
                rng.beta(self.alpha, self.alpha),
            )
            for state_index, state in enumerate(data["states"])
            if state == "mixed"
        }
        state_batches = {state_index: _mix_samples(*mix) for state_index, mix in mixes.items()}
        return data | {"state_batches": data["state_batches"] | state_batches, "mixes": mixes}


class ReverseMixupd(Transform):
    """S3, `reversed`: the pairs of the `mixed` state before it, with their weights swapped."""

    def __call__(self, data: Batch) -> Batch:
        """Add each `reversed` state to `state_batches`."""
        state_batches = dict(data["state_batches"])
        for state_index in (
            state_index for state_index, state in enumerate(data["states"]) if state == "reversed"
        ):
            sources, partners, weight = data["mixes"][
                max(mixed for mixed in data["mixes"] if mixed < state_index)
            ]
            state_batches[state_index] = _mix_samples(sources, partners, 1 - weight)
        return data | {"state_batches": state_batches}


class StackStatesd(Transform):
    """Stacks all states into `image`, with samples as channels, and `label`, shape (states, B, -1)."""

    def __call__(self, data: Batch) -> Batch:
        """Return the batch with only `image` and `label`."""
        images, labels = zip(
            *(data["state_batches"][state_index] for state_index in range(len(data["states"]))), strict=True
        )
        return {"image": torch.cat(images).squeeze(1), "label": torch.stack(labels)}


def _mix_samples(samples: tuple[Tensor, Tensor], partners: np.ndarray, weight: float) -> tuple[Tensor, ...]:
    indices = copy_to_device(partners, samples[0].device)
    return tuple(weight * values + (1 - weight) * values[indices] for values in samples)


class StateRouter(nn.Module):
    """Sends each state of a batch through its own branch, giving logits of shape (states, B, classes)."""

    def __init__(self, network: TriAugNetwork, states: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.branches = [branch for branch, _ in parse_states(states)]

    def forward(self, inputs: Tensor) -> Tensor:
        """Return logits for descriptors of shape (states, B, width) or pixels of shape (states, B, H, W)."""
        parts = zip(self.branches, inputs.unsqueeze(2) if inputs.ndim == 4 else inputs, strict=True)
        return torch.stack([self.network.run_branch(branch, part) for branch, part in parts])

"""The subtypes that a model knows, and their grouping into benign and malignant."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Grouping = Literal["logsumexp", "sum"]


@dataclass(frozen=True)
class Subtypes:
    """The classes, in the order of the logits.

    Attributes:
        names: Their names.
        counts: Their numbers of training images.
        malignant: Which are malignant. Empty unless that is known for all, and both kinds occur.
        balanced: Whether the loss added the prior, so that the network's own logits are without it.
    """

    names: list[str]
    counts: list[int]
    malignant: list[bool]
    balanced: bool = True

    def add_log_prior(self, logits: Tensor) -> Tensor:
        """Return the paper's f'(x) = f(x) + log(class frequency)."""
        counts = torch.tensor(self.counts).to(logits, non_blocking=True)
        return logits + (counts / counts.sum()).log()

    def group_logits(self, logits: Tensor, grouping: Grouping = "logsumexp") -> Tensor:
        """Return the benign and malignant logits (eq. 7), shape (B, 2).

        The printed `sum` grows with the size of a group; `logsumexp` gives the group's true probability.
        """
        groups = [
            [index for index, kind in enumerate(self.malignant) if kind == group] for group in (False, True)
        ]
        reduce = torch.sum if grouping == "sum" else torch.logsumexp
        indices = [torch.tensor(members).to(logits.device, non_blocking=True) for members in groups]
        return torch.stack([reduce(logits.index_select(1, members), 1) for members in indices], dim=1)

    def malignancy_logit(self, logits: Tensor) -> Tensor:
        """Return the log-odds of malignancy at the training prevalence, or NaN without a grouping."""
        if not self.malignant:
            return logits[:, 0] * torch.nan
        benign, malignant = self.group_logits(self.add_log_prior(logits) if self.balanced else logits).unbind(
            1
        )
        return malignant - benign

"""The balanced sphere loss (eqs. 6 to 9)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monai_apps.breast.model.subtypes import Grouping, Subtypes


def soft_targets(subtypes: Subtypes, labels: Sequence[int], malignant: Sequence[bool | None]) -> Tensor:
    """Return a one-hot subtype and one-hot (benign, malignant) per row; zeros for a label of -1 or None.

    The loss is linear in these, so mixing two rows gives exactly eqs. 3 and 4.
    """
    groups = [-1 if value is None else int(value) for value in malignant]
    subtype = torch.tensor(labels)[:, None] == torch.arange(len(subtypes.names))
    return torch.cat([subtype, torch.tensor(groups)[:, None] == torch.arange(2)], dim=1).float()


class BalancedSphereLoss(nn.Module):
    """Cross-entropy over subtypes plus cross-entropy over benign and malignant, both on prior-shifted logits.

    Args:
        subtypes: The classes' counts and grouping. Without a grouping there is no hypersphere term.
        balanced: Add the log of each class's frequency to its logit.
        subsphere_weight: Weight of the subtype term (eq. 6).
        hypersphere_weight: Weight of the benign or malignant term (eq. 9).
        grouping: See `Subtypes.group_logits`.
    """

    def __init__(
        self,
        subtypes: Subtypes,
        balanced: bool = True,
        subsphere_weight: float = 1.0,
        hypersphere_weight: float = 1.0,
        grouping: Grouping = "logsumexp",
    ) -> None:
        super().__init__()
        self.subtypes, self.balanced, self.grouping = subtypes, balanced, grouping
        self.subsphere_weight, self.hypersphere_weight = subsphere_weight, hypersphere_weight

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, averaged over images and summed over states.

        Args:
            logits: Shape (B, classes), or (states, B, classes).
            targets: From `soft_targets`, with the same leading shape.
        """
        images = logits.shape[-2]
        logits, targets = logits.flatten(end_dim=-2), targets.flatten(end_dim=-2)
        if self.balanced:
            logits = self.subtypes.add_log_prior(logits)
        loss = -self.subsphere_weight * (targets[:, :-2] * logits.log_softmax(dim=1)).sum()
        if self.subtypes.malignant:
            groups = self.subtypes.group_logits(logits, self.grouping)
            loss = loss - self.hypersphere_weight * (targets[:, -2:] * groups.log_softmax(dim=1)).sum()
        return loss / images

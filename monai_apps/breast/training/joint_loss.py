"""The loss that trains the backbone: subtype, malignancy, segmentation, presence, organ and orientation.

Outputs and labels are each one vector per sample, so that mixup interpolates all labels together.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from monai_apps.breast.datasets.records import OTHER_ORGANS, WITHOUT_LESION
from monai_apps.breast.model.learned_encoder import PRESENCE_SLOPE, average_top_logits
from monai_apps.engines.datasets import copy_to_device

_FLAG_COUNT = 4
_PIXEL_WEIGHT, _DICE_WEIGHT, _PRESENCE_WEIGHT, _ORGAN_WEIGHT, _FLIP_WEIGHT = 4.0, 2.0, 0.5, 2.0, 0.3


def pack_labels(
    targets: Tensor,
    masks: Tensor,
    roles: np.ndarray,
    has_lesion: np.ndarray,
    has_region: np.ndarray,
    is_flipped: np.ndarray,
) -> Tensor:
    """Concatenate each sample's `soft_targets`, four flags and flattened mask, on the device of `masks`.

    Args:
        targets: Shape (B, classes + 2). They are zeroed for samples without a lesion.
        masks: Shape (B, 1, side, side).
        roles: Each sample's `Record.role`.
        has_lesion: Whether the view contains a breast lesion.
        has_region: Whether the row has a mask or box.
        is_flipped: Whether the view is flipped vertically.
    """
    is_other_organ = roles == OTHER_ORGANS
    # Another organ may contain an unmarked lesion, so it has no segmentation label.
    lacks_mask = is_other_organ | (~has_region & ~np.isin(roles, WITHOUT_LESION))
    flags = np.stack([has_lesion, lacks_mask, is_other_organ, is_flipped], axis=1).astype(np.float32)
    uploaded_flags = copy_to_device(flags, masks.device)
    lesion = uploaded_flags[:, :1]
    return torch.cat(
        [copy_to_device(targets, masks.device) * lesion, uploaded_flags, masks.flatten(1) * lesion], 1
    )


class JointLoss(nn.Module):
    """Adds the segmentation and whole-image terms to a classification loss, summed over the states.

    Args:
        classification_loss: Takes subtype logits and `soft_targets`, such as `BalancedSphereLoss`.
        class_count: The number of subtypes.
        has_other_organs: Whether the data contains other organs. Otherwise the organ head has no loss.
    """

    def __init__(
        self,
        classification_loss: Callable[[Tensor, Tensor], Tensor],
        class_count: int,
        has_other_organs: bool,
    ) -> None:
        super().__init__()
        self.classification_loss, self.class_count = classification_loss, class_count
        self.organ_weight = _ORGAN_WEIGHT * has_other_organs

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of `JointNetwork`'s outputs and `pack_labels`, both of shape (states, B, -1)."""
        count = self.class_count
        logits, head_logits, maps = outputs.tensor_split([count, count + 2], dim=2)
        targets, flags, masks = labels.tensor_split([count + 2, count + 2 + _FLAG_COUNT], dim=2)
        has_lesion, lacks_mask, is_other_organ, is_flipped = flags.unbind(2)
        pixel_loss = cross_entropy(maps, masks, reduction="none").mean(dim=2)
        probabilities = maps.sigmoid()
        # The squared denominator is minimal where the prediction equals a mixed, fractional mask.
        overlap = 2 * (probabilities * masks).sum(dim=2)
        dice_loss = 1 - (overlap + 1) / ((probabilities.square() + masks.square()).sum(dim=2) + 1)
        presence_logits = PRESENCE_SLOPE * average_top_logits(maps)
        losses = (
            (1 - lacks_mask) * (_PIXEL_WEIGHT * pixel_loss + _DICE_WEIGHT * has_lesion * dice_loss)
            + _PRESENCE_WEIGHT
            * (1 - is_other_organ)
            * cross_entropy(presence_logits, has_lesion, reduction="none")
            + self.organ_weight * cross_entropy(head_logits[..., 0], is_other_organ, reduction="none")
            + _FLIP_WEIGHT * cross_entropy(head_logits[..., 1], is_flipped, reduction="none")
        )
        return self.classification_loss(logits, targets) + losses.mean(dim=1).sum()

"""The segmentation loss."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool3d, softplus

from monai_apps.lung.datasets.labels import BACKGROUND, NODULE

_FULL_WEIGHT_VOXELS = 300  # a 10 mm nodule at 1.25 mm
_BLOCK_SIZE = 4
_MASKED_LOGIT = -30.0


class NoduleLoss(nn.Module):
    """The paper's voxel-wise cross-entropy, with optional terms for detection. Ignored voxels affect no term.

    Args:
        small_nodule_weight: The maximum weight of nodule voxels, in patches that have few of them.
        dice_weight: The weight of the mean soft Dice loss of the patches with a nodule.
        peak_weight: The weight of a cross-entropy on two logits per patch, which FROC ranks: the maximum
            inside a nodule, and the maximum far from any.
    """

    def __init__(
        self, small_nodule_weight: float = 1, dice_weight: float = 0, peak_weight: float = 0
    ) -> None:
        super().__init__()
        self.small_nodule_weight, self.dice_weight, self.peak_weight = (
            small_nodule_weight,
            dice_weight,
            peak_weight,
        )

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return the scalar loss. `logits` and `label` have shape (B, 1, D, H, W)."""
        nodule, background = (label == NODULE).float(), (label == BACKGROUND).float()
        voxel_count = nodule.sum(dim=(1, 2, 3, 4), keepdim=True)
        weight = background + nodule * (_FULL_WEIGHT_VOXELS / voxel_count.clamp(min=1)).clamp(
            1, self.small_nodule_weight
        )
        total = binary_cross_entropy_with_logits(logits, nodule, weight, reduction="sum")
        loss = total / (nodule + background).sum().clamp(min=1)
        has_nodule = (voxel_count > 0).flatten().float()
        if self.dice_weight:
            predicted = logits.sigmoid() * (nodule + background)
            dice = (
                2
                * (predicted * nodule).flatten(1).sum(1)
                / (predicted + nodule).flatten(1).sum(1).clamp(min=1)
            )
            loss = loss + self.dice_weight * ((1 - dice) * has_nodule).sum() / has_nodule.sum().clamp(min=1)
        if self.peak_weight:
            nodule_peak = torch.where(nodule > 0, logits, _MASKED_LOGIT).flatten(1).amax(1)
            is_near_nodule = max_pool3d(max_pool3d(nodule, _BLOCK_SIZE), 3, stride=1, padding=1)
            blocks = max_pool3d(torch.where(background > 0, logits, _MASKED_LOGIT), _BLOCK_SIZE)
            background_peak = torch.where(is_near_nodule > 0, _MASKED_LOGIT, blocks).flatten(1).amax(1)
            loss = (
                loss
                + self.peak_weight * (softplus(-nodule_peak) * has_nodule + softplus(background_peak)).mean()
            )
        return loss

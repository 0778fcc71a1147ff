"""The encoder and TriAug's branches as one trainable network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monai_apps.breast.model.learned_encoder import LearnedEncoder
from monai_apps.breast.model.networks import TriAugNetwork
from monai_apps.breast.training.states import StateRouter


class JointNetwork(StateRouter):
    """Sends all states through the shared encoder in one pass, and then each through its own branch.

    Args:
        encoder: Trained in place.
        network: The branches, trained in place.
        states: See `parse_states`.
        drop_path: The stochastic depth rate of the last block. It rises linearly from 0 at the first.
    """

    def __init__(
        self, encoder: LearnedEncoder, network: TriAugNetwork, states: Sequence[str], drop_path: float
    ) -> None:
        super().__init__(network, states)
        self.encoder = encoder
        blocks = encoder.trunk.blocks
        for index, block in enumerate(blocks):
            block.drop_path = drop_path * index / max(len(blocks) - 1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map pixels of shape (states, B, H, W) to the outputs that `JointLoss` takes.

        In evaluation mode, map images of shape (B, 1, H, W) to the branches' mean logits.
        """
        encoder = self.encoder
        if not self.training:
            return self.network(encoder(inputs).inputs["whole"])
        features, global_features = encoder.split_features(
            encoder.extract_features(inputs.flatten(0, 1)[:, None])
        )
        maps = encoder.predict_lesion_logits(features).float()
        # The classification loss must not reshape the segmentation.
        descriptors = encoder.standardize_descriptors(
            encoder.pool_features(features, encoder.compute_pooling_weights(maps.detach()))[:, 0]
        )
        logits = super().forward(descriptors.unflatten(0, inputs.shape[:2]))
        rest = [
            encoder.organ_head(global_features).float(),
            encoder.flip_head(global_features).float(),
            maps.flatten(1),
        ]
        return torch.cat([logits, torch.cat(rest, dim=1).unflatten(0, inputs.shape[:2])], dim=2)

    def group_parameters(self, backbone_learning_rate: float, layer_decay: float) -> list[dict[str, Any]]:
        """Return optimizer groups with layer-wise learning-rate decay, and weight decay on matrices only.

        Args:
            backbone_learning_rate: For the last block. The heads keep the optimizer's default.
            layer_decay: The factor between the learning rates of a block and the next one.
        """
        trunk = self.encoder.trunk
        depths = {id(parameter): len(trunk.blocks) for parameter in trunk.parameters()}
        for index, block in enumerate(reversed(trunk.blocks)):
            depths |= {id(parameter): index for parameter in block.parameters()}
        groups: dict[tuple[int | None, bool], dict[str, Any]] = {}
        for parameter in self.parameters():
            depth, is_matrix = depths.get(id(parameter)), parameter.ndim in (2, 4)
            group = groups.setdefault((depth, is_matrix), {"params": []})
            group["params"].append(parameter)
            if depth is not None:
                group["lr"] = backbone_learning_rate * layer_decay**depth
            if not is_matrix:
                group["weight_decay"] = 0.0
        return list(groups.values())

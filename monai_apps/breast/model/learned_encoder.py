"""The encoder whose backbone is trained on ultrasound and stored in the model file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_apps.breast.model.backbones import create_backbone
from monai_apps.breast.model.feature_encoder import OutlineEncoder
from monai_apps.breast.model.segmentation_head import SegmentationHead
from monai_apps.breast.model.transformer import VisionTransformer
from monai_apps.errors import ConfigError

# timm's ViTs whose blocks are those of `VisionTransformer`. `test_vit` has 0.4 million parameters.
TRAINABLE_BACKBONES = ("vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m", "test_vit")

PRESENCE_SLOPE = 0.5  # training maps a peak to the log-odds of a lesion with this factor

_DESCRIPTOR_WIDTH = 256
_PEAK_PIXELS = 16


def average_top_logits(logits: Tensor) -> Tensor:
    """Return the mean of the 16 highest values along the last axis."""
    return logits.topk(_PEAK_PIXELS).values.mean(dim=-1)


class LearnedEncoder(OutlineEncoder):
    """A ViT with a segmentation decoder, a projection of the pooled tokens, and two whole-image heads.

    Args:
        backbone: The timm name of the ViT that it was initialized from.
        layers: The blocks whose tokens are decoded and pooled. Later blocks are omitted.
        image_size: Images are resized to this square.
        transformer: `patch_size`, `width`, `head_count` and `hidden_width` of `VisionTransformer`.
        can_outline: Whether the decoder was trained on masks or boxes.

    Attributes:
        organ_head: Maps `EncodedBatch.global_features` to the logit that the image is not of a breast.
        flip_head: Maps `EncodedBatch.global_features` to the logit that the image is flipped vertically.
        flip_threshold: Images with a higher flip logit are flagged. Infinite until it is calibrated.
    """

    flip_threshold: Tensor
    edge_logit, peak_margin = 0.0, 2.0

    def __init__(
        self,
        backbone: str,
        layers: Sequence[int],
        image_size: int,
        transformer: dict[str, int],
        can_outline: bool = False,
    ) -> None:
        self.transformer = transformer
        super().__init__(0, can_outline, backbone=backbone, layers=layers, image_size=image_size)
        token_width = transformer["width"]
        self.outliners.append(SegmentationHead(self.channels, token_width // 3, token_width // 12))
        self.projection = nn.Linear(2 * self.channels, _DESCRIPTOR_WIDTH)
        self.organ_head, self.flip_head = nn.Linear(2 * token_width, 1), nn.Linear(2 * token_width, 1)
        self.register_buffer("flip_threshold", torch.tensor(torch.inf))
        self.width = _DESCRIPTOR_WIDTH
        self.eval()

    @classmethod
    def from_timm(
        cls, backbone: str, layers: Sequence[int], image_size: int, pretrained: str | Path | None
    ) -> Self:
        """Create an encoder whose trunk has the weights of a timm ViT; see `create_backbone`."""
        source: Any = create_backbone(backbone, pretrained, img_size=image_size, num_classes=0)
        patch_size, block_count = source.patch_embed.patch_size[0], len(source.blocks)
        if image_size % patch_size or max(layers) >= block_count:
            raise ConfigError(
                f"--backbone {backbone} needs an --image_size that is a multiple of {patch_size} and "
                f"--layers below {block_count}; got {image_size} and {list(layers)}."
            )
        transformer = {
            "patch_size": patch_size,
            "width": source.embed_dim,
            "head_count": source.blocks[0].attn.num_heads,
            "hidden_width": source.blocks[0].mlp.fc1.out_features,
        }
        encoder = cls(backbone, layers, image_size, transformer)
        encoder.trunk.load_timm_weights(source.state_dict())
        return encoder

    def get_architecture(self) -> dict[str, Any]:
        """Return the class name and constructor arguments."""
        names = ("backbone", "layers", "image_size", "transformer", "can_outline")
        return {"name": type(self).__name__, **{name: getattr(self, name) for name in names}}

    def standardize_descriptors(self, descriptors: Tensor) -> Tensor:
        """Project pooled tokens to `width` channels with zero mean and unit variance."""
        return functional.layer_norm(self.projection(descriptors), (self.width,))

    def compute_peaks(self, maps: Tensor) -> Tensor:
        """Return `average_top_logits`, which the network was trained on."""
        return average_top_logits(maps.flatten(-2))

    def detect_flips(self, global_features: Tensor) -> Tensor:
        """Return which images have a flip logit above `flip_threshold`."""
        return self.flip_head(global_features)[:, 0] > self.flip_threshold

    def _build_trunk(self, pretrained: str | Path | None, include_last_layer: bool) -> None:
        self.grid = self.image_size // self.transformer["patch_size"]
        self.channels = self.transformer["width"] * len(self.layers)
        self.trunk = VisionTransformer(self.layers, self.grid, **self.transformer)

    def _extract_levels(self, images: Tensor) -> list[Tensor]:
        return self.trunk.to(images.device)(images)

    def _get_last_level_width(self) -> int:
        return self.transformer["width"]

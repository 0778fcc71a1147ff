"""A vision transformer for grayscale images. Loading it from a model file does not import timm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """A pre-norm transformer block with LayerScale and stochastic depth.

    Attributes:
        drop_path: The probability, in training mode, of skipping each residual branch for a sample.
    """

    def __init__(self, width: int, head_count: int, hidden_width: int) -> None:
        super().__init__()
        self.head_count, self.drop_path = head_count, 0.0
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
        self.scale1, self.scale2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform tokens of shape (B, tokens, width)."""
        heads = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(0)).transpose(1, 2).flatten(2)
        tokens = self._add_residual(tokens, self.proj(attended), self.scale1)
        residual = self.fc2(functional.gelu(self.fc1(self.norm2(tokens))))
        return self._add_residual(tokens, residual, self.scale2)

    def _add_residual(self, tokens: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        if self.training and self.drop_path:
            scale = scale * functional.dropout(scale.new_ones(len(tokens), 1, 1), self.drop_path)
        return tokens + residual * scale.to(residual.dtype)


class VisionTransformer(nn.Module):
    """The blocks of a ViT up to the last of `layers`.

    Args:
        layers: The indices of the blocks whose tokens are returned.
        grid_size: Patches per side of the image.
        patch_size: Pixels per side of a patch.
        width: Channels per token.
        head_count: Attention heads.
        hidden_width: Channels inside each block's MLP.
    """

    def __init__(
        self,
        layers: Sequence[int],
        grid_size: int,
        patch_size: int,
        width: int,
        head_count: int,
        hidden_width: int,
    ) -> None:
        super().__init__()
        self.layers, self.patch_size = list(layers), patch_size
        self.patch_embedding = nn.Linear(patch_size**2, width)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embedding = nn.Parameter(torch.zeros(1, grid_size**2, width))
        self.blocks = nn.ModuleList(Block(width, head_count, hidden_width) for _ in range(max(layers) + 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each layer's patch tokens followed by its class token, for images of shape (B, 1, H, W)."""
        patches = functional.pixel_unshuffle(images, self.patch_size).flatten(2).mT
        tokens = self.patch_embedding(patches) + self.position_embedding
        tokens = torch.cat([tokens, self.class_token.expand_as(tokens[:, :1])], dim=1)
        outputs = []
        for block in self.blocks:
            outputs.append(tokens := block(tokens))
        return [outputs[layer] for layer in self.layers]

    def load_timm_weights(self, weights: dict[str, Tensor]) -> None:
        """Copy the state dict of a timm `VisionTransformer` with one input channel and this grid size."""
        renamed = {
            "patch_embedding.weight": weights["patch_embed.proj.weight"].flatten(1),
            "patch_embedding.bias": weights["patch_embed.proj.bias"],
            "class_token": weights["cls_token"] + weights["pos_embed"][:, :1],
            "position_embedding": weights["pos_embed"][:, 1:],
        }
        for name, value in weights.items():
            name = name.replace("attn.", "").replace("mlp.", "")
            renamed[name.replace("ls1.gamma", "scale1").replace("ls2.gamma", "scale2")] = value
        # A ViT without LayerScale keeps the initial scales of 1.
        self.load_state_dict({name: renamed.get(name, value) for name, value in self.state_dict().items()})

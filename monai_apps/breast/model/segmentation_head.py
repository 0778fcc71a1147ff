"""The lesion segmentation head on a backbone's patch tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAP_SCALE = 4  # map pixels along each side of a backbone cell

_DILATIONS = (1, 2, 3, 1)
_DROPOUT = 0.2
_BACKGROUND_LOGIT = -2.5


class SegmentationHead(nn.Module):
    """Dilated convolutions on the patch tokens locate the lesion, and the gray values refine its edge.

    Args:
        channels: The backbone's features in each cell.
        width: Channels of the layers at the cells' resolution.
        fine_width: Channels of the layers at twice that resolution.
    """

    def __init__(self, channels: int, width: int = 48, fine_width: int = 16) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.Dropout2d(_DROPOUT), nn.Conv2d(channels, width, 1))
        self.context = nn.ModuleList(_create_conv_block(width, width, dilation) for dilation in _DILATIONS)
        self.coarse = nn.Conv2d(width, 1, 1)
        self.enlarge = nn.Sequential(nn.Conv2d(width, 4 * fine_width, 1), nn.PixelShuffle(2))
        self.edges = nn.Conv2d(4, fine_width, 3, padding=1)
        self.fine = nn.Sequential(
            _create_conv_block(2 * fine_width, fine_width, 1),
            nn.Conv2d(fine_width, 4, 3, padding=1),
            nn.PixelShuffle(2),
        )
        assert self.coarse.bias is not None
        nn.init.constant_(self.coarse.bias, _BACKGROUND_LOGIT)

    def forward(self, cells: Tensor) -> Tensor:
        """Map (B, channels + MAP_SCALE², grid, grid) to logits with MAP_SCALE * grid pixels per side."""
        hidden = self.reduce(cells[:, : -(MAP_SCALE**2)])
        for block in self.context:
            hidden = hidden + block(hidden)
        gray = functional.pixel_shuffle(cells[:, -(MAP_SCALE**2) :], MAP_SCALE)
        # Four gray values are one pixel's channels, which makes the fine layers four times as quick.
        edges = self.edges(functional.pixel_unshuffle(gray - gray.mean(dim=(2, 3), keepdim=True), 2))
        coarse = functional.interpolate(self.coarse(hidden), scale_factor=MAP_SCALE, mode="bilinear")
        return coarse + self.fine(torch.cat([self.enlarge(hidden), edges], dim=1))


def _create_conv_block(inputs: int, outputs: int, dilation: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

"""Fully convolutional networks from HU to one nodule logit per voxel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_apps.errors import ConfigError, wrap_errors
from monai_apps.serialization.networks import build_monai_network, describe_network

_PRIOR_LOGIT = -5.0  # the initial bias: nearly every voxel is background


class NoduleNetwork(nn.Module):
    """The base class, with the properties that training and tiling require.

    Attributes:
        stride: Each side of the output must be a multiple of this.
        margin: The voxels by which the input exceeds the output on each side.
        halo: The distance from the input's border, in voxels, within which zero padding affects the output.
        window: The required input size for sliding-window inference, or 0 if the size does not matter.
    """

    __jit_unused_properties__ = ("unwrapped_module",)

    stride = 8
    margin = 0
    halo = 0
    window = 0

    def __init__(self, widths: Sequence[int] = (), clamp: bool = True) -> None:
        super().__init__()
        self.widths, self.clamp = list(widths), clamp

    def get_architecture(self) -> dict[str, Any]:
        """Return the description from which `build_network` recreates this network."""
        return {"name": type(self).__name__, "widths": self.widths} | ({} if self.clamp else {"clamp": False})

    @property
    def unwrapped_module(self) -> nn.Module:
        """The config's `network_def`, whose weights a model file stores."""
        return self

    def get_output_size(self, patch_size: int) -> int:
        """Return the output's side for an input of `patch_size` voxels, or raise `ConfigError`."""
        size = patch_size - 2 * self.margin
        if size <= 0 or size % self.stride:
            raise ConfigError(
                f"--patch_size {patch_size} does not fit {type(self).__name__}. "
                f"Use {2 * self.margin + self.stride}, {2 * self.margin + 2 * self.stride} and so on."
            )
        return size

    def scale_intensity(self, hu: Tensor) -> Tensor:
        """Map -1000 HU to -1 and 400 HU to 1, and clip to that range if `clamp` is set."""
        scaled = (hu + 300.0).div_(700.0)
        return scaled.clamp_(-1.0, 1.0) if self.clamp else scaled


class _Stem(nn.Conv3d):
    """The convolution that halves the resolution.

    One input channel is slow in the CPU forward pass and the cuDNN backward pass. There, each 2 x 2 x 2 block
    becomes eight channels, which gives the same result.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels, 4, stride=2, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a branch only on this test alone)
            if torch.is_inference_mode_enabled() if input.is_cpu else input.is_cuda and self.training:
                return self._convolve_blocks(input)
        return self._conv_forward(input, self.weight, self.bias)

    def _convolve_blocks(self, image: Tensor) -> Tensor:
        device_type = image.device.type
        dtype = (
            torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else image.dtype
        )
        padded = functional.pad(image[:, 0].to(dtype), [1] * 6).contiguous()
        pairs = padded.view(torch.int32 if dtype.itemsize == 2 else torch.int64)  # copied as one, for speed
        blocks = torch.stack([pairs[:, z::2, y::2] for z in (0, 1) for y in (0, 1)], dim=-1).view(dtype)
        weight = self.weight.reshape(-1, 2, 2, 2, 2, 2, 2).permute(0, 2, 4, 6, 1, 3, 5).flatten(1, 3)
        return functional.conv3d(blocks.movedim(-1, 1), weight, self.bias)


class FastUNet(NoduleNetwork):
    """The default network: a padded U-Net at half resolution, with a sub-voxel (pixel shuffle) output.

    Args:
        widths: Channels at 1/2, 1/4 and 1/8 resolution.
    """

    halo = 32

    def __init__(self, widths: list[int]) -> None:
        super().__init__(widths)
        fine, middle, coarse = widths
        self.encode_fine = nn.Sequential(
            *_add_normalization(_Stem(fine)), *_create_conv_block(fine, fine, padding=1)
        )
        self.encode_middle = nn.Sequential(
            *_create_conv_block(fine, middle, 2, stride=2),
            *_create_conv_block(middle, middle, padding=1),
            *_create_conv_block(middle, middle, padding=1),
        )
        self.coarse = nn.Sequential(
            *_create_conv_block(middle, coarse, 2, stride=2),
            *_create_conv_block(coarse, coarse, padding=1),
            _create_upsampling(coarse, middle),
        )
        self.decode_middle = nn.Sequential(
            *_create_conv_block(middle, middle, padding=1), _create_upsampling(middle, fine)
        )
        self.decode_fine = nn.Sequential(
            *_create_conv_block(fine, fine, padding=1), _create_classifier(fine, 8)
        )

    def forward(self, hu: Tensor) -> Tensor:
        """Map HU of shape (B, 1, D, H, W) to logits of the same shape."""
        fine = self.encode_fine(self.scale_intensity(hu))
        middle = self.encode_middle(fine)
        subvoxel_logits = self.decode_fine(self.decode_middle(self.coarse(middle).add_(middle)).add_(fine))
        # MONAI's pixelshuffle would fix the input's size in exported graphs.
        return (
            subvoxel_logits.unflatten(1, (2, 2, 2))
            .permute(0, 4, 1, 5, 2, 6, 3)
            .flatten(5)
            .flatten(3, 4)
            .flatten(1, 2)[:, None]
        )


class PaperUNet(NoduleNetwork):
    """The paper's U-Net of valid convolutions, which turns 68^3 voxels into the 8^3 at their center.

    Args:
        widths: Channels at full, 1/2, 1/4 and 1/8 resolution.
        clamp: See `scale_intensity`. The paper only rescales.
    """

    margin = 30

    def __init__(self, widths: list[int], clamp: bool = True) -> None:
        super().__init__(widths, clamp)
        self.encoders = nn.ModuleList(
            nn.Sequential(*_create_conv_block(in_channels, width), *_create_conv_block(width, width))
            for in_channels, width in zip([1, *widths[:3]], widths, strict=True)
        )
        decoder_widths = [(widths[level + 1], widths[level]) for level in (2, 1, 0)]
        self.doublers = nn.ModuleList(
            _create_upsampling(in_channels, width) for in_channels, width in decoder_widths
        )
        self.decoders = nn.ModuleList(
            nn.Sequential(*_create_conv_block(2 * width, width, 1)) for _, width in decoder_widths
        )
        self.classifier = _create_classifier(widths[0], 1)

    def forward(self, hu: Tensor) -> Tensor:
        """Map HU of shape (B, 1, D + 60, H + 60, W + 60) to logits of shape (B, 1, D, H, W)."""
        features = self.scale_intensity(hu)
        skips: list[Tensor] = []
        for encoder in self.encoders:
            features = encoder(torch.max_pool3d(features, 2) if len(skips) > 0 else features)
            skips.append(features)
        skips.pop()
        for upsampler, decoder in zip(self.doublers, self.decoders):  # noqa: B905 (TorchScript has no `strict`)
            features, skip = upsampler(features), skips.pop()
            trim = (skip.shape[-1] - features.shape[-1]) // 2
            features = decoder(torch.cat([features, skip[:, :, trim:-trim, trim:-trim, trim:-trim]], dim=1))
        return self.classifier(features)


class MonaiNetworkWrapper(NoduleNetwork):
    """Wraps any network with one input channel and one or two output channels.

    The network may use instance or group normalization, so it is applied in windows of its training size.

    Args:
        network: Receives the result of `scale_intensity`.
        window: The side of a training patch, in voxels.
        description: The result of `describe_network`.
    """

    stride = 1

    def __init__(self, network: nn.Module, window: int, description: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.window, self.description = network, window, description

    def get_architecture(self) -> dict[str, Any]:
        """Return the description from which `build_network` recreates this network."""
        return self.description | {"window": self.window}

    @property
    def unwrapped_module(self) -> nn.Module:
        """The wrapped network."""
        return self.network

    def forward(self, hu: Tensor) -> Tensor:
        """Map HU of shape (B, 1, D, H, W) to logits of the same shape."""
        output = self.network(self.scale_intensity(hu))
        # Deep supervision and autoencoders return several outputs, of which the prediction is the first.
        output = (
            output[0] if isinstance(output, list | tuple) else output[:, 0] if output.ndim == 6 else output
        )
        return (output if output.shape[1] == 1 else output[:, 1:] - output[:, :1]) + _PRIOR_LOGIT


class EnsembleNetwork(NoduleNetwork):
    """Averages the logits of `members`, which have one architecture."""

    def __init__(self, members: list[NoduleNetwork]) -> None:
        super().__init__()
        self.members, first = nn.ModuleList(members), members[0]
        self.stride, self.margin, self.halo, self.window = (
            first.stride,
            first.margin,
            first.halo,
            first.window,
        )

    def forward(self, hu: Tensor) -> Tensor:
        """Return the members' mean logits."""
        return torch.stack([member(hu).float() for member in self.members]).mean(dim=0)


_BUILT_IN_NETWORKS = {"FastUNet": FastUNet, "PaperUNet": PaperUNet}


def wrap_network(network: nn.Module, arguments: dict[str, Any], patch_size: int) -> NoduleNetwork:
    """Return a config's `network_def` as a `NoduleNetwork`.

    Args:
        network: The `network_def`.
        arguments: Its constructor arguments, for the model file.
        patch_size: The side of a training patch, in voxels.

    Raises:
        ConfigError: If the network does not accept patches of that size.
    """
    if type(network) in _BUILT_IN_NETWORKS.values():
        assert isinstance(network, NoduleNetwork)
        network.get_output_size(patch_size)
        return network
    wrapper, patch = (
        MonaiNetworkWrapper(network, patch_size, describe_network(network, arguments)),
        [patch_size] * 3,
    )
    fix = "It needs three dimensions, one input channel, and one or two output channels of the input's size."
    with (
        wrap_errors("network_def", f"does not take patches of --patch_size {patch_size}", fix, ConfigError),
        torch.no_grad(),
    ):
        if (shape := list(wrapper.eval()(torch.zeros(1, 1, *patch)).shape)) != [1, 1, *patch]:
            raise ValueError(f"its logits would have shape {shape}")
    return wrapper.train()


def get_network_config(network: NoduleNetwork) -> dict[str, Any]:
    """Return the `network_def` that builds `network`."""
    arguments = network.get_architecture()
    name = arguments.pop("name")
    return (
        {"_target_": name, **arguments["arguments"]}
        if network.window
        else {"_target_": f"monai_apps.lung.{name}", **arguments}
    )


def build_network(architecture: dict[str, Any], module: nn.Module | None = None) -> NoduleNetwork:
    """Build the network that `architecture` describes, or wrap `module`, a `network_def`, in its place."""
    description = dict(architecture)
    if window := description.pop("window", 0):
        return MonaiNetworkWrapper(module or build_monai_network(**description), window, description)
    network = module or _BUILT_IN_NETWORKS[description.pop("name")](**description)
    if not isinstance(network, NoduleNetwork):
        raise ConfigError(
            f"network_def is a {type(network).__name__}, not the model's {architecture['name']}. Remove it."
        )
    return network


def _create_conv_block(
    in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1, padding: int = 0
) -> list[nn.Module]:
    return _add_normalization(nn.Conv3d(in_channels, out_channels, kernel, stride, padding, bias=False))


def _add_normalization(convolution: nn.Conv3d) -> list[nn.Module]:
    # Batch normalization is a fixed affine map at inference; instance or group normalization would make
    # a voxel's result depend on the tile that it falls in.
    return [convolution, nn.BatchNorm3d(convolution.out_channels), nn.ReLU(True)]


def _create_upsampling(in_channels: int, out_channels: int) -> nn.Module:
    return nn.ConvTranspose3d(in_channels, out_channels, 2, stride=2)


def _create_classifier(in_channels: int, out_channels: int) -> nn.Module:
    layer = nn.Conv3d(in_channels, out_channels, 1)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, _PRIOR_LOGIT)
    return layer

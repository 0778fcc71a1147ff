"""Selects the device and precision, and runs networks with them."""

import copy
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from monai_apps.errors import ConfigError, wrap_errors
from monai_apps.runtime.resources import get_cpu_count
from monai_apps.runtime.threads import limit_thread_pools

logger = logging.getLogger(__name__)

_CHANNELS_LAST_BY_NDIM = {4: torch.channels_last, 5: torch.channels_last_3d}
_GPU_LOCK = threading.RLock()  # keeps the activations of only one forward pass in GPU memory


class DeviceContext:
    """The device and precision in which networks run. An instance is also a MONAI inferer.

    Args:
        device: `auto` (the GPU if PyTorch can use one), `cpu`, `cuda` or `cuda:N`.
        precision: `auto`, `float32`, `bfloat16` or `float16`. `auto` selects bfloat16 if the hardware
            supports it, float16 on older GPUs, and float32 on other CPUs.

    Raises:
        ConfigError: If the device is unavailable or the precision is unknown.
    """

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        limit_thread_pools()
        device = _select_device() if device == "auto" else device
        with wrap_errors(f"Device {device!r}", "not available", "Expected auto, cpu or cuda:N.", ConfigError):
            self.device = torch.zeros(1, device=device).device
        self.precision = _select_precision(self.device) if precision == "auto" else precision
        if self.precision not in ("float32", "bfloat16", "float16"):
            raise ConfigError(f"precision is {precision!r}; expected auto, float32, bfloat16 or float16.")
        self.dtype: torch.dtype = getattr(torch, self.precision)

    def __repr__(self) -> str:
        return f"DeviceContext({self.device.type!r}, {self.precision!r})"

    def __call__(self, inputs: Tensor, network: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `network(inputs)` as float32, computed on the device under autocast."""
        lock = nullcontext() if self.device.type == "cpu" else _GPU_LOCK
        with lock, torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return network(_to_channels_last(inputs.to(self.device))).float()

    @property
    def prefetch_thread_count(self) -> int:
        """The number of threads that load inputs ahead. On a CPU they would compete with the network."""
        return min(4, get_cpu_count()) if self.device.type == "cuda" else 0

    def scale_to_free_memory(self, size: int, required_bytes: float) -> int:
        """Return `size`, reduced proportionally if the GPU has less than `required_bytes` available."""
        if self.device.type != "cuda":
            return size
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(size * min(1, (torch.cuda.mem_get_info(self.device)[0] + cached_bytes) / required_bytes))

    def move_to_device[Network: nn.Module](self, network: Network) -> Network:
        """Move `network` to the device in place, in the channels-last memory format, and return it."""
        for parameter in network.to(self.device).parameters():
            parameter.data = _to_channels_last(parameter.data)
        return network

    def optimize_for_inference[Network: nn.Module](self, network: Network) -> Network:
        """Return a frozen copy on the device, with each `BatchNorm3d` fused into the preceding `Conv3d`."""
        # DynUNet keeps lists of its latest outputs, which `deepcopy` rejects unless they are detached.
        attributes = (value for module in network.modules() for value in vars(module).values())
        elements = (element for value in attributes if isinstance(value, list) for element in value)
        memo = {id(element): element.detach() for element in elements if isinstance(element, Tensor)}
        network = copy.deepcopy(network, memo).eval().requires_grad_(False)
        for block in [module for module in network.modules() if type(module) is nn.Sequential]:
            for index in range(len(block) - 1):
                layer, next_layer = block[index], block[index + 1]
                if isinstance(layer, nn.Conv3d) and isinstance(next_layer, nn.BatchNorm3d):
                    block[index], block[index + 1] = fuse_conv_bn_eval(layer, next_layer), nn.Identity()
        return self.move_to_device(network)


def _select_device() -> str:
    if not torch.cuda.device_count():
        return "cpu"
    try:
        # An outdated driver or an unsupported compute capability fails only when a kernel runs.
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        logger.warning("Using the CPU, as PyTorch cannot use the GPU: %s", str(error).partition("\n")[0])
        return "cpu"
    return "cuda"


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"
    # Without AVX-512 BF16, bfloat16 is emulated and slower than float32.
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def _to_channels_last(tensor: Tensor) -> Tensor:
    if tensor.is_mps:  # MPS does not support `channels_last_3d`
        return tensor
    return tensor.to(memory_format=_CHANNELS_LAST_BY_NDIM.get(tensor.ndim, torch.preserve_format))

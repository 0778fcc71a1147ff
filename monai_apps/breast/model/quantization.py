"""Per-channel int8 storage of weight matrices, which takes a quarter of the space of float32."""

from typing import Any

import torch
from torch import Tensor


def quantize_weights(weights: dict[str, Tensor]) -> dict[str, Any]:
    """Replace each matrix and 2D kernel by `{"values": int8 tensor, "scales": one per output channel}`."""
    return {
        name: _quantize_matrix(value) if value.ndim in (2, 4) else value for name, value in weights.items()
    }


def dequantize_weights(weights: dict[str, Any]) -> dict[str, Tensor]:
    """Invert `quantize_weights`. A state dict without quantized entries is returned unchanged."""
    return {
        name: value["values"] * value["scales"] if isinstance(value, dict) else value
        for name, value in weights.items()
    }


def _quantize_matrix(matrix: Tensor) -> dict[str, Tensor]:
    scales = matrix.abs().amax(dim=tuple(range(1, matrix.ndim)), keepdim=True).clamp(min=1e-20) / 127
    return {"values": (matrix / scales).round().to(torch.int8), "scales": scales}

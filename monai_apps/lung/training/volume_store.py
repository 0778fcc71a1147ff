"""Batched reads of cubic blocks from many volumes of different shapes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_apps.engines.datasets import copy_to_device
from monai_apps.geometry.volume import read_block

_MAX_DEVICE_MEMORY_FRACTION = 0.25


class VolumeStore:
    """Reads batches of blocks from one array of each item.

    On a GPU with enough free memory, all volumes are concatenated into one device buffer, and a batch is
    one gather. Otherwise blocks are read from the items, which may be memory-mapped.

    Args:
        items: Dictionaries of channel-first arrays. All arrays of one key have the same dtype.
        key: Selects the array, of shape (1, D, H, W).
        device: The device of the returned blocks.
        fill: The value outside a volume. None mirrors the volume.
    """

    def __init__(
        self,
        items: Sequence[Mapping[Hashable, Any]],
        key: Hashable,
        device: torch.device,
        fill: int | None = None,
    ) -> None:
        self.items, self.key, self.device, self.fill = items, key, device, fill
        self.shapes = np.array([self._get_volume(index).shape for index in range(len(items))])
        self.offsets = np.cumsum([0, *self.shapes.prod(axis=1)])
        self.buffer: Tensor | None = None
        if device.type == "cuda":
            byte_count = self.offsets[-1] * self._get_volume(0).itemsize
            if byte_count < _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
                self.load_to_device()

    def load_to_device(self) -> None:
        """Concatenate all volumes into the device buffer."""
        dtype = torch.tensor(self._get_volume(0)[:0]).dtype
        self.buffer = torch.empty(int(self.offsets[-1]), dtype=dtype, device=self.device)
        for index, target in enumerate(self.buffer.split(np.diff(self.offsets).tolist())):
            target.copy_(torch.tensor(self._get_volume(index)).flatten())

    def read_blocks(self, indices: np.ndarray, corners: np.ndarray, size: int) -> Tensor:
        """Read one block per index.

        Args:
            indices: Item indices, shape (N,).
            corners: The index of each block's first voxel, shape (N, 3). It may be outside the volume.
            size: The side of a block, in voxels.

        Returns:
            float32 blocks of shape (N, size, size, size).
        """
        if self.buffer is None:
            blocks = [
                read_block(self._get_volume(index), corner, (size,) * 3, self.fill)
                for index, corner in zip(indices, corners, strict=True)
            ]
            return torch.from_numpy(np.stack(blocks)).to(self.device, non_blocking=True).float()
        shapes, positions = self.shapes[indices, :, None], corners[:, :, None] + np.arange(size)
        mirrored = np.minimum(positions % (2 * shapes), (-1 - positions) % (2 * shapes))
        addresses = mirrored * np.stack([shapes[:, 1] * shapes[:, 2], shapes[:, 2], shapes[:, 2] ** 0], 1)
        addresses[:, 0] += self.offsets[indices, None]
        z, y, x = _broadcast_axes(copy_to_device(addresses, self.device, torch.int64))
        gathered = self.buffer[z + y + x]
        if self.fill is not None:
            z, y, x = _broadcast_axes(copy_to_device(mirrored != positions, self.device, torch.bool))
            gathered.masked_fill_(z | y | x, self.fill)
        return gathered.float()

    def _get_volume(self, index: int) -> np.ndarray:
        return np.asarray(self.items[index][self.key])[0]


def _broadcast_axes(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split per-axis values of shape (N, 3, S) into three tensors that broadcast to (N, S, S, S)."""
    return values[:, 0, :, None, None], values[:, 1, None, :, None], values[:, 2, None, None, :]

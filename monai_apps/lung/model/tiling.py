"""Tiled inference on a volume of any size in bounded memory."""

from itertools import product

import numpy as np
import torch

from monai_apps.geometry.volume import read_block
from monai_apps.lung.model.networks import NoduleNetwork
from monai_apps.runtime.devices import DeviceContext

# Input voxels in one pass. Either keeps the network's own memory near 1 GB.
_HALF_RESOLUTION_TILE = 20_000_000
_FULL_RESOLUTION_TILE = 4_000_000
_TILE_BYTES = 2e9  # with room for the convolutions' workspace
_WINDOWS_PER_BATCH = 16


@torch.inference_mode()
def predict_logits(
    hu: np.ndarray, network: NoduleNetwork, device_context: DeviceContext, max_voxels: int | None = None
) -> np.ndarray:
    """Return one logit per voxel, equal to the result of a single pass over the whole volume.

    Tiles partition the output, and each reads its receptive field, so nothing is blended. MONAI's
    sliding-window inference mistakes a valid convolution's output for a downsampled one, so it serves only
    networks with a `window`.

    Args:
        hu: The volume at the network's spacing, shape (D, H, W).
        network: In evaluation mode, on the device.
        device_context: The device and precision.
        max_voxels: The maximum number of input voxels per pass, unless the smallest tile is larger.
    """
    if network.window:
        return _predict_sliding_window(hu, network, device_context)
    default_voxels = _FULL_RESOLUTION_TILE if network.margin else _HALF_RESOLUTION_TILE
    max_voxels = max_voxels or device_context.scale_to_free_memory(default_voxels, _TILE_BYTES)
    shape = _round_up(np.array(hu.shape), network.stride)
    tile = _select_tile_shape(shape, network, max_voxels)
    logits = np.empty(shape, np.float32)
    for corner in product(*map(range, (0, 0, 0), shape, tile, strict=True)):
        start = np.array(corner)
        stop = np.minimum(start + tile, shape)
        input_start, input_stop = np.maximum(start - network.halo, 0), np.minimum(stop + network.halo, shape)
        block = read_block(hu, input_start - network.margin, input_stop - input_start + 2 * network.margin)
        output = device_context(
            torch.from_numpy(block).to(device_context.device).float()[None, None], network
        )[0, 0]
        logits[tuple(map(slice, start, stop, strict=True))] = (
            output[tuple(map(slice, start - input_start, stop - input_start, strict=True))].cpu().numpy()
        )
    return logits[tuple(map(slice, hu.shape))]


def _predict_sliding_window(
    hu: np.ndarray, network: NoduleNetwork, device_context: DeviceContext
) -> np.ndarray:
    from monai.inferers import sliding_window_inference  # the console script starts without MONAI

    image = read_block(hu, (0, 0, 0), np.maximum(hu.shape, network.window)).astype(np.float32)
    logits = sliding_window_inference(
        torch.from_numpy(image)[None, None],
        network.window,
        _WINDOWS_PER_BATCH,
        lambda windows: device_context(windows, network).cpu(),
        mode="gaussian",
    )
    return np.asarray(logits)[0, 0][tuple(map(slice, hu.shape))]


def _round_up(sizes: np.ndarray, multiple: int) -> np.ndarray:
    return (np.ceil(sizes / multiple) * multiple).astype(int)


def _select_tile_shape(shape: np.ndarray, network: NoduleNetwork, max_voxels: int) -> np.ndarray:
    tile_counts, tile = np.ones(3, int), shape
    while tile.max() > network.stride:
        if np.prod(np.minimum(tile + 2 * network.halo, shape) + 2 * network.margin) <= max_voxels:
            break
        tile_counts[tile.argmax()] += 1
        tile = _round_up(shape / tile_counts, network.stride)
    return tile

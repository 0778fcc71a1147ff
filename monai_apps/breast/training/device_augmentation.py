"""Batched ultrasound augmentation on the training device. No operation waits for the device.

Images have shape (B, 1, size, size) and values from 0 to 1. Coordinates run from 0 to 1, as (x, y).
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_apps.engines.datasets import copy_to_device

_RANDAUGMENT_MAGNITUDE = 0.3
_RANDAUGMENT_PROBABILITY = 2 / 13  # per operation: 2 are drawn from 13
_MAX_ASPECT_CHANGE = 1.35
_MIN_BACKGROUND_WIDTH = 0.3
_BACKGROUND_PROBABILITY = 0.15
_JPEG_BLOCK = 8


class BatchRandom:
    """Draws one random parameter per sample on the host, and random fields on the device."""

    def __init__(self, rng: np.random.Generator, batch_size: int, device: torch.device) -> None:
        self.rng, self.batch_size, self.device = rng, batch_size, device
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**31)))

    def upload(self, values: np.ndarray) -> Tensor:
        """Copy one value per sample to the device, with shape (B, 1, 1, 1)."""
        return copy_to_device(values.astype(np.float32).reshape(-1, 1, 1, 1), self.device)

    def draw_flags(self, probability: float) -> np.ndarray:
        """Draw a boolean per sample, on the host."""
        return self.rng.random(self.batch_size) < probability

    def draw_uniform(self, low: float, high: float, probability: float = 1.0) -> Tensor:
        """Draw a value per sample that is uniform with `probability`, and otherwise 0."""
        return self.upload(self.rng.uniform(low, high, self.batch_size) * self.draw_flags(probability))

    def draw_noise(self, grid_shape: tuple[int, int], size: int) -> Tensor:
        """Draw standard normal noise on a coarse grid, and upsample it to `size` pixels per side."""
        noise = torch.randn(self.batch_size, 1, *grid_shape, device=self.device, generator=self._generator)
        return functional.interpolate(noise, (size, size), mode="bilinear")

    def apply(self, images: Tensor, changed_images: Tensor, probability: float) -> Tensor:
        """Take each sample from `changed_images` with `probability`, and otherwise from `images`."""
        return torch.lerp(images, changed_images, self.upload(self.draw_flags(probability)))


def sample_windows(boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a field of view around each box. Both have shape (B, 2, 2): top left and bottom right corner."""
    count, low, high = len(boxes), boxes[:, 0], boxes[:, 1]
    zoom = rng.uniform(0, 0.8, (count, 1, 1)) * (rng.random((count, 1, 1)) < 0.6)
    cuts = (zoom + rng.uniform(-0.1, 0.25, (count, 2, 2))).clip(max=0.9)
    # The skin at the top is cropped less than the other sides.
    start, stop = cuts[:, 0] * (1, 0.7) * low, 1 - cuts[:, 1] * (1 - high)
    sizes = stop - start
    sizes = np.maximum(sizes, sizes[:, ::-1] / _MAX_ASPECT_CHANGE).clip(min=0.3)
    start = np.clip((start + stop - sizes) / 2, np.minimum(start, 0), np.maximum(1 - sizes, 0))
    padding = sizes * rng.uniform(0, 0.4, (count, 2)) * (rng.random((count, 1)) < 0.2)
    start[:, 0] -= padding[:, 0] * rng.random(count)
    return np.stack([start, start + sizes + padding], axis=1)


def sample_background_windows(boxes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a field of view beside each lesion, so that every site contributes images without a lesion.

    Returns:
        The windows, as in `sample_windows`, and whether to use each.
    """
    count = len(boxes)
    left_width, right_width = boxes[:, 0, 0] - 0.08, 0.92 - boxes[:, 1, 0]
    width = np.maximum(left_width, right_width)
    left = np.where(left_width > right_width, 0, 1 - width)
    corners = [left, np.zeros(count), left + width, np.minimum(width * rng.uniform(1.1, 1.8, count), 1)]
    is_used = (width > _MIN_BACKGROUND_WIDTH) & (rng.random(count) < _BACKGROUND_PROBABILITY)
    return np.stack(corners, axis=1).reshape(-1, 2, 2), is_used


def create_grid(
    windows: np.ndarray, size: int, random: BatchRandom, strong: bool
) -> tuple[Tensor, np.ndarray]:
    """Create a `grid_sample` grid that crops, mirrors, rotates, shears and elastically deforms.

    Args:
        windows: From `sample_windows`.
        size: Output pixels per side.
        random: The source of randomness.
        strong: Add RandAugment's rotation and shear.

    Returns:
        The grid, shape (B, size, size, 2), and its affine part from output to input, shape (B, 2, 3).
    """
    rng, count = random.rng, len(windows)
    extra = _RANDAUGMENT_MAGNITUDE * strong * (rng.random((3, count)) < _RANDAUGMENT_PROBABILITY)
    extra *= rng.choice([-1, 1], (3, count))
    angle = rng.uniform(-0.15, 0.15, count) * random.draw_flags(0.5) + extra[0] / 2
    cosine, sine = np.cos(angle), np.sin(angle)
    linear = np.stack([cosine, 0.3 * extra[1] - sine, sine + 0.3 * extra[2], cosine], 1).reshape(-1, 2, 2)
    linear[:, :, 0] *= rng.choice([-1, 1], (count, 1))
    linear *= (windows[:, 1] - windows[:, 0])[:, :, None]
    affine = np.concatenate([linear, windows.sum(axis=1)[:, :, None] - 1], axis=2).astype(np.float32)
    x, y = (2 * axis - 1 for axis in _get_coordinates(size, random.device))
    strength = random.draw_uniform(0, 0.04, 0.5)
    planes = [
        row[:, 0] * x + row[:, 1] * y + row[:, 2] + strength * random.draw_noise((5, 5), size)
        for row in copy_to_device(affine, random.device)[..., None, None, None].unbind(1)
    ]
    return torch.cat(planes, dim=1).permute(0, 2, 3, 1), affine


def simulate_scanner(images: Tensor, random: BatchRandom) -> Tensor:
    """Vary resolution, speckle, gain, gray map and acoustic shadows."""
    size = images.shape[-1]
    x, y = _get_coordinates(size, images.device)
    reduced_size = round(size * random.rng.uniform(0.35, 0.8))
    reduced = functional.interpolate(images, (reduced_size,) * 2, mode="bilinear", antialias=True)
    images = random.apply(images, functional.interpolate(reduced, (size, size), mode="bilinear"), 0.25)
    # Speckle reduction removes weak detail and keeps edges.
    detail, limit = images - _blur(_blur(images)), random.draw_uniform(0.01, 0.06, 0.3)
    images = images - detail.clamp(-limit, limit)
    images = images + random.draw_uniform(-1, 1.5, 0.6) * (images - _blur(images))
    speckle_shape = (size * 2 // 3, round(size * random.rng.uniform(0.25, 0.6)))
    images = images * (1 + random.draw_uniform(0.03, 0.22, 0.4) * random.draw_noise(speckle_shape, size))
    shadow = (-(((x - random.draw_uniform(0, 1)) / random.draw_uniform(0.03, 0.15)) ** 2)).exp()
    log_gain = (
        random.draw_uniform(-0.25, 0.25)
        + random.draw_uniform(-0.35, 0.35) * (2 * y - 1)
        + random.draw_uniform(0, 0.15, 0.5) * random.draw_noise((4, 3), size)
        - random.draw_uniform(0.2, 1, 0.12) * shadow
    )
    images = images.clamp(min=0) ** random.draw_uniform(-0.4, 0.4).exp() * log_gain.exp()
    mean = images.mean(dim=(2, 3), keepdim=True)
    images = images + random.draw_uniform(0.1, 0.9, 0.2) * (images - mean)
    black_level = random.draw_uniform(-0.1, 0.06)
    images = (images - black_level) / (1 - black_level)
    return (images + random.draw_uniform(0, 0.025, 0.2) * random.draw_noise((size, size), size)).clamp(0, 1)


def crop_to_sector(images: Tensor, masks: Tensor, random: BatchRandom) -> Tensor:
    """Give some images a curved probe's sector outline, which would otherwise indicate another organ."""
    x, y = _get_coordinates(images.shape[-1], images.device)
    apex_height = random.draw_uniform(0.5, 2.5)
    depth, offset = y + apex_height, x - 0.5
    radius = torch.hypot(depth, offset)
    is_inside = offset.abs() < depth * random.draw_uniform(0.5, 0.7) / (apex_height + 1)
    is_inside = is_inside & (radius < apex_height + 1) & (radius > apex_height * random.draw_uniform(1, 1.05))
    outside = functional.interpolate((~is_inside).float(), masks.shape[-2:])
    keeps_lesion = (outside * masks).amax(dim=(2, 3), keepdim=True) < 0.5
    return random.apply(images, images * (is_inside | ~keeps_lesion), 0.15)


def draw_annotations(images: Tensor, boxes: np.ndarray, random: BatchRandom) -> Tensor:
    """Burn in calipers at the edges of `boxes` and a line of text-like strokes, regardless of the class."""
    size, rng = images.shape[-1], random.rng
    x, y = _get_coordinates(size, images.device)
    center, radius = boxes.mean(axis=1), (boxes[:, 1] - boxes[:, 0]) / 2
    angle, has_calipers = rng.uniform(-0.6, 0.6, len(boxes)), random.draw_flags(0.3)
    arm_length, half_width = random.draw_uniform(0.008, 0.022), random.draw_uniform(0.5 / size, 0.9 / size)
    is_mark = torch.zeros_like(images, dtype=torch.bool)
    for axis_angle, is_drawn in (
        (angle, has_calipers),
        (angle + np.pi / 2, has_calipers & random.draw_flags(0.6)),
    ):
        reach = radius * np.stack([np.cos(axis_angle), np.sin(axis_angle)], axis=1)
        for point in (center - reach, center + reach):
            point = np.where(is_drawn[:, None], point, -1)
            dx, dy = (x - random.upload(point[:, 0])).abs(), (y - random.upload(point[:, 1])).abs()
            is_mark |= (torch.minimum(dx, dy) < half_width) & (torch.maximum(dx, dy) < arm_length)
    in_text = ((x - random.draw_uniform(0.1, 0.9)).abs() < random.draw_uniform(0.05, 0.25, 0.25)) & (
        (y - random.draw_uniform(0.7, 0.97)).abs() < random.draw_uniform(0.012, 0.03)
    )
    is_mark |= in_text & (random.draw_noise((size // 3, size // 2), size) > 0.2)
    return torch.where(is_mark, random.draw_uniform(0.5, 1.1).clamp(max=1), images)


def simulate_jpeg(images: Tensor, random: BatchRandom) -> Tensor:
    """Quantize the DCT coefficients of 8 x 8 blocks in some images."""
    size = images.shape[-1]
    indices = torch.arange(_JPEG_BLOCK, device=images.device)
    basis = functional.normalize(((indices + 0.5) * indices[:, None] * math.pi / _JPEG_BLOCK).cos())
    basis = torch.kron(basis, basis)
    steps = random.draw_uniform(0.005, 0.03) * (1 + 0.4 * (indices + indices[:, None]).flatten())
    padded = functional.pad(images, (0, -size % _JPEG_BLOCK) * 2)
    blocks = functional.pixel_unshuffle(padded, _JPEG_BLOCK).permute(0, 2, 3, 1)
    blocks = ((blocks @ basis.T / steps).round() * steps) @ basis
    compressed = functional.pixel_shuffle(blocks.permute(0, 3, 1, 2), _JPEG_BLOCK)[..., :size, :size]
    return random.apply(images, compressed.clamp(0, 1), 0.25)


def apply_randaugment(images: Tensor, random: BatchRandom) -> Tensor:
    """Apply RandAugment's photometric operations (Cubuk et al. 2020). See `create_grid` for the others."""

    def draw_level() -> Tensor:
        return random.upload(0.9 * _RANDAUGMENT_MAGNITUDE * random.rng.choice([-1, 1], len(images)))

    operations: list[Callable[[Tensor], Tensor]] = [
        _stretch_contrast,
        _equalize_histogram,
        lambda values: (values * 127.5).floor() / 127.5,
        lambda values: torch.where(values > 1 - _RANDAUGMENT_MAGNITUDE, 1 - values, values),
        lambda values: values * (1 + draw_level()),
        lambda values: values + draw_level() * (values - values.mean(dim=(2, 3), keepdim=True)),
        lambda values: values + draw_level() * (values - _blur(values)),
    ]
    for operation in operations:
        images = random.apply(images, operation(images).clamp(0, 1), _RANDAUGMENT_PROBABILITY)
    return images


def _get_coordinates(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    centers = torch.linspace(0.5 / size, 1 - 0.5 / size, size, device=device)
    return centers, centers[:, None]


def _blur(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)


def _stretch_contrast(images: Tensor) -> Tensor:
    shifted = images - images.amin(dim=(2, 3), keepdim=True)
    return shifted / shifted.amax(dim=(2, 3), keepdim=True).clamp(min=1e-3)


def _equalize_histogram(images: Tensor) -> Tensor:
    values = images.flatten(1)
    levels = (values * 255).long().clamp(0, 255)
    counts = values.new_zeros(len(values), 256).scatter_add_(1, levels, torch.ones_like(values))
    return ((counts.cumsum(dim=1) - counts).gather(1, levels) / values.shape[1]).reshape(images.shape)

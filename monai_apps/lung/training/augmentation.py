"""Augmentation of CT patches as batched PyTorch operations.

Every function takes cubic volumes of shape (N, S, S, S) on any device, with different parameters for each
sample. MONAI's transforms take one sample per call, and do not model slice thickness or lung texture.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_apps.engines.datasets import copy_to_device

_MAX_TILT_DEGREES = 25
_ANISOTROPY_SD = 0.06
_GAS_HU = -990
_MIN_CAVITARY_VOXELS = 200


class BatchRandom:
    """Seeded random numbers: small arrays on the host, and per-sample values and noise on a device.

    Attributes:
        rng: The host generator.
        device: The device of the returned tensors.
    """

    def __init__(self, rng: np.random.Generator, device: torch.device) -> None:
        self.rng, self.device = rng, device

    def sample_uniform(self, low: float, high: float, count: int) -> Tensor:
        """Return one uniform value per sample, shape (count, 1, 1, 1)."""
        return copy_to_device(self.rng.uniform(low, high, (count, 1, 1, 1)), self.device, torch.float32)

    def sample_noise(self, *shape: int) -> Tensor:
        """Return standard normal noise."""
        generator = torch.Generator(self.device).manual_seed(int(self.rng.integers(2**31)))
        return torch.randn(shape, generator=generator, device=self.device)

    def sample_smooth_noise(self, count: int, size: int, knot_count: int) -> Tensor:
        """Return noise of shape (count, size, size, size), interpolated from `knot_count` knots per axis."""
        knots = copy_to_device(self.rng.standard_normal((count, *[knot_count] * 3), np.float32), self.device)
        distances = torch.linspace(0, knot_count - 1, size, device=self.device)[:, None] - torch.arange(
            knot_count, device=self.device
        )
        return apply_separable(knots, (1 - distances.abs()).clamp(min=0))


def sample_affine(rng: np.random.Generator, zoom: Sequence[float], is_warped: np.ndarray) -> np.ndarray:
    """Sample matrices that map offsets in an output patch to offsets in its source.

    Every matrix flips axes and may swap the in-plane axes, which needs no interpolation. Rotation is
    unrestricted only about the craniocaudal axis, along which scans have a lower resolution.

    Args:
        rng: The random generator.
        zoom: The range of the magnification.
        is_warped: Whether each matrix also rotates and scales, shape (N,).

    Returns:
        Matrices of shape (N, 3, 3), in (z, y, x) order.
    """
    count = len(is_warped)
    axes = np.array([[0, 1, 2], [0, 2, 1]])[rng.integers(2, size=count)]
    flips = np.eye(3)[axes] * rng.choice([-1, 1], (count, 1, 3))
    angles = rng.uniform((0, *[-_MAX_TILT_DEGREES] * 2), (90, *[_MAX_TILT_DEGREES] * 2), (count, 3))
    low, high = np.log(zoom)
    log_scales = rng.uniform(low, high, (count, 1, 1)) + rng.normal(0, _ANISOTROPY_SD, (count, 1, 3))
    warped = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ flips / np.exp(log_scales)
    return np.where(is_warped[:, None, None], warped, flips)


def create_sampling_grid(
    matrices: np.ndarray, positions: np.ndarray, size: int, source_size: int, device: torch.device
) -> Tensor:
    """Return the `grid_sample` coordinates of affinely transformed cubes, shape (N, size, size, size, 3).

    Args:
        matrices: The result of `sample_affine`.
        positions: The offset of each source's center from the output's center, shape (N, 3).
        size: The side of the output.
        source_size: The side of the source.
        device: The device of the result.
    """
    offsets = np.arange(size) - (size - 1) / 2 - positions[:, :, None]
    # grid_sample expects (x, y, z), scaled so that the source spans -1 to 1.
    axis_steps = 2 / source_size * matrices[:, ::-1].swapaxes(1, 2)
    z, y, x = copy_to_device(offsets[..., None] * axis_steps[:, :, None], device, torch.float32).unbind(1)
    rows = (z[:, :, None] + y[:, None]).repeat(1, 1, 1, size)
    return rows.add_(x.flatten(1)[:, None, None]).unflatten(-1, (size, 3))


def apply_separable(volumes: Tensor, matrices: Tensor) -> Tensor:
    """Apply a matrix of shape (S_out, S), or one per sample, along each of the three axes."""
    for _ in range(3):
        volumes = _apply_along_z(volumes, matrices).movedim(1, -1)
    return volumes


def blur_volumes(volumes: Tensor, sigma_voxels: Tensor | float) -> Tensor:
    """Apply a Gaussian filter. `sigma_voxels` is one value, or one per sample."""
    scaled = _get_axis_distances(volumes) / (
        sigma_voxels.view(-1, 1, 1) if isinstance(sigma_voxels, Tensor) else sigma_voxels
    )
    # The lower limit prevents denormal weights, which are very slow on a CPU.
    return apply_separable(volumes, (-0.5 * scaled.square()).clamp(min=-20).softmax(-1))


def simulate_slice_thickness(hu: Tensor, random: BatchRandom, thickness_voxels: Sequence[float]) -> Tensor:
    """Average planes into thick slices at a random phase, and interpolate them back to the grid."""
    count, size = hu.shape[:2]
    thickness = random.sample_uniform(thickness_voxels[0], thickness_voxels[1], count)[:, 0]
    phase = random.sample_uniform(0, 1, count)[:, 0]
    centers = (torch.arange(-1, size + 1, device=hu.device)[:, None] + phase) * thickness
    distances = (centers - torch.arange(size, device=hu.device)).abs()
    matrices = (1 - distances / thickness).clamp(min=0).mT @ ((thickness + 1) / 2 - distances).clamp(0, 1)
    return _apply_along_z(hu, matrices / matrices.sum(-1, keepdim=True))


def simulate_kernel(hu: Tensor, random: BatchRandom, weights: Sequence[float] = (-0.15, 0.22)) -> Tensor:
    """Filter each slice with 3 taps. A positive neighbor weight blurs, and a negative one sharpens."""
    distances = _get_axis_distances(hu)
    neighbors = (distances == 1).float()
    laplacian = neighbors - torch.diag(neighbors.sum(1))
    matrices = (distances == 0) + random.sample_uniform(weights[0], weights[1], len(hu)) * laplacian
    return matrices @ hu @ matrices.mT


def add_noise(hu: Tensor, random: BatchRandom) -> Tensor:
    """Add in-plane correlated noise of up to 60 HU, as in a low-dose scan."""
    noise = simulate_kernel(random.sample_noise(*hu.shape), random, (0, 0.2))
    return hu + random.sample_uniform(5, 60, len(hu)) * noise


def add_emphysema(hu: Tensor, random: BatchRandom) -> Tensor:
    """Replace patches of lung by gas. Voxels above -450 HU are unchanged."""
    noise = random.sample_smooth_noise(len(hu), hu.shape[1], int(random.rng.integers(6, 15)))
    gas_fraction = (3 * (noise + random.sample_uniform(-0.7, 0.5, len(hu)))).clamp(0, 1)
    return hu + gas_fraction * ((-450 - hu) / 250).clamp(0, 1) * (_GAS_HU - hu)


def add_ground_glass(hu: Tensor, random: BatchRandom) -> Tensor:
    """Add diffuse opacity, as in an underinflated lung. Unlike a nodule, it has no margin."""
    noise = (random.sample_smooth_noise(len(hu), hu.shape[1], 2) + 0.7).clamp(0, 2)
    return hu + noise * random.sample_uniform(0.03, 0.16, len(hu)) * (-hu).clamp(min=0)


def add_cavity(hu: Tensor, mask: Tensor, random: BatchRandom) -> Tensor:
    """Fill 30 to 85% of a nodule's diameter with gas, if `mask` (0 or 1) has at least 200 voxels."""
    level = random.sample_uniform(0.55, 0.95, len(hu))
    interior = (0.5 + 8 * (_compute_depth(mask, random) - level)).clamp(0, 1)
    within_wall = (6 * (blur_volumes(mask, 1.0) - 0.7)).clamp(0, 1) * mask
    is_large = mask.sum((1, 2, 3), keepdim=True) >= _MIN_CAVITARY_VOXELS
    return hu + interior * within_wall * is_large * (_GAS_HU - hu)


def add_metal_marker(hu: Tensor, mask: Tensor, random: BatchRandom) -> Tensor:
    """Add a blooming point of 1,000 to 4,000 HU near the center of the nodule in `mask` (0 or 1)."""
    depth = _compute_depth(mask, random)
    marker = blur_volumes(mask * (depth == _get_maximum(depth)), random.sample_uniform(0.5, 1.2, len(hu)))
    return hu + marker / _get_maximum(marker) * random.sample_uniform(1000, 4000, len(hu))


def _compute_depth(mask: Tensor, random: BatchRandom) -> Tensor:
    """Return a noisy field that is about 1 at the center of `mask` and 0.4 at its boundary."""
    radius = (3 / (4 * torch.pi) * mask.sum((1, 2, 3))).clamp(min=1) ** (1 / 3)
    depth = blur_volumes(mask, radius / 2)
    return depth / _get_maximum(depth) + 0.06 * random.sample_smooth_noise(len(mask), mask.shape[1], 8)


def _get_maximum(volumes: Tensor) -> Tensor:
    return volumes.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)


def _get_axis_distances(volumes: Tensor) -> Tensor:
    axis = torch.arange(volumes.shape[1], dtype=torch.float32, device=volumes.device)
    return (axis[:, None] - axis).abs()


def _apply_along_z(volumes: Tensor, matrices: Tensor) -> Tensor:
    return (matrices.expand(len(volumes), -1, -1) @ volumes.flatten(2)).unflatten(2, volumes.shape[2:])

"""The training components of two of the TriAug paper's baselines: OLTR and PixMix."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor, nn

from monai_apps.breast.model.encoders import normalize_intensity
from monai_apps.breast.model.networks import TriAugNetwork
from monai_apps.breast.training.device_augmentation import BatchRandom, apply_randaugment
from monai_apps.engines.datasets import copy_to_device, create_rng
from monai_apps.errors import ConfigError

_CENTROID_MOMENTUM, _CENTROID_WEIGHT, _CENTROID_MARGIN = 0.9, 0.1, 5.0
_MAX_MIXING_ROUNDS, _MIXING_BETA = 4, 3.0
_FRACTAL_COUNT, _JULIA_ITERATIONS = 512, 24


def compute_class_balanced_probabilities(labels: Tensor) -> np.ndarray:
    """Return sampling probabilities under which all subtypes are equally likely; -1 counts as the largest."""
    indices = labels.numpy() + 1
    counts = np.bincount(indices)
    counts[0] = counts.max()
    weights = 1 / counts[indices]
    return weights / weights.sum()


class CentroidLoss(nn.Module):
    """Adds OLTR's large-margin loss to a classification loss, and updates the centroids by a moving average.

    Args:
        classification_loss: Takes logits and `soft_targets`.
        network: One branch with a `MetaEmbeddingClassifier`.
    """

    def __init__(
        self, classification_loss: Callable[[Tensor, Tensor], Tensor], network: TriAugNetwork
    ) -> None:
        super().__init__()
        self.classification_loss = classification_loss
        self.classifier: Any = network.classifiers[0]

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss for logits of shape (1, B, classes) and their `soft_targets`."""
        features, self.classifier.last_features = self.classifier.last_features, None
        centroids, one_hot = self.classifier.centroids, targets[0, :, :-2].to(features)
        distances = (features[:, None] - centroids).norm(dim=2)
        own_distance = (distances * one_hot).sum(dim=1)
        other_distance = (distances.sum(dim=1) - own_distance) / (len(centroids) - 1)
        margin_loss = (own_distance - other_distance + _CENTROID_MARGIN).relu() * one_hot.sum(dim=1)
        counts = one_hot.sum(dim=0)[:, None]
        means = one_hot.T @ features.detach() / counts.clamp(min=1)
        centroids.lerp_(means, (1 - _CENTROID_MOMENTUM) * counts.clamp(max=1))
        return self.classification_loss(logits, targets) + _CENTROID_WEIGHT * margin_loss.mean()


class RandPixMixd(Randomizable, Transform):
    """PixMix (Hendrycks et al. 2022) for a batch `image` of shape (B, H, W), with procedural fractals.

    Its augmentations are photometric only, so that masks stay valid.
    """

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        """Mix each image with up to four fractals or augmented copies of itself."""
        if data["image"].ndim != 3:
            raise ConfigError("PixMix needs pixels, but got descriptors. Use --train_backbone true.")
        black, white = normalize_intensity(torch.tensor([0.0, 255.0])).tolist()
        images = ((data["image"][:, None] - black) / (white - black)).clamp(0, 1)
        rng, count = create_rng(self), len(images)
        random, fractals = (
            BatchRandom(rng, count, images.device),
            generate_fractals(images.shape[-1], images.device),
        )
        mixed = random.apply(images, apply_randaugment(images, random), 0.5)
        round_counts = rng.integers(_MAX_MIXING_ROUNDS + 1, size=count)
        for round_index in range(_MAX_MIXING_ROUNDS):
            fractal = fractals[copy_to_device(rng.integers(len(fractals), size=count), images.device)]
            partners = random.apply(fractal, apply_randaugment(images, random), 0.5)
            mixed = torch.lerp(
                mixed, _mix_pixels(mixed, partners, random), random.upload(round_index < round_counts)
            )
        return data | {"image": normalize_intensity(255 * mixed[:, 0])}


@cache
def generate_fractals(size: int, device: torch.device) -> Tensor:
    """Return fixed Julia sets under multiscale noise, shape (count, 1, size, size), from 0 to 1."""
    random = BatchRandom(np.random.default_rng(0), _FRACTAL_COUNT, device)
    axis, zoom = torch.linspace(-1, 1, size, device=device), random.draw_uniform(0.3, 1.4)
    real = zoom * axis + random.draw_uniform(-0.4, 0.4)
    imaginary = zoom * axis[:, None] + random.draw_uniform(-0.4, 0.4)
    angle, radius = random.draw_uniform(0, 2 * np.pi), random.draw_uniform(0.7, 0.85)
    escape_time: Any = 0
    for _ in range(_JULIA_ITERATIONS):
        real, imaginary = (
            (real**2 - imaginary**2 + radius * angle.cos()).clamp(-4, 4),
            (2 * real * imaginary + radius * angle.sin()).clamp(-4, 4),
        )
        escape_time = escape_time + (-(real**2 + imaginary**2) / 4).exp()
    noise = sum(random.draw_noise((2**octave,) * 2, size) / 1.5**octave for octave in range(1, 6))
    return (escape_time * random.draw_uniform(0.2, 1.2) + noise).sin() / 2 + 0.5


def _mix_pixels(images: Tensor, partners: Tensor, random: BatchRandom) -> Tensor:
    rng, count, is_convex = random.rng, len(images), random.draw_flags(0.5)
    first = np.where(is_convex, rng.beta(_MIXING_BETA, 1, count), 1 + rng.beta(1, _MIXING_BETA, count))
    second = np.where(is_convex, 1, -1) * rng.beta(1, _MIXING_BETA, count)
    image_weight, partner_weight = random.upload(first), random.upload(second)
    added = (image_weight * (2 * images - 1) + partner_weight * (2 * partners - 1) + 1) / 2
    multiplied = (2 * images) ** image_weight * (2 * partners).clamp(min=1e-6) ** partner_weight / 2
    return random.apply(added.clamp(0, 1), multiplied.clamp(0, 1), 0.5)

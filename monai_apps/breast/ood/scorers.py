"""Out-of-distribution (OOD) scores. A higher score is further from the training distribution."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

Scorer = Literal["knn", "msp", "odin", "mahalanobis", "mahalanobis_normalised"]
SCORERS: tuple[Scorer, ...] = ("knn", "msp", "odin", "mahalanobis", "mahalanobis_normalised")

_ODIN_TEMPERATURE = 1000.0
_ODIN_STEP = 0.0014 / 0.226  # Liang et al.'s step in pixels, for inputs scaled to unit variance
_SHRINKAGE = 0.1


def compute_max_softmax_score(logits: Tensor) -> Tensor:
    """Return one minus the highest probability (Hendrycks and Gimpel 2016)."""
    return 1 - logits.double().softmax(dim=1).amax(dim=1)


def compute_odin_score(network: nn.Module, inputs: Tensor) -> Tensor:
    """Return the max-softmax score at a high temperature, after an input perturbation (Liang et al. 2017)."""
    with torch.enable_grad():
        inputs = inputs.clone().requires_grad_()
        confidence = (network(inputs) / _ODIN_TEMPERATURE).log_softmax(dim=1).amax(dim=1)
        (gradient,) = torch.autograd.grad(confidence.sum(), inputs)
    with torch.no_grad():
        logits = network(inputs + _ODIN_STEP * gradient.sign()).cpu()  # Apple's GPUs have no float64
    return compute_max_softmax_score(logits.double() / _ODIN_TEMPERATURE)


@dataclass(frozen=True)
class ClassGaussians:
    """One Gaussian per class, with a shared covariance (Lee et al. 2018).

    Attributes:
        means: The classes' means, shape (classes, D).
        whitening: Maps offsets from them to unit covariance, shape (D, D).
    """

    means: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, standardize: bool = False) -> ClassGaussians:
        """Fit with covariance shrinkage, which keeps distances finite with fewer samples than features.

        It is shrunk towards a multiple of the identity, or with `standardize` towards its own diagonal.
        """
        features = features.double()
        classes, index = labels.unique(return_inverse=True)
        means = torch.stack([features[labels == label].mean(0) for label in classes])
        covariance = (features - means[index]).T.cov(correction=0)
        variances = covariance.diag() if standardize else covariance.diag().mean().expand(len(covariance))
        shrunk = (1 - _SHRINKAGE) * covariance + _SHRINKAGE * variances.clamp(min=1e-10).diag()
        identity = torch.eye(len(shrunk), dtype=shrunk.dtype)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(shrunk), identity, upper=False).T
        return cls(means.float(), whitening.float().contiguous())

    def compute_distance(self, features: Tensor) -> Tensor:
        """Return the Mahalanobis distance to the nearest class."""
        return ((features[:, None] - self.means) @ self.whitening).norm(dim=2).amin(dim=1)


@dataclass
class FeatureBank:
    """The features and subtype indices of the unaugmented training images."""

    features: Tensor
    labels: Tensor

    def find_nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the ascending unit-sphere distances (eq. 1) and indices of the `count` nearest features."""
        similarity, index = (normalize(features) @ self._unit.T).topk(min(count, len(self.labels)), dim=1)
        return (2 - 2 * similarity).clamp(min=0).sqrt(), index

    def compute_kth_distance(self, features: Tensor, share: float) -> Tensor:
        """Return the distance to the k-th nearest feature (eq. 2), with k as a fraction of the bank."""
        return self.find_nearest(features, max(1, round(share * len(self.labels))))[0][:, -1]

    def compute_mahalanobis_distance(self, features: Tensor, normalized: bool) -> Tensor:
        """Return `ClassGaussians.compute_distance`, optionally on the unit sphere."""
        return (
            self._unit_gaussians.compute_distance(normalize(features))
            if normalized
            else self._gaussians.compute_distance(features)
        )

    @cached_property
    def _unit(self) -> Tensor:
        features = self.features.to(torch.float32, copy=True)
        return normalize(features, out=features)  # a large bank is not held twice

    @cached_property
    def _gaussians(self) -> ClassGaussians:
        return ClassGaussians.fit(self.features, self.labels)

    @cached_property
    def _unit_gaussians(self) -> ClassGaussians:
        return ClassGaussians.fit(self._unit, self.labels)

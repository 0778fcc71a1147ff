"""Detecting images that are not breast ultrasound."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monai_apps.breast.ood.scorers import ClassGaussians


@dataclass(frozen=True)
class NonBreastDetector:
    """A linear classifier and a distance test on global image features. `recalibrate` changes neither.

    A line between breast and other organs knows ultrasound. A distance from all breast images catches what
    is nothing like either.

    Attributes:
        breast: The distribution of the first features of `EncodedBatch.global_features`.
        line: A weight for each feature, and then an offset. Zeros if no other organ was learned.
        limits: The highest `scores` that pass without a flag.
        rejection_limits: The highest `scores` that keep their answer. None means `limits`.
    """

    breast: ClassGaussians
    line: Tensor
    limits: Tensor
    rejection_limits: Tensor | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> NonBreastDetector:
        """Create a detector from a model file's `organs` entry."""
        breast = ClassGaussians(**{name: value.float() for name, value in stored["breast"].items()})
        return cls(breast, stored["line"], stored["limits"], stored.get("rejection_limits"))

    def compute_scores(self, global_features: Tensor) -> Tensor:
        """Return the log-odds of another organ and the Mahalanobis distance, shape (B, 2)."""
        distance = self.breast.compute_distance(global_features[:, : self.breast.means.shape[1]])
        return torch.stack([global_features @ self.line[:-1] + self.line[-1], distance], dim=1)

    def check_images(self, global_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return which images are flagged as another organ, and which of those get no diagnosis."""
        scores = self.compute_scores(global_features)
        return (scores > self.limits).any(dim=1), (scores > self.get_rejection_limits()).any(dim=1)

    def get_rejection_limits(self) -> Tensor:
        """Return the highest `scores` that keep their answer, which are at least `limits`."""
        return self.limits if self.rejection_limits is None else self.rejection_limits.maximum(self.limits)

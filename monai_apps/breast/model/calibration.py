"""Calibrating logits to probabilities, and OOD scores to conformal p-values, on held-out predictions."""

import math
from dataclasses import dataclass, replace

import scipy  # its parts load on first use, and `classify` needs none
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from monai_apps.errors import InputError

# The whole-image distance takes over only when it is this many standard deviations stranger.
_GLOBAL_SCORE_MARGIN = 1.0
_MIN_CANCER_RECALL, _CONFIDENCE = 0.98, 0.8


@dataclass(frozen=True)
class ConformalCalibrator:
    """The distribution of OOD scores of held-out in-distribution images.

    An image's raw scores are its lesion's score and, in a model of release 0.2.0, its whole-image distance.

    Attributes:
        centre: The median of each raw score.
        spread: Its standard deviation.
        scores: The images' combined scores, rising.
    """

    centre: Tensor
    spread: Tensor
    scores: Tensor

    @classmethod
    def fit(cls, raw: Tensor) -> ConformalCalibrator:
        """Fit to raw scores of shape (images, 1 or 2)."""
        unscored = cls(raw.median(dim=0).values, raw.std(dim=0).clamp(min=1e-12), raw[:0, 0])
        return replace(unscored, scores=unscored.combine_scores(raw).sort().values)

    def combine_scores(self, raw: Tensor) -> Tensor:
        """Return the larger raw score, in standard deviations above the in-distribution median."""
        return ((raw - self.centre) / self.spread - _GLOBAL_SCORE_MARGIN * torch.arange(raw.shape[1])).amax(
            dim=1
        )

    def compute_p_values(self, scores: Tensor) -> Tensor:
        """Return the fraction of calibration scores at or above each score, counting that score itself.

        Of new images like the calibration ones, at most a share `a` get a value of `a` or less.
        """
        higher_count = (self.scores >= scores[:, None]).sum(dim=1)
        return (1 + higher_count.double()) / (1 + len(self.scores))


@dataclass(frozen=True)
class ProbabilityCalibrator:
    """Parameters that map logits to probabilities.

    Attributes:
        temperature: Divides the subtype logits.
        slope: With `offset`, maps the malignancy logit to log-odds.
        offset: See `slope`.
        threshold: The operating point: a lesion with at least this malignancy looks malignant.
    """

    temperature: float
    slope: float
    offset: float
    threshold: float = 0.5


@dataclass(frozen=True)
class LesionPresenceCalibrator:
    """Maps the peak logit of a segmentation map to the probability that the image contains a lesion.

    Attributes:
        slope: With `offset`, maps the peak to log-odds.
        offset: See `slope`.
        threshold: Below this probability, no lesion is seen.
    """

    slope: float
    offset: float
    threshold: float

    @classmethod
    def fit(cls, peaks: Tensor, has_lesion: Tensor, cancers: Tensor) -> LesionPresenceCalibrator:
        """Fit to held-out images. The threshold retains 98% of cancers, with 80% confidence.

        Fewer than 80 cancers cannot show that. The threshold is then 0, and a lesion is always seen.

        Args:
            peaks: Of all the images.
            has_lesion: Which of them show one.
            cancers: The cancers' peaks, shape (ways of holding them out, cancers). It must hold in each.
        """
        return cls(*fit_platt(peaks, has_lesion), threshold=0.0).fit_threshold(cancers)

    def fit_threshold(self, cancers: Tensor) -> LesionPresenceCalibrator:
        """Return this curve with the threshold that `fit` describes."""
        probabilities = self.compute_probability(cancers).sort(dim=1).values.amin(dim=0)
        rank = int(scipy.stats.binom.ppf(1 - _CONFIDENCE, len(probabilities), 1 - _MIN_CANCER_RECALL))
        return replace(self, threshold=probabilities[rank - 1].item() if rank > 0 else 0.0)

    def compute_probability(self, peaks: Tensor) -> Tensor:
        """Return the probability that each image contains a lesion."""
        return (self.slope * peaks.double() + self.offset).sigmoid()


def get_min_calibration_size(flag_rate: float) -> int:
    """Return the smallest calibration set with which a p-value can reach `flag_rate`."""
    return math.ceil(round(1 / flag_rate, 6)) - 1


def validate_calibration_size(count: int, flag_rate: float, fix: str) -> None:
    """Raise if `count` is below `get_min_calibration_size(flag_rate)`."""
    if count < (needed := get_min_calibration_size(flag_rate)):
        raise InputError(
            f"Flagging {flag_rate:.0%} of known cases needs {needed} calibration images, not {count}. {fix}"
        )


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature that maximizes the likelihood of `labels`."""
    logits = logits.double()
    best = scipy.optimize.minimize_scalar(
        lambda log: cross_entropy(logits / math.exp(log), labels).item(), bounds=(-2, 4)
    )
    return math.exp(best.x)


def fit_platt(logits: Tensor, truth: Tensor) -> tuple[float, float]:
    """Return the slope and offset of an increasing logistic curve. Platt's soft targets keep them finite."""
    logits, positives, negatives = logits.double(), truth.sum().item(), (~truth).sum().item()
    targets = torch.where(truth, (positives + 1) / (positives + 2), 1 / (negatives + 2)).double()
    best = scipy.optimize.minimize(
        lambda line: binary_cross_entropy_with_logits(line[0] * logits + line[1], targets).item(),
        [1.0, 0.0],
        bounds=[(0.01, None), (None, None)],
    )
    return float(best.x[0]), float(best.x[1])

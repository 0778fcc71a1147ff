"""Score thresholds for false-positive rates, fitted to scans that the network was not trained on."""

from collections.abc import Sequence

import numpy as np
from scipy.special import gammaincinv

FP_PER_SCAN = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
MIN_SCANS = 5
CONFIDENCE = 0.8


def compute_rate_interval(counts: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of the per-scan false-positive `counts`, and the bounds of its 80% interval.

    The interval is Poisson's, widened by the overdispersion between scans.
    """
    dispersion = max(1.0, counts.var(ddof=1) / counts.mean()) if counts.any() else 1.0
    events, tail = counts.sum() / dispersion, (1 - CONFIDENCE) / 2
    bounds = gammaincinv(events, tail) if events else 0.0, gammaincinv(events + 1, 1 - tail)
    low, high = (float(bound * dispersion / len(counts)) for bound in bounds)
    return float(counts.mean()), low, high


def fit_operating_points(
    false_scores: Sequence[Sequence[float]],
) -> tuple[dict[float, float], dict[float, list[float]]]:
    """Fit a threshold for each rate in `FP_PER_SCAN`.

    The upper bound of each interval is at most the rate, unless even zero false positives exceed it. With
    fewer than 5 scans, the thresholds fit the observed mean and no interval is returned.

    Args:
        false_scores: For each scan, the scores of its false positives.

    Returns:
        By rate: the score to exceed, and `compute_rate_interval` at that score.
    """
    scores = np.r_[np.unique(np.concatenate([[], *false_scores]))[::-1], 0.0][: 10 * len(false_scores)]
    counts = np.transpose(
        [len(scan) - np.searchsorted(np.sort(scan), scores, "right") for scan in false_scores]
    )
    has_enough_scans = len(false_scores) >= MIN_SCANS
    intervals = [compute_rate_interval(row) if has_enough_scans else (row.mean(),) * 3 for row in counts]
    upper_bounds = np.maximum.accumulate([high for _, _, high in intervals])
    indices = {rate: max(0, int(np.searchsorted(upper_bounds, rate, "right")) - 1) for rate in FP_PER_SCAN}
    thresholds = {rate: float(scores[index]) for rate, index in indices.items()}
    return thresholds, {rate: list(intervals[index]) for rate, index in indices.items() if has_enough_scans}

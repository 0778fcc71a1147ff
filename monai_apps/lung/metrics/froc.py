"""Free-response ROC analysis by LUNA16's rules (Setio et al. 2017).

MONAI's FROC follows CAMELYON's rules, which give other numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from monai_apps.lung.datasets.annotation_checks import check_not_ras
from monai_apps.lung.model.operating_points import FP_PER_SCAN

MAX_CANDIDATES_PER_SCAN = 100

_NO_ROWS = np.empty((0, 4))


@dataclass(frozen=True)
class FrocMatches:
    """The result of matching candidates with annotations.

    Attributes:
        scan_count: The number of scans.
        nodule_scores: The best score among each nodule's hits, or minus infinity for a missed nodule.
        nodule_scans: The scan index of each nodule.
        false_scores: The score of each false positive.
        false_scans: The scan index of each false positive.
        excluded_count: The number of candidates that are ignored because they hit an excluded finding.
        duplicate_count: The number of candidates that are ignored because their nodule has a better hit.
    """

    scan_count: int
    nodule_scores: np.ndarray
    nodule_scans: np.ndarray
    false_scores: np.ndarray
    false_scans: np.ndarray
    excluded_count: int = 0
    duplicate_count: int = 0


def match_candidates(
    uids: Sequence[str],
    candidates: Mapping[str, np.ndarray],
    nodules: Mapping[str, np.ndarray],
    excluded: Mapping[str, np.ndarray],
) -> FrocMatches:
    """Classify candidates as hits, false positives or ignored.

    Args:
        uids: The scans to score, including those without candidates or nodules.
        candidates: By scan, rows of x, y, z and score.
        nodules: By scan, rows of x, y, z and diameter.
        excluded: By scan, rows of x, y, z and diameter of findings that are not scored.
    """
    nodule_scores, false_scores = [], []
    excluded_count = duplicate_count = 0
    for uid in uids:
        points = candidates.get(uid, _NO_ROWS)
        if len(points) > MAX_CANDIDATES_PER_SCAN:
            points = points[points[:, 3] > np.sort(points[:, 3])[-MAX_CANDIDATES_PER_SCAN - 1]]
        hits = compute_hit_matrix(points, nodules.get(uid, _NO_ROWS))
        unmatched = points[~hits.any(axis=1)]
        ignored = compute_hit_matrix(unmatched, excluded.get(uid, _NO_ROWS)).any(axis=1)
        nodule_scores.append(select_best_scores(points, hits))
        false_scores.append(unmatched[~ignored, 3])
        excluded_count += int(ignored.sum())
        duplicate_count += int(hits.sum() - hits.any(axis=0).sum())

    def list_scan_indices(groups: list[np.ndarray]) -> np.ndarray:
        return np.repeat(np.arange(len(uids)), [len(group) for group in groups])

    return FrocMatches(
        len(uids),
        np.concatenate(nodule_scores),
        list_scan_indices(nodule_scores),
        np.concatenate(false_scores),
        list_scan_indices(false_scores),
        excluded_count,
        duplicate_count,
    )


def check_annotation_convention(
    candidates: Mapping[str, np.ndarray], nodules: Mapping[str, np.ndarray]
) -> None:
    """Raise `InputError` if `candidates` hit far more of `nodules` when those are read as RAS."""
    check_not_ras(
        nodules,
        lambda uid, rows: int(compute_hit_matrix(candidates.get(uid, _NO_ROWS), rows).any(axis=0).sum()),
    )


def compute_hit_matrix(points: np.ndarray, spheres: np.ndarray) -> np.ndarray:
    """Return whether each of N `points` is strictly inside each of M `spheres`, shape (N, M)."""
    return np.square(points[:, None, :3] - spheres[:, :3]).sum(axis=2) < np.square(spheres[:, 3] / 2)


def select_best_scores(points: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """Return, for each column of `hits`, the highest score among the `points` that hit it."""
    return np.where(hits, points[:, 3:], -np.inf).max(axis=0, initial=-np.inf)


class FrocCurve:
    """Sensitivity as a function of false positives per scan. Tied scores share one threshold."""

    def __init__(self, matches: FrocMatches) -> None:
        self.matches = matches
        is_detected = np.isfinite(matches.nodule_scores)
        thresholds, ranks = np.unique(
            -np.r_[matches.nodule_scores[is_detected], matches.false_scores], return_inverse=True
        )
        # Consecutive thresholds without a hit form a horizontal segment. Merging them preserves the curve,
        # and leaves only a few thousand points per resample.
        has_hit = np.zeros(len(thresholds) + 1, bool)
        has_hit[ranks[: is_detected.sum()]] = True
        is_corner = has_hit[:-1] | has_hit[1:]
        ranks = 1 + np.searchsorted(np.flatnonzero(is_corner), ranks)
        self._point_count = int(is_corner.sum()) + 2
        self._hit_ranks, self._false_ranks = np.split(ranks, [is_detected.sum()])
        self._hit_scans = matches.nodule_scans[is_detected]

    def compute_sensitivity(
        self, rates: ArrayLike = FP_PER_SCAN, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the sensitivity at each of `rates`, with each scan weighted by `weights`."""
        matches = self.matches
        weights = np.ones(matches.scan_count) if weights is None else weights
        hits = np.bincount(self._hit_ranks, weights[self._hit_scans], self._point_count).cumsum()
        false_counts = np.bincount(
            self._false_ranks, weights[matches.false_scans], self._point_count
        ).cumsum()
        # On a vertical step np.interp takes the last, and so the highest, point.
        return np.interp(
            np.asarray(rates), false_counts / matches.scan_count, hits / weights[matches.nodule_scans].sum()
        )

    def bootstrap(self, rates: ArrayLike = FP_PER_SCAN, resamples: int = 1000, seed: int = 0) -> np.ndarray:
        """Return the sensitivities of bootstrap resamples of the scans, one row for each with a nodule."""
        scan_count = self.matches.scan_count
        scan_weights = (
            np.random.default_rng(seed)
            .multinomial(scan_count, np.full(scan_count, 1 / scan_count), resamples)
            .astype(float)
        )
        return np.array(
            [
                self.compute_sensitivity(rates, weights)
                for weights in scan_weights
                if weights[self.matches.nodule_scans].any()
            ]
        )

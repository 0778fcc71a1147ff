"""Metrics under many sample weightings at once, for a fast patient bootstrap.

`weights` always has shape (resamples, images), and each result has one value per resample.
"""

import numpy as np


def sample_patient_weights(patients: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """Return a row of ones, followed by each image's patient count in each bootstrap resample."""
    distinct, index = np.unique(patients, return_inverse=True)
    draws = np.random.default_rng(seed).multinomial(
        len(distinct), np.full(len(distinct), 1 / len(distinct)), resamples
    )
    return np.vstack([np.ones(len(distinct)), draws])[:, index]


def compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean."""
    return _divide_safely(weights @ values.astype(float), weights.sum(axis=1), np.nan)


def compute_classification_metrics(
    truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return macro precision and recall, their harmonic mean (the paper's F1), and macro-F1."""
    classes = np.unique(truth)
    is_true, is_predicted = truth[:, None] == classes, predicted[:, None] == classes
    hits, actual, claimed = (weights @ table for table in (is_true & is_predicted, is_true, is_predicted))

    def average_classes(values: np.ndarray) -> np.ndarray:
        return _divide_safely((values * (actual > 0)).sum(axis=1), (actual > 0).sum(axis=1), np.nan)

    precision, recall = (
        average_classes(_divide_safely(hits, claimed)),
        average_classes(_divide_safely(hits, actual)),
    )
    return {
        "precision": precision,
        "recall": recall,
        "f1": _divide_safely(2 * precision * recall, precision + recall),
        "macro_f1": average_classes(_divide_safely(2 * hits, actual + claimed)),
    }


def compute_auroc(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the area under the ROC curve. Positives are expected to score higher."""
    true, false = _count_positives(positive, scores, weights)
    return _divide_safely(np.trapezoid(true, false, axis=1), true[:, -1] * false[:, -1], np.nan)


def compute_ood_metrics(
    is_unseen: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the paper's four metrics for an OOD score.

    In FPR@95 known images are the positive class: it is the share of unseen images accepted at the
    threshold that accepts 95% of known ones.
    """
    known, unseen = _count_positives(~is_unseen, -scores, weights)
    at_95 = (known >= 0.95 * known[:, -1:] - 1e-9).argmax(axis=1)
    return {
        "auroc": compute_auroc(is_unseen, scores, weights),
        "fpr_at_95_known_positive": _divide_safely(
            unseen[np.arange(len(weights)), at_95], unseen[:, -1], np.nan
        ),
        "aupr_in": _compute_average_precision(known, unseen),
        "aupr_out": _compute_average_precision(*_count_positives(is_unseen, scores, weights)),
    }


def compute_calibration_error(
    probability: np.ndarray, happened: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the expected calibration error over five equal-width probability bins."""
    bins = np.minimum(probability * 5, 4).astype(int)[:, None] == np.arange(5)
    return _divide_safely(
        np.abs(weights @ (bins * (probability - happened)[:, None])).sum(axis=1), weights.sum(axis=1), np.nan
    )


def _count_positives(
    positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative true and false positives at each distinct score, in descending order."""
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.r_[np.diff(scores[order]) != 0, True]
    true, false = (
        np.pad((weights[:, order] * members[order]).cumsum(axis=1)[:, last_of_ties], ((0, 0), (1, 0)))
        for members in (positive, ~positive)
    )
    return true, false


def _compute_average_precision(true: np.ndarray, false: np.ndarray) -> np.ndarray:
    return _divide_safely(
        (np.diff(true) * _divide_safely(true, true + false)[:, 1:]).sum(axis=1), true[:, -1], np.nan
    )


def _divide_safely(top: np.ndarray, bottom: np.ndarray, empty: float = 0.0) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), empty), where=bottom > 0)

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from sklearn.covariance import ShrunkCovariance

from monai_apps import Refusal
from monai_apps.breast.metrics import weighted
from monai_apps.breast.model.calibration import (
    ConformalCalibrator,
    fit_platt,
    fit_temperature,
    validate_calibration_size,
)
from monai_apps.breast.ood.scorers import (
    ClassGaussians,
    FeatureBank,
    compute_max_softmax_score,
    compute_odin_score,
)


def test_kth_distance_uses_unit_sphere():
    bank = FeatureBank(torch.tensor([[5.0, 0], [0, 2], [-1, 0], [-3, 0]]), torch.zeros(4))
    distances = [bank.compute_kth_distance(torch.tensor([[9.0, 0]]), share).item() for share in (0, 0.5, 1)]
    assert distances == pytest.approx([0, 2**0.5, 2])


@pytest.mark.parametrize("samples", [6, 60])
def test_mahalanobis_matches_scikit_learn_with_fewer_samples_than_features(samples):
    torch.manual_seed(0)
    features, labels, queries = (
        torch.randn(samples, 10).double(),
        torch.arange(samples) % 2,
        torch.randn(4, 10),
    )
    means = torch.stack([features[labels == label].mean(0) for label in (0, 1)])
    covariance = ShrunkCovariance(shrinkage=0.1, assume_centered=True).fit(features - means[labels])
    expected = np.min([covariance.mahalanobis(queries - mean) for mean in means], axis=0)
    np.testing.assert_allclose(
        ClassGaussians.fit(features, labels).compute_distance(queries) ** 2, expected, rtol=1e-4
    )


def test_odin_perturbation_increases_confidence():
    logits = torch.tensor([[3.0, 0], [0.5, 0]])
    scores = compute_odin_score(torch.nn.Identity(), logits)
    assert scores[0] < scores[1] and (scores < compute_max_softmax_score(logits / 1000)).all()


def test_p_values_count_ties_and_are_positive():
    reference = ConformalCalibrator.fit(torch.tensor([[1.0], [2], [3]]).double())
    assert reference.compute_p_values(
        reference.combine_scores(torch.tensor([[0.0], [2], [2.5], [9]]))
    ).tolist() == [
        1,
        0.75,
        0.5,
        0.25,
    ]


def test_combined_score_rises_with_lesion_or_global_score():
    reference = ConformalCalibrator.fit(torch.tensor([[1.0, 10], [2, 20], [3, 30]]).double())
    assert reference.combine_scores(torch.tensor([[2.0, 25], [5, 20], [2, 70]])).tolist() == [0, 3, 4]


def test_p_values_flag_5_percent_with_19_calibration_scores():
    torch.manual_seed(0)
    references = [ConformalCalibrator.fit(torch.randn(19, 1).double()) for _ in range(1500)]
    flagged = [
        reference.compute_p_values(reference.combine_scores(torch.randn(20, 1))) <= 0.05
        for reference in references
    ]
    assert torch.cat(flagged).double().mean().item() == pytest.approx(0.05, abs=0.006)
    validate_calibration_size(19, 0.05, "")
    with pytest.raises(Refusal, match="needs 19 calibration images, not 18"):
        validate_calibration_size(18, 0.05, "")


def test_calibration_recovers_known_distortions():
    torch.manual_seed(0)
    logits = 2 * torch.randn(8000, 3)
    assert fit_temperature(3 * logits, torch.multinomial(logits.softmax(1), 1)[:, 0]) == pytest.approx(
        3, rel=0.06
    )
    truth = torch.rand(8000) < (0.5 * logits[:, 0] - 1).sigmoid()
    assert fit_platt(logits[:, 0], truth) == pytest.approx((0.5, -1), abs=0.08)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    unseen, weight = rng.random(80) < 0.4, rng.integers(0, 4, 80).astype(float)
    scores, options = rng.integers(0, 12, 80) + 3.0 * unseen, {"sample_weight": weight}
    false, true, _ = oracle.roc_curve(~unseen, -scores, drop_intermediate=False, **options)
    truth, predicted = rng.integers(0, 4, 80), rng.integers(0, 3, 80)
    precision, recall, f1, _ = oracle.precision_recall_fscore_support(
        truth, predicted, average="macro", zero_division=0, **options
    )
    found = weighted.compute_ood_metrics(
        unseen, scores, weight[None]
    ) | weighted.compute_classification_metrics(truth, predicted, weight[None])
    assert {name: value[0] for name, value in found.items()} == pytest.approx(
        {
            "auroc": oracle.roc_auc_score(unseen, scores, **options),
            "fpr_at_95_known_positive": false[np.argmax(true >= 0.95)],
            "aupr_in": oracle.average_precision_score(~unseen, -scores, **options),
            "aupr_out": oracle.average_precision_score(unseen, scores, **options),
            "precision": precision,
            "recall": recall,
            "f1": 2 * precision * recall / (precision + recall),
            "macro_f1": f1,
        }
    )


def test_bootstrap_resamples_whole_patients():
    weights = weighted.sample_patient_weights(np.array([7, 3, 7, 5]), 50, seed=0)
    assert (
        (weights[:, 0] == weights[:, 2]).all()
        and (weights[:, 1:].sum(axis=1) == 3).all()
        and weights.std() > 0
    )

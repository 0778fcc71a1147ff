import numpy as np
import pytest
from scipy.stats import chi2

from monai_apps.lung.model.operating_points import compute_rate_interval, fit_operating_points


def sample_false_scores(rng, count):
    """False findings' scores in scans that differ widely in how many they have."""
    return [rng.beta(2, 5, rng.poisson(rng.gamma(2, 10))) for _ in range(count)]


def test_compute_rate_interval_is_poisson_widened_by_overdispersion():
    assert compute_rate_interval(np.ones(10)) == pytest.approx(
        (1, chi2.ppf(0.1, 20) / 20, chi2.ppf(0.9, 22) / 20)
    )
    assert compute_rate_interval(np.r_[10, np.zeros(9)])[2] > 3


def test_fit_operating_points_omits_rates_below_five_scans():
    thresholds, rates = fit_operating_points([[0.9, 0.8, 0.7]])
    assert list(thresholds.values()) == [0.9, 0.9, 0.9, 0.8, 0.7, 0, 0] and not rates


def test_fit_operating_points_bounds_true_rate():
    rng = np.random.default_rng(0)
    population = np.concatenate(sample_false_scores(rng, 4000))
    fitted = [fit_operating_points(sample_false_scores(rng, 11)) for _ in range(100)]
    true_rates = np.array([(population > thresholds[1]).sum() / 4000 for thresholds, _ in fitted])
    assert np.mean(true_rates <= 1) >= 0.85 and np.mean(true_rates < 2) > 0.97 and true_rates.mean() > 0.35
    assert all(rates[1][2] <= 1 for _, rates in fitted)


def test_fit_operating_points_reports_interval_of_unreachable_rate():
    assert fit_operating_points([[0.5]] * 5)[1][0.125] == pytest.approx([0, 0, np.log(10) / 5])

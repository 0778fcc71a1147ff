import numpy as np
import pytest
from scipy.stats import chisquare

from monai_apps.lung.training.sampler import CurriculumSampler, Decay, Source

# Two 2D images of 2 x 3 and 2 x 2 cells; the second's last row and column are partial.
SHAPES = [(8, 12), (5, 6)]
FOREGROUND = [np.array([[0, 0], [1, 1], [5, 9]]), np.empty((0, 2))]  # cells 0 and 5


def create_sampler(foreground=FOREGROUND, floor=0.0):
    return CurriculumSampler(SHAPES, foreground, 4, Decay(1, 100, floor), Decay(1, 200))


def count_draws(sampler, step, draws=6000):
    rng = np.random.default_rng(step)
    cells = [sampler.draw(step, rng) for _ in range(draws)]
    return np.bincount(
        [6 * image + row // 4 * (3 - image) + column // 4 for image, (row, column), _ in cells], minlength=10
    )


def test_sampler_draws_only_foreground_at_step_0():
    assert np.flatnonzero(count_draws(create_sampler(), 0, draws=200)).tolist() == [0, 5]


def test_sampler_follows_equation_1():
    sampler = create_sampler()
    sampler.update_hard(1, np.array([[4, 5]]))  # cell 9
    # At step 200, f_n = 1/4 and the hard share is 1/2.
    expected = np.full(10, 0.75 * 0.5 / 10)
    expected[[0, 5]] += 0.25 / 2
    expected[9] += 0.75 * 0.5
    assert chisquare(count_draws(sampler, 200), 6000 * expected).pvalue > 0.01


def test_sampler_converges_to_uniform_with_hard_cells():
    sampler = create_sampler()
    sampler.update_hard(1, np.array([[4, 5]]))
    assert chisquare(count_draws(sampler, 10**5)).pvalue > 0.01


def test_sampler_is_uniform_without_hard_cells():
    expected = np.full(10, 0.05)
    expected[[0, 5]] += 0.25
    assert chisquare(count_draws(create_sampler(), 100), 6000 * expected).pvalue > 0.01


def test_sampler_keeps_foreground_floor():
    rng, sampler = np.random.default_rng(0), create_sampler(floor=0.4)
    fraction = np.mean([sampler.draw(10**5, rng).source is Source.FOREGROUND for _ in range(3000)])
    assert fraction == pytest.approx(0.4, abs=0.03)


def test_update_hard_replaces_one_image_and_applies_limit():
    sampler = create_sampler()
    sampler.update_hard(0, np.array([[0, 4]]))
    sampler.update_hard(1, np.array([[0, 0]]))
    sampler.update_hard(0, np.array([[7, 0], [6, 1], [0, 11], [0, 4]]), limit=2)
    restored = create_sampler()
    restored.load_state_dict(sampler.state_dict())
    assert restored.hard.tolist() == [2, 3, 6]


def test_sampler_handles_billions_of_cells():
    sampler = CurriculumSampler(
        [(400, 400, 400)] * 888, [np.empty((0, 3))] * 888, 2, Decay(0, 1), Decay(0, 1)
    )
    rng = np.random.default_rng(0)
    assert np.mean([sampler.draw(0, rng).image for _ in range(2000)]) == pytest.approx(443.5, abs=20)

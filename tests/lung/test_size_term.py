import numpy as np
import pytest
from scipy.special import expit

from monai_apps.geometry.volume import Volume
from monai_apps.lung.model.candidates import add_size_term, find_candidates


def test_add_size_term_ranks_large_candidate_above_slightly_brighter_small_one():
    logits = Volume.from_axis_vectors(np.full((40, 40, 40), -9.0), np.eye(3)[::-1], (0, 0, 0))
    logits.array[2, 2, 2], logits.array[10:20, 10:20, 10:20] = 3, 2
    candidates = find_candidates(logits, 0.5, "peak")
    assert [candidate.peak for candidate in add_size_term(candidates, 0)] == [3, 2]
    large, _ = add_size_term(candidates, 1)
    assert large.probability == pytest.approx(expit((2 + np.log(11)) / 3))

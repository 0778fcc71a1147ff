from dataclasses import replace
from math import log

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.breast.training.loss import BalancedSphereLoss, soft_targets
from monai_apps.breast.training.states import (
    RandAugmentStated,
    RandMixupd,
    RandSampleBatchd,
    ReverseMixupd,
    StackStatesd,
)
from monai_apps.engines.datasets import StepSeededBatchDataset

# Frequencies 1/2, 1/4 and 1/4; the last is malignant.
SUBTYPES = Subtypes(["a", "b", "c"], [2, 1, 1], [False, False, True])
# With the prior, the exponentials are 1/2, 1/2 and 1: probabilities 1/4, 1/4 and 1/2.
LOGITS = torch.tensor([[0.0, log(2), log(4)]])


def loss(label, malignant, **options):
    return BalancedSphereLoss(SUBTYPES, **options)(
        LOGITS, soft_targets(SUBTYPES, [label], [malignant])
    ).item()


def test_loss_matches_manual_computation():
    assert loss(0, False) == pytest.approx(log(4) + log(2))
    assert loss(0, False, hypersphere_weight=0) == pytest.approx(log(4))


def test_loss_with_sum_grouping_multiplies_exponentials():
    # Benign is 1/2 * 1/2 against 1 for malignant.
    assert loss(0, False, grouping="sum", subsphere_weight=0) == pytest.approx(log(5))


def test_loss_omits_prior_when_unbalanced():
    assert loss(2, True, balanced=False) == pytest.approx(2 * log(7 / 4))


@pytest.mark.parametrize("balanced", [True, False])
def test_malignancy_logit_recovers_prevalence(balanced):
    subtypes = replace(SUBTYPES, balanced=balanced)
    targets = soft_targets(subtypes, [0, 0, 1, 2], [False, False, False, True])
    logits = torch.zeros(1, 3, requires_grad=True)
    for _ in range(100):
        value = BalancedSphereLoss(subtypes, balanced)(logits.expand(4, 3), targets)
        logits = logits - torch.autograd.grad(value, logits)[0]
    assert subtypes.malignancy_logit(logits).sigmoid().item() == pytest.approx(1 / 4, abs=1e-3)


def test_loss_without_subtype_has_only_hypersphere_term():
    assert loss(-1, True) == pytest.approx(log(2))
    assert loss(-1, True, hypersphere_weight=0) == 0


def test_loss_sums_states_and_averages_images():
    targets = soft_targets(SUBTYPES, [0, 2], [False, True])
    total = BalancedSphereLoss(SUBTYPES)(LOGITS.expand(3, 2, 3), targets.expand(3, 2, 5))
    assert total.item() == pytest.approx(3 * (log(8) + log(4)) / 2)


def test_loss_of_mixed_target_matches_equation_3():
    first, second = soft_targets(SUBTYPES, [0, 2], [False, True])
    mixed = BalancedSphereLoss(SUBTYPES)(LOGITS, (0.3 * first + 0.7 * second)[None])
    assert mixed.item() == pytest.approx(0.3 * log(8) + 0.7 * log(4))


class OneHotInputs:
    """Each row's input is its own one-hot vector, doubled under RandAugment."""

    def draw(self, rows, view, targets, rng):
        return torch.eye(6)[rows] * (2 if view == "strong" else 1), targets


def test_states_share_mixup_pairs_and_only_clean_uses_randaugment():
    rows = RandSampleBatchd(OneHotInputs(), torch.eye(6), np.arange(6), ["clean", "mixed", "reversed"], 6)
    states = Compose([rows, RandAugmentStated(), RandMixupd(1.0), ReverseMixupd(), StackStatesd()])
    batch = StepSeededBatchDataset(states, seed=0)[3]
    own, mixed, reverse = batch["label"]
    torch.testing.assert_close(batch["image"], torch.stack([2 * own, mixed, reverse]))
    partners = (mixed + reverse - own).round()
    weight = (mixed * own).sum(1).min()
    torch.testing.assert_close(mixed, weight * own + (1 - weight) * partners)
    torch.testing.assert_close(reverse, (1 - weight) * own + weight * partners)
    assert 0 < weight < 1

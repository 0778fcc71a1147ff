"""Fitting the non-breast detector for a frozen backbone."""

from dataclasses import replace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from monai_apps.breast import BUNDLE
from monai_apps.breast.model.backbones import HUB
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.ood.non_breast import NonBreastDetector
from monai_apps.breast.ood.scorers import ClassGaussians
from monai_apps.breast.settings import BreastTrainingSettings
from monai_apps.breast.training.data import TrainingData
from monai_apps.breast.training.feature_cache import read_global_features
from monai_apps.breast.training.initialization import BACKBONE_SETTINGS
from monai_apps.breast.training.inputs import DescriptorInputs
from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.serialization.model_file import load_model_file

_PENALTY = 500
_LOGIT_QUANTILE, _DISTANCE_QUANTILE = 0.975, 0.99
_REJECTION_QUANTILE = 0.999
_FROZEN_CHECK_NAME = "frozen_organ_check.pt"


def fit_non_breast_detector(
    settings: BreastTrainingSettings,
    data: TrainingData,
    inputs: DescriptorInputs,
    initial: LesionClassifier | None,
) -> NonBreastDetector | None:
    """Fit a detector whose limits pass nearly all breast images of held-out sites or patients.

    Without other organs to learn from, it is the initial model's, or the bundled one for the default frozen
    backbone: one site's images alone cannot tell another organ from another scanner.
    """
    if not settings.scene_check:
        return None

    def load_features(rows: np.ndarray) -> Tensor:
        return torch.stack([read_global_features(inputs.files[row]) for row in rows])

    train = data.split.train
    breast = load_features(train)
    if not len(data.organs) and (earlier := (initial and initial.organs) or _load_bundled_detector(settings)):
        scores = _score_views(earlier, breast)
        rejection_limits = earlier.get_rejection_limits().maximum(compute_rejection_limits(scores[:, 0]))
        return replace(
            earlier, limits=earlier.limits.maximum(_compute_limits(scores)), rejection_limits=rejection_limits
        )
    other = load_features(data.organs) if len(data.organs) else breast[:0]
    folds = [torch.tensor(np.isin(train, fold)) for fold in data.site_folds or data.create_patient_folds(2)]
    held_out = torch.cat([_score_views(_fit_detector(breast[~fold], other), breast[fold]) for fold in folds])
    line_limit, distance_limit = _compute_limits(held_out)
    # A few odd breast images must not let through what is more likely another organ.
    limits = torch.stack([line_limit.clamp(max=0), distance_limit])
    return replace(
        _fit_detector(breast, other), limits=limits, rejection_limits=compute_rejection_limits(held_out[:, 0])
    )


def compute_rejection_limits(breast_scores: Tensor) -> Tensor:
    """Return the `rejection_limits` from the scores of held-out breast images, shape (images, 2)."""
    logit, distance = breast_scores.quantile(_REJECTION_QUANTILE, dim=0, interpolation="higher")
    # An image keeps its answer while a breast is more likely than another organ.
    return torch.stack([logit.clamp(min=0), distance])


def _load_bundled_detector(settings: BreastTrainingSettings) -> NonBreastDetector | None:
    path = get_pretrained_model_path(BUNDLE).with_name(_FROZEN_CHECK_NAME)
    if settings.pretrained != HUB or not path.is_file():  # an export has none
        return None
    content = load_model_file(path, BUNDLE, required_key="organs")
    fits = all(content["preprocessing"][name] == getattr(settings, name) for name in BACKBONE_SETTINGS)
    return NonBreastDetector.from_stored(content["organs"]) if fits else None


def _score_views(check: NonBreastDetector, global_features: Tensor) -> Tensor:
    """Return scores of shape (images, views, 2)."""
    return check.compute_scores(global_features.flatten(end_dim=1)).unflatten(0, global_features.shape[:2])


def _compute_limits(scores: Tensor) -> Tensor:
    """Return the flag limits. That of the distance covers augmented views, to allow for new scanners."""
    return torch.stack(
        [scores[:, 0, 0].quantile(_LOGIT_QUANTILE), scores[..., 1].quantile(_DISTANCE_QUANTILE)]
    )


def _fit_detector(breast: Tensor, other: Tensor) -> NonBreastDetector:
    breast, other = breast.flatten(end_dim=1), other.flatten(end_dim=1)
    means = breast[:, : breast.shape[1] // 2]  # of the cells
    line = _fit_linear_classifier(breast, other) if len(other) else torch.zeros(breast.shape[1] + 1)
    return NonBreastDetector(
        ClassGaussians.fit(means, torch.zeros(len(means)), standardize=True), line, torch.zeros(2)
    )


def _fit_linear_classifier(breast: Tensor, other: Tensor) -> Tensor:
    global_features = torch.cat([breast, other])
    mean, std = global_features.mean(dim=0), global_features.std(dim=0).clamp(min=1e-4)
    model = LogisticRegression(alpha=_PENALTY, class_weight="balanced", max_iter=1000)
    model.fit(((global_features - mean) / std).numpy(), np.arange(len(global_features)) >= len(breast))
    weights = torch.tensor(model.coef_[0]).float() / std
    return torch.cat([weights, torch.tensor(model.intercept_).float() - weights @ mean])

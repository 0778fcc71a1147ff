"""Calibration for a trained backbone: each calibration fold trains the whole network again."""

import copy
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_apps.breast import BUNDLE
from monai_apps.breast.model.calibration import LesionPresenceCalibrator
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch
from monai_apps.breast.model.learned_encoder import PRESENCE_SLOPE, LearnedEncoder
from monai_apps.breast.model.quantization import dequantize_weights, quantize_weights
from monai_apps.breast.ood.non_breast import NonBreastDetector
from monai_apps.breast.ood.scorers import ClassGaussians
from monai_apps.breast.preprocessing.images import Region
from monai_apps.breast.training.calibration import Calibrator, HeldOutPredictions
from monai_apps.breast.training.non_breast import compute_rejection_limits
from monai_apps.breast.training.resident_images import ResidentImages
from monai_apps.runtime.distributed import run_on_rank_zero
from monai_apps.serialization.model_file import get_cpu_state_dict, load_model_file, save_model_file

logger = logging.getLogger(__name__)

# The fractions of held-out breast images that pass each check. Only the distance detects an organ that
# was not in training, and its flag does not remove the answer, so it is the strictest.
_LOGIT_QUANTILE, _DISTANCE_QUANTILE, _FLIP_QUANTILE = 0.975, 0.9, 0.99


@dataclass(frozen=True)
class EncodedDataset:
    """One trained network's outputs for a dataset.

    Attributes:
        branch_weights: The state dict of its `TriAugNetwork`.
        descriptors: For each ROI type and every row, in half precision.
        held_out_rows: The rows that it was not trained on. The following attributes cover only these.
        maps: `EncodedBatch.maps`, in half precision.
        organ_scores: `NonBreastDetector.scores`.
        flip_logits: For the upright and the flipped image, shape (rows, 2).
    """

    branch_weights: dict[str, Tensor]
    descriptors: dict[Region, Tensor]
    held_out_rows: Tensor
    maps: Tensor
    organ_scores: Tensor
    flip_logits: Tensor

    def get_unaugmented(self, rows: np.ndarray) -> EncodedBatch:
        """Return the branches' inputs for the unaugmented rows."""
        return EncodedBatch({region: values[rows].float() for region, values in self.descriptors.items()})


class JointCalibrator(Calibrator):
    """A `Calibrator` that leaves out each site, or without sites each of `calibration_folds` patient folds.

    Each fold's outputs are cached in `output_dir/calibration`, so resuming repeats at most one fold.
    """

    inputs: ResidentImages

    def encode_fold(self, index: int) -> EncodedDataset:
        """Train without calibration fold `index` and without a part of the other organs, unless cached."""
        path = self.get_fold_path(index)
        if not run_on_rank_zero(path.is_file):
            logger.info("Training calibration fold %d of %d", index + 1, len(self._folds))
            data = self.data
            # Contiguous parts would leave out whole organs, and so lower the fold's organ logits.
            held_out_rows = np.r_[self._folds[index], data.organs[index :: len(self._folds)]]
            rows = np.setdiff1d(np.r_[data.split.train, data.organs], held_out_rows)
            trained = self._train_fold({"rows": rows})
            encoded, _ = self._encode_dataset(trained.encoder, trained.network, rows, held_out_rows)
            run_on_rank_zero(save_model_file, path, BUNDLE, {"outputs": vars(encoded)})
        return EncodedDataset(**run_on_rank_zero(load_model_file, path, BUNDLE, "outputs")["outputs"])

    def get_fold_path(self, index: int) -> Path:
        """Return the cache file of a fold. Its name depends on everything that determines its content."""
        settings, initial_digest = self.settings, self.initial and self.initial.digest
        description = (
            settings.get_hyperparameters(),
            self.bundle_run.get_training_overrides(),
            settings.max_epochs,
        )
        digest = hashlib.sha256(repr((description, self.data.full_digest, initial_digest)).encode())
        return settings.output_dir / "calibration" / f"fold_{index}_{digest.hexdigest()[:12]}.pt"

    def load_fold(self, index: int) -> tuple[LesionClassifier, EncodedDataset]:
        """Return a fold's branches with their neighbor banks, and the inputs for them."""
        encoded, network = self._encoded_folds[index], copy.deepcopy(self.classifier.network)
        network.load_state_dict(encoded.branch_weights)
        classifier = replace(self.classifier, network=self.classifier.compute.move_to_device(network))
        return self._attach_banks(classifier, encoded, self.data.exclude_rows(self._folds[index])), encoded

    @cached_property
    def _encoded_folds(self) -> list[EncodedDataset]:
        return [self.encode_fold(index) for index in range(len(self._folds))]

    @cached_property
    def _final_outputs(self) -> tuple[EncodedDataset, NonBreastDetector]:
        classifier, split = self.classifier, self.data.split
        return self._encode_dataset(classifier.encoder, classifier.network, split.train, split.val)

    def _select_folds(self) -> list[np.ndarray]:
        return (self.settings.calibration_folds and self.data.site_folds) or super()._select_folds()

    def _get_final_inputs(self) -> EncodedDataset:
        return self._final_outputs[0]

    def _predict_held_out(
        self, final: LesionClassifier
    ) -> tuple[HeldOutPredictions, HeldOutPredictions | None]:
        folds = [(*self.load_fold(index), fold) for index, fold in enumerate(self._folds)]
        held_out = self._collect_held_out([(final, self._get_final_inputs(), self.data.split.val), *folds])
        return held_out, held_out if folds and self.data.site_folds else None

    def _fit_image_checks(self, final: LesionClassifier) -> None:
        assert isinstance(final.encoder, LearnedEncoder)
        final.presence = self._fit_learned_presence(final.encoder)
        _, flip_logits = self._gather_held_out(lambda part: part.flip_logits[:, 0])
        final.encoder.flip_threshold.fill_(flip_logits.quantile(_FLIP_QUANTILE).clamp(min=0))
        if not self.settings.scene_check:
            return
        _, scores = self._gather_held_out(lambda part: part.organ_scores)
        _, comparable_scores = self._gather_held_out(
            lambda part: part.organ_scores, self._has_enough_for_bank
        )
        distance_scores = comparable_scores if len(comparable_scores) else scores
        # An image that is more likely another organ than a breast is always flagged.
        logit_limit = scores[:, 0].quantile(_LOGIT_QUANTILE).clamp(max=0)
        limits = torch.stack([logit_limit, distance_scores[:, 1].quantile(_DISTANCE_QUANTILE)])
        rejection_limits = torch.stack(
            [compute_rejection_limits(scores)[0], compute_rejection_limits(distance_scores)[1]]
        )
        final.organs = replace(self._final_outputs[1], limits=limits, rejection_limits=rejection_limits)

    def _fit_learned_presence(self, encoder: LearnedEncoder) -> LesionPresenceCalibrator | None:
        """Fit to the networks that were trained on normal images. The others' peaks are on a higher scale."""
        data = self.data
        if not data.has_normals(data.split.train):
            return self.initial.presence if self.initial else None
        rows, peaks = self._gather_held_out(
            lambda part: encoder.compute_peaks(part.maps.float()), data.has_normals
        )
        if data.has_normals(rows):
            all_peaks = torch.full((len(data.dataset.records),), torch.nan)
            all_peaks[torch.from_numpy(rows)] = peaks
            return self._fit_presence(rows, all_peaks)
        # One site has nearly all normal images, so no curve can be fitted. That of training is kept.
        return LesionPresenceCalibrator(PRESENCE_SLOPE, 0.0, 0.0).fit_threshold(
            peaks[None, self._find_critical_lesions(rows)]
        )

    def _gather_held_out(
        self,
        select: Callable[[EncodedDataset], Tensor],
        is_usable: Callable[[np.ndarray], bool] = lambda _: True,
    ) -> tuple[np.ndarray, Tensor]:
        """Return the held-out breast rows and their values, from networks with usable training rows."""
        rows, values = [], []
        for part in (self._get_final_inputs(), *self._encoded_folds):
            part_rows = part.held_out_rows.numpy()
            is_selected = np.isin(part_rows, self._rows) & is_usable(self.data.exclude_rows(part_rows))
            rows.append(part_rows[is_selected])
            values.append(select(part)[torch.from_numpy(is_selected)])
        return np.concatenate(rows), torch.cat(values)

    @torch.no_grad()
    def _encode_dataset(
        self, encoder: Any, network: Any, training_rows: np.ndarray, held_out_rows: np.ndarray
    ) -> tuple[EncodedDataset, NonBreastDetector]:
        """Round the encoder's weights in place as a model file does, and run it on every row."""
        encoder.load_state_dict(dequantize_weights(quantize_weights(encoder.state_dict())))
        all_rows = np.arange(len(self.data.dataset.records))
        upright, flipped = (self.inputs.encode_rows(encoder, all_rows, flip) for flip in (False, True))
        assert (
            upright.global_features is not None
            and upright.maps is not None
            and flipped.global_features is not None
        )
        encoder.cpu()
        breast_rows = torch.from_numpy(np.setdiff1d(training_rows, self.data.organs))
        mean_tokens = upright.global_features[breast_rows].chunk(2, dim=1)[0]
        is_head_trained = bool(
            len(self.data.organs) or (self.initial and self.initial.organs and self.initial.organs.line.any())
        )
        organ_check = NonBreastDetector(
            ClassGaussians.fit(mean_tokens, torch.zeros(len(mean_tokens)), standardize=True),
            torch.cat([encoder.organ_head.weight[0], encoder.organ_head.bias]) * is_head_trained,
            torch.zeros(2),
        )
        held_out_indices = torch.from_numpy(held_out_rows)
        flip_logits = [
            encoder.flip_head(view.global_features)[held_out_indices] for view in (upright, flipped)
        ]
        encoded = EncodedDataset(
            get_cpu_state_dict(network),
            {region: values.half() for region, values in upright.inputs.items()},
            held_out_indices,
            upright.maps[held_out_indices].half(),
            organ_check.compute_scores(upright.global_features)[held_out_indices],
            torch.cat(flip_logits, dim=1),
        )
        return encoded, organ_check


def create_calibrator(bundle_run: Any, **components: Any) -> Calibrator:
    """Create the calibrator for `settings.train_backbone`. See `Calibrator` for the arguments."""
    return (JointCalibrator if bundle_run.settings.train_backbone else Calibrator)(bundle_run, **components)

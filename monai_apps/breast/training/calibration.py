"""The last training stage: building the feature banks and calibrating on held-out predictions."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from monai_apps.breast.model.calibration import (
    ConformalCalibrator,
    LesionPresenceCalibrator,
    ProbabilityCalibrator,
    fit_platt,
    fit_temperature,
    validate_calibration_size,
)
from monai_apps.breast.model.classifier import BranchOutput, LesionClassifier
from monai_apps.breast.ood.scorers import FeatureBank
from monai_apps.breast.preprocessing.images import Region
from monai_apps.breast.settings import BreastTrainingSettings
from monai_apps.breast.training.data import TrainingData
from monai_apps.breast.training.inputs import DescriptorInputs, Inputs
from monai_apps.breast.training.non_breast import fit_non_breast_detector
from monai_apps.breast.training.validation import UnaugmentedInputs, collect_outputs, compute_accuracy_metrics
from monai_apps.config.bundle_run import BundleRun
from monai_apps.io.tables import write_csv
from monai_apps.runtime.distributed import run_on_rank_zero

logger = logging.getLogger(__name__)

_MIN_BANK_FRACTION = 0.4
_MIN_SITE_CANCERS = 20


@dataclass(frozen=True)
class HeldOutPredictions:
    """Predictions per ROI type for lesions that the predicting network was not trained on.

    Attributes:
        rows: The lesions.
        logits: Shape (rows, subtypes).
        scores: The scores behind the flag. NaN where that network knew too few of the bank's images.
    """

    rows: np.ndarray
    logits: dict[Region, Tensor]
    scores: dict[Region, Tensor]

    def select(self, chosen: np.ndarray | Tensor) -> HeldOutPredictions:
        """Return the predictions for which `chosen` is true."""
        index = np.flatnonzero(chosen).tolist()
        tables = (
            {region: values[index] for region, values in table.items()}
            for table in (self.logits, self.scores)
        )
        return HeldOutPredictions(self.rows[index], *tables)


class Calibrator:
    """The last stage of training: when called, calibrates the model and writes `model.pt` and `split.csv`.

    Calibration needs predictions for images that a network was not trained on. The validation split gives
    a few. The rest come from training the branches again without each of `calibration_folds` folds in turn.
    Where there are several sites, each is left out too, and all that must hold at a new site comes from that.

    Args:
        bundle_run: Provides the settings, and builds those trainings.
        data: The split and labels.
        inputs: The network's inputs.
        classifier: Holds the trained network.
        initial: The model that is being fine-tuned. What that has seen is never counted as held out.
    """

    def __init__(
        self,
        bundle_run: BundleRun[BreastTrainingSettings],
        data: TrainingData,
        inputs: Inputs,
        classifier: LesionClassifier,
        initial: LesionClassifier | None = None,
    ) -> None:
        self.bundle_run, self.settings, self.data, self.inputs = bundle_run, bundle_run.settings, data, inputs
        self.classifier, self.initial = classifier, initial
        self._seen_before = initial.training["seen"] if initial else []
        self._shared_components = {"data": data, "inputs": inputs, "initial": initial}
        self._folds = self._select_folds()
        digests, groups = data.dataset.digests, data.dataset.groups
        rows = np.concatenate([data.split.val, *self._folds])
        self._rows = self._held_out_rows = rows[
            ~np.isin(groups[rows], groups[np.isin(digests, self._seen_before)])
        ]
        fix = "Add images, or raise --val_share or --calibration_folds."
        fix = "Add images that --initial_model has not seen." if len(self._rows) < len(rows) else fix
        validate_calibration_size(len(data.select_known(self._rows)), classifier.flag_rate, fix)

    def __call__(self) -> None:
        """Calibrate the model, and write `model.pt` and `split.csv`."""
        output_directory, classifier = self.settings.output_dir, self.calibrate()
        run_on_rank_zero(write_csv, output_directory / "split.csv", self.data.create_split_table())
        run_on_rank_zero(classifier.save, output_directory / "model.pt")
        logger.info("The model is %s", output_directory / "model.pt")

    def calibrate(self, excluded_rows: Sequence[int] = ()) -> LesionClassifier:
        """Return the classifier, calibrated on the held-out predictions outside `excluded_rows`."""
        data, settings = self.data, self.settings
        self._rows = self._held_out_rows[~np.isin(self._held_out_rows, excluded_rows)]
        final = self._attach_banks(self.classifier, self._get_final_inputs(), data.split.train)
        patients, sites = self._predict_held_out(final)
        known_lesions = patients.select(data.labels[patients.rows] >= 0)
        final.training = data.create_summary() | {"recipe": settings.get_hyperparameters(), "held_out": {}}
        final.training["seen"] = sorted({*final.training["seen"], *self._seen_before})
        for region in data.regions:
            final.calibrations[region] = self._fit_probabilities(region, known_lesions, sites or patients)
            final.references[region] = self._fit_conformal_scores(region, known_lesions, sites)
            final.training["held_out"][region] = self._compute_metrics(region, known_lesions, sites)
        self._fit_image_checks(final)
        return final

    def _select_folds(self) -> list[np.ndarray]:
        return self.data.create_patient_folds(self.settings.calibration_folds)

    def _get_final_inputs(self) -> Any:
        return self.inputs

    def _predict_held_out(
        self, final: LesionClassifier
    ) -> tuple[HeldOutPredictions, HeldOutPredictions | None]:
        """Return the predictions for held-out patients and, if there are several, for held-out sites."""
        data, inputs = self.data, self._get_final_inputs()

        def train_without(fold: np.ndarray) -> tuple[LesionClassifier, UnaugmentedInputs, np.ndarray]:
            rows = data.exclude_rows(fold)
            trained = self._train_fold({"encoder": final.encoder, "rows": data.select_lesions(rows)})
            return self._attach_banks(replace(final, network=trained.network), inputs, rows), inputs, fold

        patients = self._collect_held_out([(final, inputs, data.split.val), *map(train_without, self._folds)])
        has_sites = data.site_folds and self._folds
        return patients, self._collect_held_out(map(train_without, data.site_folds)) if has_sites else None

    def _fit_image_checks(self, final: LesionClassifier) -> None:
        """Set the checks that apply to a whole image: lesion presence and organ."""
        if isinstance(self.inputs, DescriptorInputs):
            final.presence = self._fit_presence(self._rows, self.inputs.peaks, self.inputs.second_peaks)
            final.organs = fit_non_breast_detector(self.settings, self.data, self.inputs, self.initial)

    def _train_fold(self, components: dict[str, Any]) -> Any:
        """Train a new `training_network` with `components` replaced, and only the schedule's handler."""
        handlers = {"train#trainer#train_handlers": ["@train#handlers#0"]}
        torch.manual_seed(self.settings.seed)
        trainer = self.bundle_run.instantiate_component(
            "train#trainer", self._shared_components | components | handlers
        )
        trainer.run()
        return trainer.network

    def _attach_banks(
        self, classifier: LesionClassifier, inputs: UnaugmentedInputs, rows: np.ndarray
    ) -> LesionClassifier:
        if not self._has_enough_for_bank(rows):
            return replace(classifier, banks={})
        rows = self.data.select_known(rows)
        features = collect_outputs(
            classifier, inputs, rows, self.data.regions, lambda output: output.features.half()
        )
        banks = {region: FeatureBank(bank, self.data.labels[rows]) for region, bank in features.items()}
        return replace(classifier, banks=banks, cases=[self.data.dataset.digests[row] for row in rows])

    def _collect_held_out(
        self, folds: Iterable[tuple[LesionClassifier, UnaugmentedInputs, np.ndarray]]
    ) -> HeldOutPredictions:
        regions, all_rows, parts = self.data.regions, [], []
        for classifier, inputs, fold in folds:
            if len(rows := self.data.select_lesions(np.intersect1d(fold, self._rows))):
                all_rows.append(rows)
                parts.append(
                    collect_outputs(
                        classifier, inputs, rows, regions, partial(_compute_logits_and_scores, classifier)
                    )
                )
        joined = {region: torch.cat([part[region] for part in parts]) for region in regions}
        return HeldOutPredictions(
            np.concatenate(all_rows),
            {region: values[:, :-1].float() for region, values in joined.items()},
            {region: values[:, -1:] for region, values in joined.items()},
        )

    def _fit_probabilities(
        self, region: Region, known_lesions: HeldOutPredictions, lesions: HeldOutPredictions
    ) -> ProbabilityCalibrator:
        subtypes, groups = self.classifier.subtypes, self.data.targets[:, -2:] > 0
        temperature = fit_temperature(known_lesions.logits[region], self.data.labels[known_lesions.rows])
        if not subtypes.malignant:
            return ProbabilityCalibrator(temperature, 1.0, 0.0)
        lesions = lesions.select(groups[lesions.rows].any(dim=1))
        logits, malignant = subtypes.malignancy_logit(lesions.logits[region]), groups[lesions.rows, 1]
        slope, offset = fit_platt(logits, malignant)
        cancers = (slope * logits[malignant] + offset).sigmoid()
        cancer_sites = torch.from_numpy(self.data.dataset.get_site_indices(lesions.rows))[malignant]
        by_site = [cancers[cancer_sites == site] for site in cancer_sites.unique()]
        samples = [cancers, *(sample for sample in by_site if len(sample) >= _MIN_SITE_CANCERS)]
        miss_rate = 1 - self.settings.sensitivity
        thresholds = [
            sample.quantile(miss_rate, interpolation="lower").item() for sample in samples if len(sample)
        ]
        # What is more likely malignant than not never looks benign.
        return ProbabilityCalibrator(temperature, slope, offset, min([*thresholds, 0.5]))

    def _fit_conformal_scores(
        self, region: Region, known_lesions: HeldOutPredictions, sites: HeldOutPredictions | None
    ) -> ConformalCalibrator:
        """Fit to the lesions of held-out sites if there are enough, as they best represent a new site."""
        scores = sites.scores[region] if sites else torch.empty(0, 1)
        scores = scores[scores[:, 0].isfinite()]
        known_scores = known_lesions.scores[region][known_lesions.scores[region][:, 0].isfinite()]
        return ConformalCalibrator.fit(
            scores if len(scores) * self.classifier.flag_rate >= 1 else known_scores
        )

    def _fit_presence(
        self, rows: np.ndarray, held_out_peaks: Tensor, second_peaks: Tensor | None = None
    ) -> LesionPresenceCalibrator | None:
        earlier = self.initial and self.initial.presence
        if held_out_peaks[rows].isnan().any() or not self.data.has_normals(rows):
            return earlier or None
        has_lesion = torch.tensor(np.isin(rows, self.data.select_lesions(rows)))
        must_keep = self._find_critical_lesions(rows)
        peaks = [values[rows] for values in (second_peaks, held_out_peaks) if values is not None]
        presence = LesionPresenceCalibrator.fit(peaks[0], has_lesion, torch.stack(peaks)[:, must_keep])
        cleared = presence.compute_probability(peaks[0][~has_lesion]) < presence.threshold
        metric_values = roc_auc_score(has_lesion, peaks[0]), cleared.double().mean()
        logger.info("Held out from training: lesion_auc %.3f  normals_cleared %.3f", *metric_values)
        if presence.threshold == 0 and earlier:
            return earlier
        if presence.threshold == 0:
            logger.warning("Too few cancers to show that 98% would be kept: it never says no lesion seen")
        return presence

    def _find_critical_lesions(self, rows: np.ndarray) -> Tensor:
        """Return which rows must count as lesions: the cancers, or without a grouping all lesions."""
        if self.classifier.subtypes.malignant:
            return self.data.targets[rows, -1] > 0
        return torch.tensor(np.isin(rows, self.data.select_lesions(rows)))

    def _has_enough_for_bank(self, rows: np.ndarray) -> bool:
        """Return whether a network trained on `rows` gives distances on the scale of the final one's."""
        return len(self.data.select_known(rows)) >= _MIN_BANK_FRACTION * len(
            self.data.select_known(self.data.split.train)
        )

    def _compute_metrics(
        self, region: Region, known_lesions: HeldOutPredictions, sites: HeldOutPredictions | None
    ) -> dict[str, float]:
        metric_values = compute_accuracy_metrics(self.data, known_lesions.rows, known_lesions.logits[region])
        if sites and self.classifier.subtypes.malignant:
            sites = sites.select(self.data.targets[sites.rows, -2:].any(dim=1))
            other = compute_accuracy_metrics(self.data, sites.rows, sites.logits[region])
            metric_values |= {f"other_site_{name}": other[name] for name in other.keys() - {"macro_f1"}}
        summary = "  ".join(f"{name} {value:.3f}" for name, value in metric_values.items())
        logger.info("Held out from training, region %-5s  %s", region, summary)
        return metric_values


def _compute_logits_and_scores(classifier: LesionClassifier, output: BranchOutput) -> Tensor:
    scores = classifier.compute_raw_scores(output) if classifier.banks else output.logits[:, :1] * torch.nan
    return torch.cat([output.logits, scores], dim=1)

"""Validation metrics during training."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from ignite.engine import Engine, Events
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor

from monai_apps.breast.model.classifier import BATCH_SIZE, BranchOutput, LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch
from monai_apps.breast.preprocessing.images import Region
from monai_apps.breast.training.data import TrainingData
from monai_apps.breast.training.inputs import Inputs
from monai_apps.breast.training.resident_images import ResidentImages
from monai_apps.runtime.distributed import distributed_map


class UnaugmentedInputs(Protocol):
    """A source of the branches' inputs for the rows of a dataset."""

    def get_unaugmented(self, rows: np.ndarray) -> EncodedBatch:
        """Return the inputs for the unaugmented rows."""


def collect_outputs(
    classifier: LesionClassifier,
    inputs: UnaugmentedInputs,
    rows: np.ndarray,
    regions: Sequence[Region],
    take: Callable[[BranchOutput], Tensor],
) -> dict[Region, Tensor]:
    """Return `take(output)` for the unaugmented rows, for each ROI type."""

    def process_batch(start: int) -> list[Tensor]:
        encoded = inputs.get_unaugmented(rows[start : start + BATCH_SIZE])
        return [take(classifier.run_branches(encoded, region)) for region in regions]

    batches = distributed_map(process_batch, range(0, len(rows), BATCH_SIZE))
    return dict(zip(regions, map(torch.cat, zip(*batches, strict=True)), strict=True))


def compute_accuracy_metrics(data: TrainingData, rows: np.ndarray, logits: Tensor) -> dict[str, float]:
    """Return macro-F1 and, where defined, malignancy AUC, for rows with a known subtype."""
    labels = data.labels[rows]
    result = {"macro_f1": float(f1_score(labels, logits.argmax(dim=1), average="macro"))}
    malignant = data.targets[rows, -1]
    if data.subtypes.malignant and 0 < malignant.mean() < 1:
        result["malignancy_auc"] = float(roc_auc_score(malignant, data.subtypes.malignancy_logit(logits)))
    return result


def create_validation_datalist(data: TrainingData, inputs: Inputs) -> list[dict[str, Any]]:
    """Return the network's input for each validation image with a known subtype."""
    rows = data.select_known(data.split.val)
    if isinstance(inputs, ResidentImages):
        return [{"image": inputs.get_images(row[None])[0]} for row in rows]
    return [{"image": inputs.get_unaugmented(row[None]).inputs[data.regions[0]][0]} for row in rows]


class ValidationMetrics:
    """A handler that scores the validation split. The split is too small for model selection."""

    def __init__(self, data: TrainingData) -> None:
        self.data, self.rows = data, data.select_known(data.split.val)

    def attach(self, engine: Engine) -> None:
        """Register with the evaluator."""
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect_logits)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute_metrics)

    def _collect_logits(self, engine: Any) -> None:
        engine.state.results += [item["pred"].cpu() for item in engine.state.output]

    def _compute_metrics(self, engine: Any) -> None:
        if len(self.rows):
            metric_values = compute_accuracy_metrics(self.data, self.rows, torch.stack(engine.state.results))
            engine.state.metrics |= {f"validation/{name}": value for name, value in metric_values.items()}

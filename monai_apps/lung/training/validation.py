"""The validation metric, which scores held-out nodules by FROC, and the handler that saves the best model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.metrics import Metric

from monai_apps.lung.analysis.segmentation import compute_mask_diameter, segment_candidate
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.metrics import froc
from monai_apps.lung.model.candidates import convert_to_rows
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.schema import TrainingRecord
from monai_apps.lung.training import calibration
from monai_apps.lung.training.data import LungTrainingData
from monai_apps.runtime.distributed import all_gather_results, run_on_rank_zero


def create_training_record(
    data: LungTrainingData, detector: NoduleDetector, hyperparameters: dict[str, Any]
) -> TrainingRecord:
    """Return the record of a training on `data`, including the scans that the initial `detector` has seen."""
    return calibration.merge_records(data.summarize() | {"recipe": hyperparameters}, detector.training)


class HeldOutFrocMetric(Metric):
    """The CPM of all held-out nodules, ranked among the false positives of the fully annotated scans.

    Args:
        record: Lists the scans on which the network was trained.
        fingerprint: Returns the hash that identifies a case in `record`.

    Attributes:
        held_out: After `compute`, the results of all ranks. Empty without validation samples.
    """

    def __init__(self, record: TrainingRecord, fingerprint: Callable[[Case], str]) -> None:
        self.record, self.fingerprint = record, fingerprint
        super().__init__(skip_unrolling=True)

    def reset(self) -> None:
        """Discard the collected samples."""
        self._results: list[calibration.HeldOutResults] = []

    def update(self, output: list[dict[str, Any]]) -> None:
        """Collect the samples of one iteration, each from `LoadValidationSampled` and with `candidates`."""
        for item in output:
            sample, candidates = item["sample"], item["candidates"]
            case, points = sample.image.case, convert_to_rows(candidates)
            result: calibration.HeldOutResults = {"nodules": [], "false_scores": [], "is_unseen": []}
            for *sphere, texture, source_case in item["truth"]:
                hits = np.flatnonzero(froc.compute_hit_matrix(points, np.array([sphere])))
                best = candidates[hits[0]] if len(hits) else None
                result["nodules"].append(
                    {
                        "source": sample.source,
                        "diameter_mm": round(sphere[3], 1),
                        "texture": texture,
                        "vendor": source_case.vendor,
                        "scan": self.fingerprint(source_case),
                        "score": best.probability if best else None,
                        "measured_mm": compute_mask_diameter(segment_candidate(best)) if best else None,
                    }
                )
            if sample.source == "scans" and not case.is_partly_marked:
                matches = froc.match_candidates([""], {"": points}, {"": case.nodules}, {"": case.excluded})
                result["false_scores"].append(matches.false_scores.tolist())
                result["is_unseen"].append(self.fingerprint(case) not in self.record["learnt"])
            self._results.append(result)

    def compute(self) -> float:
        """Return the pooled CPM, or 0 without validation samples. Every rank must call it."""
        results = all_gather_results(self._results)
        self.held_out = calibration.concatenate_results(results) if results else {}
        return calibration.compute_pooled_cpm(self.held_out) if results else 0.0


class BestModelSaver:
    """Writes `model.pt` and `validation.csv` whenever the evaluator's key metric equals or exceeds its best.

    It also reports the CPM of each source of nodules. Without validation samples, it writes only an
    uncalibrated `model.pt`.

    Args:
        detector: Contains the network that is being trained.
        metric: One of the evaluator's metrics.
        output_dir: The output directory.
        steps_per_epoch: Converts the epoch to the step count in the training record.
    """

    def __init__(
        self,
        detector: NoduleDetector,
        metric: HeldOutFrocMetric,
        output_dir: Path | str,
        steps_per_epoch: int,
    ) -> None:
        self.detector, self.metric, self.steps_per_epoch = detector, metric, steps_per_epoch
        self.model_path, self.best_value = Path(output_dir, "model.pt"), -np.inf

    def attach(self, engine: Engine) -> None:
        """Register with the evaluator."""
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save_if_best)

    def state_dict(self) -> dict[str, float]:
        """Return the best value so far."""
        return {"best": self.best_value}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Restore the result of `state_dict`."""
        self.best_value = state["best"] if self.model_path.exists() else -np.inf

    def _save_if_best(self, engine: Any) -> None:
        state, held_out = engine.state, self.metric.held_out
        detector = replace(
            self.detector, training=self.metric.record | {"steps": state.epoch * self.steps_per_epoch}
        )
        if not held_out:
            run_on_rank_zero(detector.save, self.model_path)
            return
        for source, cpm in calibration.compute_cpm_by_source(held_out).items():
            state.metrics[f"validation/cpm_{source}"] = cpm
        if (value := state.metrics[state.key_metric_name]) >= self.best_value:
            self.best_value = value
            run_on_rank_zero(calibration.save_calibrated_model, detector, held_out, self.model_path.parent)

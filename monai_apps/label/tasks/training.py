"""Fine-tuning on saved labels. A new model is promoted only if no held-out metric decreases."""

import logging
import re
import shutil
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from monailabel.interfaces.tasks.train import TrainTask

from monai_apps.config.bundles import run_bundle
from monai_apps.errors import ConfigError, InputError, Refusal, format_error_message
from monai_apps.geometry.volume import Volume
from monai_apps.label.datastore.datastore import StudyDatastore
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.modalities.study import JsonObject
from monai_apps.label.model_registry import ModelRegistry
from monai_apps.label.tasks.holdout import Holdout
from monai_apps.label.tasks.progress import TrainingProgress

logger = logging.getLogger(__name__)

METRIC_NAMES = {
    "cpm": "mean sensitivity (CPM)",
    "macro_f1": "subtype F1 score (macro average)",
    "malignancy_auc": "malignancy AUC",
    "lesion_auc": "lesion detection AUC",
}

_METRIC_TOLERANCE = 1e-9  # for the order of floating-point summation
_COMMAND_LINE_ADVICE = re.compile(r"(?<=\.) [^.]*(?<!\S)--[a-z].*")


class TrainingTask(TrainTask):
    """Trains on three quarters of the labeled patients, and compares with the active model on the rest.

    Attributes:
        kind: The modality of the studies to train on.
        default_settings: The bundle settings that viewers offer.
    """

    kind: ClassVar[str]
    default_settings: ClassVar[dict[str, int]]

    def __init__(self, models: ModelRegistry) -> None:
        super().__init__(f"Train {models.bundle} on the saved labels")
        self.models, self.directory = models, models.trained_path.parent
        self.progress = TrainingProgress(self.directory)

    def config(self) -> dict[str, int]:
        """Return the settings that viewers offer."""
        return self.default_settings

    def stats(self) -> JsonObject:
        """Return the state of the latest training."""
        return self.progress.get_state()

    def __call__(self, request: JsonObject, datastore: StudyDatastore) -> JsonObject:
        run_directory = self.directory / ".training"
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.progress.track_training():
            try:
                shutil.rmtree(run_directory, ignore_errors=True)  # from a stopped training
                run_directory.mkdir(0o700)
                result = self._train_model(datastore, run_directory, self._parse_settings(request))
            except Exception as error:
                # The bundle's advice names command-line flags, which viewers cannot set.
                message = _COMMAND_LINE_ADVICE.sub(
                    "", decode_surrogates(format_error_message(error) or repr(error))
                )
                status = "refused" if _is_refusal(error) else "failed"
                self.progress.report_result({"replaced": False, "status": status, "error": message})
                raise InputError(f"Training {status}; the served model is unchanged. {message}") from error
            finally:
                shutil.rmtree(run_directory, ignore_errors=True)
            self.progress.report_result(result)
        logger.info("Training ended. %s", result["reason"])
        return result

    @abstractmethod
    def write_dataset(self, datastore: StudyDatastore, directory: Path) -> pd.DataFrame:
        """Write the labels as a dataset, and return its rows, with `patient` and `is_held_out`."""

    @abstractmethod
    def get_overrides(self, settings: dict[str, int], table: pd.DataFrame) -> JsonObject:
        """Return the bundle's other settings, for the dataset that `table` describes."""

    @abstractmethod
    def compute_metrics(self, model: Any, directory: Path, table: pd.DataFrame) -> dict[str, float]:
        """Return metrics on the held-out patients, for which higher is better."""

    def iterate_labels(self, datastore: StudyDatastore) -> Iterator[tuple[str, Any, Volume, JsonObject]]:
        """Yield the id, study, label and label info of each labeled study of this modality."""
        for study_id in datastore.get_labeled_images():
            if datastore.get_entry(study_id).kind == self.kind:
                study = datastore.fetch_study(study_id)
                study.get_volume()  # before locking, because it is slow
                with datastore.store.lock():  # the file and its segment names must be of one version
                    if (stored := datastore.get_label(study_id)) is None:
                        continue
                    label = study.read_label(stored.path)
                yield study_id, study, label, stored.info

    def assign_holdout(self, table: pd.DataFrame, is_positive: pd.Series) -> pd.Series:
        """Return whether each row is held out, or raise `InputError` if no positive row is."""
        is_held_out = self._load_holdout().assign_patients(table, self.models.get_model().digest)
        if not (is_held_out & is_positive).any():
            raise InputError("No patient with a finding can be held out for testing. Label new patients.")
        return is_held_out

    def _parse_settings(self, request: JsonObject) -> dict[str, int]:
        settings = {name: str(request.get(name, default)) for name, default in self.config().items()}
        for name, value in settings.items():
            if not re.fullmatch(r"\d+(\.0)?", value):
                raise ConfigError(f"{name} is {value!r}. Expected a positive integer.")
        return {name: int(float(value)) for name, value in settings.items()}

    def _train_model(
        self, datastore: StudyDatastore, directory: Path, settings: dict[str, int]
    ) -> JsonObject:
        (dataset_directory := directory / "data").mkdir()
        table = self.write_dataset(datastore, dataset_directory)
        overrides: JsonObject = {
            "dataset_dir": dataset_directory,
            "output_dir": directory / "output",
            "cache_dir": datastore.output_directory / ".cache",
            "progress": self.progress,
            "train#trainer#train_handlers": "$@train#handlers + [@progress]",
        }
        self.progress.report_stage("Preparing the images", total_epochs=settings["max_epochs"])
        run_bundle(
            self.models.bundle, "training", (), **overrides | self.get_overrides(settings, table) | settings
        )
        self.progress.report_stage("Comparing it with the served model")
        trained_model = self.models.load_model(path := directory / "output" / "model.pt")
        with self.models.acquire_model() as active_model:
            before = self.compute_metrics(active_model, dataset_directory, table)
            after = self.compute_metrics(trained_model, dataset_directory, table)
        if not np.isfinite([*before.values(), *after.values()]).all():
            raise InputError("Too few patients are held out to compare the models. Label more patients.")
        decreased = [name for name in before if after.get(name, 0) < before[name] - _METRIC_TOLERANCE]
        if decreased:
            names = " and ".join(METRIC_NAMES.get(name, name) for name in decreased)
            reason = f"The served model stays, as the new one has a lower {names}"
        else:
            self._load_holdout().add_model(trained_model.digest)
            self.models.promote_model(path)
            reason = "The new model is now served, as none of its metrics is lower"
        test_patients = table.loc[table["is_held_out"], "patient"]
        return {
            "status": "completed",
            "replaced": not decreased,
            "reason": f"{reason} on the held-out patients.",
            "before": before,
            "after": after,
            "best_metric": next(iter(after.values())),
            "test_case_count": len(test_patients),
            "test_patient_count": test_patients.nunique(),
        }

    def _load_holdout(self) -> Holdout:
        return Holdout(self.directory / "held_out.json")


def _is_refusal(error: BaseException | None) -> bool:
    """Return whether validation rejected the labels or settings, as opposed to a crash or I/O error."""
    while error and error.__cause__:
        error = error.__cause__
    return isinstance(error, Refusal)

"""Fine-tuning of the nodule detector."""

import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from monai_apps.errors import InputError
from monai_apps.io.tables import write_csv
from monai_apps.label.datastore.datastore import StudyDatastore
from monai_apps.label.modalities.study import JsonObject
from monai_apps.label.tasks.holdout import PATIENTS_PER_HELD_OUT
from monai_apps.label.tasks.training import TrainingTask
from monai_apps.lung.datasets.cache import PreprocessingCache
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.metrics.evaluation import compute_cpm, predict_candidates
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.networks import get_network_config
from monai_apps.lung.readers.formats import write_itk
from monai_apps.lung.readers.scan import Scan

_TEST_FOLD, _TRAINING_FOLD = 0, 1


class LungTrainingTask(TrainingTask):
    """Fine-tunes the active detector. See `TrainingTask` for the methods."""

    kind = "CT"
    default_settings: ClassVar = {"max_epochs": 4, "steps_per_epoch": 100}

    def write_dataset(self, datastore: StudyDatastore, directory: Path) -> pd.DataFrame:
        detector: NoduleDetector = self.models.get_model()
        rows, cache = [], PreprocessingCache(datastore.output_directory / ".cache", detector.spacing_mm)
        for name in ("images", "masks"):
            (directory / name).mkdir()
        for study_id, study, label, _ in self.iterate_labels(datastore):
            image_path, patient = datastore.get_cached_nrrd(study_id), study.patient_id or study_id
            shutil.copy2(image_path, directory / "images")
            write_itk(directory / "masks" / image_path.name, label)
            # A model trained here has the fingerprint of the NRRD, and any other that of the original.
            cases = [Case(scan, scan.uid, patient) for scan in (Scan(study_id, image_path), study.scan)]
            is_seen = any(cache.compute_fingerprint(case) in detector.training["seen"] for case in cases)
            rows.append((study_id, patient, label.array.any(), is_seen))
        table = pd.DataFrame(rows, columns=["seriesuid", "patient", "stratum", "seen"])
        has_nodule = table["stratum"].astype(bool)
        if (count := table.loc[has_nodule, "patient"].nunique()) < PATIENTS_PER_HELD_OUT:
            raise InputError(
                f"Nodules are labeled in {count} patients. Label at least {PATIENTS_PER_HELD_OUT}."
            )
        is_held_out = self.assign_holdout(table, has_nodule)
        write_csv(
            directory / "scans.csv", table.assign(fold=np.where(is_held_out, _TEST_FOLD, _TRAINING_FOLD))
        )
        return table.assign(is_held_out=is_held_out)

    def get_overrides(self, settings: dict[str, int], table: pd.DataFrame) -> JsonObject:
        detector: NoduleDetector = self.models.get_model()
        return {
            "initial_model": self.models.path,
            "network_def": get_network_config(detector.network),
            "device": str(detector.device_context.device),
            "candidate_threshold": detector.candidate_threshold,
            "score": detector.score,
            "crop_lungs": detector.crop_lungs,
            **({} if detector.detects_masses else {"mass_share": 0}),
            "patch_size": detector.training["recipe"]["patch_size"],
            "spacing_mm": detector.spacing_mm,
            "false_positives": detector.false_positives,
            "learning_rate": 3e-4,
            "nodule_share_start": 0.5,
            "test_folds": [],
            "val_folds": [_TEST_FOLD],
            "val_interval": settings["max_epochs"],  # so that the held-out patients select no epoch
        }

    def compute_metrics(
        self, model: NoduleDetector, directory: Path, table: pd.DataFrame
    ) -> dict[str, float]:
        cases = [case for case in load_dataset(directory).cases if case.fold == _TEST_FOLD]
        return {"cpm": compute_cpm(predict_candidates(model, cases), cases)}

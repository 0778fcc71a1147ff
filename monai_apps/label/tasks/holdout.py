"""The persistent assignment of patients to training and test sets."""

import hashlib
import json
from pathlib import Path

import pandas as pd

from monai_apps.errors import wrap_errors
from monai_apps.io.files import write_json

PATIENTS_PER_HELD_OUT = 4


class Holdout:
    """Assigns each patient once. The file at `path` identifies patients and models only by digests."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_errors(path, "is not a valid assignment", "Delete it to assign the patients again."):
            content = json.loads(path.read_bytes()) if path.exists() else {"held_out": {}, "models": []}
            self._is_held_out: dict[str, bool] = content["held_out"]
            self._model_digests: list[str] = content["models"]

    def assign_patients(self, table: pd.DataFrame, model_digest: str) -> pd.Series:
        """Return whether each row is held out. New patients restore each stratum's fraction to a quarter.

        Args:
            table: The columns `patient`, `stratum`, and `seen`: whether the active model has seen the row.
            model_digest: Identifies the active model.
        """
        patients = table["patient"].map(lambda patient: hashlib.sha256(patient.encode()).hexdigest())
        for patient in patients[table["seen"].astype(bool)]:
            # A lung model trained here has seen the held-out patients too, but only to fit its thresholds.
            if patient not in self._is_held_out or model_digest not in self._model_digests:
                self._is_held_out[patient] = False
        held_out = {patient for patient, is_held_out in self._is_held_out.items() if is_held_out}
        for _, stratum in patients.groupby(table["stratum"]):
            members = set(stratum)
            missing_count = max(0, len(members) // PATIENTS_PER_HELD_OUT - len(members & held_out))
            held_out.update(sorted(members - held_out - self._is_held_out.keys())[:missing_count])
        self._is_held_out |= {patient: patient in held_out for patient in patients}
        self._save_assignment()
        return patients.isin(held_out)

    def add_model(self, digest: str) -> None:
        """Record a model that was trained under this assignment."""
        self._model_digests.append(digest)
        self._save_assignment()

    def _save_assignment(self) -> None:
        write_json(self.path, {"held_out": self._is_held_out, "models": self._model_digests})

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from monai_apps import Refusal
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.errors import InputError
from monai_apps.label.model_registry import ModelRegistry, get_mtime_ns
from monai_apps.label.tasks.holdout import Holdout
from monai_apps.label.tasks.progress import TrainingProgress

training = pytest.importorskip("monai_apps.label.tasks.training", reason="run `make label`")
breast_training = pytest.importorskip("monai_apps.label.tasks.breast_training")


class FakeTrainingTask(training.TrainingTask):
    """Its model files contain only their own held-out score."""

    default_settings = {"max_epochs": 1}  # noqa: RUF012

    def write_dataset(self, datastore, directory):
        return pd.DataFrame({"patient": ["a"], "is_held_out": [True]})

    def get_overrides(self, settings, table):
        return {}

    def compute_metrics(self, model, directory, table):
        return {"score": float(model.digest)}


def create_registry(directory, overridden_mtime_ns=0):
    (initial_path := directory / "initial.pt").write_text("0.5")
    return ModelRegistry(
        "bundle",
        lambda path: SimpleNamespace(digest=path.read_text()),
        directory,
        initial_path,
        overridden_mtime_ns,
    )


@pytest.fixture
def run_training(tmp_path, monkeypatch):
    """Returns a function that trains a model with the given score, or raises the given exception."""

    def train_model(models, result):
        def run_bundle(*_, output_dir, **__):
            if isinstance(result, Exception):
                raise result
            output_dir.mkdir()
            (output_dir / "model.pt").write_text(result)

        monkeypatch.setattr(training, "run_bundle", run_bundle)
        return FakeTrainingTask(models)({}, SimpleNamespace(output_directory=tmp_path))["replaced"]

    return train_model


def test_training_promotes_only_model_that_is_no_worse(tmp_path, run_training):
    models, scores = create_registry(tmp_path), ("0.4", "0.49999999999999994", "0.6", "0.55", "0.7")
    assert [run_training(models, score) for score in scores] == [False, True, True, False, True]
    assert models.get_model().digest == "0.7"
    backups = {path.read_text() for path in tmp_path.glob("models/bundle/previous/*/model.pt")}
    assert backups == {"0.49999999999999994", "0.6"}


@pytest.mark.parametrize(
    ("result", "status"),
    [("nan", "refused"), (InputError("Too few. Raise --val_share."), "refused"), ("damaged", "failed")],
)
def test_training_error_keeps_model_and_reports_status(tmp_path, run_training, result, status):
    with pytest.raises(Refusal):
        run_training(models := create_registry(tmp_path), result)
    stats = FakeTrainingTask(models).stats()
    assert stats["status"] == status and "--" not in stats["error"] and models.get_model().digest == "0.5"


def test_registry_serves_override_until_next_promotion(tmp_path, run_training):
    run_training(models := create_registry(tmp_path), "0.9")
    assert create_registry(tmp_path).get_model().digest == "0.9"
    models = create_registry(tmp_path, get_mtime_ns(models.trained_path))
    assert models.get_model().digest == "0.5"
    assert run_training(models, "0.6") and models.get_model().digest == "0.6"


def assign_holdout(path, patient_count, seen=(), model_digest="first"):
    table = pd.DataFrame({"patient": [f"p{index}" for index in range(patient_count)], "stratum": "all"})
    is_held_out = Holdout(path).assign_patients(table.assign(seen=table["patient"].isin(seen)), model_digest)
    return set(table["patient"][is_held_out])


def test_holdout_keeps_assignment_as_patients_are_added(tmp_path):
    previous = set()
    for count in range(4, 40):
        held_out = assign_holdout(tmp_path / "held_out.json", count)
        assert previous <= held_out <= previous | {f"p{count - 1}"} or count == 4
        assert len(held_out) == count // 4
        previous = held_out


def test_holdout_excludes_patients_seen_by_external_model(tmp_path):
    path, seen = tmp_path / "held_out.json", [f"p{index}" for index in range(6)]
    assert assign_holdout(path, 8, seen) == {"p6", "p7"}
    Holdout(path).add_model("trained here")
    assert assign_holdout(path, 8, [*seen, "p6", "p7"], "trained here") == {"p6", "p7"}
    assert assign_holdout(path, 8, ["p6"], "external") == {"p7"}


@pytest.mark.parametrize(
    ("segments", "expected_score"),
    [
        (("smooth (benign)", "ragged (malignant)", "Bright (benign)"), 1),
        (("bright (benign)", "spiculated (malignant)", "oval (benign)"), 1),
        (("oval (benign)", "spiculated (malignant)", "oval (benign)"), 1),
        (("benign", "malignant", "benign"), 1),
        (("malignant", "benign", "malignant"), 0),
        (("oval (malignant)", "spiculated (benign)", "bright (malignant)"), 0),
    ],
    ids=["renamed", "swapped", "merged", "grouped", "groups_inverted", "subtypes_inverted"],
)
def test_breast_metrics_ignore_renaming_but_not_inverted_malignancy(
    breast_dataset_dir, breast_model, tmp_path, segments, expected_score
):
    table = pd.read_csv(breast_dataset_dir / "manifest.csv").query("subtype != 'striped'")[:24]
    targets = table["subtype"].map(dict(zip(("oval", "spiculated", "bright"), segments, strict=True)))
    groups = targets.str.extract("(benign|malignant)")[0]
    table = table.assign(target=targets, malignancy=groups, is_held_out=np.repeat([False, True], 12))
    models = ModelRegistry("bundle", LesionClassifier.load, tmp_path, breast_model)
    metrics = breast_training.BreastTrainingTask(models).compute_metrics(
        models.get_model(), breast_dataset_dir, table
    )
    assert metrics == {"macro_f1": expected_score, "malignancy_auc": expected_score}


def test_progress_reports_killed_training_as_stopped(tmp_path):
    with (progress := TrainingProgress(tmp_path)).track_training():
        progress.report_stage("Training", epoch=1)
        assert TrainingProgress(tmp_path).get_state()["epoch"] == 1
    assert TrainingProgress(tmp_path).get_state()["status"] == "stopped"

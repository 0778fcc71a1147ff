"""Training the backbone, on phantoms with a small ViT."""

import logging
import shutil

import numpy as np
import pytest
import torch

from monai_apps import classify, export
from monai_apps.breast.datasets.phantoms import create_lesion_phantom, write_phantoms
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.config.bundles import run_bundle
from tests.helpers.runs import BREAST, TRAINED_BACKBONE, get_error_message, have_equal_weights, train_breast
from tests.integration.test_export import check_breast_graphs

SETTINGS = TRAINED_BACKBONE | {
    "image_size": 64,
    "layers": [0, 1],
    "val_share": 0.4,
    "calibration_folds": 0,
    "precision": "float32",
}
SHORT_SETTINGS = SETTINGS | {"steps_per_epoch": 2}


def create_phantoms(kind, count=8):
    return [create_lesion_phantom(kind, 5000 + seed)[0] for seed in range(count)]


@pytest.fixture(scope="module")
def model_path(breast_dataset_dir, tmp_path_factory):
    organ_directory = tmp_path_factory.mktemp("organs")
    for seed in range(6):
        create_lesion_phantom("striped", 500 + seed)[0].save(organ_directory / f"{seed}.png")
    settings = SETTINGS | {"not_breast_dir": organ_directory, "max_epochs": 1, "steps_per_epoch": 150}
    return train_breast(breast_dataset_dir, tmp_path_factory.mktemp("run"), **settings)


def test_training_learns_subtypes_and_outline(breast_dataset_dir, model_path, tmp_path):
    result = run_bundle(
        BREAST, "evaluation", dataset_dir=breast_dataset_dir, output_dir=tmp_path, model=model_path
    )
    assert all(row["macro_f1"] > 0.8 for row in result["classification"])
    assert next(row["dice"] for row in result["sites"] if row["region"] == "whole") > 0.4


def test_classify_flags_other_organ(model_path):
    table = classify(create_phantoms("striped"), model=model_path)
    assert table["ood_reason"].str.contains("not breast").all()


def test_classify_keeps_answer_of_doubtful_organ(model_path, tmp_path):
    classifier, images = LesionClassifier.load(model_path), create_phantoms("oval")
    classifier.organs.limits.fill_(-torch.inf)
    classifier.organs.rejection_limits.fill_(torch.inf)
    classifier.save(tmp_path / "doubtful.pt")
    table = classify(images, model=tmp_path / "doubtful.pt")
    assert table["ood_reason"].str.contains("not breast").all()
    assert set(table["answer"]) <= {"looks benign", "looks malignant"}


def test_export_graphs_match_classify(model_path, tmp_path):
    paths = [tmp_path / f"{kind}.png" for kind in ("oval", "spiculated", "striped")]
    for path in paths:
        create_phantoms(path.stem, 1)[0].save(path)
    check_breast_graphs(export(BREAST, tmp_path / "zoo", model_path), paths, tmp_path / "results")


def test_fine_tuning_keeps_backbone_and_image_checks(model_path, tmp_path):
    write_phantoms(tmp_path / "data", count=35, first_seed=7000)
    settings = {"initial_model": model_path, "test_share": 0, "outline_steps": 3, "calibration_folds": 2}
    tuned = LesionClassifier.load(train_breast(tmp_path / "data", tmp_path / "run", **settings))
    initial = LesionClassifier.load(model_path)
    torch.testing.assert_close(tuned.encoder.trunk.state_dict(), initial.encoder.trunk.state_dict())
    assert tuned.encoder.flip_threshold == initial.encoder.flip_threshold
    assert torch.equal(tuned.organs.line, initial.organs.line)
    assert tuned.training["held_out"]["whole"]["macro_f1"] > 0.8


def test_training_resumes_exactly(breast_dataset_dir, tmp_path):
    settings = SHORT_SETTINGS | {"lr_scheduler#t_total": 4}
    expected = train_breast(breast_dataset_dir, tmp_path / "uninterrupted", max_epochs=2, **settings)
    train_breast(breast_dataset_dir, tmp_path / "resumed", max_epochs=1, **settings)
    assert have_equal_weights(
        train_breast(breast_dataset_dir, tmp_path / "resumed", max_epochs=2, **settings), expected
    )


def test_training_reuses_calibration_folds(breast_dataset_dir, tmp_path, caplog):
    settings = SHORT_SETTINGS | {"calibration_folds": 2, "max_epochs": 1}
    first_path = shutil.copy(
        train_breast(breast_dataset_dir, tmp_path / "run", **settings), tmp_path / "first.pt"
    )
    next((tmp_path / "run/calibration").glob("fold_1_*")).unlink()
    caplog.clear()
    with caplog.at_level(logging.INFO, "monai_apps"):
        second_path = train_breast(
            breast_dataset_dir, tmp_path / "run", **settings | {"train_backbone": "auto"}
        )
    assert [line for line in caplog.messages if "calibration fold" in line] == [
        "Training calibration fold 2 of 2"
    ]
    first, second = (
        LesionClassifier.load(path).references["whole"].scores for path in (first_path, second_path)
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("settings", [{"train_backbone": "sometimes"}, {"train_backbone": True}])
def test_training_rejects_invalid_train_backbone(breast_dataset_dir, tmp_path, settings):
    assert "--train_backbone" in get_error_message(train_breast, breast_dataset_dir, tmp_path, **settings)

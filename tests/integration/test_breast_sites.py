"""Several hospitals, normal images, other organs and fine-tuning, on phantoms."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter

from monai_apps import classify, recalibrate
from monai_apps.breast.datasets.loading import load_dataset
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.datasets.splits import DatasetSplitter
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.config.bundles import run_bundle
from tests.helpers.runs import BREAST, get_error_message, train_breast

KINDS = {"benign": "oval", "malignant": "spiculated", "normal": "normal"}


def write_site(folder, first_seed, counts, change=lambda image: image):
    """As BUS-UCLM is labelled. Its patients' ids are also those of the `lesions` fixture."""
    folder.mkdir()
    rows = []
    for number, label in enumerate(np.repeat(list(KINDS), counts)):
        image, mask = create_lesion_phantom(KINDS[label], first_seed + number)
        change(image).save(folder / f"{number}.png")
        mask.save(folder / f"{number}_mask.png")
        rows.append(
            (f"{number}.png", f"phantom {number // 2}", label, f"{number}_mask.png" * (label != "normal"))
        )
    pd.DataFrame(rows, columns=["image", "patient", "label", "mask"]).to_csv(
        folder / "labels.csv", index=False
    )
    return folder


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("sites") / "second", 3000, (10, 64, 16))


@pytest.fixture(scope="module")
def third(second):
    return write_site(
        second.with_name("third"), 4000, (16, 16, 8), lambda one: one.filter(ImageFilter.SMOOTH)
    )


@pytest.fixture(scope="module")
def model(breast_dataset_dir, second, tmp_path_factory):
    organs = tmp_path_factory.mktemp("organs")
    for seed in range(6):
        create_lesion_phantom("striped", 500 + seed)[0].save(organs / f"{seed}.png")
    settings = {"not_breast_dir": organs, "val_share": 0, "test_share": 0, "calibration_folds": 2}
    return train_breast([breast_dataset_dir, second], tmp_path_factory.mktemp("run"), **settings)


def test_splitter_separates_sites_and_groups_normal_images_by_patient(breast_dataset_dir, second):
    dataset = load_dataset([breast_dataset_dir, second])
    assert dataset.groups[0] != dataset.groups[70] == dataset.groups[71]
    assert {record.role for record in dataset.records[70:]} == {"malignancy only", "normal"}
    assert DatasetSplitter(0, 0, 5, 1, 0)(dataset).test.tolist() == list(range(70, 160))
    split = DatasetSplitter(0, 0, 5, 1, 0, by_site=False)(dataset)
    assert not set(dataset.groups[split.test]) & set(dataset.groups[split.train])
    assert 0 < len(set(split.test) & set(dataset.find_rows("normal"))) < 16


def test_load_dataset_merges_and_restricts_subtypes(breast_dataset_dir, tmp_path):
    table = pd.read_csv(breast_dataset_dir / "manifest.csv").assign(
        image=lambda one: f"{breast_dataset_dir}/" + one["image"], mask=""
    )
    for name, rows, cancer in (("a", table[:35], "NST"), ("b", table[35:], "Invasive ductal carcinoma")):
        rows.replace({"subtype": {"spiculated": cancer}}).to_csv(tmp_path / f"{name}.csv")
    sources = [tmp_path / "a.csv", tmp_path / "b.csv"]
    assert {one.subtype for one in load_dataset(sources).records} == {"oval", "NST", "bright", "striped"}
    narrowed = load_dataset(sources, subtypes=["IDC", "oval"], learn_unseen=True).records
    assert {(one.subtype, one.role) for one in narrowed} == {
        ("IDC", "known"),
        ("oval", "known"),
        ("", "malignancy only"),
    }
    assert "No image has the subtype 'cyst'" in get_error_message(
        load_dataset, sources, subtypes=["oval", "cyst"]
    )


def test_classify_reports_no_lesion_unless_annotated(model, tmp_path):
    for name, kind in KINDS.items():
        create_lesion_phantom(kind, 9000)[0].save(tmp_path / f"{name}.png")
    (tmp_path / "m.csv").write_text(
        "image,box\nbenign.png,\nmalignant.png,\nnormal.png,\nnormal.png,40 40 30 30\n"
    )
    table = classify(tmp_path / "m.csv", tmp_path / "out", model, masks=True, report=True)
    assert (
        table["answer"][1:3].tolist() == ["looks malignant", "no lesion seen"]
        and table["answer"][3] != "no lesion seen"
    )
    assert table["malignancy"].notna().all() and table["lesion"][2] < 0.5 < table["lesion"][1]
    assert not Image.open(tmp_path / "out" / table["outline"][2]).getbbox() and np.isnan(
        table["long_axis_px"][2]
    )
    assert "No lesion seen</p>" in (tmp_path / "out/report.html").read_text()


def test_recalibrate_preserves_non_breast_detector(model, third, tmp_path):
    organs = [create_lesion_phantom("striped", seed)[0] for seed in range(600, 620)]
    assert "not 0." in get_error_message(recalibrate, organs, tmp_path, model)
    moved = recalibrate([third, *organs], tmp_path, model)
    assert LesionClassifier.load(moved).training["recalibration_images"] <= 40
    assert (classify(organs, model=moved)["ood_reason"] == "not breast").all()


def test_evaluation_scores_site_without_subtypes(model, third, tmp_path):
    run_bundle(BREAST, "evaluation", dataset_dir=third, output_dir=tmp_path, model=model)
    [row] = pd.read_csv(tmp_path / "sites.csv").query("region == 'whole'").to_dict("records")
    scores = pd.read_csv(tmp_path / "scores.csv").query("region == 'whole'")
    answers = scores.groupby(scores["true_malignant"].map(str))["answer"]
    assert (row["lesions"], row["normals"]) == (32, 8)
    assert row["sensitivity"] == pytest.approx(
        answers.get_group("True").eq("looks malignant").mean(), abs=1e-4
    )
    assert row["specificity"] == pytest.approx(
        answers.get_group("False").ne("looks malignant").mean(), abs=1e-4
    )
    assert row["normals_cleared"] == pytest.approx(
        answers.get_group("nan").eq("no lesion seen").mean(), abs=1e-4
    )
    assert (
        min(row["malignancy_auc"], row["lesion_auc"]) > 0.9 and 0.6 < row["dice_low"] < row["dice_high"] < 1
    )


def test_fine_tuning_starts_from_initial_model_and_keeps_seen_hashes(model, second, third, tmp_path):
    settings = {"initial_model": model, "test_share": 0, "calibration_folds": 2, "outline_steps": 3}
    tuned = LesionClassifier.load(train_breast(third, tmp_path / "a", learning_rate=1e-9, **settings))
    first = LesionClassifier.load(model)
    assert (
        set(tuned.subtypes.names) == {"benign", "malignant"}
        and tuned.training["held_out"]["whole"]["macro_f1"] > 0.9
    )
    assert set(first.training["seen"]) < set(tuned.training["seen"]) and torch.equal(
        tuned.organs.line, first.organs.line
    )
    before, after = (one.encoder.outliners[0].coarse.weight for one in (first, tuned))
    assert 0 < (before - after).abs().max() < 0.01
    assert "--initial_model has not seen" in get_error_message(
        train_breast, second, tmp_path / "b", **settings
    )
    assert "Give --image_size 96" in get_error_message(
        train_breast, third, tmp_path / "c", image_size=64, **settings
    )

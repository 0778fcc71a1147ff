import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from monai_apps import classify, recalibrate
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.ood.scorers import SCORERS
from monai_apps.cli.main import main
from monai_apps.config.bundles import get_bundle_directory, get_pretrained_model_path, run_bundle
from tests.helpers.dicom_files import create_image_dataset
from tests.helpers.runs import (
    BREAST,
    TRAINED_BACKBONE,
    create_bundle_command,
    get_error_message,
    have_equal_weights,
    train_breast,
)
from tests.helpers.screens import embed_in_screen

CONTRACT = ["image", "subtype", "probability", "malignancy", "ood_score", "ood_p_value", "is_ood"]


def write(folder, kinds, first_seed=1000, change=lambda image: image):
    folder.mkdir()
    for seed, kind in enumerate(kinds, start=first_seed):
        change(create_lesion_phantom(kind, seed)[0]).save(folder / f"{seed}.png")
    return folder


def test_classify_predicts_known_subtypes_and_flags_unseen_one(breast_model, tmp_path):
    classify(
        write(tmp_path / "in", ["oval", "spiculated", "bright", "striped"]), tmp_path / "out", breast_model
    )
    table = pd.read_csv(tmp_path / "out/predictions.csv", dtype={"is_ood": str})
    assert list(table)[:7] == CONTRACT and table["subtype"][:3].tolist() == ["oval", "spiculated", "bright"]
    assert table["malignancy"][:3].round().tolist() == [0, 1, 0]
    assert table["is_ood"].tolist() == ["false", "false", "false", "true"]
    np.testing.assert_allclose(table.filter(like="probability_").sum(axis=1), 1, atol=1e-5)
    nearest = pd.read_csv(tmp_path / "out/neighbours.csv").merge(
        pd.read_csv(breast_model.with_name("split.csv")), on=["case", "subtype"]
    )
    assert len(nearest) == 12 and set(nearest["split"]) == {"train"} and nearest["subtype"][0] == "oval"


def test_classify_uses_roi_of_each_manifest_row(breast_dataset_dir, breast_model, tmp_path):
    image, mask = breast_dataset_dir / "images/000.png", breast_dataset_dir / "masks/000.png"
    (tmp_path / "m.csv").write_text(
        f"image,mask,box\n{image},,\n{image},{mask},\n{image},,10 10 40 30\n{image},,\n"
    )
    table = classify(tmp_path / "m.csv", tmp_path, breast_model)
    assert table["region"].tolist() == ["whole", "mask", "box", "whole"]
    assert table["ood_score"].round(4).nunique() == 3


def test_classify_returns_row_per_frame_and_isolates_bad_file(breast_model, tmp_path, capsys):
    folder = write(tmp_path / "in", ["oval"], first_seed=7)
    frames = np.stack([create_lesion_phantom("oval", seed)[0] for seed in (7, 8)])
    create_image_dataset(frames, Modality="US").save_as(folder / "loop.dcm", enforce_file_format=True)
    report = create_image_dataset(frames, Modality="SR")
    del report.Rows, report.PixelData
    report.save_as(folder / "report.dcm", enforce_file_format=True)
    (folder / "broken.png").write_bytes(b"partly copied")
    assert main(["classify", str(folder), "--model", str(breast_model), "-o", str(tmp_path / "out")]) == 1
    assert pd.read_csv(tmp_path / "out/inputs.csv")["status"].tolist() == [
        "ok",
        "failed",
        "ok",
        "ok",
        "skipped",
    ]
    assert "broken.png" in capsys.readouterr().err
    table = pd.read_csv(tmp_path / "out/predictions.csv")
    assert table["image"].tolist() == [str(folder / name) for name in ("7.png", "loop.dcm#1", "loop.dcm#2")]
    assert table["ood_score"][0] == pytest.approx(table["ood_score"][1], abs=1e-4)


def test_recalibrate_reduces_flags_for_new_scanner(breast_model, tmp_path):
    def site(name, first_seed, count):
        kinds = ["oval", "spiculated", "bright"] * count
        return write(
            tmp_path / name, kinds, first_seed, lambda image: image.filter(ImageFilter.GaussianBlur(2))
        )

    later = site("later", 2000, 8)
    assert "needs 19 calibration images, not 18" in get_error_message(
        recalibrate, site("few", 0, 6), tmp_path, breast_model
    )
    before = classify(later, tmp_path / "before", breast_model)
    after = classify(later, tmp_path / "after", recalibrate(site("first", 1000, 13), tmp_path, breast_model))
    assert before["is_ood"].mean() > 0.5 and after["is_ood"].mean() < 0.2
    pd.testing.assert_frame_equal(before[CONTRACT[:4]], after[CONTRACT[:4]])


def test_evaluation_covers_test_split_and_every_scorer(breast_dataset_dir, breast_model, tmp_path):
    result = run_bundle(
        BREAST, "evaluation", dataset_dir=breast_dataset_dir, output_dir=tmp_path, model=breast_model
    )
    held_out = pd.read_csv(breast_model.with_name("split.csv")).query("split in ('test', 'unseen')")
    assert set(pd.read_csv(tmp_path / "scores.csv")["image"]) == set(held_out["image"])
    assert {row["scorer"] for row in result["ood"]} == {"ood_score", *SCORERS}
    assert all(row["macro_f1"] > 0.8 for row in result["classification"])


def test_cross_validation_tests_each_patient_once_and_excludes_test_split(breast_dataset_dir, tmp_path):
    table = pd.read_csv(breast_dataset_dir / "manifest.csv")
    table[["image", "mask"]] = f"{breast_dataset_dir}/" + table[["image", "mask"]]
    table.assign(split=["test"] * 14 + ["train"] * 56).to_csv(tmp_path / "manifest.csv")
    settings = {"dataset_dir": tmp_path, "output_dir": "out", "folds": 2, "repeats": 1, "balanced": "false"}
    settings |= {"outline_steps": 1, "calibration_folds": 2}
    command = create_bundle_command(BREAST, "cross_validation", "train.yaml", "demo.yaml", **settings)
    subprocess.run(command, cwd=tmp_path, check=True)
    scores = pd.read_csv(tmp_path / "out/scores.csv").query("region == 'whole'")
    assert scores.groupby(["role", "image"]).size().value_counts().to_dict() == {1: 48, 2: 10}
    for fold in range(2):
        split = pd.read_csv(tmp_path / f"out/fold_{fold}/split.csv")["split"]
        assert set(split[:14]).isdisjoint({"train", "val"})
    assert LesionClassifier.load(tmp_path / "out/fold_1/model.pt").subtypes.balanced is False


def test_evaluation_scores_subtype_model_on_malignancy_directories(
    breast_dataset_dir, breast_model, tmp_path
):
    (data := tmp_path / "data").mkdir()
    for seed, (name, kind) in enumerate(
        {"benign": "oval", "malignant": "spiculated", "normal": "striped"}.items()
    ):
        write(data / name, [kind] * 4, 1000 + 10 * seed)
    trained = pd.read_csv(breast_model.with_name("split.csv")).query("split == 'train'")["image"].iloc[0]
    embed_in_screen(Image.open(trained)).save(data / "benign/seen.png")
    result = run_bundle(BREAST, "evaluation", dataset_dir=data, output_dir=tmp_path, model=breast_model)
    row = result["classification"][-1]
    assert (row["images"], row["malignancy_auc"]) == (8, 1) and "macro_f1" not in row
    assert (result["ood"][0]["unseen"], result["ood"][0]["auroc"]) == ("normal", 1)


SHORT = {"steps_per_epoch": 2, "calibration_folds": 2}


@pytest.fixture(scope="module")
def short_runs(breast_dataset_dir, tmp_path_factory):
    """The default's model, which a second run repeats, and then each variant's as it is trained."""
    first, second = (
        train_breast(breast_dataset_dir, tmp_path_factory.mktemp("short"), **SHORT) for _ in range(2)
    )
    assert have_equal_weights(first, second)
    return [first]


@pytest.mark.parametrize(
    "overlay",
    sorted((get_bundle_directory(BREAST) / "configs/variants").iterdir()),
    ids=lambda path: path.stem,
)
def test_training_variants_produce_distinct_weights(breast_dataset_dir, short_runs, tmp_path, overlay):
    settings = SHORT | (TRAINED_BACKBONE if overlay.stem == "pixmix" else {})
    variant = train_breast(breast_dataset_dir, tmp_path, [overlay], **settings)
    assert not any(have_equal_weights(variant, other) for other in short_runs)
    short_runs.append(variant)


def test_paper_config_trains_three_separate_cnns(breast_dataset_dir, tmp_path):
    small = {
        "backbone": "resnet10t",
        "image_size": 32,
        "batch_size": 4,
        "max_epochs": 1,
        "steps_per_epoch": 2,
    }
    model = train_breast(
        breast_dataset_dir, tmp_path, ["paper.yaml"], val_share=0.4, calibration_folds=0, **small
    )
    first, second, _ = (
        next(branch.parameters()) for branch in LesionClassifier.load(model).network.extractors
    )
    assert first.ndim == 4 and not torch.equal(first, second)
    assert (
        len(
            run_bundle(
                BREAST, "evaluation", dataset_dir=breast_dataset_dir, output_dir=tmp_path, model=model
            )["ood"]
        )
        == 18
    )


def test_training_accepts_class_directories_without_masks_or_malignancy(tmp_path):
    (tmp_path / "data").mkdir()
    for kind in ("oval", "bright"):
        write(tmp_path / "data" / kind, [kind] * 15)
    model = train_breast(tmp_path / "data", tmp_path / "run")
    table = classify(write(tmp_path / "new", ["bright"], 5), tmp_path, model)
    assert table["subtype"][0] == "bright" and table["malignancy"].isna().all()
    assert (
        "malignancy_auc"
        not in run_bundle(
            BREAST, "evaluation", dataset_dir=tmp_path / "data", output_dir=tmp_path, model=model
        )["classification"][0]
    )


def test_model_file_contains_no_patient_or_path(breast_model):
    content = torch.load(breast_model, weights_only=True)
    record = json.dumps([content[name] for name in ("training", "cases", "preprocessing", "architecture")])
    assert "phantom" not in record and "/" not in record


def test_pretrained_model_flags_unseen_organ_and_chart(real_data_dir, tmp_path):
    chart = Image.fromarray(np.indices((200, 300)).sum(axis=0).astype(np.uint8) // 16 * 16)
    table = classify([chart, real_data_dir / "us/fetal_head"], tmp_path)
    assert table["answer"][0] == "not a breast image"
    assert table["ood_reason"][1:].map(str).str.contains("not breast").mean() >= 0.8
    assert get_pretrained_model_path(BREAST).stat().st_size < 25e6


def test_pretrained_model_flags_only_flipped_images_as_upside_down(real_data_dir):
    images = [Image.open(path) for path in sorted(real_data_dir.glob("us/BrEaST/*/case0[27][25].png"))]
    reasons = classify([*images, *map(ImageOps.flip, images)])["ood_reason"].map(str)
    assert reasons.str.contains("upside down").tolist() == [False] * 4 + [True] * 4


def test_pretrained_model_loads_without_timm_or_download():
    code = (
        f"import sys; from {LesionClassifier.__module__} import {LesionClassifier.__name__} as C; C.load(); "
    )
    code += "sys.exit(bool({'timm', 'huggingface_hub'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_bundle_runs_succeed_on_breast_dataset(real_data_dir, tmp_path):
    settings = {"dataset_dir": real_data_dir / "us/BrEaST", "output_dir": tmp_path}
    run_bundle(BREAST, "training", views=1, **settings)
    result = run_bundle(BREAST, "evaluation", model=tmp_path / "model.pt", **settings)
    assert result["classification"][0]["malignancy_auc"] > 0.7
    assert (
        len(run_bundle(BREAST, "inference", model=tmp_path / "model.pt", **settings)) == 270
    )  # 14 further lesions

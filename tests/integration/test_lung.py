import json
import multiprocessing
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_apps import detect
from monai_apps.cli.main import main
from monai_apps.config.bundles import get_pretrained_model_path, run_bundle
from monai_apps.lung.datasets.findings import CANDIDATE_COLUMNS, POSITION_COLUMNS
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.metrics.froc import compute_hit_matrix
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.readers.formats import read_volume, write_nifti
from monai_apps.runtime.devices import DeviceContext
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.runs import LUNG, create_bundle_command, get_error_message, have_equal_weights, train_lung

LIDC_NODULE = np.array([[56.2, 86.3, -115.9, 23.35]])


def test_trained_model_finds_and_measures_nodules_in_dicom(lung_model, tmp_path):
    volume, truth = create_chest_phantom(99)
    nodules = detect(
        save_series(create_ct_slices(volume, "1.2.3"), tmp_path / "scan"),
        tmp_path / "out",
        lung_model,
        masks=True,
    )
    hits = compute_hit_matrix(nodules[POSITION_COLUMNS].to_numpy(), truth)
    assert hits.any(axis=0).all() and set(nodules["seriesuid"]) == {"1.2.3"}
    np.testing.assert_allclose(nodules["diameter_mm"][hits.argmax(axis=0)], truth[:, 3], atol=2.5)
    assert list(pd.read_csv(tmp_path / "out/candidates.csv")) == CANDIDATE_COLUMNS
    mask = read_volume(tmp_path / "out/masks/1.2.3_nodules.nii.gz")
    np.testing.assert_allclose(mask.affine, volume.affine, atol=1e-4)
    assert (
        mask.array[tuple(mask.to_index(truth[:, :3]).round().astype(int).T)].tolist()
        == (hits.argmax(axis=0) + 1).tolist()
    )


def test_evaluation_scores_only_the_test_fold(lung_dataset_dir, lung_model, tmp_path):
    settings = {"dataset_dir": lung_dataset_dir, "output_dir": tmp_path, "model": lung_model}
    result = run_bundle(LUNG, "evaluation", **settings)
    assert (result["scans"], result["nodules"]) == (1, 2) and result["cpm"] > 0.5
    assert "has seen 1 of these" in get_error_message(
        run_bundle, LUNG, "evaluation", **settings, test_folds=2
    )


def test_training_logs_curves_and_stores_no_scan_names(lung_model):
    curves = EventAccumulator(str(lung_model.parent / "tensorboard")).Reload()
    assert {"loss", "curriculum/foreground_share", "curriculum/hard_cells", "validation/cpm_scans"} <= set(
        curves.Tags()["scalars"]
    )
    assert len(curves.Scalars("loss")) == 4
    record = json.dumps(torch.load(lung_model, weights_only=True)["training"])
    assert "phantom" not in record and "/" not in record


def test_detect_command_reports_failed_input_and_continues(lung_dataset_dir, lung_model, tmp_path, capsys):
    for name in ("a", "b"):
        (tmp_path / "in" / name).mkdir(parents=True)
        shutil.copy(lung_dataset_dir / "images/phantom_00.nii.gz", tmp_path / "in" / name / "ct.nii.gz")
    (tmp_path / "in/broken.nii.gz").write_bytes(b"partly copied")
    assert (
        main(["detect", str(tmp_path / "in"), "--model", str(lung_model), "-o", str(tmp_path / "out")]) == 1
    )
    [line] = capsys.readouterr().err.splitlines()
    assert "1 of 3 inputs failed" in line and "broken.nii.gz" in line
    assert pd.read_csv(tmp_path / "out/inputs.csv")["status"].tolist() == ["failed", "ok", "ok"]
    assert pd.read_csv(tmp_path / "out/nodules.csv")["seriesuid"].nunique() == 2


def test_detect_writes_nothing_for_scan_that_is_not_hu(lung_model, tmp_path):
    volume, _ = create_chest_phantom(0)
    write_nifti(tmp_path / "raw.nii", volume.with_array(volume.array + 1024))
    assert "not a chest CT in HU" in get_error_message(
        detect, tmp_path / "raw.nii", tmp_path / "out", lung_model
    )
    assert not (tmp_path / "out").exists()


def test_paper_recipe_trains_loadable_model(lung_dataset_dir, tmp_path):
    small = {"network_def#widths": [2, 2, 2, 2], "batch_size": 2, "mined_scans": 1}
    detector = NoduleDetector.load(train_lung(lung_dataset_dir, tmp_path, ["paper.yaml"], **small))
    assert (type(detector.network).__name__, detector.score) == ("PaperUNet", "mean")


def test_fine_tuning_starts_from_the_given_weights(lung_dataset_dir, lung_model, tmp_path):
    tuned = NoduleDetector.load(
        train_lung(lung_dataset_dir, tmp_path, initial_model=lung_model, learning_rate=1e-9)
    )
    pairs = zip(tuned.network.parameters(), NoduleDetector.load(lung_model).network.parameters(), strict=True)
    assert all(torch.allclose(one, other, atol=1e-6) for one, other in pairs)


def test_training_is_deterministic_with_workers_and_bfloat16(lung_dataset_dir, tmp_path):
    settings = {"max_epochs": 2, "precision": "bfloat16", "batch_size": 2}
    assert have_equal_weights(
        *(
            train_lung(lung_dataset_dir, tmp_path / str(count), num_workers=count, **settings)
            for count in (0, 1)
        )
    )
    assert not multiprocessing.active_children()


def test_training_rejects_checkpoint_of_other_hyperparameters(lung_dataset_dir, lung_model, tmp_path):
    before = train_lung(lung_dataset_dir, tmp_path).read_bytes()
    assert "seed=0, not 1" in get_error_message(train_lung, lung_dataset_dir, tmp_path, seed=1)
    changes = {
        "loss#_target_": "torch.nn.BCEWithLogitsLoss",
        "optimizer#betas": [0.5, 0.9],
        "network_def#widths": [8, 16, 16],
        "lr_scheduler#cycles": 1,
        "train#batch_transform#transforms#3#prob": 0.1,
    }
    for name, value in changes.items():
        change = {"loss": {"_target_": value}} if name.startswith("loss") else {name: value}
        assert f"contains a training with {name}" in get_error_message(
            train_lung, lung_dataset_dir, tmp_path, **change
        )
    assert "other initial weights" in get_error_message(
        train_lung, lung_dataset_dir, tmp_path, initial_model=lung_model
    )
    assert (tmp_path / "model.pt").read_bytes() == before


def test_training_stops_on_non_finite_loss(lung_dataset_dir, tmp_path):
    assert "loss is not finite" in get_error_message(
        train_lung, lung_dataset_dir, tmp_path, learning_rate=1e30, steps_per_epoch=9
    )


def test_bundle_command_reports_error_in_one_line(tmp_path):
    command = create_bundle_command(LUNG, "training", "train.yaml", dataset_dir="absent", output_dir="out")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr
    assert result.stderr.splitlines()[-1] == "error: absent: no such directory. Check --dataset_dir."


def test_pretrained_model_finds_lidc_nodule(lidc_series, tmp_path):
    nodules = detect(lidc_series, tmp_path)
    hits = compute_hit_matrix(nodules[POSITION_COLUMNS].to_numpy(), LIDC_NODULE)[:, 0]
    assert hits.any() and (~hits).sum() <= 4
    assert get_pretrained_model_path(LUNG).stat().st_size < 10e6


def test_bfloat16_agrees_with_float32_on_real_data(real_data_dir):
    cube = read_volume(next((real_data_dir / "ct/nodule_cubes").glob("01469037*")))
    hu = cube.array[:, ::2, ::2].astype(np.int16)
    exact, fast = (
        NoduleDetector.load(device_context=DeviceContext("cpu", name)).predict_logits(hu)
        for name in ("float32", "bfloat16")
    )
    assert exact.max() > 0 and fast.max() == pytest.approx(exact.max(), rel=0.05)


@pytest.mark.slow
def test_run_ids_work_on_luna16(real_data_dir, tmp_path):
    luna, model = real_data_dir / "ct/luna16", tmp_path / "model.pt"
    run_bundle(
        LUNG,
        "training",
        dataset_dir=luna,
        output_dir=tmp_path,
        test_folds=1,
        val_folds=6,
        max_epochs=1,
        steps_per_epoch=2,
        mined_scans=1,
    )
    assert run_bundle(LUNG, "evaluation", dataset_dir=luna, output_dir=tmp_path, model=model)["scans"] == 1
    nodules = run_bundle(LUNG, "inference", dataset_dir=luna / "subset1", output_dir=tmp_path)
    assert compute_hit_matrix(nodules[POSITION_COLUMNS].to_numpy(), LIDC_NODULE).any()


def test_cross_validation_tests_every_scan_once_and_resumes(lung_dataset_dir, tmp_path):
    data = shutil.copytree(lung_dataset_dir, tmp_path / "data")
    for index, path in enumerate(sorted((data / "images").iterdir())):
        # The last subset holds no nodule.
        (subset := data / f"subset{3 if index == 7 else index % 3}").mkdir(exist_ok=True)
        path.rename(subset / path.name)
    settings = {
        "dataset_dir": data,
        "output_dir": tmp_path,
        "ensemble": 2,
        "max_epochs": 1,
        "steps_per_epoch": 2,
    }

    def run():
        result = run_bundle(LUNG, "cross_validation", ["demo.yaml"], mined_scans=0, **settings)
        return result, [path.stat().st_mtime_ns for path in sorted(tmp_path.glob("fold_*/**/*.csv"))]

    result, written = run()
    assert (result["scans"], result["nodules"]) == (8, 12) and run() == (result, written)
    assert not have_equal_weights(*tmp_path.glob("fold_0/model_*/model.pt"))
    folds = [
        NoduleDetector.load(tmp_path / f"fold_{fold}/model_0/model.pt").training["val_folds"]
        for fold in range(4)
    ]
    assert folds == [[1], [2], [0], [0]]
    assert list(pd.read_csv(tmp_path / "table1.csv")) == [
        "method",
        "0.125",
        "0.25",
        "0.5",
        "1",
        "2",
        "4",
        "8",
        "average",
    ]


@pytest.mark.parametrize("name", ["uniform", "fixed_ratio", "curriculum_only", "mining_only", "spheres"])
def test_variant_trains_and_mines_as_configured(lung_dataset_dir, tmp_path, name):
    train_lung(lung_dataset_dir, tmp_path, [f"variants/{name}.yaml"], hard_threshold=1e-4)
    hard = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["sampler"]["hard"]
    assert bool(hard) == (name in ("mining_only", "spheres"))


def test_cross_validation_never_scores_what_the_initial_model_has_seen(
    lung_dataset_dir, lung_model, tmp_path
):
    settings = {"max_epochs": 1, "steps_per_epoch": 1, "initial_model": lung_model, "mined_scans": 0}
    result = run_bundle(
        LUNG, "cross_validation", ["demo.yaml"], dataset_dir=lung_dataset_dir, output_dir=tmp_path, **settings
    )
    assert result["scans"] == 1 and pd.read_csv(tmp_path / "table1.csv")["method"][0] == "Curriculum alone"


def test_cross_fitting_measures_rate_on_held_out_annotated_scans(lung_dataset_dir, tmp_path):
    for seed in (20, 21):
        write_nifti(tmp_path / f"partly/{seed}.nii", create_chest_phantom(seed)[0])
    settings = {"members": 2, "test_folds": [], "max_epochs": 2, "partly_marked_dir": tmp_path / "partly"}
    run_bundle(
        LUNG,
        "cross_fitting",
        ["demo.yaml"],
        dataset_dir=lung_dataset_dir,
        output_dir=tmp_path,
        mass_share=0.1,
        steps_per_epoch=10,
        **settings,
    )
    joined, *members = (
        NoduleDetector.load(tmp_path / name / "model.pt") for name in ("", "member_0", "member_1")
    )
    first, second = (set(member.training["learnt"]) for member in members)
    assert first.isdisjoint(second) and len(first | second) == 10 and not members[0].rates
    assert joined.rate_scan_count == 8 and joined.rates[1][2] <= 1
    torch.testing.assert_close(
        joined.ensemble_members[0].state_dict(), members[1].network.state_dict(), rtol=1e-3, atol=1e-4
    )
    detect(tmp_path / "partly/20.nii", tmp_path / "out", tmp_path / "model.pt", report=True)
    assert "8 unseen scans had" in (tmp_path / "out/report.html").read_text()


def test_fine_tuning_measures_no_rate_on_initial_training_scans(lung_dataset_dir, lung_model, tmp_path):
    tuned = NoduleDetector.load(
        train_lung(lung_dataset_dir, tmp_path, initial_model=lung_model, val_folds=[1, 2, 3, 4])
    )
    assert (tuned.training["validation_scans"], tuned.rate_scan_count) == (
        4,
        1,
    ) and "unknown" in tuned.describe_rate()

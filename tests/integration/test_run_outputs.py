"""Commands and bundle runs must leave the user's files and each other's outputs intact."""

import shutil
import stat
from pathlib import Path

import pytest

from monai_apps import classify, demo, detect
from monai_apps.config.bundles import run_bundle
from monai_apps.errors import OutputError
from tests.formats import checkpoint_datasets
from tests.helpers.runs import BREAST, LUNG, get_error_message, train_lung

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(
    ("bundle", "run_id", "name"),
    [
        (LUNG, "training", "validation.csv"),
        (LUNG, "training", "checkpoint.pt"),
        (LUNG, "cross_fitting", "model.pt"),
        (LUNG, "cross_fitting", "member_2/validation.csv"),
        (LUNG, "cross_validation", "table1.csv"),
        (LUNG, "cross_validation", "fold_3/model_0/validation.csv"),
        (LUNG, "evaluation", "candidates.csv"),
        (BREAST, "training", "split.csv"),
        (BREAST, "cross_validation", "fold_4/split.csv"),
        (BREAST, "evaluation", "scores.csv"),
    ],
)
def test_bundle_run_rejects_user_file_before_reading_data(tmp_path, bundle, run_id, name):
    user_file = tmp_path / "output" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user")
    settings = {"dataset_dir": tmp_path / "absent", "output_dir": tmp_path / "output"}
    assert get_error_message(run_bundle, bundle, run_id, **settings).startswith(str(user_file))
    assert user_file.read_text() == "user"


def test_training_resumes_directory_of_release_0_3_0_and_keeps_its_files(tmp_path):
    output_directory, cache_directory = tmp_path / "output", tmp_path / "cache"
    checkpoint_datasets.write_lung_dataset(tmp_path / "dataset")
    output_directory.mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "lung_checkpoint_3.pt", output_directory / "checkpoint.pt")
    earlier_files = {"model.pt": "earlier weights", "validation.csv": "earlier table"}
    for name, text in (earlier_files | {".monai-apps.json": "[]"}).items():
        (output_directory / name).write_text(text)

    for max_epochs in (2, 3):
        settings = checkpoint_datasets.LUNG_SETTINGS | {"max_epochs": max_epochs}
        train_lung(tmp_path / "dataset", output_directory, cache_dir=cache_directory, **settings)

    [backup_directory] = output_directory.glob("previous/*")
    assert {path.name: path.read_text() for path in backup_directory.iterdir()} == earlier_files
    assert stat.S_IMODE((cache_directory / "lung").stat().st_mode) == 0o700


def test_classify_keeps_outputs_of_detect(lung_dataset_dir, breast_dataset_dir, tmp_path):
    detect(
        lung_dataset_dir / "images/phantom_00.nii.gz",
        tmp_path,
        FIXTURE_DIRECTORY / "lung_3.pt",
        masks=True,
        report=True,
    )
    detect_outputs = {path: path.read_bytes() for path in tmp_path.rglob("[!.]*") if path.is_file()}
    classify(
        breast_dataset_dir / "images/000.png",
        tmp_path,
        FIXTURE_DIRECTORY / "breast_3.pt",
        masks=True,
        report=True,
    )
    assert {path: path.read_bytes() for path in detect_outputs} == detect_outputs
    assert {path.name for path in (tmp_path / "classify").iterdir()} == {"inputs.csv", "report.html"}


@pytest.mark.parametrize("output_name", ["results", "."])
def test_classify_ignores_own_outputs_inside_input_directory(breast_dataset_dir, tmp_path, output_name):
    for name in ("a.png", "previous/b.png", "masks/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(breast_dataset_dir / "images/000.png", tmp_path / name)
    for _ in range(3):  # the third run also finds masks in previous/
        table = classify(tmp_path, tmp_path / output_name, FIXTURE_DIRECTORY / "breast_3.pt", masks=True)
        assert sorted(Path(image).name for image in table["image"]) == ["a.png", "b.png", "c.png"]


def test_demo_rejects_user_directory_with_name_of_its_dataset(tmp_path):
    (tmp_path / "lung/data").mkdir(parents=True)
    (tmp_path / "lung/data/annotations.csv").write_text("user")
    with pytest.raises(OutputError):
        demo(tmp_path)
    assert (tmp_path / "lung/data/annotations.csv").read_text() == "user"


def test_lung_cross_validation_rejects_unrecorded_fold_candidates(lung_dataset_dir, tmp_path):
    (user_file := tmp_path / "fold_1/candidates_of_1.csv").parent.mkdir()
    user_file.write_text("user")
    settings = {"dataset_dir": lung_dataset_dir, "output_dir": tmp_path, "mined_scans": 0}
    settings |= {"max_epochs": 1, "steps_per_epoch": 1}
    arguments = run_bundle, LUNG, "cross_validation", ["demo.yaml"]
    assert user_file.name in get_error_message(*arguments, error_type=OutputError, **settings)
    assert user_file.read_text() == "user" and not list(tmp_path.rglob("model.pt"))

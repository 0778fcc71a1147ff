"""Cross-fitted ensembles with a search network, and fine-tuning them."""

from dataclasses import replace

import pytest
import torch

from monai_apps import detect
from monai_apps.config.bundles import run_bundle
from monai_apps.lung.model.detector import NoduleDetector
from tests.helpers.runs import LUNG, get_error_message, train_lung

SEARCH_WIDTHS = [4, 8, 8]


@pytest.fixture(scope="module")
def ensemble_path(lung_dataset_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble")
    settings = {"members": 2, "search_widths": SEARCH_WIDTHS, "max_epochs": 1, "steps_per_epoch": 2}
    run_bundle(
        LUNG,
        "cross_fitting",
        ["demo.yaml"],
        dataset_dir=lung_dataset_dir,
        output_dir=directory,
        test_folds=[],
        **settings,
    )
    return directory / "model.pt"


def test_cross_fitting_trains_search_network_on_all_patients(lung_dataset_dir, ensemble_path):
    ensemble, search = (
        NoduleDetector.load(ensemble_path.parent / name / "model.pt") for name in ("", "member_2")
    )
    assert [network.widths for network in (ensemble.network, *ensemble.ensemble_members)] == [
        SEARCH_WIDTHS
    ] + [[8, 16, 32]] * 2
    torch.testing.assert_close(ensemble.network.state_dict(), search.network.state_dict())
    assert len(search.training["learnt"]) == ensemble.rate_scan_count == 8
    assert "probability" in detect(lung_dataset_dir / "images/phantom_00.nii.gz", model=ensemble_path)


def test_training_rejects_member_index_beyond_ensemble(lung_dataset_dir, tmp_path):
    assert "--member is 3" in get_error_message(train_lung, lung_dataset_dir, tmp_path, member=3)


def test_fine_tuning_on_few_scans_keeps_ensemble_and_calibration(lung_dataset_dir, ensemble_path, tmp_path):
    initial = replace(NoduleDetector.load(ensemble_path), diameter_offset_mm=1.35)
    initial.save(tmp_path / "initial.pt")
    settings = {"initial_model": tmp_path / "initial.pt", "network_def#widths": SEARCH_WIDTHS}
    tuned = NoduleDetector.load(train_lung(lung_dataset_dir, tmp_path / "tuned", **settings))
    assert (tuned.diameter_offset_mm, tuned.thresholds) == (1.35, initial.thresholds)
    assert len(tuned.ensemble_members) == 2 and not tuned.rates
    torch.testing.assert_close(
        tuned.ensemble_members[1].state_dict(), initial.ensemble_members[1].state_dict()
    )


def test_fine_tuning_refits_thresholds_on_five_unseen_scans(lung_dataset_dir, lung_model, tmp_path):
    initial = NoduleDetector.load(lung_model)
    record = initial.training | {"seen": [], "learnt": []}
    replace(initial, thresholds=dict.fromkeys(initial.thresholds, 0.999), training=record).save(
        tmp_path / "a.pt"
    )
    settings = {"initial_model": tmp_path / "a.pt", "test_folds": [], "val_folds": [0, 1, 2, 3, 4]}
    tuned = NoduleDetector.load(train_lung(lung_dataset_dir, tmp_path / "tuned", **settings))
    assert tuned.rate_scan_count == 5 and tuned.rates and tuned.get_threshold() < 0.999

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils.data import DataLoader

from monai_apps.config.bundles import run_bundle
from monai_apps.lung.datasets.labels import IGNORED, NODULE
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_nifti
from monai_apps.lung.training.cased import find_false_positives
from monai_apps.lung.training.dataset import CurriculumPatchDataset
from monai_apps.lung.training.insertion import Insertion, InsertNodulesd
from monai_apps.lung.training.loss import NoduleLoss
from tests.helpers.runs import LUNG, train_lung

ALWAYS_NODULES = {"nodule_share_floor": 1, "nodule_centres": False, "batch_size": 12, "mass_share": 0}
NO_CAVITIES = {"train#batch_transform#transforms#6#cavity_prob": 0}


def build_component(lung_dataset_dir, name, overrides=(), **settings):
    settings = {"dataset_dir": lung_dataset_dir, "training": [f"@{name}"], **ALWAYS_NODULES, **settings}
    return run_bundle(
        LUNG, "training", overrides, output_dir=lung_dataset_dir.with_name("unused"), **settings
    )


def get_insertion_settings(**probs):
    probs = dict.fromkeys(["faint", "fade", "enlarge", "neighbors"], 0) | probs
    return {f"train#batch_transform#transforms#1#{name}_prob": prob for name, prob in probs.items()}


def compute_contrasts(batch):
    return [
        image[label == NODULE].median() - image.quantile(0.1)
        for image, label in zip(batch["image"], batch["label"], strict=True)
        if (label == NODULE).any()
    ]


@pytest.fixture(scope="module")
def data(lung_dataset_dir):
    return build_component(lung_dataset_dir, "data")


def insert_into_patch(data, hu, *insertions):
    transform = InsertNodulesd(data, torch.device("cpu")).set_random_state(0)
    batch = {"image": hu[None], "label": torch.zeros_like(hu)[None], "offset": np.zeros((1, 3), int)}
    result = transform(batch | {"insertions": insertions})
    return result["image"][0], result["label"][0] == NODULE


@pytest.mark.parametrize("implant_share", [0, 1])
def test_dataset_labels_stay_aligned_with_nodules(lung_dataset_dir, implant_share):
    settings = {"implant_share": implant_share, **get_insertion_settings(), **NO_CAVITIES}
    contrasts = compute_contrasts(build_component(lung_dataset_dir, "train#dataset", **settings)[0])
    assert len(contrasts) >= 11 and min(contrasts) > 300


def test_dataset_fades_inserted_nodules_to_ground_glass(lung_dataset_dir):
    settings = {"implant_share": 1, "augment": False, **get_insertion_settings(fade=1)}
    contrasts = compute_contrasts(build_component(lung_dataset_dir, "train#dataset", **settings)[0])
    assert len(contrasts) == 12 and min(contrasts) > 60 and np.quantile(contrasts, 0.8) < 450


def test_dataset_inserts_neighboring_nodules(lung_dataset_dir):
    settings = {"implant_share": 1, "augment": False, **get_insertion_settings(neighbors=1)}
    labels = build_component(lung_dataset_dir, "train#dataset", **settings)[0]["label"][:, 0]
    assert np.mean([ndimage.label(label == NODULE)[1] for label in labels]) > 2.5


def test_paper_recipe_has_nodule_in_every_8_voxel_output(lung_dataset_dir):
    batch = build_component(lung_dataset_dir, "train#dataset", ["paper.yaml"])[0]
    is_nodule = batch["label"] == NODULE
    assert is_nodule.shape == (12, 1, 8, 8, 8) and is_nodule.flatten(1).any(1).all()
    assert batch["image"][..., 30:38, 30:38, 30:38][is_nodule].median() > -425  # nearer tissue than lung


def test_paper_recipe_neither_crops_nor_clamps_nor_flips_mined_scans(lung_dataset_dir):
    trainer = build_component(lung_dataset_dir, "train#trainer", ["paper.yaml"])
    miner = trainer.handlers[1]
    scan = miner.crop.images[0]
    assert scan["image"].shape == (1, 77, 80, 112) and scan["searched"].all() and not miner.flip
    assert trainer.network.scale_intensity(torch.tensor(1100.0)) == 2


def test_dataset_batch_depends_only_on_step(lung_dataset_dir):
    dataset = build_component(lung_dataset_dir, "train#dataset")
    fifth, sixth = dataset[5]["image"], dataset[6]["image"]
    assert torch.equal(fifth, dataset[5]["image"]) and not torch.equal(fifth, sixth)


@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned elsewhere")
def test_trainer_forks_workers_without_pickling_dataset(lung_dataset_dir, tmp_path, monkeypatch):
    pickled = []
    monkeypatch.setattr(
        CurriculumPatchDataset, "__getstate__", lambda self: pickled.append(self) or vars(self)
    )
    assert train_lung(lung_dataset_dir, tmp_path, num_workers=1).is_file() and not pickled


def test_dataset_keeps_its_rank_in_spawned_worker(lung_dataset_dir, monkeypatch):
    rank_0 = build_component(lung_dataset_dir, "train#dataset", batch_size=2)
    with monkeypatch.context() as patch:
        patch.setattr("monai_apps.lung.training.dataset.idist", SimpleNamespace(get_rank=lambda: 1))
        rank_1 = build_component(lung_dataset_dir, "train#dataset", batch_size=2)
    [batch] = DataLoader(rank_1, None, sampler=[0], num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(batch["image"], rank_1[0]["image"])
    assert not torch.equal(batch["image"], rank_0[0]["image"])


def test_training_data_never_mines_partially_annotated_scan(lung_dataset_dir, tmp_path):
    write_nifti(tmp_path / "unannotated.nii", create_chest_phantom(20)[0])
    settings = {"partly_marked_dir": tmp_path, "mass_share": 0.1, "test_folds": 1, "val_folds": 2}
    data = build_component(lung_dataset_dir, "data", **settings)
    assert [scan.case.is_partly_marked for scan in data.scans] == [False] * 6 + [True]
    assert list(data.mined_scans) == list(range(6)) and len(data.low_resolution_scans) == 6


def test_training_mines_hard_negatives_in_cubes(lung_dataset_dir, tmp_path):
    volume, [nodule] = create_chest_phantom(30, nodules=1)
    write_nifti(tmp_path / "cubes/cube.nii", volume.crop_around(nodule[:3], 25))
    (tmp_path / "cubes/index.csv").write_text(
        f"file,seriesuid,coordX,coordY,coordZ,diameter_mm\ncube.nii,cube,{','.join(map(str, nodule))}\n"
    )
    settings = {
        "cubes_dir": tmp_path / "cubes",
        "hard_threshold": 1e-4,
        "max_epochs": 1,
        "steps_per_epoch": 1,
    }
    trainer = build_component(lung_dataset_dir, "train#trainer", ["demo.yaml"], **settings)
    trainer.state.epoch, crop = 1, trainer.handlers[1].crop
    for miner in trainer.handlers[1:4]:
        miner(trainer)
    crop.sampler.foreground_share = lambda _: 0
    cells = crop.sampler.draw_batch(0, np.random.default_rng(0), 10**4)
    assert crop.images.mined_cubes[0] in cells.images[cells.is_hard]


def test_insert_nodules_makes_solid_mass_of_requested_diameter(data):
    nodule = data.source_nodules[0]
    mass = Insertion(0, 0, 18 / nodule.diameter_voxels, contrast=1 / nodule.density, is_mass=True)
    hu, mask = insert_into_patch(data, torch.full((32, 32, 32), -900.0), mass)
    assert np.cbrt(6 / np.pi * mask.sum().item()) == pytest.approx(18, abs=3)
    assert hu[mask].median() > -100


def test_insert_nodules_displaces_air_and_keeps_tissue(data):
    background = torch.full((32, 32, 32), -900.0)
    background[:, :, 18:] = 60
    hu, mask = insert_into_patch(data, background, Insertion(0, 0))
    assert hu[mask].median() > -425
    assert (hu[:, :, 18:] == 60).all() and not mask[:, :, 19:].any() and (hu[:2, :, :18] == -900).all()


def test_insert_nodules_drops_neighbor_outside_lung(data):
    background = torch.full((32, 32, 32), -900.0)
    background[:, :, 16:] = 60
    hu, mask = insert_into_patch(data, background, Insertion(0, 0, displacement=(0, 0, 1), is_neighbor=True))
    assert torch.equal(hu, background) and not mask.any()


def test_loss_defaults_to_cross_entropy_without_ignored_voxels():
    logits, label = torch.tensor([0.0, math.log(3), 50]), torch.tensor([0.0, NODULE, IGNORED])
    loss = NoduleLoss()(logits.view(1, 1, 1, 1, 3), label.view(1, 1, 1, 1, 3))
    assert loss.item() == pytest.approx((math.log(2) + math.log(4 / 3)) / 2)


def test_loss_peak_term_uses_highest_nodule_and_distant_background_logits():
    logits, label = torch.full((1, 1, 16, 16, 16), -9.0), torch.zeros(1, 1, 16, 16, 16)
    label[..., 0, 0, :2], label[..., 15, 0, 0] = NODULE, IGNORED
    logits[..., 0, 0, 0], logits[..., 1, 1, 1], logits[..., 15, 15, 15], logits[..., 15, 0, 0] = (
        0,
        8,
        math.log(3),
        9,
    )
    term = NoduleLoss(peak_weight=1)(logits, label) - NoduleLoss()(logits, label)
    assert term.item() == pytest.approx(math.log(2) + math.log(4))


def test_false_positives_skips_labeled_voxels_and_sorts_by_logit():
    logits, label = np.full((30, 1, 1), -9.0), np.zeros((30, 1, 1))
    label[0], label[10] = NODULE, IGNORED
    logits[[0, 1, 10, 20, 25], 0, 0] = 9, 9, 9, 1, 2
    assert find_false_positives(logits, label, 0.5)[:, 0].tolist() == [25, 20]

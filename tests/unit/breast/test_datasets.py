import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from monai_apps import Refusal
from monai_apps.breast.datasets.loading import load_dataset
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.datasets.public import read_bus_bra
from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_ONLY
from monai_apps.breast.datasets.splits import DatasetSplitter
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.training.data import TrainingData
from monai_apps.breast.training.host_augmentation import augment_image

ROLES = {"id": KNOWN, "ood_rare": "rare", "ood_cyst": "cyst", "ood_normal": "normal"}


@pytest.fixture
def edited(breast_dataset_dir, tmp_path):
    """Loads the phantoms after changing cells of their manifest."""

    def load(changes, **columns):
        table = pd.read_csv(breast_dataset_dir / "manifest.csv", dtype=str).assign(**columns)
        for (row, column), value in changes.items():
            table.loc[row, column] = value
        table.to_csv(shutil.copytree(breast_dataset_dir, tmp_path / "copy") / "manifest.csv", index=False)
        return load_dataset(tmp_path / "copy")

    return load


def test_splitter_defaults_to_7_1_2_by_patient_without_unseen_images(edited):
    dataset = edited({}, patient=[f"p{row % 35}" for row in range(70)])
    split = DatasetSplitter(0.1, 0.2, 5, None, seed=0)(dataset)
    patients = [
        {dataset.records[row].patient for row in rows} for rows in (split.train, split.val, split.test)
    ]
    assert [len(part) for part in patients] == [21, 3, 6] and len(set.union(*patients)) == 30
    assert not any(dataset.records[row].is_unseen for row in (*split.train, *split.val, *split.test))


def test_splitter_tests_each_patient_once_per_repeat_and_groups_duplicates(edited):
    dataset = edited({(2, "image"): "images\\000.png"})
    tests = [set(DatasetSplitter(0, 0, 5, fold, seed=0)(dataset).test) for fold in range(10)]
    assert sum(map(len, tests[:5])) == len(set.union(*tests[:5])) == 60
    assert tests[0] != tests[5] and all((0 in rows) == (2 in rows) for rows in tests)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {(2, "split"): "test", (2, "patient"): "Phantom 0"},
            "row 2 and .*row 4: the same patient is in train and in test",
        ),
        ({(2, "split"): "test", (2, "image"): "images/000.png"}, "the same image"),
        ({(1, "image"): "absent.png"}, "row 3: .*absent.png: no such file"),
        ({(1, "image"): "masks/001.png"}, "row 3: .*a mask"),
        ({(1, "malignancy"): "unsure"}, "row 3: malignancy is 'unsure'"),
        ({(2, "malignancy"): "malignant"}, "oval is benign in one and malignant in the other"),
        ({(1, "box"): "1 2 3"}, "row 3: box is"),
        ({(1, "box"): "100 100 90 90", (1, "mask"): ""}, "box does not fit"),
    ],
)
def test_load_dataset_reports_invalid_row_number(edited, changes, cause):
    with pytest.raises(Refusal, match=cause):
        edited(changes, split="train")


@pytest.mark.parametrize("spelling", [" OVAL", "oval.", "\N{FULLWIDTH LATIN SMALL LETTER O}val"])
def test_load_dataset_accepts_missing_subtypes_and_alternative_spellings(edited, spelling):
    records = edited({(1, "subtype"): "", (2, "subtype"): spelling, (2, "malignancy"): ""}).records
    assert (records[1].role, records[1].malignant) == (MALIGNANCY_ONLY, True)
    assert (records[2].subtype, records[2].malignant) == ("oval", False)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (
            ["benign/oval/p1", "malignant", "normal"],
            [("oval", False, KNOWN), ("", True, MALIGNANCY_ONLY), ("normal", None, "normal")],
        ),
        (["benign", "malignant"], [("benign", False, KNOWN), ("malignant", True, KNOWN)]),
        (["train/a", "train/b"], [("a", None, KNOWN), ("b", None, KNOWN)]),
    ],
)
def test_load_dataset_reads_class_directories(tmp_path, folders, expected):
    for seed, folder in enumerate(folders):
        (tmp_path / folder).mkdir(parents=True)
        for image, name in zip(create_lesion_phantom("oval", seed), ("x.png", "x_mask.png"), strict=True):
            image.save(tmp_path / folder / name)
    records = load_dataset(tmp_path).records
    assert [(record.subtype, record.malignant, record.role) for record in records] == expected
    assert all(record.mask.name == "x_mask.png" for record in records)


def test_load_dataset_omits_no_lesion_or_unreadable_file(tmp_path):
    (tmp_path / "benign").mkdir()
    image, mask = create_lesion_phantom("oval", 0)
    for name, content in {"x": image, "x_mask": mask, "x_mask_1": mask.rotate(90)}.items():
        content.save(tmp_path / f"benign/{name}.png")
    dataset = load_dataset(tmp_path)
    assert [record.mask.stem for record in dataset.records] == ["x_mask", "x_mask_1"]
    assert dataset.groups.tolist() == [0, 0]
    (tmp_path / "benign/y.png").symlink_to("gone.png")
    with pytest.raises(Refusal, match=r"y\.png: .*link"):
        load_dataset(tmp_path)


def test_data_hash_covers_masks_and_patients_but_not_paths(breast_dataset_dir, tmp_path):
    def digests(name, **changes):
        table = pd.read_csv(breast_dataset_dir / "manifest.csv").assign(split="train")
        for column, value in changes.items():
            table.loc[0, column] = value
        table.to_csv(shutil.copytree(breast_dataset_dir, tmp_path / name) / "manifest.csv")
        data = TrainingData(load_dataset(tmp_path / name), DatasetSplitter(0.1, 0.2, 5, None, 0))
        return data.digest, data.full_digest

    runs = [digests("a"), digests("b"), digests("c", mask="masks/002.png"), digests("d", patient="phantom 2")]
    old, full = zip(*runs, strict=True)
    assert len(set(old)) == 1 and full[0] == full[1] and len(set(full)) == 3


@pytest.mark.parametrize("with_mask", [True, False])
def test_augment_image_transforms_roi_with_lesion(with_mask):
    mask = create_lesion_phantom("oval", 0)[1].convert("L")
    preprocessed = PreprocessedImage(
        Image.eval(mask, lambda level: 10 + level // 2), mask if with_mask else None, mask.getbbox()
    )
    for seed in range(30):
        view = augment_image(preprocessed, "strong", np.random.default_rng(seed))
        assert np.median(view.image.crop(view.box)) > 1.2 * np.median(view.image)


def test_read_breast_matches_protocol_table(real_data_dir):
    protocol = pd.read_csv(real_data_dir / "us/BrEaST/protocol.csv")
    records = load_dataset(real_data_dir / "us/BrEaST").records
    assert [record.role for record in records] == [
        ROLES.get(role, MALIGNANCY_ONLY) for role in protocol["role"]
    ]
    assert [record.subtype for record in records if record.role == KNOWN] == protocol.query("role == 'id'")[
        "label"
    ].tolist()


def test_read_bus_bra_matches_protocol_table(real_data_dir, tmp_path):
    roles = pd.read_csv(real_data_dir / "us/BUS-BRA/protocol.csv", index_col="label")["role"]
    histology = pd.read_csv(real_data_dir / "us/BUS-BRA/bus_data.csv")["Histology"]
    (tmp_path / "Images").mkdir()
    records = read_bus_bra(shutil.copy(real_data_dir / "us/BUS-BRA/bus_data.csv", tmp_path / "bus_data.csv"))
    assert [record.role for record in records] == [
        ROLES.get(role, MALIGNANCY_ONLY) for role in roles[histology]
    ]
    assert len({record.patient for record in records}) == 1064 and records[0].box == (91, 24, 194, 103)
    excerpt = read_bus_bra(real_data_dir / "us/BUS-BRA/bus_data.csv")
    assert len(excerpt) == 36 and all(record.mask and not record.box for record in excerpt)

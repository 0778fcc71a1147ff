import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pydicom
import pytest

from monai_apps import Refusal
from monai_apps.geometry.rasterization import rasterize_mask, rasterize_sphere
from monai_apps.lung.datasets import lidc
from monai_apps.lung.datasets.cache import PreprocessingCache
from monai_apps.lung.datasets.folds import PatientSplit
from monai_apps.lung.datasets.labels import IGNORED, NODULE
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.datasets.subvolumes import load_subvolumes
from monai_apps.lung.readers.formats import read_volume, write_nifti
from monai_apps.lung.training.data import LungTrainingData


@pytest.fixture
def dataset_copy(lung_dataset_dir, tmp_path):
    return shutil.copytree(lung_dataset_dir, tmp_path / "own")


@pytest.fixture
def cache(tmp_path):
    return PreprocessingCache(tmp_path / "cache", 1.25)


def test_patient_split_holds_out_only_folds_with_nodules(lung_dataset_dir):
    cases = load_dataset(lung_dataset_dir).cases
    split = PatientSplit.from_folds(cases, None, None)
    assert all(len(case.nodules) for case in cases if split.get_partition(case) != "train")
    assert {split.get_partition(case) for case in cases} == {"train", "val", "test"}
    empty = next(case.fold for case in cases if not len(case.nodules))
    with pytest.raises(Refusal, match=f"fold {empty} has no scan with a nodule"):
        PatientSplit.from_folds(cases, None, [empty])


def test_patient_split_holds_out_patient_in_two_folds(dataset_copy):
    rows = [f"phantom_{index:02d},{'twin' if index in (0, 5) else index},{index}" for index in range(8)]
    (dataset_copy / "scans.csv").write_text("\n".join(["seriesuid,patient,fold", *rows]))
    cases = load_dataset(dataset_copy).cases
    assert [PatientSplit.from_folds(cases, [0], [1]).get_partition(case) for case in cases[4:7]] == [
        "train",
        "test",
        "train",
    ]


def test_load_dataset_uses_luna16_subsets_as_folds(dataset_copy):
    for index, path in enumerate(sorted((dataset_copy / "images").iterdir())):
        (dataset_copy / f"subset{index // 3 * 2}").mkdir(exist_ok=True)
        path.rename(dataset_copy / f"subset{index // 3 * 2}" / path.name)
    assert [case.fold for case in load_dataset(dataset_copy).cases] == [0, 0, 0, 2, 2, 2, 4, 4]


def test_load_dataset_rejects_annotation_of_unknown_scan(dataset_copy):
    (dataset_copy / "images/phantom_00.nii.gz").rename(dataset_copy / "images/renamed.nii.gz")
    with pytest.raises(Refusal, match="no scan has the id 'phantom_00'"):
        load_dataset(dataset_copy)


def test_cache_rejects_annotation_outside_scan(lung_dataset_dir, cache):
    case = load_dataset(lung_dataset_dir).cases[0]
    with pytest.raises(Refusal, match="outside the scan"):
        cache.prepare_case(replace(case, nodules=case.nodules * (-1, -1, 1, 1)))


def test_load_dataset_derives_nodules_and_labels_from_masks(tmp_path, cache):
    volume, nodules = create_chest_phantom(0)
    mask = volume.with_array(np.zeros(volume.array.shape, np.uint8))
    rasterize_sphere(mask, nodules[0], 255)
    write_nifti(tmp_path / "d/images/a.nii.gz", volume)
    write_nifti(tmp_path / "d/masks/a.nii.gz", mask)
    [case] = load_dataset(tmp_path / "d").cases
    np.testing.assert_allclose(case.nodules, nodules[:1], atol=0.4)
    prepared = cache.prepare_case(case)
    np.testing.assert_allclose(
        prepared.volume.to_lps(prepared.load_array("positives").mean(axis=0)), nodules[0, :3], atol=0.5
    )
    write_nifti(tmp_path / "d/images/b.nii.gz", volume)
    with pytest.raises(Refusal, match="no mask named b"):
        load_dataset(tmp_path / "d")


def test_cache_ignores_excluded_findings_except_nodules(lung_dataset_dir, cache):
    case = load_dataset(lung_dataset_dir).cases[0]
    prepared = cache.prepare_case(replace(case, nodules=case.nodules[:1], excluded=case.nodules))
    centers = tuple(prepared.volume.to_index(case.nodules[:, :3]).round().astype(int).T)
    assert prepared.load_array("label")[centers].tolist() == [NODULE, IGNORED]


def test_cache_key_depends_on_content_and_settings_but_not_path(lung_dataset_dir, dataset_copy, cache):
    def get_entry_directory(directory, cache=cache):
        return cache.prepare_case(load_dataset(directory).cases[0]).directory

    with ThreadPoolExecutor(2) as pool:
        first, moved = pool.map(get_entry_directory, [lung_dataset_dir, dataset_copy])
    assert first == moved != get_entry_directory(dataset_copy, PreprocessingCache(cache.root.parent, 1.5))
    scan = read_volume(dataset_copy / "images/phantom_00.nii.gz")
    write_nifti(dataset_copy / "images/phantom_00.nii.gz", scan.with_array(scan.array + 1))
    assert get_entry_directory(dataset_copy) != first


def test_training_data_never_inserts_nodules_of_held_out_patients(lung_dataset_dir, tmp_path, cache):
    rows = []
    for case in load_dataset(lung_dataset_dir).cases[:3]:
        volume = case.scan.read()
        crop = volume.crop(volume.get_bounding_box(case.nodules[0, :3] + [[-14], [14]]))
        for uid in (case.uid, f"absent_{case.uid}"):
            write_nifti(tmp_path / f"crops/{uid}.nii.gz", crop)
            rows.append((f"{uid}.nii.gz", uid, *case.nodules[0]))
    columns = ["file", "seriesuid", "coordX", "coordY", "coordZ", "diameter_mm"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "crops/index.csv")
    test, val = ([case.fold] for case in load_dataset(lung_dataset_dir).cases[:2])
    data = LungTrainingData(lung_dataset_dir, cache, test, val, tmp_path / "crops")
    source_uids = {nodule.source.case.uid for nodule in data.source_nodules}
    assert "absent_phantom_00" in source_uids and not source_uids & {"phantom_00", "phantom_01"}
    assert [nodule.source.case.uid for nodule in data.val_crops] == ["phantom_01"]


def test_load_dataset_annotates_lidc_tree_like_luna16(lidc_series, cache):
    [case] = load_dataset(lidc_series.parent).cases
    np.testing.assert_allclose(case.nodules, [[56.2, 86.3, -115.9, 23.35]], atol=0.5)
    prepared = cache.prepare_case(case)
    assert np.median(prepared.load_array("image")[prepared.load_array("label") == NODULE]) > -50


def test_cache_interpolates_gap_in_lidc_series(lidc_series, cache, tmp_path, caplog):
    for path in lidc_series.glob("*.dcm"):
        if not 20 < pydicom.dcmread(path, stop_before_pixels=True).InstanceNumber < 26:
            shutil.copy(path, tmp_path)
    [case] = load_dataset(tmp_path).cases
    assert len(cache.prepare_case(case).load_array("positives")) and "gap of up to 15 mm" in caplog.text


@pytest.mark.parametrize("every", [15, pytest.param(1, marks=pytest.mark.slow)])
def test_lidc_contours_match_luna16_nodules_including_flipped_scans(real_data_dir, every):
    dataset = load_dataset(real_data_dir / "ct/luna16")
    met = {False: [], True: []}
    for number, (uid, nodules) in enumerate(dataset.nodules.items()):
        if (frame := dataset.geometries[uid]).along_row[0] > 0 and number % every:
            continue
        centers = [
            nodule.center_lps
            for nodule in lidc.load_annotated_nodules(uid, frame)
            if nodule.reader_count >= 3
        ]
        distances = np.linalg.norm(nodules[:, None, :3] - np.reshape(centers, (-1, 3)), axis=2)
        met[frame.along_row[0] < 0] += (distances < nodules[:, 3:] / 2).any(axis=1).tolist()
    assert len(met[False]) > 1000 / every and met[False].count(False) <= 1
    assert met[True] and all(met[True])


def test_lidc_consensus_is_inside_third_party_masks(real_data_dir):
    fractions = []
    for case in load_subvolumes(real_data_dir / "ct/nodule_crops", load_dataset(real_data_dir / "ct/luna16"))[
        ::20
    ]:
        reference = read_volume(case.mask.path)
        middle = reference.get_corners_lps().mean(axis=0)
        nodule = min(
            lidc.load_annotated_nodules(case.uid, case.geometry),
            key=lambda item: np.linalg.norm(item.center_lps - middle),
        )
        consensus = reference.with_array(np.zeros(reference.array.shape, np.uint8))
        rasterize_mask(consensus, nodule.mask, 1)
        fractions.append(reference.array[consensus.array > 0].mean())
    assert np.percentile(fractions, 10) > 0.98

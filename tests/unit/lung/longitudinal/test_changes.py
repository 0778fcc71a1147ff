"""The rows and categories of `compare`, on a phantom and with a mock detector."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from monai_apps import compare
from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import apply_affine, create_translation
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.spheres import insert_sphere, mock_detector
from tests.unit.lung.longitudinal.test_compare import MOTION, create_time_point, write_scan_pair

CENTER = np.array([-31.0, 8, -20])
NEIGHBOR = CENTER + np.array([0, 0, 10.5])


@cache
def build_chest(time_index):
    return create_time_point(time_index, spheres={})


@pytest.fixture
def run_compare(tmp_path, monkeypatch):
    def run(prior, current, detections=None, dates=("20200110", "20210110"), slice_mm=2, **options):
        """Each scan is a list of `insert_sphere`'s arguments, in the prior scan's coordinates."""
        paths, spheres = [], []
        for index, (nodules, matrix) in enumerate([(prior, np.eye(4)), (current, MOTION)]):
            volume = build_chest(index).with_array(build_chest(index).array.copy())
            for center, *properties in nodules:
                insert_sphere(volume, apply_affine(matrix, center), *properties)
            detected = detections[index] if detections else nodules
            spheres += [
                (apply_affine(matrix, center), diameter_mm - 1) for center, diameter_mm, *_ in detected
            ]
            slices = create_ct_slices(volume, f"1.2.{index}", StudyDate=dates[index], SliceThickness=slice_mm)
            paths.append(save_series(slices, tmp_path / str(index)))
        mock_detector(monkeypatch, spheres)
        return compare(*paths, tmp_path / "out", **options)

    return run


@pytest.mark.parametrize("merged_index", [0, 1])
def test_compare_gives_one_row_to_each_of_two_merged_neighbors(run_compare, merged_index):
    nodules = [(CENTER, 11), (NEIGHBOR, 7)]
    detections = [nodules, nodules]
    detections[merged_index] = [*nodules, ((CENTER + NEIGHBOR) / 2 + (0, 0, 1), 7)]
    changes = run_compare(nodules, nodules, detections).sort_values("prior_coordZ")
    assert changes["change"].tolist() == ["stable", "stable"]
    assert changes["prior_coordZ"].tolist() == pytest.approx([CENTER[2], NEIGHBOR[2]], abs=2)
    for column in ("prior_mm", "current_mm"):
        assert changes[column].tolist() == pytest.approx([11, 7], abs=1.6)


def test_compare_reports_new_nodule_beside_stable_one(run_compare):
    changes = run_compare([(CENTER, 9)], [(CENTER, 9), (NEIGHBOR, 7)])
    assert sorted(changes["change"]) == ["new", "stable"]


def test_compare_reports_growth_in_thick_slices(run_compare):
    [row] = run_compare([(CENTER, 9.4)], [(CENTER, 11.3)], slice_mm=3).to_dict("records")
    assert (row["change"], row["category"]) == ("grown", "4B")


def test_compare_reports_growth_that_masks_omit(run_compare):
    changes = run_compare([(CENTER, 14)], [(CENTER, 22)], [[(CENTER, 14)], [(CENTER, 14)]])
    assert changes["change"].tolist() == ["grown"]


@pytest.mark.parametrize(
    ("prior", "current", "options", "expected_category"),
    [
        ((10,), (10,), {}, "3"),
        ((10,), (10,), {"slice_mm": 3}, "4A"),
        ((18,), (5,), {}, "4B"),
        ((10,), (5,), {}, "3"),
        ((10,), (5,), {"days": 30}, "4A"),
        ((10,), (10, 900), {}, "4A"),
    ],
    ids=["stable", "thick slices", "shrunk 4B", "shrunk 4A", "short interval", "retyped as calcified"],
)
def test_compare_steps_down_once_on_reliable_evidence(
    run_compare, prior, current, options, expected_category
):
    changes = run_compare([(CENTER, *prior)], [(CENTER, *current)], **options)
    assert changes["category"].tolist() == [expected_category]


def test_compare_keeps_category_of_undetected_remnant(run_compare):
    changes = run_compare([(CENTER, 18)], [(CENTER, 7)], [[(CENTER, 18)], []])
    assert changes["category"].tolist() == ["4B"]


@pytest.mark.parametrize(
    ("dates", "expected_warning"),
    [
        (("00010101", "20200115"), "00010101"),
        (("20000101", "20040115"), "20000101"),
        (("20200115", "19000101"), "19000101"),
        (("20200115", "99991231"), "99991231"),
        (("19990102", "20200115"), "years apart"),
    ],
)
def test_compare_ignores_placeholder_date(run_compare, tmp_path, dates, expected_warning):
    [row] = run_compare([(CENTER, 10)], [(CENTER, 10)], dates=dates).to_dict("records")
    assert row["category"] == "4A" and pd.isna(row["days"])
    assert expected_warning in (tmp_path / "out/inputs.csv").read_text()


def test_compare_reports_cavitation_as_stable(run_compare):
    detections = [[(CENTER, 20)], []]
    [row] = run_compare([(CENTER, 20)], [(CENTER, 20), (CENTER, 13, -980)], detections).to_dict("records")
    assert (row["change"], row["category"]) == ("stable", "4B") and "cavity" in row["note"]


def test_compare_does_not_measure_nodule_that_one_scan_truncates(tmp_path, monkeypatch):
    center = np.array([-31.0, 0, 0])
    volumes = [build_chest(0).with_array(build_chest(0).array.copy()) for _ in range(2)]
    for volume in volumes:
        insert_sphere(volume, center, 24)
    offset = create_translation((0, 0, 500))
    truncated = resample_volume(volumes[1], 0.7).apply_transform(offset)
    truncated = truncated.crop(np.s_[round(truncated.to_index([0, 0, 496])[0]) :, 0:, 0:])
    mock_detector(monkeypatch, [(center, 23), (apply_affine(offset, center + np.array([0, 0, 4])), 15)])
    changes = compare(*write_scan_pair(tmp_path, volumes[0], truncated))
    assert changes[["change", "category"]].to_numpy().tolist() == [["not covered", "4B"]]

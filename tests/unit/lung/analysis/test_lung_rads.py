"""Both sides of every boundary in the table of Lung-RADS v2022."""

import pytest

from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.lung_rads import NoduleSize, NoduleType


def create_solid(mm):
    return NoduleSize(NoduleType.SOLID, mm, mm)


def create_part_solid(mm, solid_mm):
    return NoduleSize(NoduleType.PART_SOLID, mm, solid_mm)


def create_ground_glass(mm):
    return NoduleSize(NoduleType.GROUND_GLASS, mm, 0)


@pytest.mark.parametrize(
    ("size", "baseline", "new", "grown"),
    [
        (create_solid(3.9), "2", "2", "4A"),
        (create_solid(4), "2", "3", "4A"),
        (create_solid(5.9), "2", "3", "4A"),
        (create_solid(6), "3", "4A", "4A"),
        (create_solid(7.9), "3", "4A", "4A"),
        (create_solid(8), "4A", "4B", "4B"),
        (create_solid(14.9), "4A", "4B", "4B"),
        (create_solid(15), "4B", "4B", "4B"),
        (create_part_solid(5.9, 3), "2", "3", "4A"),
        (create_part_solid(6, 3.9), "3", "4A", "4A"),
        (create_part_solid(20, 4), "3", "4B", "4B"),
        (create_part_solid(20, 5.9), "3", "4B", "4B"),
        (create_part_solid(20, 6), "4A", "4B", "4B"),
        (create_part_solid(20, 7.9), "4A", "4B", "4B"),
        (create_part_solid(20, 8), "4B", "4B", "4B"),
        (create_ground_glass(29.9), "2", "2", "2"),
        (create_ground_glass(30), "3", "3", "3"),
        (NoduleSize(NoduleType.CALCIFIED, 20, 20), "1", "1", "4B"),
    ],
)
def test_categorize_baseline_new_and_grown_follow_table(size, baseline, new, grown):
    assert lung_rads.categorize_baseline(size) == baseline
    assert lung_rads.categorize_new(size) == new
    assert lung_rads.categorize_grown(size, solid_part_grew=True) == grown


def test_categorize_grown_uses_size_if_solid_part_is_stable():
    assert lung_rads.categorize_grown(create_part_solid(20, 5), solid_part_grew=False) == "3"


@pytest.mark.parametrize(
    ("prior", "current", "days", "category"),
    [
        (7, 7, 167, "3"),
        (7, 7, 168, "2"),
        (10, 10, 76, "4A"),
        (10, 10, 77, "3"),
        (10, 10, None, "4A"),
        (20, 20, 999, "4B"),
        (7.5, 8.2, 365, "4A"),
        (10, 5, 30, "4A"),
        (10, 5, 365, "3"),
        (20, 5, 365, "4B"),
    ],
)
def test_categorize_not_grown_steps_down_once_after_interval(prior, current, days, category):
    assert lung_rads.categorize_not_grown(create_solid(prior), create_solid(current), days) == category


@pytest.mark.parametrize(
    ("categories", "complete", "incomplete"),
    [([], "1", "0"), (["1", "2"], "2", "0"), (["2", "3"], "3", "3"), (["4A", "4B", "3"], "4B", "4B")],
)
def test_categorize_scan_takes_highest_and_flags_incomplete(categories, complete, incomplete):
    assert [lung_rads.categorize_scan(categories, flag) for flag in (True, False)] == [complete, incomplete]

"""The categories of the American College of Radiology's Lung-RADS v2022, from size and type only."""

from dataclasses import dataclass, replace
from enum import StrEnum

VERSION = "Lung-RADS v2022"
CATEGORIES_BY_PRIORITY = ["4B", "4A", "3", "0", "2", "1"]
INCOMPLETE, NEGATIVE = "0", "1"
GROWTH_MM = 1.5

# Stability counts at the 3-month and 6-month follow-ups, which may come two weeks early.
_STEPS_DOWN = {"4A": (77, "3"), "3": (168, "2")}


class NoduleType(StrEnum):
    """The composition of a nodule."""

    SOLID = "solid"
    PART_SOLID = "part-solid"
    GROUND_GLASS = "ground-glass"
    CALCIFIED = "calcified"


@dataclass(frozen=True)
class NoduleSize:
    """The properties of a nodule that determine its category.

    Attributes:
        type: The most probable type.
        mean_mm: The mean of the long and short axes, to one decimal.
        solid_mm: The same for the solid component.
        may_be_solid: Whether `type` is uncertain. The category is then at least a solid nodule's.
    """

    type: NoduleType
    mean_mm: float
    solid_mm: float
    may_be_solid: bool = False


def categorize_baseline(size: NoduleSize) -> str:
    """Return the category at a first screen."""
    match size.type:
        case NoduleType.PART_SOLID:
            category = "2" if size.mean_mm < 6 else _select_by_size(size.solid_mm, {0: "3", 6: "4A", 8: "4B"})
        case NoduleType.GROUND_GLASS:
            category = _select_by_size(size.mean_mm, {0: "2", 30: "3"})
        case _:
            category = NEGATIVE
    return _raise_if_solid(category, size, {0: "2", 6: "3", 8: "4A", 15: "4B"})


def categorize_new(size: NoduleSize) -> str:
    """Return the category of a nodule that the prior scan did not have."""
    category = categorize_baseline(size)
    if size.type is NoduleType.PART_SOLID:
        category = "3" if size.mean_mm < 6 else _categorize_active_solid_part(size)
    return _raise_if_solid(category, size, {0: "2", 4: "3", 6: "4A", 8: "4B"})


def categorize_grown(size: NoduleSize, solid_part_grew: bool) -> str:
    """Return the category of a growing nodule. Calcium does not make a growing nodule benign."""
    if size.type is NoduleType.CALCIFIED:
        size = replace(size, may_be_solid=True)
    has_active_solid_part = size.type is NoduleType.PART_SOLID and solid_part_grew
    category = _categorize_active_solid_part(size) if has_active_solid_part else categorize_baseline(size)
    return _raise_if_solid(category, size, {0: "4A", 8: "4B"})


def categorize_not_grown(prior: NoduleSize, current: NoduleSize, days: int | None) -> str:
    """Return the category of a stable or smaller nodule.

    That is the prior category, lowered by one step if `days` reaches the required interval. 4B is never
    lowered, and a nodule that has crossed into a higher category takes that category.
    """
    prior_category, current_category = categorize_baseline(prior), categorize_baseline(current)
    if select_highest([prior_category, current_category]) != prior_category:
        return current_category
    required_days, lower_category = _STEPS_DOWN.get(prior_category, (0, prior_category))
    return lower_category if days is not None and days >= required_days else prior_category


def select_highest(categories: list[str]) -> str:
    """Return the most urgent of `categories`."""
    return min(categories, key=CATEGORIES_BY_PRIORITY.index)


def categorize_scan(categories: list[str], is_complete: bool) -> str:
    """Return the highest of the findings' `categories`. An incomplete scan is at least category 0."""
    return select_highest([*categories, NEGATIVE if is_complete else INCOMPLETE])


def _raise_if_solid(category: str, size: NoduleSize, solid_categories: dict[int, str]) -> str:
    """Return `category`, or that of `solid_categories` if it is higher and the nodule is or may be solid."""
    if size.type is NoduleType.SOLID or size.may_be_solid:
        return select_highest([category, _select_by_size(size.mean_mm, solid_categories)])
    return category


def _categorize_active_solid_part(size: NoduleSize) -> str:
    return _select_by_size(size.solid_mm, {0: "4A", 4: "4B"})


def _select_by_size(size_mm: float, categories: dict[int, str]) -> str:
    return [category for min_mm, category in categories.items() if size_mm >= min_mm][-1]

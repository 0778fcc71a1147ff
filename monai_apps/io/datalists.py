"""Reads Medical Segmentation Decathlon datalists, such as `dataset.json`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_apps.errors import InputError, wrap_errors

_SPLIT_BY_SECTION = {"training": "train", "validation": "val", "test": "test", "testing": "test"}


@dataclass(frozen=True)
class DatalistEntry:
    """One item of a datalist.

    Attributes:
        location: The file, section and item number, for error messages.
        split: `train`, `val` or `test`; empty if all items are in one split.
        image: The image path.
        name: That path relative to the common directory of all images, without extensions.
        values: All keys of the item. Values that name an existing file are absolute paths.
    """

    location: str
    split: str
    image: Path
    name: str
    values: dict[str, Any]

    def get_text(self, key: str) -> str:
        """Return the value of `key` as a string, which is empty if the value is missing or null."""
        return "" if self.values.get(key) is None else str(self.values[key])


def find_datalist(path: Path) -> Path | None:
    """Return `path` if it is a JSON file, or the datalist in the directory `path`, or None."""
    for candidate in (path, path / "dataset.json", path / "datalist.json"):
        if candidate.suffix.lower() == ".json" and candidate.is_file():
            # nnU-Net's `dataset.json` contains only metadata.
            return candidate if candidate == path or "training" in _list_sections(candidate) else None
    return None


def read_datalist(path: Path) -> list[DatalistEntry]:
    """Return the items of every section, except unlabeled test items.

    Raises:
        InputError: If the datalist is malformed or empty, or lists an image twice.
    """
    items = list(_iterate_items(path))
    if not items:
        raise InputError(f'{path}: contains no labeled items. Expected a "training" list.')
    locations: dict[Path, str] = {}
    for location, _, image, _ in items:
        if locations.setdefault(image, location) != location:
            raise InputError(f"{locations[image]} and {location}: are the same image. List it once.")
    root = os.path.commonpath([image.parent for image in locations])
    has_splits = len({split for _, split, _, _ in items}) > 1
    return [
        DatalistEntry(location, split if has_splits else "", image, _get_image_name(image, root), item)
        for location, split, image, item in items
    ]


def _iterate_items(path: Path) -> Iterator[tuple[str, str, Path, dict[str, Any]]]:
    from monai.data import load_decathlon_datalist  # the console script starts without MONAI

    fix = 'Expected items like {"image": ..., "label": ...}.'
    for section in _list_sections(path):
        with wrap_errors(path, f"its {section} list cannot be read", fix):
            items = load_decathlon_datalist(path.absolute(), is_segmentation=False, data_list_key=section)
            for number, item in enumerate(items, start=1):
                if _SPLIT_BY_SECTION[section] != "test" or item.keys() - {"image"}:
                    [image] = item["image"] if isinstance(item["image"], list) else [item["image"]]
                    yield f"{path}, {section} item {number}", _SPLIT_BY_SECTION[section], Path(image), item


def _list_sections(path: Path) -> list[str]:
    with wrap_errors(path, "is not valid JSON", "Check its commas and quotation marks."):
        content = json.loads(path.read_bytes())
        return [section for section in _SPLIT_BY_SECTION if content.get(section)]


def _get_image_name(image: Path, root: str) -> str:
    return Path(image.relative_to(root).as_posix().removesuffix(".gz")).with_suffix("").as_posix()

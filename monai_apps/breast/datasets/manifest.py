"""Reading manifests: tables with one row per image."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_ONLY, NORMAL, UNSEEN_NORMAL, Record
from monai_apps.breast.datasets.subtype_names import normalize_text
from monai_apps.breast.preprocessing.images import Box
from monai_apps.errors import InputError
from monai_apps.io.datalists import read_datalist
from monai_apps.io.tables import Table, read_table

SUFFIXES = (".csv", ".tsv", ".xlsx")
MALIGNANCY = {
    **dict.fromkeys(["malignant", "m", "true", "yes", "1"], True),
    **dict.fromkeys(["benign", "b", "false", "no", "0"], False),
}

_COLUMNS = ["image", "patient", "subtype", "malignancy", "mask", "box", "split", "unseen", "site"]
_ALIASES = {
    **dict.fromkeys(["file", "filename", "path", "image path", "image file", "image filename"], "image"),
    **dict.fromkeys(["patient id", "case", "case id"], "patient"),
    **dict.fromkeys(["label", "histology", "diagnosis"], "subtype"),
    **dict.fromkeys(
        ["malignant", "pathology", "classification", "benign or malignant", "benign/malignant"], "malignancy"
    ),
    **dict.fromkeys(["mask path", "mask file"], "mask"),
    **dict.fromkeys(["hospital", "institution"], "site"),
    "bbox": "box",
}
_SPLITS = {
    "": "",
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def read_manifest(path: Path, labelled: bool = True) -> list[Record]:
    """Read a manifest. Its paths are relative to its own directory.

    Args:
        path: The table.
        labelled: Whether each row needs a patient and a label. For inference, only images are needed.
    """
    needed = 2 if labelled else 1
    table = read_table(path, _COLUMNS[:needed], _COLUMNS[needed:], _ALIASES)
    for column in _COLUMNS[:needed]:
        table.get_text_column(column)
    return _convert_rows(table, labelled)


def read_labelled_datalist(path: Path) -> list[Record]:
    """Read a datalist, whose `label` is the subtype and whose other keys are a manifest's columns."""
    entries = read_datalist(path)
    rows = [
        {name: entry.get_text(name) for name in _COLUMNS}
        | {
            "image": str(entry.image.absolute()),
            "split": entry.split,
            "subtype": entry.get_text("subtype") or entry.get_text("label"),
        }
        | {"patient": entry.get_text("patient") or entry.name}
        for entry in entries
    ]
    for entry, row in zip(entries, rows, strict=True):
        if (path.parent / row["subtype"]).is_file():
            raise InputError(
                f"{entry.location}: its label is a file. Give the subtype there, and the file as mask."
            )
    return _convert_rows(Table(path, pd.DataFrame(rows, range(1, len(rows) + 1))), labelled=True)


def _convert_rows(table: Table, labelled: bool) -> list[Record]:
    path, records = table.path, []
    spellings: dict[tuple[str, str], str] = {}
    for row, cells in table.cells.to_dict("index").items():
        image, mask = (
            path.parent / cells[name].replace("\\", "/") if cells[name] else None
            for name in ("image", "mask")
        )
        assert image is not None
        patient, site = (
            spellings.setdefault((name, normalize_text(cells[name])), cells[name])
            for name in ("patient", "site")
        )
        record = Record(
            image, f"{path}, row {row}", patient, mask=mask, box=parse_box(table, row, "box"), site=site
        )
        if labelled:
            subtype = spellings.setdefault(
                ("subtype", normalize_text(cells["subtype"]).rstrip(".")), cells["subtype"]
            )
            record = _with_labels(record, table, row, cells | {"subtype": subtype})
        records.append(record)
    return records


def _with_labels(record: Record, table: Table, row: int, cells: dict[str, str]) -> Record:
    subtype = cells["subtype"]
    malignancy, split, unseen = (cells[name].casefold() for name in ("malignancy", "split", "unseen"))
    if malignancy not in ("", NORMAL, *MALIGNANCY):
        raise table.create_row_error(
            row, f"malignancy is {cells['malignancy']!r}. Write benign, malignant or normal."
        )
    if split not in _SPLITS:
        raise table.create_row_error(row, f"split is {cells['split']!r}. Write train, val or test.")
    role = "" if unseen in ("false", "no", "0") else "unseen" if unseen in ("true", "yes", "1") else unseen
    record = replace(record, split=_SPLITS[split])
    if NORMAL in (normalize_text(subtype), malignancy, role):
        if MALIGNANCY.get(malignancy):
            raise table.create_row_error(row, "is both normal and malignant. Correct one.")
        return replace(record, role=UNSEEN_NORMAL if role else NORMAL)
    if not (subtype or malignancy or role):
        raise table.create_row_error(
            row, "has neither a subtype nor a malignancy. Add one or delete the row."
        )
    role = role or (KNOWN if subtype else MALIGNANCY_ONLY)
    return replace(record, subtype=subtype, malignant=MALIGNANCY.get(malignancy), role=role)


def parse_box(table: Table, row: int, column: str) -> Box | None:
    """A cell that holds x, y, width and height, with or without brackets."""
    if not (text := table.cells[column][row]):
        return None
    try:
        x, y, width, height = map(float, re.split(r"[\s,;]+", text.strip("[]() ")))
    except ValueError:
        raise table.create_row_error(
            row, f"{column} is {text!r}. Write x, y, width and height in pixels."
        ) from None
    return x, y, x + width, y + height

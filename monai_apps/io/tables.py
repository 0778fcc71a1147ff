"""Reads CSV and xlsx tables in common spreadsheet dialects, and writes CSV without formula injection."""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.errors import InputError, wrap_errors
from monai_apps.io.files import atomic_write

MAX_ROWS = 2_000_000
MAX_TEXT_BYTES = 400_000_000
_HEADER_SEARCH_ROWS = 30
_NUMBER_REPLACEMENTS = {",": ".", "\N{MINUS SIGN}": "-"}
_FORMULA_PREFIX = r"[=+\-@\t\r]"


@dataclass(frozen=True)
class Table:
    """A table of strings.

    Attributes:
        path: The file, for error messages.
        cells: The values. The index contains the row numbers that a spreadsheet shows.
    """

    path: Path
    cells: pd.DataFrame

    def create_row_error(self, row_number: int, problem: str) -> InputError:
        """Return an error whose message names the file and the row."""
        return InputError(f"{self.path}, row {row_number}: {problem}")

    def get_text_column(self, column: str) -> pd.Series:
        """Return a column, or raise `InputError` if it has an empty cell."""
        values = self.cells[column]
        if (is_empty := values == "").any():
            raise self.create_row_error(
                is_empty.idxmax(), f"{column} is empty. Fill it in or delete the row."
            )
        return values

    def get_numeric_column(self, column: str) -> pd.Series:
        """Return a column of finite floats. It may use either decimal points or decimal commas."""
        text = normalized_text = self.get_text_column(column)
        characters = set("".join(text.tolist()))
        if {",", "."} <= characters:
            row_number = text.str.contains(",").idxmax()
            raise self.create_row_error(
                row_number,
                f"{column} is {text[row_number]!r}, in a column that mixes commas and points. "
                "Expected one decimal separator and no thousands separator.",
            )
        if not characters.isdisjoint(_NUMBER_REPLACEMENTS):
            normalized_text = text.str.translate(str.maketrans(_NUMBER_REPLACEMENTS))
        values = pd.to_numeric(normalized_text, errors="coerce").astype(float)
        if (is_invalid := ~np.isfinite(values)).any():
            row_number = is_invalid.idxmax()
            raise self.create_row_error(row_number, f"{column} is {text[row_number]!r}; expected a number.")
        return values


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), aliases: Mapping[str, str] = {}
) -> Table:
    """Read xlsx, or CSV with commas, semicolons or tabs, which may be gzipped.

    Headers match regardless of case, whitespace and punctuation. Title rows may precede them.

    Args:
        path: The file.
        required: Columns that the header must contain.
        optional: Columns that are filled with empty strings if absent.
        aliases: Maps alternative headers to column names.

    Raises:
        InputError: If the file is unreadable, ambiguous or too large, or lacks a required column.
    """
    column_by_header = {_normalize_header(alias): name for alias, name in aliases.items()}
    column_by_header |= {_normalize_header(name): name for name in (*required, *optional)}
    best_match: set[str] = set()
    for rows in _create_row_readers(path):
        for row_number, row in enumerate(islice(rows, _HEADER_SEARCH_ROWS), start=1):
            header = [column_by_header.get(_normalize_header(cell)) for cell in row]
            matched_columns = set(required) & set(header)
            if len(matched_columns) == len(required):
                cells = _read_cells(path, header, rows, first_row_number=row_number + 1)
                return Table(path, cells.reindex(columns=[*required, *optional], fill_value=""))
            best_match = max(best_match, matched_columns, key=len)
    missing_columns = ", ".join(name for name in required if name not in best_match)
    raise InputError(
        f"{path}: no column named {missing_columns}. Expected the columns {', '.join(required)}."
    )


def read_list(path: Path, header: str) -> list[str]:
    """Return the distinct, non-empty values in the first column of a table. Its `header` is optional."""
    rows = islice(_create_row_readers(path)[0], MAX_ROWS)
    values = [re.split("[;\t]", row[0])[0].strip() for row in rows if row]
    keys, header_key = list(map(_normalize_header, values)), _normalize_header(header)
    start = keys.index(header_key) + 1 if header_key in keys else 0
    return list(dict.fromkeys(filter(None, values[start:])))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` atomically. Booleans become `true` and `false`, and formula prefixes are escaped."""
    table = table.copy()
    for name, column in table.items():
        if pd.api.types.is_bool_dtype(column):
            table[name] = column.map({True: "true", False: "false"})
        elif not pd.api.types.is_numeric_dtype(column):
            table[name] = column.astype("string").str.replace(f"^({_FORMULA_PREFIX})", r"'\1", regex=True)
    with atomic_write(path) as temporary_path:
        table.to_csv(temporary_path, index=False, lineterminator="\n", errors="backslashreplace")


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", header).casefold()


def _create_row_readers(path: Path) -> list[Iterable[list[str]]]:
    """Return a row iterator for each sheet of a workbook, or for each delimiter of a CSV file."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    with wrap_errors(path, "not a readable table", "Save it as CSV UTF-8 or as xlsx."):
        if path.suffix.lower() == ".xlsx":
            sheets = pd.read_excel(
                path, sheet_name=None, header=None, dtype=str, na_filter=False, nrows=MAX_ROWS + 100
            )
            return [iter(sheet.to_numpy().tolist()) for sheet in sheets.values()]
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES or content.count(b"\n") > MAX_ROWS:
            raise InputError(f"{path}: exceeds the limit of {MAX_ROWS:,} rows or 400 MB. Split the table.")
        text = content.decode("utf-8-sig")
    return [_iterate_csv_rows(path, text, delimiter) for delimiter in ",;\t"]


def _iterate_csv_rows(path: Path, text: str, delimiter: str) -> Iterable[list[str]]:
    with wrap_errors(path, "not a readable table", "Check it for an unclosed quotation mark."):
        yield from csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _read_cells(
    path: Path, header: list[str | None], rows: Iterable[list[str]], first_row_number: int
) -> pd.DataFrame:
    columns = {index: name for index, name in enumerate(header) if name}
    if duplicates := [name for name in columns.values() if header.count(name) > 1]:
        raise InputError(f"{path}: two columns match {duplicates[0]}. Delete or rename one.")
    records = {}
    for row_number, row in enumerate(rows, start=first_row_number):
        if "".join(row[len(header) :]).strip():
            raise InputError(
                f"{path}, row {row_number}: {len(row)} cells under {len(header)} headers. "
                "Quote the values that contain the delimiter."
            )
        if "".join(row).strip():
            records[row_number] = [row[index].strip() if index < len(row) else "" for index in columns]
    if len(records) > MAX_ROWS:
        raise InputError(f"{path}: exceeds the limit of {MAX_ROWS:,} rows. Split the table.")
    cells = pd.DataFrame(list(records.values()), list(records), list(columns.values()), dtype=str)
    for name in cells:
        if "'" in "".join(cells[name].tolist()):  # reverse the escaping of `write_csv`
            cells[name] = cells[name].str.replace(f"^'(?={_FORMULA_PREFIX})", "", regex=True)
    return cells

"""The status of every input of a batch, which is written to `inputs.csv`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.errors import InputError
from monai_apps.io.file_types import FileType, get_file_type_from_name
from monai_apps.io.tables import write_csv

logger = logging.getLogger(__name__)


@dataclass
class InputStatusTable:
    """One row per input, with the status `ok`, `skipped` (not an input for this model) or `failed`."""

    FILE_NAME = "inputs.csv"

    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_result(self) -> bool:
        """Whether any input has the status `ok`."""
        return any(row["status"] == "ok" for row in self.rows)

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The rows with the status `failed`."""
        return [row for row in self.rows if row["status"] == "failed"]

    def add_row(self, source: object, status: str, message: str = "", **columns: Any) -> None:
        """Record one input, and log `message` unless `status` is `ok`.

        Args:
            source: The input's display path.
            status: `ok`, `skipped` or `failed`.
            message: For a skipped or failed input, its path and the cause.
            **columns: Additional cells of the row.
        """
        self.rows.append({"input": str(source), "status": status, **columns, "message": message})
        if status != "ok":
            logger.warning("%s: %s", status.capitalize(), message)

    def add_ok_row(self, source: object, warnings: Sequence[str] = (), **columns: Any) -> None:
        """Record an input that has a result, with its `warnings` as the message, and log them."""
        self.add_row(source, "ok", "; ".join(warnings), **columns)
        for warning in warnings:
            logger.warning("Warning: %s: %s", source, warning)

    def raise_if_no_result(self) -> None:
        """Raise `InputError` unless an input has the status `ok`. Call it before writing any output."""
        if not self.rows:
            raise InputError("No input was found. Check the path.")
        if not self.has_result:
            message = (self.failures or self.rows)[0]["message"]
            prefix = "No input could be used. The first: " if len(self.rows) > 1 else ""
            raise InputError(prefix + message)

    def raise_if_any_failed(self) -> None:
        """Raise `InputError` with the first failure's message, for a command that needs all its inputs."""
        if failures := self.failures:
            raise InputError(failures[0]["message"])

    def raise_if_incomplete(self, table_path: Path | None) -> None:
        """Raise `InputError` with the failure count. `table_path` is the published `inputs.csv`, if any."""
        if failures := self.failures:
            advice = "; set output_dir to keep the other inputs' results"
            if table_path:
                advice = f" (see {table_path}); the other inputs' results are written"
            count = f"{len(failures)} of {len(self.rows)}"
            raise InputError(f"{count} inputs failed{advice}. The first: {failures[0]['message']}")

    def write_table(self, directory: Path) -> None:
        """Write `inputs.csv` into `directory`."""
        table = pd.DataFrame(self.rows).convert_dtypes()
        write_csv(directory / self.FILE_NAME, table[[*table.columns.drop("message"), "message"]])

    def list_anonymized_failures(self) -> list[dict[str, str]]:
        """Return each failed `input` with a `name` and a `cause` that omit directory names.

        A directory name may identify a patient.
        """
        failures = []
        for row_number, row in enumerate(self.rows, start=2):
            if row["status"] == "failed":
                path, location = Path(row["input"]), f"row {row_number} of {self.FILE_NAME}"
                is_file = get_file_type_from_name(path) is not FileType.UNKNOWN
                name = row.get("seriesuid") or (path.name if is_file else f"The input in {location}")
                cause = row["message"].removeprefix(f"{path}: ").removeprefix(f"{path}{os.sep}")
                cause = f"See {location}." if os.sep in cause else cause
                failures.append({"input": row["input"], "name": name, "cause": cause})
        return failures

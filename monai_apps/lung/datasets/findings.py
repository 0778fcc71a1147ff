"""Tables of points in scans: annotations, excluded findings and candidates, in LUNA16's columns."""

from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.io.tables import Table, read_table

POSITION_COLUMNS = ["coordX", "coordY", "coordZ"]
FINDING_COLUMNS = ["seriesuid", *POSITION_COLUMNS, "diameter_mm"]
CANDIDATE_COLUMNS = ["seriesuid", *POSITION_COLUMNS, "probability"]

# LUNA16 gives no size for most excluded findings, and scores them as this wide.
_UNSIZED_DIAMETER_MM = 10.0


def read_annotations(path: Path) -> pd.DataFrame:
    """Read a table of nodule centers and diameters, indexed by row number."""
    table = read_table(path, FINDING_COLUMNS, aliases={"diameter": "diameter_mm"})
    nodules = parse_points(table, FINDING_COLUMNS)
    if (is_invalid := nodules["diameter_mm"] <= 0).any():
        raise table.create_row_error(
            is_invalid.idxmax(), "diameter_mm is not positive. Expected the nodule's size."
        )
    if (is_duplicate := nodules.duplicated()).any():
        raise table.create_row_error(is_duplicate.idxmax(), "repeats an earlier nodule. Delete the row.")
    return nodules


def read_excluded(path: Path | None) -> pd.DataFrame:
    """Read a table of findings that are not scored. None gives an empty table."""
    if path is None:
        return create_finding_table("", np.empty((0, 4)))
    findings = parse_points(
        read_table(path, FINDING_COLUMNS, aliases={"diameter": "diameter_mm"}), FINDING_COLUMNS
    )
    findings.loc[findings["diameter_mm"] < 0, "diameter_mm"] = _UNSIZED_DIAMETER_MM
    return findings


def read_candidates(path: Path) -> pd.DataFrame:
    """Read a table of candidates and their scores."""
    return parse_points(read_table(path, CANDIDATE_COLUMNS), CANDIDATE_COLUMNS)


def parse_points(table: Table, columns: list[str]) -> pd.DataFrame:
    """Return the `seriesuid` column of `table`, and the remaining `columns` as numbers."""
    return pd.DataFrame(
        {
            "seriesuid": table.get_text_column("seriesuid"),
            **{name: table.get_numeric_column(name) for name in columns[1:]},
        }
    )


def group_by_scan(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, by scan id, the rows of x, y, z and diameter or score."""
    values = table.iloc[:, 1:5].to_numpy(float)
    return {str(uid): values[rows] for uid, rows in table.groupby("seriesuid").indices.items()}


def create_finding_table(uid: str, rows: np.ndarray) -> pd.DataFrame:
    """Return a table of the `rows` of x, y, z and diameter in the scan `uid`."""
    return pd.DataFrame(rows, columns=FINDING_COLUMNS[1:]).assign(seriesuid=uid)[FINDING_COLUMNS]

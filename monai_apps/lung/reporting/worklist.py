"""`worklist.csv`: one row per scan, by descending priority."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from monai_apps.errors import QualityFlag, get_messages
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.readers.validation import is_complete
from monai_apps.lung.reporting.nodule_table import describe_slice_numbering

FILE_NAME = "worklist.csv"

WorklistRow = dict[str, Any]

_COLUMNS = ["seriesuid", "status", "category", "findings", "largest_mm", "warnings", "slices"]
_IDENTITY_COLUMNS = ["patient_id", "patient_name", "date", "input"]


def create_worklist_row(
    scan: Scan, volume: Volume, nodules: Sequence[Nodule], warnings: Sequence[QualityFlag], source: str
) -> WorklistRow:
    """Return the row of a successfully analyzed scan, whose display path is `source`."""
    return {
        "seriesuid": scan.uid,
        "status": "ok",
        "category": lung_rads.categorize_scan([nodule.category for nodule in nodules], is_complete(warnings)),
        "findings": len(nodules),
        "largest_mm": max((nodule.mean_diameter_mm for nodule in nodules), default=None),
        "warnings": "; ".join(get_messages(warnings)),
        "slices": describe_slice_numbering(scan, volume),
        "patient_id": scan.patient,
        "patient_name": scan.study.patient_name,
        "date": scan.study.date,
        "input": source,
    }


def create_worklist(
    entries: Sequence[WorklistRow], failures: Sequence[dict[str, str]], identify: bool
) -> pd.DataFrame:
    """Return the table, sorted by category and then by size. Each failed input ranks as category 0."""
    analyzed_ids = {entry["seriesuid"] for entry in entries}
    failed = [
        {
            "seriesuid": failure["name"],
            "status": "failed",
            "warnings": failure["cause"],
            "input": failure["input"],
        }
        for failure in failures
        if failure["name"] not in analyzed_ids  # only its DICOM results failed
    ]
    rows = sorted([*entries, *failed], key=_get_sort_key)
    return pd.DataFrame(rows, columns=_COLUMNS + _IDENTITY_COLUMNS * identify).astype({"findings": "Int64"})


def _get_sort_key(entry: WorklistRow) -> tuple[int, float]:
    rank = lung_rads.CATEGORIES_BY_PRIORITY.index(entry.get("category", lung_rads.INCOMPLETE))
    return rank, -(entry.get("largest_mm") or 0)

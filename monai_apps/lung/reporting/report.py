"""The lung report: the worklist, and then each scan's findings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.errors import QualityFlag, get_messages
from monai_apps.geometry.volume import Volume
from monai_apps.io.html_reports import write_paginated_report
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.reporting.drawing import render_close_ups
from monai_apps.lung.reporting.nodule_table import describe_slice_numbering
from monai_apps.lung.reporting.projections import render_projections

_ID_SUFFIX_LENGTH = 8


def create_scan_heading(
    scan: Scan, volume: Volume, warnings: Sequence[QualityFlag], identify: bool, source: str
) -> dict[str, Any]:
    """Return the template values that describe `scan`. Its path, patient and date need `identify`."""
    details = [f"{len(volume.array)} slices, {volume.spacing_mm[0]:.3g} mm apart"]
    if scan.slices:
        uid = scan.uid if len(scan.uid) <= 2 * _ID_SUFFIX_LENGTH else f"…{scan.uid[-_ID_SUFFIX_LENGTH:]}"
        title = f"{scan.study.description or 'CT series'} ({uid})"
        details.append(f"series {scan.uid}")
    elif scan.path.name.startswith(scan.uid):
        title = scan.path.name
    else:  # another file has the same name, so the id ends with a hash
        title = f"{scan.path.name} ({scan.uid[-_ID_SUFFIX_LENGTH:]})"
    patient = [scan.study.patient_name, scan.patient, str(scan.study.date or "")] if identify else []
    details.append(source if identify else "")
    return {
        "title": title,
        "full_title": " · ".join(filter(None, [*patient, title])),
        "details": list(filter(None, details)),
        "counting": describe_slice_numbering(scan, volume),
        "warnings": get_messages(warnings),
    }


def render_scan_figures(
    volume: Volume, nodules: Sequence[Nodule], rows: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the template values of one scan's `nodules`, given their `rows` of `nodules.csv`."""
    return {
        "overviews": render_projections(
            volume, [(*nodule.center_lps, nodule.diameter_mm) for nodule in nodules]
        ),
        "findings": [
            row | {"views": render_close_ups(volume, nodule.center_lps, nodule.mask, nodule.long_axis_mm)}
            for row, nodule in zip(rows, nodules, strict=True)
        ],
    }


def write_report(
    output_dir: Path, worklist: pd.DataFrame, load_section: Callable[[str], dict[str, Any]], **values: Any
) -> None:
    """Write the paginated `report.html`. `load_section` returns a scan's heading and figures by its id."""

    def add_section(row: dict[Any, Any]) -> dict[str, Any]:
        return row | {"scan": load_section(row["seriesuid"]) if row["status"] == "ok" else None}

    rows = worklist.astype(object).where(worklist.notna(), "").to_dict("records")
    values |= {"lung_rads": lung_rads.VERSION, "failed": int((worklist["status"] != "ok").sum())}
    write_paginated_report(output_dir, Path(__file__).with_suffix(".html"), rows, add_section, **values)

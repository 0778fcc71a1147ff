"""The writer of the results of `compare`."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.errors import (
    InputError,
    QualityFlag,
    Refusal,
    collect_warnings,
    get_messages,
    isolate_input_errors,
)
from monai_apps.io import html_reports
from monai_apps.io.files import PathLike
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.tables import write_csv
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.anatomy import Anatomy
from monai_apps.lung.analysis.counting import check_finding_count
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.longitudinal.changes import Change, Track, track_findings
from monai_apps.lung.longitudinal.matching import Observation, TimePoint
from monai_apps.lung.longitudinal.registration import MIN_MEDIAN_NCC, RegistrationImage, register_scans
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.discovery import find_single_scan
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.readers.validation import is_complete
from monai_apps.lung.reporting.drawing import CloseUp, render_close_ups
from monai_apps.lung.reporting.nodule_table import get_slice_number
from monai_apps.lung.reporting.projections import render_projections
from monai_apps.lung.reporting.report import create_scan_heading
from monai_apps.runtime.writers import OutputWriter

logger = logging.getLogger(__name__)

_FILE_NAME = "changes.csv"
_ROLES = ("prior", "current")
_NODULE_COLUMNS = {
    "mm": "mean_diameter_mm",
    "volume_mm3": "volume_mm3",
    "type": "type",
    "solid_mm": "solid_mm",
}
_COLUMNS = [
    *POSITION_COLUMNS, "change", "prior_mm", "current_mm", "prior_volume_mm3", "current_volume_mm3",
    "doubling_days", "category", "finding", "side", "prior_type", "current_type", "prior_solid_mm",
    "current_solid_mm", "prior_slice", "current_slice", *(f"prior_{name}" for name in POSITION_COLUMNS),
    "days", "note",
]  # fmt: skip
_INTEGER_DTYPES = dict.fromkeys(["prior_slice", "current_slice", "days"], "Int64")


@dataclass
class AnalyzedScan:
    """A scan with its candidates, registration image and warnings."""

    scan: Scan
    time_point: TimePoint
    registration_image: RegistrationImage
    warnings: list[QualityFlag]


@dataclass
class ComparisonWriter(OutputWriter):
    """Tracks the findings of two scans and writes the results. It shares the arguments of `compare`."""

    COMMAND = "compare"

    detector: NoduleDetector
    output_dir: PathLike | None = None
    false_positives: float | None = None
    report: bool = False
    identify: bool = False
    days: int | None = None

    def __post_init__(self) -> None:
        self.threshold = self.detector.get_threshold(self.false_positives)

    def list_outputs(self) -> tuple[list[str], dict[str, bool]]:
        """Return the tables, and whether the report is requested."""
        return [_FILE_NAME, InputStatusTable.FILE_NAME], {html_reports.REPORT_FILE_NAME: self.report}

    def find_inputs(self, sources: list[object]) -> list[Scan]:
        """Return the prior and the current scan. An in-memory image is named after its role."""
        scans = (find_single_scan(source, self.scanner) for source in sources)
        return [
            scan if scan.image is None else replace(scan, uid=role, path=Path(role))
            for role, scan in zip(_ROLES, scans, strict=True)
        ]

    def analyze_scan(self, scan: Scan) -> AnalyzedScan:
        """Detect the candidates of `scan`, and prepare it for registration."""
        pipeline, detector = LungPipeline(self.detector), self.detector
        try:
            with collect_warnings() as warnings, isolate_input_errors(scan.path):
                [sample] = pipeline.preprocess(scan)
                [candidates], scan, volume = pipeline.infer([sample]), sample.scan, sample.volume
                (anatomy := Anatomy(volume)).warn_about_scan()
                check_finding_count(candidates, detector.get_threshold(), volume)
                thickness_mm = scan.get_slice_thickness(volume)
                time_point = TimePoint(volume, anatomy, candidates, thickness_mm, detector.diameter_offset_mm)
                return AnalyzedScan(scan, time_point, RegistrationImage(sample.image, sample.lungs), warnings)
        except Refusal as error:  # the message may name the temporary directory of an archive
            raise InputError(self.scanner.to_display_path(error)) from error

    def write_results(self, results: list[AnalyzedScan]) -> pd.DataFrame:
        """Register the prior and the current scan, track their findings, and publish the results."""
        prior, current = results
        names = [self.scanner.to_display_path(result.scan.path) for result in results]
        registration = register_scans(current.registration_image, prior.registration_image)
        if registration.median_ncc < MIN_MEDIAN_NCC:
            raise InputError(
                f"{names[0]} and {names[1]}: cannot be registered, as their vessels do not match "
                f"(correlation {registration.median_ncc:.2f}, under {MIN_MEDIAN_NCC}). "
                "Check that both show the same patient's lungs."
            )
        if np.array_equal(prior.time_point.volume.array, current.time_point.volume.array):
            current.warnings.append(
                QualityFlag("note", "both scans contain the same images, so nothing can have changed")
            )
        tracks = track_findings(prior.time_point, current.time_point, registration, self.threshold)
        tracks.sort(key=self._get_sort_key)
        rows = [self._create_row(number, track, results) for number, track in enumerate(tracks, start=1)]
        table, statuses = pd.DataFrame(rows, columns=_COLUMNS).astype(_INTEGER_DTYPES), InputStatusTable()
        for name, role, result in zip(names, _ROLES, results, strict=True):
            statuses.add_ok_row(name, get_messages(result.warnings), seriesuid=result.scan.uid, visit=role)
        self.scanner.append_status_rows(statuses)
        category = lung_rads.categorize_scan([row["category"] for row in rows], is_complete(current.warnings))
        counts = ", ".join(f"{count} {change}" for change, count in Counter(table["change"]).items())
        logger.info("%s; category %s", counts or "No finding in either scan", category)
        if self.output:
            write_csv(self.staging_directory / _FILE_NAME, table)
            statuses.write_table(self.staging_directory)
        if self.report:
            self._write_report(results, names, tracks, rows, category)
        self.publish(statuses)
        return table

    def _get_sort_key(self, track: Track) -> tuple[int, int, float]:
        rank = lung_rads.CATEGORIES_BY_PRIORITY.index(track.compute_category(self.days))
        return rank, list(Change).index(track.change), -track.current.diameter_mm

    def _create_row(self, number: int, track: Track, results: list[AnalyzedScan]) -> dict[str, Any]:
        nodule, doubling_days = (
            track.current.nodule or track.prior.nodule,
            track.compute_doubling_days(self.days),
        )
        assert nodule
        row = dict(zip(POSITION_COLUMNS, track.current.position_lps.round(2).tolist(), strict=True)) | {
            "change": track.change.value,
            "doubling_days": np.nan if doubling_days is None else round(doubling_days, 1),
            "category": track.compute_category(self.days),
            "finding": number,
            "side": nodule.side,
            "days": self.days,
            "note": track.note,
        }
        row |= {
            f"prior_{name}": round(coordinate, 2)
            for name, coordinate in zip(POSITION_COLUMNS, track.prior.position_lps, strict=True)
        }
        for role, result, observation in zip(_ROLES, results, (track.prior, track.current), strict=True):
            if observation.nodule:
                row |= {
                    f"{role}_{name}": observation.nodule.to_row()[column]
                    for name, column in _NODULE_COLUMNS.items()
                }
            if observation.time_point.volume.contains(observation.position_lps):
                row[f"{role}_slice"] = get_slice_number(
                    result.scan, observation.time_point.volume, observation.position_lps
                )
        return row

    def _write_report(
        self,
        results: list[AnalyzedScan],
        names: list[str],
        tracks: list[Track],
        rows: list[dict[str, Any]],
        category: str,
    ) -> None:
        scans = {}
        for role, result, name in zip(_ROLES, results, names, strict=True):
            volume, observations = result.time_point.volume, [getattr(track, role) for track in tracks]
            scans[role] = create_scan_heading(result.scan, volume, result.warnings, self.identify, name) | {
                "overview": render_projections(
                    volume, [(*item.position_lps, item.diameter_mm) for item in observations]
                )[0],
                "views": [
                    _render_views(item, track) for item, track in zip(observations, tracks, strict=True)
                ],
            }
        html_reports.write_html_report(
            self.staging_directory,
            Path(__file__).with_suffix(".html"),
            scans=scans,
            rows=[dict.fromkeys(_COLUMNS) | row for row in rows],
            category=category,
            days=self.days,
            lung_rads=lung_rads.VERSION,
            model=self.detector.digest,
        )


def _render_views(observation: Observation, track: Track) -> list[CloseUp]:
    """Return close-ups of `observation`, at a scale that is common to both time points of `track`."""
    long_mm = max(item.nodule.long_axis_mm for item in (track.prior, track.current) if item.nodule)
    mask = observation.nodule.mask if observation.nodule else None
    return render_close_ups(observation.time_point.volume, observation.position_lps, mask, long_mm)

"""The writer of the results of `detect`."""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.errors import InputError, QualityFlag, Refusal, get_messages
from monai_apps.geometry.rasterization import rasterize_findings
from monai_apps.geometry.volume import Volume
from monai_apps.io import html_reports
from monai_apps.io.files import PathLike
from monai_apps.io.input_scanner import to_source_list
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.tables import write_csv
from monai_apps.lung.analysis.lung_masks import NoLungsError
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.datasets.findings import CANDIDATE_COLUMNS, POSITION_COLUMNS
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import ScanPrediction
from monai_apps.lung.readers.discovery import gather_scans
from monai_apps.lung.readers.formats import write_nifti
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.reporting import nodule_table, worklist
from monai_apps.lung.reporting.report import create_scan_heading, render_scan_figures, write_report
from monai_apps.runtime.result_cache import InputResult
from monai_apps.runtime.writers import ResultWriter

logger = logging.getLogger(__name__)

_MASK_SUFFIX = "_nodules.nii.gz"
_TABLES = ["candidates.csv", "nodules.csv", worklist.FILE_NAME, InputStatusTable.FILE_NAME]


@dataclass(kw_only=True)
class ScanResult(InputResult):
    """One scan's rows of each table. Its directory contains its report `section` and its `files`."""

    source: str = ""
    uid: str = ""
    patient: str = ""
    no_lungs: str = ""
    candidates: list[tuple[Any, ...]] = field(default_factory=list)
    nodules: list[dict[str, Any]] = field(default_factory=list)
    entry: worklist.WorklistRow = field(default_factory=dict)

    @property
    def files(self) -> Path:
        """The directory of the files that it adds to the output directory."""
        return self.directory / "files"


@dataclass
class DetectionWriter(ResultWriter[Scan, ScanResult]):
    """Writes the results of `detect`, whose arguments it shares."""

    COMMAND = "detect"
    RESULT_TYPE = ScanResult

    detector: NoduleDetector
    output_dir: PathLike | None = None
    false_positives: float | None = None
    masks: bool = False
    dicom: bool = False
    report: bool = False
    identify: bool = False

    def __post_init__(self) -> None:
        self.detector.get_threshold(self.false_positives)

    def list_outputs(self) -> tuple[list[str], dict[str, bool]]:
        """Return the tables, and whether each optional output is requested."""
        return _TABLES, {"masks": self.masks, "dicom": self.dicom, html_reports.REPORT_FILE_NAME: self.report}

    def find_inputs(self, sources: object) -> list[Scan]:
        """Return the scans among `sources`. The scanner records all other files."""
        return gather_scans(to_source_list(sources), self.scanner)

    def validate_output_names(self, scans: list[Scan]) -> None:
        """Raise `OutputError` if the masks of `scans` would overwrite the user's files."""
        if self.output and self.masks:
            self.output.validate_names(map(_get_mask_name, scans))

    def get_cache_context(self) -> object:
        """Return the values on which all cached results depend."""
        settings = self.false_positives, self.masks, self.dicom, self.report, self.identify
        return self.detector.digest, self.detector.device_context, settings

    def get_cache_key(self, scan: Scan) -> tuple[list[object], list[Path]]:
        """Return the identifiers and the files on which the result of `scan` depends."""
        return [scan.path, scan.uid, scan.patient], scan.files if scan.image is None else []

    def add_prediction(
        self, result: ScanResult, item: Scan, prediction: ScanPrediction, warnings: list[QualityFlag]
    ) -> None:
        """Add a scan's findings. They remain if writing DICOM then fails."""
        self._identify_scan(result, item)
        self._add_findings(prediction, warnings, result)
        if self.dicom:
            self._write_dicom(prediction, warnings, result.files / "dicom")

    def add_error(self, result: ScanResult, item: Scan, error: Refusal, sample: Any = None) -> None:
        """Record a failed scan. `write_results` decides the status of one without lungs."""
        self._identify_scan(result, item)
        if isinstance(error, NoLungsError):
            result.no_lungs = self.scanner.to_display_path(error)
        else:
            result.add_row(result.source, "failed", self.scanner.to_display_path(error), seriesuid=item.uid)

    def _identify_scan(self, result: ScanResult, scan: Scan) -> None:
        result.source, result.uid, result.patient = (
            self.scanner.to_display_path(scan.path),
            scan.uid,
            scan.patient,
        )

    def write_results(self, results: list[ScanResult]) -> pd.DataFrame:
        """Publish all results and return the rows of `nodules.csv`, or then raise if any input failed."""
        statuses = _collect_statuses(results)
        self.scanner.append_status_rows(statuses)
        statuses.raise_if_no_result()
        nodules = [row for result in results for row in result.nodules]
        table = pd.DataFrame(nodules, columns=nodule_table.COLUMNS)
        if self.output:
            self._write_batch_outputs(results, table, statuses)
        logger.info("%s", self.detector.describe_rate(self.false_positives))
        self.publish(statuses)
        return table

    def _add_findings(
        self, prediction: ScanPrediction, warnings: list[QualityFlag], result: ScanResult
    ) -> None:
        scan, volume, nodules, source = prediction.scan, prediction.volume, prediction.nodules, result.source
        rows = nodule_table.create_finding_rows(scan, volume, nodules)
        entry = worklist.create_worklist_row(scan, volume, nodules, warnings, source)
        if self.report:
            heading = create_scan_heading(scan, volume, warnings, self.identify, source)
            result.save_json("section", heading | render_scan_figures(volume, nodules, rows))
        if self.masks:
            like = None if scan.slices else scan.path
            write_nifti(result.files / _get_mask_name(scan), rasterize_nodules(volume, nodules), like)
        # Assigned last, so that a scan that fails above appears in no table.
        result.candidates = [
            (scan.uid, *candidate.center_lps, candidate.probability) for candidate in prediction.candidates
        ]
        result.nodules, result.entry = rows, entry
        logger.info("%s: %d %s", source, len(nodules), "nodule" if len(nodules) == 1 else "nodules")
        result.add_ok_row(source, get_messages(warnings), seriesuid=scan.uid, nodules=len(nodules))

    def _write_dicom(self, prediction: ScanPrediction, warnings: list[QualityFlag], directory: Path) -> None:
        from monai_apps.lung.reporting.dicom_results import write_dicom  # highdicom is slow to import

        scan, volume, nodules = prediction.scan, prediction.volume, prediction.nodules
        if not scan.slices:
            raise InputError(f"{scan.path}: is not DICOM, so DICOM results cannot refer to it. Use --masks.")
        mask = rasterize_nodules(volume, nodules)
        rate = self.detector.describe_rate(self.false_positives)
        write_dicom(directory, scan, mask, nodules, self.detector.digest, warnings, rate)

    def _write_batch_outputs(
        self, results: list[ScanResult], nodules: pd.DataFrame, statuses: InputStatusTable
    ) -> None:
        candidates = pd.DataFrame(
            [row for result in results for row in result.candidates], columns=CANDIDATE_COLUMNS
        )
        write_csv(
            self.staging_directory / "candidates.csv", candidates.round(dict.fromkeys(POSITION_COLUMNS, 2))
        )
        write_csv(self.staging_directory / "nodules.csv", nodules)
        statuses.write_table(self.staging_directory)
        entries = [result.entry for result in results if result.entry]
        scans = worklist.create_worklist(entries, statuses.list_anonymized_failures(), self.identify)
        write_csv(self.staging_directory / worklist.FILE_NAME, scans)
        for result in results:
            if result.files.is_dir():
                shutil.copytree(result.files, self.staging_directory, dirs_exist_ok=True)
        if self.report:
            results_by_uid = {result.uid: result for result in results}
            write_report(
                self.staging_directory,
                scans,
                lambda uid: results_by_uid[uid].load_json("section"),
                rate=self.detector.describe_rate(self.false_positives),
                model=self.detector.digest,
                identify=self.identify,
            )


def _get_mask_name(scan: Scan) -> str:
    return f"masks/{scan.file_name}{_MASK_SUFFIX}"


def _collect_statuses(results: list[ScanResult]) -> InputStatusTable:
    """Return the status of every scan."""
    statuses = InputStatusTable([row for result in results for row in result.rows])
    patients = {result.patient for result in results if result.patient and result.has_result}
    for result in results:
        if result.no_lungs:
            # A head or pelvis series is an ordinary part of a study that also has a chest series.
            status = "skipped" if result.patient in patients else "failed"
            statuses.add_row(result.source, status, result.no_lungs, seriesuid=result.uid)
    return statuses


def rasterize_nodules(scan: Volume, nodules: list[Nodule]) -> Volume:
    """Return a label volume on the grid of `scan`, with `nodules` numbered from 1."""
    return rasterize_findings(scan, [(nodule.mask, number) for number, nodule in enumerate(nodules, start=1)])

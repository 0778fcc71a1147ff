"""Writing the tables, masks and report of `classify`."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch
from monai_apps.breast.pipeline import FrameOutput
from monai_apps.breast.readers.samples import FrameSample, find_records
from monai_apps.breast.reporting.aggregation import aggregate_predictions
from monai_apps.breast.reporting.remediation import get_remediation_message
from monai_apps.breast.reporting.report import BreastReport
from monai_apps.errors import InputError, QualityFlag, Refusal, get_messages
from monai_apps.io import html_reports
from monai_apps.io.files import PathLike, atomic_write, shorten_file_stem
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.tables import write_csv
from monai_apps.runtime.result_cache import InputResult
from monai_apps.runtime.writers import ResultWriter

logger = logging.getLogger(__name__)

_MASKS = "masks"
_TABLES = ["predictions.csv", "summary.csv", "neighbours.csv", InputStatusTable.FILE_NAME]


@dataclass(kw_only=True)
class ImageResult(InputResult):
    """What one image, or all the frames of a loop, add to the tables.

    Its directory holds each frame's outline and its section of the report, under the frame's number.

    Attributes:
        file: The path that the frames share.
        frames: Their numbers, or 0 for a still.
        predictions: Their rows of `predictions.csv`.
        neighbors: Their rows of `neighbours.csv`.
    """

    file: str = ""
    frames: list[int] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    neighbors: list[dict[str, Any]] = field(default_factory=list)


FrameReference = tuple[ImageResult, int]  # of a row of `predictions.csv`: its result, and its frame's number


@dataclass
class BreastResultWriter(ResultWriter[Record, ImageResult]):
    """Writes the results of `classify`, whose arguments it shares."""

    COMMAND = "classify"
    RESULT_TYPE = ImageResult

    classifier: LesionClassifier
    output_dir: PathLike | None = None
    model: PathLike | None = None
    masks: bool = False
    report: bool = False
    training_data: PathLike | None = None
    identify: bool = False
    unusable: InputStatusTable = field(default_factory=InputStatusTable)

    def __post_init__(self) -> None:
        if self.masks and not self.classifier.encoder.can_outline:
            raise InputError(
                f"{self.model}: has not learnt to outline. Use another model, or leave out --masks."
            )
        report = self.report and BreastReport(self.classifier, self.model, self.training_data, self.identify)
        self.page = report or None

    def list_outputs(self) -> tuple[list[str], dict[str, bool]]:
        """Return the tables, and whether each optional output is requested."""
        return _TABLES, {_MASKS: self.masks, html_reports.REPORT_FILE_NAME: self.report}

    def find_inputs(self, images: Any) -> list[Record]:
        """The records to read. Whatever else is there gets its row in `write_results`."""
        return find_records(images, self.scanner, self.unusable)

    def validate_output_names(self, record: list[Record]) -> None:
        """Raise `OutputError` if the mask of a still image would overwrite a file of the user's."""
        if self.output and self.masks:
            self.output.validate_names(_create_mask_names((str(record.path), 0) for record in record))

    def get_cache_context(self) -> object:
        """Return the settings on which every cached result depends."""
        return self.classifier.digest, self.classifier.compute, self.masks, self.page and self.page.case_files

    def get_cache_key(self, record: Record) -> tuple[list[object], list[Path]]:
        """Return the record's identifiers and files. An in-memory image is not cached."""
        if record.pixels is not None:
            return [], []
        return list(vars(record).values()), list(filter(None, [record.path, record.mask]))

    def add_prediction(
        self,
        result: ImageResult,
        item: Record,
        prediction: tuple[FrameSample, FrameOutput | None],
        warnings: list[QualityFlag],
    ) -> None:
        """Add a frame's rows, or the status of a frame without an image."""
        frame, output = prediction
        if output is None:
            result.add_row(frame.name, frame.status, *frame.messages)
        else:
            self._add_frame(result, frame, *output)
            result.add_ok_row(frame.name, [*frame.messages, *get_messages(warnings)])

    def add_error(
        self, result: ImageResult, item: Record, error: Refusal, sample: FrameSample | None = None
    ) -> None:
        """Record a failed frame or file."""
        name = sample.name if sample else self.scanner.to_display_path(item.path)
        result.add_row(name, "failed", self.scanner.to_display_path(error))

    def _add_frame(
        self,
        result: ImageResult,
        item: FrameSample,
        encoded: EncodedBatch,
        columns: dict[str, Any],
        nearest: list[dict[str, Any]],
    ) -> None:
        """Add what the classifier gave for an item."""
        assert item.preprocessed
        image, mask = {"image": item.name}, {"mask": item.mask or np.nan}
        # `mask` is older than the columns from `ood_reason` on, and keeps its place.
        earlier = dict(takewhile(lambda cell: cell[0] != "ood_reason", columns.items()))
        identifiers = {"patient": item.patient or np.nan, "site": item.site or np.nan}
        prediction = image | earlier | mask | columns | identifiers
        if self.masks or self.page:
            [outline] = self.classifier.segment_lesions([item.preprocessed], encoded)
            if self.masks:
                with atomic_write(result.directory / f"{item.frame}.png") as partial:
                    item.preprocessed.paste_into_frame(outline).save(partial)
            if self.page:
                section = self.page.create_section(item.preprocessed, outline, encoded, prediction, nearest)
                result.save_json(str(item.frame), section)
        result.file = item.name.removesuffix(f"#{item.frame}") if item.frame else item.name
        result.frames.append(item.frame)
        result.predictions.append(prediction)
        result.neighbors += [image | neighbor | mask for neighbor in nearest]

    def write_results(self, results: list[ImageResult]) -> pd.DataFrame:
        """Publish all results and return the rows of `predictions.csv`, or then raise if any input failed."""
        statuses = InputStatusTable([row for result in (self.unusable, *results) for row in result.rows])
        statuses.raise_if_no_result()
        frame_references = [(result, frame) for result in results for frame in result.frames]
        table = pd.DataFrame(row for result in results for row in result.predictions).round(6)
        table = table.drop(columns=[name for name in ("patient", "site") if table[name].isna().all()])
        if self.masks:
            table["outline"] = _create_mask_names((result.file, frame) for result, frame in frame_references)
        logger.info("Classified %d; flagged for review: %d", len(table), table["is_ood"].sum())
        if remedy := get_remediation_message(table):
            logger.warning("%s", remedy)
        if self.output:
            neighbors = pd.DataFrame(row for result in results for row in result.neighbors)
            write_csv(self.staging_directory / "neighbours.csv", neighbors.round(4))
            statuses.write_table(self.staging_directory)
            self._write_outputs(frame_references, table, advice=remedy, failed=len(statuses.failures))
        self.publish(statuses)
        return table

    def _write_outputs(
        self, frame_references: list[FrameReference], table: pd.DataFrame, **notes: Any
    ) -> None:
        write_csv(self.staging_directory / "predictions.csv", table)
        write_csv(
            self.staging_directory / "summary.csv",
            aggregate_predictions(table, [result.file for result, _ in frame_references]),
        )
        if self.masks:
            (self.staging_directory / _MASKS).mkdir()
            for name, (result, frame) in zip(table["outline"], frame_references, strict=True):
                shutil.copyfile(result.directory / f"{frame}.png", self.staging_directory / name)
        if self.page:
            self.page.write(
                self.staging_directory,
                table,
                lambda row: frame_references[row][0].load_json(str(frame_references[row][1])),
                **notes,
            )


def _create_mask_names(frames: Iterable[tuple[str, int]]) -> list[str]:
    """Return a mask path for each (file, frame number). A case-insensitive duplicate gets a suffix, `-2`."""
    names, name_counts = [], Counter[str]()
    for file, frame_number in frames:
        path = Path(file)
        stem = shorten_file_stem(path.name if path.suffix[1:].isdigit() else path.stem)  # a UID has no suffix
        name = stem = f"{stem}_{frame_number}" if frame_number else stem
        while name_counts[name.casefold()]:
            name_counts[stem.casefold()] += 1
            name = f"{stem}-{name_counts[stem.casefold()]}"
        name_counts[name.casefold()] += 1
        names.append(f"{_MASKS}/{name}_lesion.png")
    return names

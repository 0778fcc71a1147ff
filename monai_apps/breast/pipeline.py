"""The inference stages of `classify`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.model.classifier import BATCH_SIZE, LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch
from monai_apps.breast.readers.samples import FrameSample, read_samples
from monai_apps.io.input_scanner import InputScanner

# The encoded frame, its row of `predictions.csv`, and its rows of `neighbours.csv`.
FrameOutput = tuple[EncodedBatch, dict[str, Any], list[dict[str, Any]]]


@dataclass
class BreastPipeline:
    """The `Pipeline` of `classify`. A frame without an image has the output None."""

    classifier: LesionClassifier
    scanner: InputScanner
    batch_size = BATCH_SIZE

    def preprocess(self, record: Record) -> Iterator[FrameSample]:
        """Yield the record's frames."""
        return read_samples(record, self.scanner)

    def infer(self, frames: Sequence[FrameSample]) -> list[FrameOutput | None]:
        """Classify the frames that have an image, as one batch."""
        if not (preprocessed_images := [frame.preprocessed for frame in frames if frame.preprocessed]):
            return [None] * len(frames)
        encoded = self.classifier.encode(preprocessed_images)
        outputs = (
            (encoded.select_rows([row]), *rows)
            for row, rows in enumerate(self.classifier(preprocessed_images, encoded))
        )
        return [next(outputs) if frame.preprocessed else None for frame in frames]

    def postprocess(
        self, frame: FrameSample, output: FrameOutput | None
    ) -> tuple[FrameSample, FrameOutput | None]:
        """Pair the output with its frame."""
        return frame, output

"""The results of the bundle's `inference` run."""

from typing import Any

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.reporting.writer import BreastResultWriter, ImageResult
from monai_apps.engines.result_handler import ResultWriterHandler


class ClassificationWriter(ResultWriterHandler):
    """Passes each `prediction` to a `BreastResultWriter`, whose arguments it takes."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(BreastResultWriter(**arguments), Record)

    def add_sample(self, result: ImageResult, sample: dict[str, Any]) -> None:
        """Add one frame's rows or failure."""
        to_display_path, frame = self.writer.scanner.to_display_path, sample.get("frame")
        name = to_display_path(frame.name if frame else sample["source"])
        if "failure" in sample:
            status = frame.status if frame and not frame.preprocessed else "failed"
            result.add_row(name, status, to_display_path(sample["failure"]))
        else:
            frame = sample["frame"]._replace(name=name, preprocessed=sample["preprocessed"])
            output = sample["encoded"], sample["prediction"], sample["neighbours"]
            self.writer.add_prediction(result, None, (frame, output), sample["warnings"])

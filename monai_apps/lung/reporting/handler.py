"""The handler that writes the results of the bundle's `inference` run."""

from typing import Any

from monai_apps.engines.result_handler import ResultWriterHandler
from monai_apps.lung.pipeline import ScanPrediction
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.reporting.writer import DetectionWriter, ScanResult
from monai_apps.runtime.batch import record_errors


class DetectionHandler(ResultWriterHandler):
    """Writes the outputs of `detect` from each sample's `nodules`. See `DetectionWriter` for arguments."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(DetectionWriter(**arguments), Scan)

    def add_sample(self, result: ScanResult, sample: dict[str, Any]) -> None:
        """Add one scan's findings or failure."""
        scan = sample.get("scan", sample["image"])
        with record_errors(self.writer, result, scan):
            if "failure" in sample:
                raise sample["failure"]
            prediction = ScanPrediction(scan, sample["volume"], sample["candidates"], sample["nodules"])
            self.writer.add_prediction(result, scan, prediction, sample["warnings"])

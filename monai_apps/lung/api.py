"""The functions behind the `detect` and `compare` commands. `froc` is in `metrics`, without PyTorch."""

import pandas as pd

from monai_apps.errors import collect_warnings
from monai_apps.io.files import PathLike
from monai_apps.lung.longitudinal.interval import determine_interval
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.reporting.writer import DetectionWriter
from monai_apps.runtime.batch import run_batch
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.threads import parallel_map


def detect(
    scans: object,
    output_dir: PathLike | None = None,
    model: PathLike | None = None,
    *,
    false_positives: float | None = None,
    masks: bool = False,
    dicom: bool = False,
    report: bool = False,
    identify: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> pd.DataFrame:
    """Detect lung nodules in CT scans, and write `worklist.csv`, `nodules.csv` and the other tables.

    The same call resumes an interrupted run.

    Args:
        scans: Files, zip archives or directories to search; or `MetaTensor`s or SimpleITK images in HU.
        output_dir: The output directory, where earlier results move to `previous/`. None writes nothing.
        model: A model file. None selects the pretrained model.
        false_positives: The accepted false positives per scan: 0.125, 0.25, 0.5, 1, 2, 4 or 8.
        masks: Also write `masks/SERIESUID_nodules.nii.gz` on each scan's own grid.
        dicom: Also write a SEG and a measurement report into `dicom/` for each DICOM series.
        report: Also write `report.html`.
        identify: Include patient names, ids, dates and full paths in the worklist and the report.
        device: `auto`, `cpu` or `cuda:N`.
        precision: `auto`, `float32`, `bfloat16` or `float16`.

    Returns:
        The rows of `nodules.csv`.

    Raises:
        Refusal: If any input failed, after the other inputs' results are written.
    """
    detector = NoduleDetector.load(model, DeviceContext(device, precision))
    writer = DetectionWriter(detector, output_dir, false_positives, masks, dicom, report, identify)
    return run_batch(LungPipeline(detector, false_positives), writer, scans)


def compare(
    prior: object,
    current: object,
    output_dir: PathLike | None = None,
    model: PathLike | None = None,
    *,
    days: int | None = None,
    false_positives: float | None = None,
    report: bool = False,
    identify: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> pd.DataFrame:
    """Track the lung nodules between two scans of a patient, and write `changes.csv` and `inputs.csv`.

    Args:
        prior: The earlier scan: any input of `detect` that contains exactly one scan.
        current: The later scan.
        output_dir: The output directory. None writes nothing.
        model: A model file. None selects the pretrained model.
        days: The interval between the scans. None takes it from their DICOM dates.
        false_positives: The accepted false positives per scan; see `detect`.
        report: Also write `report.html`.
        identify: Include the patient's name and id, the dates and full paths in the report.
        device: `auto`, `cpu` or `cuda:N`.
        precision: `auto`, `float32`, `bfloat16` or `float16`.

    Returns:
        The rows of `changes.csv`, by descending priority.

    Raises:
        Refusal: If the scans are of different patients or in the wrong order, or cannot be registered.
    """
    from monai_apps.lung.reporting.comparison import ComparisonWriter  # `detect` starts without registration

    detector = NoduleDetector.load(model, DeviceContext(device, precision))
    writer = ComparisonWriter(detector, output_dir, false_positives, report, identify)
    with writer.scanner, writer.open():
        scans = writer.find_inputs([prior, current])
        names = writer.scanner.to_display_path(f"{scans[0].path} and {scans[1].path}")
        with collect_warnings() as date_warnings:
            writer.days = determine_interval(scans[0], scans[1], days, names)
        with parallel_map(writer.analyze_scan, scans) as analyzed_scans:
            results = list(analyzed_scans)
        results[1].warnings += date_warnings
        return writer.write_results(results)

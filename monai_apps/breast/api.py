"""The `classify` and `recalibrate` jobs."""

import logging
from collections.abc import Iterable, Iterator
from itertools import batched, chain
from pathlib import Path

import pandas as pd

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.model.classifier import BATCH_SIZE, LesionClassifier
from monai_apps.breast.pipeline import BreastPipeline
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.samples import FrameSample, Images, find_records, read_samples
from monai_apps.breast.reporting.writer import BreastResultWriter
from monai_apps.errors import InputError
from monai_apps.io.files import PathLike
from monai_apps.io.input_scanner import InputScanner
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.runtime.batch import run_batch
from monai_apps.runtime.devices import DeviceContext

logger = logging.getLogger(__name__)


def classify(
    images: Images,
    output_dir: PathLike | None = None,
    model: PathLike | None = None,
    *,
    masks: bool = False,
    report: bool = False,
    training_data: PathLike | None = None,
    identify: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> pd.DataFrame:
    """Classify ultrasound images, and write `predictions.csv` and the tables that go with it.

    If it is stopped, the same call finishes what is left.

    Args:
        images: Files, directories or zips to search, manifests that give each image's mask or box, Pillow
            images, or arrays of shape (height, width) or (height, width, 3).
        output_dir: Where to write, if anywhere. Earlier results there are moved to `previous/`.
        model: A model file, by default the shipped one.
        masks: Also write each lesion's outline, on the image's own pixels, as `masks/NAME_lesion.png`.
        report: Also write `report.html`.
        training_data: The dataset that the model was trained on, for the report to show similar cases.
        identify: Let the report show whole paths and patients.
        device: `auto`, `cpu` or `cuda:N`.
        precision: `auto`, `float32`, `bfloat16` or `float16`.

    Returns:
        The rows of `predictions.csv`: one for each image, each frame of a loop, and each of several masks.
        An image without a file is called `image N`, by its place among the inputs.

    Raises:
        Refusal: If any input could not be used, after the others' results are written.
    """
    classifier = LesionClassifier.load(model, DeviceContext(device, precision))
    writer = BreastResultWriter(classifier, output_dir, model, masks, report, training_data, identify)
    return run_batch(BreastPipeline(classifier, writer.scanner), writer, images)


def read_batches(records: Iterable[Record], inputs: InputScanner) -> Iterator[list[FrameSample]]:
    """Yield the records' samples in batches, so that a long cine loop is never entirely in memory."""
    items = chain.from_iterable(read_samples(record, inputs) for record in records)
    return map(list, batched(items, BATCH_SIZE, strict=False))


def recalibrate(
    images: Images,
    output_dir: PathLike,
    model: PathLike | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
) -> Path:
    """Write `output_dir/model.pt`: the model, with p-values measured against a new site's images.

    The images need no labels, but should show the subtypes that the model knows, one image a patient.
    Only `unfamiliar` changes: other organs are still flagged, and do not count.
    The arguments are as for `classify`.
    """
    with InputScanner() as inputs, OutputDirectory(output_dir, "recalibrate", ["model.pt"]) as output:
        staging, statuses = output.open(), InputStatusTable()
        records = find_records(images, inputs, statuses)
        statuses.raise_if_any_failed()
        classifier = LesionClassifier.load(model, DeviceContext(device, precision))
        count = classifier.recalibrate(
            _select_calibration_images(batch) for batch in read_batches(records, inputs)
        )
        classifier.save(staging / "model.pt")
        output.publish()
    logger.info("Recalibrated on %d images; use it with --model %s", count, output.path / "model.pt")
    return output.path / "model.pt"


def _select_calibration_images(items: list[FrameSample]) -> list[PreprocessedImage]:
    """Return the images without quality flags, and raise for a failed input."""
    for item in items:
        if item.status == "failed":
            raise InputError(*item.messages)
        if item.preprocessed and item.preprocessed.quality_flags:
            logger.warning("Not used: %s: %s", item.name, "; ".join(item.messages))
    return [item.preprocessed for item in items if item.preprocessed and not item.preprocessed.quality_flags]

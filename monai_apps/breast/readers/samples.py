"""Converting the inputs of `classify` to one sample per lesion and frame."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from monai_apps.breast.datasets.loading import find_inputs
from monai_apps.breast.datasets.records import Record
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.images import NotAnImageError, Pixels
from monai_apps.errors import InputError, Refusal, collect_warnings, get_messages, isolate_input_errors
from monai_apps.io.files import PathLike
from monai_apps.io.input_scanner import InputScanner
from monai_apps.io.input_status import InputStatusTable

Images = PathLike | Pixels | Iterable[PathLike | Pixels]


class FrameSample(NamedTuple):
    """One lesion in one frame, or the reason why an input has no sample.

    Attributes:
        name: The path, followed in a loop by `#` and the frame's number from 1.
        preprocessed: None if there is a problem.
        mask: The name of the lesion's mask file, if it has one.
        status: As in `inputs.csv`.
        messages: The problem, or else any warnings.
        patient: If a manifest gives one.
        frame: Its number in a loop, and otherwise 0.
        site: The hospital, within which `patient` is unique.
    """

    name: str
    preprocessed: PreprocessedImage | None = None
    mask: str = ""
    status: str = "ok"
    messages: tuple[str, ...] = ()
    patient: str = ""
    frame: int = 0
    site: str = ""


def find_records(images: Images, inputs: InputScanner, statuses: InputStatusTable) -> list[Record]:
    """Return the distinct records of `images`, and add a status row for each unusable input."""
    records_by_source: dict[str, list[Record]] = {}
    # An array of objects or text holds several inputs, as a table's column does.
    is_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OU"
    sources: list[Any] = (
        [images] if isinstance(images, str | os.PathLike | Image.Image) or is_array else [*images]
    )
    if not sources:
        raise InputError("No input was given. Name at least one file or folder.")
    for number, image in enumerate(sources, start=1):
        if isinstance(image, np.ndarray | Image.Image):
            name = f"image {number}"
            records_by_source[name] = [Record(Path(name), name, name, pixels=image)]
            continue
        try:
            with isolate_input_errors(image):
                records_by_source[str(Path(image))] = find_inputs(Path(image), inputs)
        except Refusal as error:
            statuses.add_row(image, "failed", inputs.to_display_path(error))
    inputs.append_status_rows(statuses)
    records = _assign_sites(records_by_source)
    if not records:
        statuses.raise_if_no_result()
    return list(dict.fromkeys(records))


def _assign_sites(records_by_source: dict[str, list[Record]]) -> list[Record]:
    """Join the records. If several manifests name patients, each is a site unless it names its sites."""
    manifest_count = sum(
        any(record.given_patient for record in records) for records in records_by_source.values()
    )
    return [
        replace(record, site=record.site or source) if manifest_count > 1 and record.given_patient else record
        for source, records in records_by_source.items()
        for record in records
    ]


def read_samples(record: Record, inputs: InputScanner) -> Iterator[FrameSample]:
    """Yield a sample per frame of `record`. An error becomes a sample without an image."""
    path = inputs.to_display_path(record.path)
    try:
        frames = record.read_frames()
        first_frames = list(islice(frames, 2))
        for number, frame in enumerate(chain(first_frames, frames), start=1):
            name = f"{path}#{number}" if len(first_frames) > 1 else path
            try:
                with isolate_input_errors(name), collect_warnings() as warnings:
                    preprocessed = record.preprocess_frame(frame)
                    preprocessed.warn_about_quality()
                mask, frame_number = record.mask.name if record.mask else "", number * (len(first_frames) > 1)
                yield FrameSample(
                    name,
                    preprocessed,
                    mask,
                    "ok",
                    (*frame.warnings, *get_messages(warnings)),
                    record.given_patient,
                    frame_number,
                    record.site,
                )
            except Refusal as error:
                yield FrameSample(name, status="failed", messages=(inputs.to_display_path(error),))
    except Refusal as error:
        status = "skipped" if isinstance(error, NotAnImageError) else "failed"
        yield FrameSample(path, status=status, messages=(inputs.to_display_path(error),))

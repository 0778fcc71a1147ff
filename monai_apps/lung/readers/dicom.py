"""DICOM headers: whether a file contains CT slices, and their geometry."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.tag import Tag

from monai_apps.errors import InputError, wrap_errors
from monai_apps.io.dicom.files import PixelDataLocation, get_numeric_value, read_dicom, read_partial_header
from monai_apps.lung.readers.validation import check_shape

COPY_AGAIN = "Copy or export the series again."

_CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
_PROJECTION = re.compile(
    r"\b(M(IN|AX)? ?IP|A(VE|VG)? ?IP|MAXIMUM|MINIMUM|PJN|PROJECTION|SLAB|RAYSUM|VRT?|VOLREN|RENDER(ING)?)\b"
)
_AVERAGE = re.compile(r"\b(AVERAGE|AVG|MEAN)\b")
_SLAB_MM = 5.0
_HEADER_TAGS = [Tag(keyword) for keyword in (
    "DirectoryRecordSequence", "SOPClassUID", "Modality", "ImageType", "VolumeBasedCalculationTechnique",
    "SeriesDescription", "SeriesInstanceUID", "PatientID", "AcquisitionNumber", "InstanceNumber",
    "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "RescaleSlope",
    "RescaleIntercept", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence",
)]  # fmt: skip


@dataclass(frozen=True, slots=True)
class SliceHeader:
    """One CT image: a single-frame file, or a frame of an enhanced one. Missing geometry is empty."""

    path: Path
    frame: int
    instance: int
    shape: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    slope: float
    intercept: float
    acquisition: int = 0
    thickness_mm: float = 0.0
    pixels: PixelDataLocation | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class FileHeader:
    """The series, patient and slices of a file. `kind` is `CT`, or a description of any other content."""

    series: str
    patient: str
    kind: str
    slices: tuple[SliceHeader, ...]


@dataclass(frozen=True)
class StudyInfo:
    """The patient name, date and description of a series. They are empty for other formats."""

    patient_name: str = ""
    date: datetime.date | None = None
    description: str = ""


def read_study_info(path: Path) -> StudyInfo:
    """Read the study information from one file of a series. An invalid date becomes None."""
    header, date = read_dicom(path, stop_before_pixels=True), None
    for keyword in ("StudyDate", "SeriesDate", "AcquisitionDate"):
        with suppress(ValueError):
            date = date or datetime.date.fromisoformat(re.sub(r"\D", "", str(header.get(keyword))))
    return StudyInfo(str(header.get("PatientName") or ""), date, str(header.get("SeriesDescription") or ""))


def read_header(path: Path) -> FileHeader:
    """Read the header of the DICOM file `path`, or raise `InputError` if it is damaged."""
    with wrap_errors(path, "damaged DICOM file", COPY_AGAIN):
        header, pixels = read_partial_header(path, _HEADER_TAGS)
        kind, series = _classify_content(header), str(header.get("SeriesInstanceUID") or "")
        frames = range(int(header.get("NumberOfFrames") or 1)) if kind == "CT" else range(0)
        if frames:
            if not (series and header.get("Rows") and header.get("Columns")):
                raise InputError(f"{path}: damaged DICOM file (it names no series or size). {COPY_AGAIN}")
            check_shape(path, (len(frames), header.Rows, header.Columns))
        slices = tuple(_parse_slice_header(path, header, frame, pixels) for frame in frames)
        return FileHeader(series, str(header.get("PatientID") or ""), kind, slices)


def _classify_content(header: pydicom.Dataset) -> str:
    """Return `FileHeader.kind`. A truncated header counts as CT, because the file may be a slice."""
    storage = uid.UID(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")
    if storage == uid.MediaStorageDirectoryStorage or "DirectoryRecordSequence" in header:
        return "a directory file"
    if (modality := header.get("Modality")) and modality != "CT":
        return f"modality {modality}"
    # Scanners give the modality CT to their raw data, reports and screenshots too.
    if storage.type and storage not in _CT_CLASSES and "Secondary Capture" not in storage.name:
        return f"of the class {storage.name}"
    if modality and storage not in _CT_CLASSES and "ImagePositionPatient" not in header:
        return "a screen capture" if "Rows" in header else "an object without an image"
    image_type = _join_words(header, "ImageType", "VolumeBasedCalculationTechnique")
    if "LOCALIZER" in image_type:
        return "a localizer"
    if "DERIVED" in image_type and re.search(r"\bM(IN)? ?IP\b", _join_words(header, "SeriesDescription")):
        image_type += " MIP"
    # Ordinary reformats are averages too, but thin ones.
    is_slab = _AVERAGE.search(image_type) and get_numeric_value(header, "SliceThickness") >= _SLAB_MM
    return "a MIP or another slab" if is_slab or _PROJECTION.search(image_type) else "CT"


def _join_words(header: pydicom.Dataset, *keywords: str) -> str:
    return re.sub("[^A-Z]+", " ", str([header.get(keyword) for keyword in keywords]).upper())


@lru_cache(maxsize=64)
def _intern_tuple(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return one shared tuple for equal values, as a batch may have a million slices."""
    return values


def _parse_slice_header(
    path: Path, header: pydicom.Dataset, frame: int, pixels: PixelDataLocation | None
) -> SliceHeader:
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]

    def list_datasets(sequence: str) -> list[pydicom.Dataset]:
        return [*(item for group in groups for item in group.get(sequence, [])), header]

    def get_value(sequence: str, keyword: str, default: Any) -> Any:
        return next(
            (value for dataset in list_datasets(sequence) if (value := dataset.get(keyword)) is not None),
            default,
        )

    return SliceHeader(
        path,
        frame,
        int(get_numeric_value(header, "InstanceNumber")),
        _intern_tuple((header.Rows, header.Columns)),
        tuple(map(float, get_value("PlanePositionSequence", "ImagePositionPatient", ()))),
        _intern_tuple(
            tuple(map(float, get_value("PlaneOrientationSequence", "ImageOrientationPatient", ())))
        ),
        _intern_tuple(tuple(map(float, get_value("PixelMeasuresSequence", "PixelSpacing", ())))),
        float(get_value("PixelValueTransformationSequence", "RescaleSlope", 1)),
        float(get_value("PixelValueTransformationSequence", "RescaleIntercept", 0)),
        int(
            get_value(
                "FrameContentSequence",
                "FrameAcquisitionNumber",
                get_numeric_value(header, "AcquisitionNumber"),
            )
        ),
        max(
            get_numeric_value(dataset, "SliceThickness") for dataset in list_datasets("PixelMeasuresSequence")
        ),
        pixels,
    )

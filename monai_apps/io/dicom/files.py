"""Detects and parses DICOM files under any name, with or without a preamble and file meta information."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.filereader import read_dataset, read_partial
from pydicom.tag import BaseTag, Tag

from monai_apps.io.dicom.pixels import start_decoders

# Without a preamble, a file starts with group 2, group 8 in either byte order, or a command set.
_SIGNATURES_WITHOUT_PREAMBLE = (b"\x02\0", b"\x08\0", b"\0\x08", b"\0\0\0\0\x04\0\0\0")
_MODALITY_TAG = 0x00080060
_PIXEL_MODULE_TAGS = [Tag(keyword) for keyword in (
    "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames", "Rows",
    "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation", "PixelPaddingValue",
    "PixelPaddingRangeLimit", "LossyImageCompression",
)]  # fmt: skip
# These repeat within a series, and their conversion depends on no other tag, such as the character set.
_CACHEABLE_TAGS = {Tag(keyword) for keyword in (
    "SOPClassUID", "Modality", "ImageType", "SeriesInstanceUID", "AcquisitionNumber", "Rows", "Columns",
    "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "RescaleSlope", "RescaleIntercept",
)}  # fmt: skip
# The keys are (is_implicit_vr, is_little_endian).
_TRANSFER_SYNTAX_BY_ENCODING: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

_convert_element = lru_cache(maxsize=256)(convert_raw_data_element)


@dataclass(frozen=True, slots=True)
class PixelDataLocation:
    """What `read_pixel_data` needs in order to skip a file's header.

    Attributes:
        offset: The position of the pixel data element, in bytes.
        is_implicit_vr: The encoding of that element.
        pixel_module: The tags that describe the pixels. Files with equal values share one instance.
    """

    offset: int
    is_implicit_vr: bool
    pixel_module: pydicom.Dataset


def is_dicom(path: Path) -> bool:
    """Return whether the content of the file is DICOM, regardless of its name."""
    with path.open("rb") as stream:
        prefix = stream.read(132)
        if prefix[128:] == b"DICM":
            return True
        if not prefix.startswith(_SIGNATURES_WITHOUT_PREAMBLE):
            return False
        stream.seek(0)
        try:
            header = read_partial(stream, lambda tag, *_: tag > _MODALITY_TAG, defer_size=1024, force=True)
        except Exception:  # other formats can match a signature, and the parser then raises arbitrary errors
            return False
    return "SOPClassUID" in header or "Modality" in header or "MediaStorageSOPClassUID" in header.file_meta


def read_dicom(path: Path | BinaryIO, **options: Any) -> pydicom.FileDataset:
    """Call `pydicom.dcmread` with `options`, and infer the transfer syntax if the file specifies none."""
    dataset = pydicom.dcmread(path, force=True, **options)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = _TRANSFER_SYNTAX_BY_ENCODING[dataset.original_encoding]
    return dataset


def read_partial_header(
    path: Path, tags: list[BaseTag]
) -> tuple[pydicom.FileDataset, PixelDataLocation | None]:
    """Read `tags` and the tags that describe the pixels.

    Returns:
        The header, and the location of the pixel data unless reading it requires parsing the whole file.
    """
    with path.open("rb") as stream:
        header = read_dicom(stream, stop_before_pixels=True, specific_tags=[*tags, *_PIXEL_MODULE_TAGS])
        offset, syntax = stream.tell(), header.file_meta.TransferSyntaxUID
    if "Rows" in header:
        start_decoders(syntax)
    elements: list[object] = [header.get_item(tag) for tag in _PIXEL_MODULE_TAGS if tag in header]
    raw_elements = tuple(item._replace(value_tell=0) for item in elements if isinstance(item, RawDataElement))
    _convert_cacheable_elements(header)
    if not elements or len(raw_elements) < len(elements) or syntax == uid.DeflatedExplicitVRLittleEndian:
        return header, None
    pixel_module = _create_pixel_module(syntax, raw_elements)
    return header, PixelDataLocation(offset, raw_elements[0].is_implicit_VR, pixel_module)


def read_pixel_data(path: Path, location: PixelDataLocation | None) -> pydicom.Dataset:
    """Return the encoded pixel data with the tags for decoding it. See `read_partial_header`."""
    if location is None:
        return read_dicom(path)
    file_meta = location.pixel_module.file_meta
    is_little_endian = file_meta.TransferSyntaxUID != uid.ExplicitVRBigEndian
    with path.open("rb") as stream:
        stream.seek(location.offset)
        dataset = read_dataset(stream, location.is_implicit_vr, is_little_endian)
    for element in location.pixel_module:  # iteration converts the shared elements once
        dataset.add(element)
    dataset.file_meta = file_meta
    return dataset


def get_numeric_value(dataset: pydicom.Dataset, keyword: str) -> float:
    """Return the value of an optional tag, or 0 if it is absent, empty or not a single number."""
    try:
        return float(dataset.get(keyword) or 0)
    except TypeError, ValueError, OverflowError:
        return 0.0


def _convert_cacheable_elements(header: pydicom.Dataset) -> None:
    """Convert raw elements through a cache. An invalid one stays raw, and raises when it is accessed."""
    for element in list(header.values()):
        if isinstance(element, RawDataElement) and element.tag in _CACHEABLE_TAGS:
            with suppress(Exception):
                header[element.tag] = _convert_element(element._replace(value_tell=0))


@lru_cache(maxsize=64)
def _create_pixel_module(syntax: uid.UID, elements: tuple[RawDataElement, ...]) -> pydicom.Dataset:
    dataset = pydicom.Dataset({element.tag: element for element in elements})
    dataset.set_original_encoding(elements[0].is_implicit_VR, elements[0].is_little_endian)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset

"""Reading of label volumes and other uploaded files, none of which may refer to another file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from monai_apps.errors import InputError, wrap_errors
from monai_apps.geometry.volume import Volume
from monai_apps.lung.readers.formats import convert_itk_image
from monai_apps.lung.readers.validation import check_shape

_MAX_HEADER_BYTES = 2**16
_ITK_READERS = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO", ".png": "PNGImageIO", ".tif": "TIFFImageIO"}
# Patterns for the end of a header, and for a reference to a detached data file.
_METAIMAGE = (rb"(?im)^\s*ElementDataFile.*\n", rb"(?i)ElementDataFile(?!\s*=\s*LOCAL\s*\n)")
_NRRD = (rb"\r?\n\r?\n", rb"(?im)(^|\r)\s*data ?file\s*:")
_HEADER_PATTERNS = {".mha": _METAIMAGE, ".mhd": _METAIMAGE, ".nrrd": _NRRD, ".nhdr": _NRRD}


def check_self_contained(path: Path) -> None:
    """Raise `InputError` for a detached header, which could name any file on the server as its data."""
    if patterns := _HEADER_PATTERNS.get(path.suffix.lower()):
        with path.open("rb") as stream:
            header = stream.read(_MAX_HEADER_BYTES)
        end = re.search(patterns[0], header)
        if end is None or re.search(patterns[1], header[: end.end()]):
            raise InputError(
                "The upload does not contain its own voxels. Expected one .nii.gz or .nrrd file."
            )


def open_itk_reader(name: str, path: Path) -> sitk.ImageFileReader:
    """Return a reader that has read the header of `path` and validated its size."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    # Detection by content would also accept formats with detached data.
    reader.SetImageIO(_ITK_READERS.get(path.suffix.lower(), "NiftiImageIO"))
    reader.ReadImageInformation()
    check_shape(name, reader.GetSize())
    return reader


def read_label_volume(path: Path, image: Volume) -> Volume:
    """Read a uint8 label volume on its own grid. A `.bin` file contains raw bytes on the grid of `image`."""
    with wrap_errors("The label", "cannot be read", "Save it from the image that the server sent."):
        if path.suffix == ".bin":
            return image.with_array(np.fromfile(path, np.uint8).reshape(image.array.shape))
        reader = open_itk_reader("The label", path)
        if reader.GetNumberOfComponents() > 1:
            raise InputError("The label has overlapping segments. Expected a label map (.nii.gz or .nrrd).")
        itk_image = reader.Execute()
        label = convert_itk_image(itk_image if itk_image.GetDimension() > 2 else sitk.JoinSeries([itk_image]))
    with np.errstate(invalid="ignore"):
        values = label.array.astype(np.uint8, copy=False)
    if not np.array_equal(values, label.array):
        raise InputError(
            f"The label has values from {label.array.min()} to {label.array.max()}. "
            "Expected integers from 0 to 255."
        )
    return label.with_array(values)


def get_segment_names(label: Volume, info: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each nonzero value of `label`, from `info["label_info"]`.

    Slicer numbers its segments in list order, regardless of their `idx`.
    """
    segments = info.get("label_info") or []
    values = [int(value) for value in np.flatnonzero(np.bincount(label.array.ravel())) if value]
    names = {value: str(segment.get("name", "")) for value, segment in enumerate(segments, start=1)}
    if not names.keys() >= set(values):
        names = {int(segment.get("idx", 0)): str(segment.get("name", "")) for segment in segments}
    return {value: names.get(value, "") for value in values}


def renumber_segments(array: np.ndarray, values: list[int]) -> np.ndarray:
    """Return a label array with `values` replaced by 1, 2, ... and every other value by 0."""
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[values] = np.arange(1, len(values) + 1)
    return lookup_table[array]

"""Reading PNG, JPEG, BMP, TIFF and DICOM files as upright 8-bit frames."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image, ImageOps, ImageSequence
from pydicom.pixels import apply_color_lut

from monai_apps.breast.preprocessing.field_of_view import Window
from monai_apps.errors import InputError, wrap_errors
from monai_apps.io.dicom.files import read_dicom
from monai_apps.io.dicom.pixels import decode_frames
from monai_apps.io.file_types import FileType, detect_file_type, get_file_type_from_name

MAX_PIXELS = 50_000_000
MAX_FRAMES = 2_000
MIN_SIDE = 32

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff")
_CENTIMETERS = 3  # in DICOM's ultrasound regions
_WHITES = (1, 255, 1023, 4095, 65535)
# Exporters write 1 mm, or a screen or print resolution, where they have no calibration.
_PLACEHOLDER_SPACINGS_MM = 25.4 / np.array([72, 96, 150, 300])
_MAX_SPACING_MM = 0.5  # exclusive; coarser than the resolution of any breast transducer
_IMAGE_EXTENT_RANGE_MM = (8, 400)  # of the longer side; a whole screen is larger than its ultrasound field
EXPORT_HINT = "Export it again as PNG, JPEG, BMP, TIFF or DICOM."


Pixels = np.ndarray | Image.Image
Spacing = tuple[float, float]


@dataclass(frozen=True)
class Frame:
    """One decoded frame of an image file.

    Attributes:
        gray: In Pillow's mode L, so that a scanner's tint cannot matter.
        color: In RGB, unless the file is gray.
        panes: Where the file says that tissue is shown.
        spacing_mm: A pixel's width and height, if the file gives plausible ones.
        warnings: Messages about the file's metadata.
    """

    gray: Image.Image
    color: Image.Image | None = None
    panes: tuple[Window, ...] = ()
    spacing_mm: Spacing | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_image(
        cls, image: Image.Image, panes: tuple[Window, ...] = (), spacing_mm: Spacing | None = None
    ) -> Frame:
        """Create a frame from an 8-bit image in any mode."""
        color = None if image.mode in ("1", "L") else image.convert("RGB")
        return cls(image.convert("L"), color, panes, spacing_mm)


class NotAnImageError(InputError):
    """A DICOM object without ultrasound pixels, such as a structured report."""


def is_image(path: Path, kind: FileType) -> bool:
    """Return whether a file of this type is in a supported image format."""
    if kind is FileType.IMAGE:
        return path.suffix.lower() in _SUFFIXES or get_file_type_from_name(path) is FileType.UNKNOWN
    return kind is FileType.DICOM and path.name.upper() != "DICOMDIR"


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield each frame of a file. A still image has one."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    with wrap_errors(path, "cannot be read as an image", EXPORT_HINT):
        yield from (
            _read_dicom_frames(path) if detect_file_type(path) is FileType.DICOM else _read_pillow_file(path)
        )


def decode_in_memory_frames(name: Path, pixels: Pixels) -> Iterator[Frame]:
    """Yield the frames of a Pillow image or an array, converted as those of a file are."""
    with wrap_errors(name, "cannot be read as an image", "Give an array of numbers or an open Pillow image."):
        yield from _iterate_pillow_frames(
            name, _convert_array(name, pixels) if isinstance(pixels, np.ndarray) else pixels
        )


def read_single_frame(path: Path) -> Frame:
    """Read a file that must contain exactly one frame."""
    frames = read_frames(path)
    frame = next(frames)
    if next(frames, None) is not None:
        raise InputError(f"{path}: has several frames. Save the one that shows the lesion on its own.")
    return frame


def read_image(path: Path) -> Image.Image:
    """Read a single-frame file as an uncropped grayscale image."""
    return read_single_frame(path).gray


def validate_content(source: object, image: Image.Image) -> None:
    """Raise `InputError` if `image` has at most two gray levels."""
    if np.count_nonzero(image.histogram()) <= 2:
        raise InputError(f"{source}: is blank or a mask. Give the ultrasound image itself.")


def hash_image(image: Image.Image) -> str:
    """Return a hash of the pixels, which does not depend on the file format."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:16]


def _validate_size(path: Path, width: int, height: int, frames: int) -> None:
    if width * height > MAX_PIXELS or frames > MAX_FRAMES:
        raise InputError(
            f"{path}: {frames} frames of {width} x {height} is past the limit of {MAX_PIXELS:,} pixels "
            f"a frame and {MAX_FRAMES:,} frames. Crop or split it."
        )
    if min(width, height) < MIN_SIDE:
        raise InputError(f"{path}: is only {width} x {height} pixels. Give at least {MIN_SIDE} a side.")


def _read_pillow_file(path: Path) -> Iterator[Frame]:
    with Image.open(path, formats=_FORMATS) as file:
        yield from _iterate_pillow_frames(path, file)


def _iterate_pillow_frames(source: Path, file: Image.Image) -> Iterator[Frame]:
    # Pillow reuses one object for all pages, so this pass must end before the next starts.
    white_level = _find_file_white_level(source, file)
    for page in _iterate_pages(source, file):
        image = ImageOps.exif_transpose(page)
        if _has_high_bit_depth(image):
            image = _convert_to_8_bits(np.asarray(image), white_level)
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        yield Frame.from_image(image)


def _iterate_pages(source: Path, file: Image.Image) -> Iterator[Image.Image]:
    # A camera's JPEG may carry a preview as a second frame.
    for page in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
        _validate_size(source, *page.size, getattr(file, "n_frames", 1))
        yield page


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _find_file_white_level(source: Path, file: Image.Image) -> float:
    """Return one white level for all pages of over 8 bits, so that a dark page is not brightened."""
    pages = filter(_has_high_bit_depth, _iterate_pages(source, file))
    return _find_white_level(_validate_range(source, np.asarray(page)) for page in pages)


def _convert_array(source: Path, values: np.ndarray) -> Image.Image:
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"{source}: has shape {values.shape}. Give (height, width), (height, width, 3), or a list."
        )
    return _convert_to_8_bits(values, _find_white_level([_validate_range(source, values)]))


def _validate_range(source: Path, values: np.ndarray) -> np.ndarray:
    if not 0 <= values.min() <= values.max() <= _WHITES[-1]:
        raise InputError(f"{source}: values run from {values.min()} to {values.max()}. Give 8 or 16 bits.")
    return values


def _find_white_level(frames: Iterable[np.ndarray]) -> float:
    """Return the smallest standard maximum that covers `frames`. Files rarely use all declared bits."""
    maximum = max((values.max() for values in frames), default=0)
    return next((white_level for white_level in _WHITES if maximum <= white_level), np.inf)


def _convert_to_8_bits(values: np.ndarray, white: float) -> Image.Image:
    return Image.fromarray(np.rint(values.clip(0) * np.float32(255 / white)).astype(np.uint8))


def _read_dicom_frames(path: Path) -> Iterator[Frame]:
    data = read_dicom(path, defer_size="1 MB")
    sop_class = data.get("SOPClassUID") or data.file_meta.get("MediaStorageSOPClassUID")
    claims_image = data.get("Modality", "US") == "US" and (not sop_class or "Image" in sop_class.name)
    if "Rows" not in data and claims_image:
        raise InputError(f"{path}: is an incomplete DICOM file. Copy it again.")
    if "Rows" not in data or data.get("Modality") == "SEG":
        raise NotAnImageError(f"{path}: is a DICOM object, but not an image. Give the ultrasound images.")
    _validate_size(path, data.Columns, data.Rows, int(data.get("NumberOfFrames") or 1))
    white_level = _find_dicom_white_level(data)
    panes = _read_tissue_regions(data)
    spacing_mm, warnings = _read_spacing(data, list(panes.values()))
    for values in decode_frames(data):
        is_palette = data.PhotometricInterpretation == "PALETTE COLOR"
        image = _convert_to_8_bits(
            apply_color_lut(values, data)[..., :3] if is_palette else values, white_level
        )
        if data.PhotometricInterpretation == "MONOCHROME1":
            image = ImageOps.invert(image)
        yield replace(Frame.from_image(image, tuple(panes), spacing_mm), warnings=warnings)


def _find_dicom_white_level(data: pydicom.Dataset) -> float:
    """Return the value that is displayed as white, for all frames."""
    if data.PhotometricInterpretation == "PALETTE COLOR":
        indices = np.arange(2 ** min(data.BitsStored, 16), dtype=f"uint{data.BitsAllocated}")
        return 255 if apply_color_lut(indices, data)[..., :3].max() <= 255 else 65535
    declared_level = 2 ** (data.BitsStored - data.get("PixelRepresentation", 0)) - 1
    return (
        min(declared_level, _find_white_level(decode_frames(data)))
        if declared_level > 255
        else declared_level
    )


def _read_tissue_regions(data: pydicom.Dataset) -> dict[Window, pydicom.Dataset]:
    """Return the 2D tissue regions, except those that do not fit the image after cropping or resizing."""
    panes = {}
    for region in data.get("SequenceOfUltrasoundRegions") or ():
        left, top, right, bottom = (
            region.get(f"RegionLocation{name}") or 0 for name in ("MinX0", "MinY0", "MaxX1", "MaxY1")
        )
        is_tissue = region.get("RegionSpatialFormat") == 1 and region.get("RegionDataType") in (1, 2)
        if is_tissue and left + MIN_SIDE <= right <= data.Columns and top + MIN_SIDE <= bottom <= data.Rows:
            panes[left, top, min(right + 1, data.Columns), min(bottom + 1, data.Rows)] = region
    return panes


def _read_spacing(
    data: pydicom.Dataset, panes: list[pydicom.Dataset]
) -> tuple[Spacing | None, tuple[str, ...]]:
    """Return the spacing that all calibrated `panes` share, or else `PixelSpacing`, and any warning."""
    region_spacings = {
        tuple(10 * abs(pane.get(f"PhysicalDelta{axis}") or 0) for axis in "XY")
        for pane in panes
        if pane.get("PhysicalUnitsXDirection") == pane.get("PhysicalUnitsYDirection") == _CENTIMETERS
    }
    spacing, *other_spacings = region_spacings or [
        np.ravel(data.get("PixelSpacing") or ()).astype(float)[::-1]
    ]
    if len(spacing) != 2 or not min(spacing) > 0 or other_spacings:
        return None, ()
    width_mm, height_mm = map(float, spacing)
    min_extent_mm, max_extent_mm = _IMAGE_EXTENT_RANGE_MM
    is_placeholder = not region_spacings and np.isclose(width_mm, _PLACEHOLDER_SPACINGS_MM, rtol=5e-4).any()
    extent_mm = max(width_mm * data.Columns, height_mm * data.Rows)
    if is_placeholder or max(spacing) >= _MAX_SPACING_MM or not min_extent_mm <= extent_mm <= max_extent_mm:
        keyword = "PhysicalDeltaX and PhysicalDeltaY" if region_spacings else "PixelSpacing"
        warning = (
            f"sizes in mm are omitted, because {width_mm:g} x {height_mm:g} mm per pixel in {keyword} "
            "is a placeholder or implausible for breast ultrasound"
        )
        return None, (warning,)
    return (width_mm, height_mm), ()

"""Assembly of a DICOM series into a volume, from each slice's own position, orientation and rescale."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import get_decoder

from monai_apps.errors import InputError, warn, wrap_errors
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.io.dicom.files import read_pixel_data
from monai_apps.io.dicom.pixels import DECODER_PROCESS_COUNT, decode_frames
from monai_apps.lung.readers.dicom import COPY_AGAIN, SliceHeader
from monai_apps.lung.readers.hounsfield import convert_to_hu, find_declared_padding
from monai_apps.lung.readers.validation import INCOMPLETE_SCAN, check_not_interleaved, check_shape, is_thick

logger = logging.getLogger(__name__)

MIN_SLICES = 4
_POSITION_TOLERANCE_MM = 0.05
_MAX_GAP_MM = 5.0
_MAX_GAP_SLICES = 2.5
_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_LOSSY_UNLESS_DENIED = (uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K)


def sort_slices(slices: Sequence[SliceHeader], keep_first: bool = False) -> list[SliceHeader]:
    """Return the slices of the volume in spatial order, without duplicates and reference images.

    Args:
        slices: The series, in any order.
        keep_first: Resolve different images at one position by the lower instance number, as LIDC requires,
            instead of raising `InputError`.
    """
    slices = _select_parallel_slices(slices)
    check_shape(slices[0].path.parent, (len(slices), *slices[0].shape))
    slices = _remove_duplicates(slices, np.cross(*np.reshape(slices[0].orientation, (2, 3))), keep_first)
    # Acquisitions may follow one another along the patient, but must not alternate.
    acquisition_runs = [number for number, _ in groupby(item.acquisition for item in slices)]
    if len(acquisition_runs) > len(set(acquisition_runs)) + 1 and not keep_first:
        raise InputError(
            f"{slices[0].path.parent}: the slices of {len(set(acquisition_runs))} acquisitions interleave. "
            "Export one acquisition on its own."
        )
    return slices


def read_series(slices: Sequence[SliceHeader], bridge_gaps: bool = False) -> Volume:
    """Decode a series into int16 HU. Any gantry tilt is preserved in the affine.

    Args:
        slices: The result of `sort_slices`.
        bridge_gaps: Interpolate several missing slices with a warning, instead of raising `InputError`.
    """
    directory = slices[0].path.parent
    along_row, along_column = np.reshape(slices[0].orientation, (2, 3))
    normal = np.cross(along_row, along_column)
    if len(slices) < MIN_SLICES:
        raise InputError(
            f"{directory}: only {len(slices)} slices. Expected the directory of a complete series."
        )

    positions = np.array([item.position for item in slices])
    depths = (positions - positions[0]) @ normal
    slice_direction = (positions[-1] - positions[0]) / depths[-1]
    if np.abs(positions[0] + depths[:, None] * slice_direction - positions).max() > 0.5:
        raise InputError(
            f"{directory}: the slices do not lie along one line. Export one acquisition on its own."
        )
    is_uniform = _check_spacing(directory, depths, positions, bridge_gaps)

    array = np.empty((len(slices), *slices[0].shape), np.int16)
    for index, image in _decode_slices(slices):
        array[index] = image
    check_not_interleaved(directory, array)
    if not is_uniform:
        array = _interpolate_slices(array, depths)
    row_mm, column_mm = slices[0].pixel_spacing
    axis_vectors = [
        slice_direction * depths[-1] / (len(array) - 1),
        along_column * row_mm,
        along_row * column_mm,
    ]
    return Volume.from_axis_vectors(array, axis_vectors, positions[0])


def _select_parallel_slices(slices: Sequence[SliceHeader]) -> list[SliceHeader]:
    """Return `slices` without the reference images in another plane that some scanners add."""
    for item in slices:
        sizes = len(item.position), len(item.orientation), len(item.pixel_spacing)
        if sizes != (3, 6, 2) or min(item.pixel_spacing) <= 0:
            raise InputError(f"{item.path}: has no position, orientation or pixel spacing. {COPY_AGAIN}")
    orientations = np.array([item.orientation for item in slices])
    parallel = np.abs(orientations - np.median(orientations, axis=0)).max(axis=1) < 0.01
    retained = [item for item, keep in zip(slices, parallel, strict=True) if keep]
    grids = np.array([(*item.shape, *item.pixel_spacing) for item in retained])
    if not retained or len(slices) - len(retained) > 2 or np.ptp(grids, axis=0).max() > 1e-3:
        raise InputError(
            f"{slices[0].path.parent}: slices of one series differ in orientation or size. "
            "Export one reconstruction on its own."
        )
    return retained


def _remove_duplicates(
    slices: Sequence[SliceHeader], normal: np.ndarray, keep_first: bool
) -> list[SliceHeader]:
    retained: list[SliceHeader] = []
    for item in sorted(slices, key=lambda item: float(normal @ item.position)):
        if (
            not retained
            or normal @ np.subtract(item.position, retained[-1].position) > _POSITION_TOLERANCE_MM
        ):
            retained.append(item)
            continue
        first, second = sorted([retained[-1], item], key=lambda item: item.instance)
        (_, first_image), (_, second_image) = _decode_slices([first, second])
        if not np.array_equal(first_image, second_image):
            problem = f"{first.path} and {second.path.name} are different images at one position"
            if not keep_first:
                raise InputError(f"{problem}. Export one acquisition on its own.")
            logger.warning("%s; keeping the first", problem)
        retained[-1] = first
    return retained


def _check_spacing(directory: Path, depths: np.ndarray, positions: np.ndarray, bridge_gaps: bool) -> bool:
    """Return whether the slices are evenly spaced. Raise `InputError` for a gap that could hide a nodule."""
    gaps = np.diff(depths)
    median_gap, widest_index = np.median(gaps), int(gaps.argmax())
    if np.abs(depths - np.linspace(0, depths[-1], len(depths))).max() <= 0.1 * median_gap:
        return True
    gap_mm, z_mm = gaps[widest_index], positions[widest_index, 2]
    gap_description = f"{gap_mm:.4g} mm after z = {z_mm:.1f} mm, where {median_gap:.4g} mm is the median"
    if gap_mm > max(_MAX_GAP_MM, _MAX_GAP_SLICES * median_gap) and not bridge_gaps:
        raise InputError(f"{directory}: slices are missing, with a gap of {gap_description}. {COPY_AGAIN}")
    warning = f"unevenly spaced slices were interpolated, with a gap of up to {gap_description}"
    warn(warning, INCOMPLETE_SCAN if is_thick(gap_mm) else "note")
    return False


def _decode_slices(slices: Sequence[SliceHeader]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each slice's index and HU, opening every file once."""
    by_file = sorted(enumerate(slices), key=lambda pair: (str(pair[1].path), pair[1].frame))
    pending_files: deque[Iterator[tuple[int, np.ndarray]]] = deque()
    for path, members in groupby(by_file, key=lambda pair: pair[1].path):
        pending_files.append(_submit_file(path, list(members)))
        if len(pending_files) > DECODER_PROCESS_COUNT:
            yield from pending_files.popleft()
    yield from chain.from_iterable(pending_files)


def _submit_file(path: Path, members: list[tuple[int, SliceHeader]]) -> Iterator[tuple[int, np.ndarray]]:
    """Start decoding the slices of one file, and return an iterator of their indices and images in HU."""
    with wrap_errors(path, "damaged DICOM file", COPY_AGAIN):
        data = read_pixel_data(path, members[0][1].pixels)
    problem, fix = _check_encoding(path, data)
    with wrap_errors(path, problem, fix):
        frames = decode_frames(data, [item.frame for _, item in members])

    def convert_frames() -> Iterator[tuple[int, np.ndarray]]:
        with wrap_errors(path, problem, fix):
            for (index, item), stored in zip(members, frames, strict=True):
                image = convert_to_hu(stored, item.slope, item.intercept)
                image[find_declared_padding(data, stored, image)] = AIR_HU
                yield index, image

    return convert_frames()


def _check_encoding(path: Path, data: pydicom.Dataset) -> tuple[str, str]:
    """Warn of lossy compression, and return the problem and the fix for pixels that then do not decode."""
    syntax, lossy = data.file_meta.TransferSyntaxUID, data.get("LossyImageCompression")
    if lossy == "01" or syntax in _LOSSY or (syntax in _LOSSY_UNLESS_DENIED and lossy != "00"):
        warn("the images went through lossy compression, which can hide or alter small nodules")
    if syntax in uid.UncompressedTransferSyntaxes:
        return "pixel data is incomplete or cannot be decoded", COPY_AGAIN
    problem, fix = f"its pixels, stored as {syntax.name}, cannot be decoded", "Export it again, uncompressed."
    with wrap_errors(path, problem, fix):
        if not get_decoder(syntax).is_available:
            raise InputError(f"{path}: {problem}. {fix}")
    return problem, fix


def _interpolate_slices(array: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Interpolate unevenly spaced slices onto even ones with the same first and last position."""
    count = round(depths[-1] / np.median(np.diff(depths))) + 1
    sources = np.interp(np.linspace(0, depths[-1], count), depths, np.arange(len(depths)))
    result = np.empty((count, *array.shape[1:]), array.dtype)
    for index, source in enumerate(sources):
        below = min(int(source), len(array) - 2)
        result[index] = np.rint(array[below] + (source - below) * (array[below + 1] - array[below]))
    return result

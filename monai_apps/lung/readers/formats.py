"""Volume formats other than DICOM: NIfTI, MetaImage and NRRD files, and in-memory images."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from monai_apps.errors import InputError, warn, wrap_errors
from monai_apps.geometry.volume import Volume
from monai_apps.io.compression import read_nifti_voxels, verify_itk_checksum
from monai_apps.io.files import atomic_write
from monai_apps.lung.readers.validation import check_shape

if TYPE_CHECKING:
    import SimpleITK

_NIFTI = re.compile(r"\.(nii|hdr|img)(\.gz)?$", re.IGNORECASE)
_SUFFIX = re.compile(r"\.((nii|hdr)(\.gz)?|mh[ad]|nrrd|nhdr)$", re.IGNORECASE)
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_REVERSE_AXES = [2, 1, 0, 3]
_NO_GEOMETRY = "has no voxel spacing or position. Export it again with its geometry."


def get_volume_name(path: Path) -> str | None:
    """Return the name of `path` without extensions, or None if its format is unsupported."""
    return _SUFFIX.sub("", path.name) if _SUFFIX.search(path.name) else None


def list_data_files(path: Path) -> list[Path]:
    """Return `path` and, for a detached header, the files that contain its voxels."""
    if (voxels := find_paired_file(path)) is not None:
        return [path, voxels]
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return [path]
    names = re.findall(r"(?im)^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", _read_text_header(path))
    return [path, *(file for name in names if os.path.isfile(file := path.parent / name))]  # noqa: PTH113


def find_paired_file(path: Path) -> Path | None:
    """Return the existing `.img` file of a `.hdr` file, or the reverse, or None."""
    paired_suffixes = {"hdr": "img", "img": "hdr", "HDR": "IMG", "IMG": "HDR"}
    name = _NIFTI.sub(lambda match: f".{paired_suffixes.get(match[1], match[1])}{match[2] or ''}", path.name)
    return path.with_name(name) if name != path.name and path.with_name(name).is_file() else None


def read_volume(path: Path) -> Volume:
    """Read the stored values of an image or a mask, with their true geometry."""
    with wrap_errors(
        path, "cannot be read", "Check that the file, and any data file beside it, is complete."
    ):
        volume = _read_nifti(path) if _NIFTI.search(path.name) else _read_itk(path)
    return _require_finite(path, volume)


def convert_in_memory_image(source: object, image: Any) -> Volume:
    """Convert a SimpleITK image or a `MetaTensor` to a volume. `source` is its name in error messages."""
    if hasattr(image, "GetDirection"):
        _check_dimensions(source, image.GetSize(), image.GetNumberOfComponentsPerPixel())
        return _require_finite(source, convert_itk_image(image))
    if not (hasattr(image, "as_tensor") and hasattr(image, "affine")):
        raise InputError(
            f"{source}: is of type {type(image).__name__}, which has no voxel spacing or position. "
            "Expected a path, a MetaTensor or a SimpleITK image."
        )
    tensor = image.as_tensor().detach().cpu()
    while tensor.ndim > 3 and len(tensor) == 1:  # the batch and the channel
        tensor = tensor[0]
    _check_dimensions(source, tuple(tensor.shape))
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy().reshape(tensor.shape[:3])
    affine = np.reshape(image.affine.tolist(), (4, 4))
    if image.meta.get("space") != "LPS":
        affine = RAS_TO_LPS @ affine
    return _require_finite(source, Volume(array.T, affine[:, _REVERSE_AXES]))


def write_nifti(path: Path, volume: Volume, like: Path | None = None) -> None:
    """Write `volume` to `path` atomically.

    If `like` is a NIfTI file with the same grid, its qform and sform are both copied, so that the two files
    align in every viewer.
    """
    import nibabel

    image = nibabel.Nifti1Image(volume.array.T, RAS_TO_LPS @ volume.affine[:, _REVERSE_AXES])
    image.header.set_xyzt_units("mm")
    if like and _NIFTI.search(like.name):
        source: Any = nibabel.load(like).header
        image.set_qform(*source.get_qform(coded=True))
        image.set_sform(*source.get_sform(coded=True))
        image.header.set_zooms(source.get_zooms()[:3])
        image.header.set_xyzt_units(source.get_xyzt_units()[0])
    with atomic_write(path) as temporary_path:
        nibabel.save(image, temporary_path)


def write_itk(path: Path, volume: Volume, compress: bool = True) -> None:
    """Write `volume` as NRRD, MetaImage or NIfTI, according to the extension of `path`."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(volume.array)
    image.SetSpacing(volume.spacing_mm[::-1].tolist())
    image.SetDirection((volume.affine[:3, :3] / volume.spacing_mm)[:, ::-1].ravel().tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    sitk.WriteImage(image, path, compress, 1)


def _read_text_header(path: Path) -> str:
    with path.open("rb") as stream:
        return stream.read(65536).decode("utf-8", errors="surrogateescape")


def _check_dimensions(source: object, shape: tuple[int, ...], channels: int = 1) -> None:
    shape += (channels,) if channels > 1 else ()
    if len(shape) < 3 or min(shape[:3]) < 2 or any(size != 1 for size in shape[3:]):
        raise InputError(f"{source}: has shape {shape}. Expected one 3D volume.")
    check_shape(source, shape)


def _require_finite(source: object, volume: Volume) -> Volume:
    if volume.array.dtype.kind == "f" and not np.isfinite([volume.array.min(), volume.array.max()]).all():
        raise InputError(
            f"{source}: contains NaN or infinite voxels. Export it again from the original scan."
        )
    return volume


def _check_forms(path: Path, qform: np.ndarray | None, sform: np.ndarray | None) -> None:
    if qform is None and sform is None:
        raise InputError(f"{path}: {_NO_GEOMETRY}")
    if qform is None or sform is None:
        return
    if np.linalg.det(qform) * np.linalg.det(sform) < 0:
        raise InputError(
            f"{path}: its qform and sform are mirror images, so left and right are ambiguous. "
            "Convert it again from the original scan, or clear the wrong one."
        )
    if not np.allclose(qform, sform, atol=0.01):
        warn("the file's qform and sform differ, and positions and sizes follow the sform")


def _read_nifti(path: Path) -> Volume:
    import nibabel

    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise InputError(f"{path}: is Analyze, which does not tell left from right. Expected NIfTI or DICOM.")
    _check_dimensions(path, image.shape)
    _check_forms(path, image.get_qform(coded=True)[0], image.get_sform(coded=True)[0])
    to_mm = {"meter": 1000.0, "micron": 0.001}.get(image.header.get_xyzt_units()[0], 1.0)
    affine = np.diag([to_mm, to_mm, to_mm, 1]) @ RAS_TO_LPS @ image.affine
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)  # type: ignore[attr-defined]
    array = read_nifti_voxels(image, np.float32 if is_scaled else None)
    return Volume(array.reshape(image.shape[:3]).T, affine[:, _REVERSE_AXES])


def _read_itk(path: Path) -> Volume:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    _check_dimensions(path, reader.GetSize(), reader.GetNumberOfComponents())
    # ITK would assume 1 mm voxels.
    if not re.search(
        r"(?im)^(ElementSpacing|ElementSize|space directions|spacings)\s*[=:]", _read_text_header(path)
    ):
        raise InputError(f"{path}: {_NO_GEOMETRY}")
    image = reader.Execute()
    verify_itk_checksum(_read_text_header(path), list_data_files(path), sitk.GetArrayViewFromImage(image))
    return convert_itk_image(image)


def convert_itk_image(image: SimpleITK.Image) -> Volume:
    """Convert a SimpleITK image to a volume, without validation."""
    import SimpleITK as sitk

    rank = image.GetDimension()
    axis_vectors = (np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing())[:3, :3].T
    array = sitk.GetArrayFromImage(image)
    return Volume.from_axis_vectors(
        array.reshape(array.shape[-3:]), axis_vectors[::-1], image.GetOrigin()[:3]
    )

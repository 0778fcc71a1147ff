"""Classifies a file by its extension and its signature."""

from enum import StrEnum
from pathlib import Path

from monai_apps.io.dicom.files import is_dicom


class FileType(StrEnum):
    """A category of files. Messages use the values to complete "This file is ..."."""

    DICOM = "DICOM"
    ZIP = "a zip"
    ARCHIVE = "an archive or a compressed file"
    VOLUME = "a volume"
    VIDEO = "a video"
    IMAGE = "a 2D image"
    DOCUMENT = "a document or a program"
    UNKNOWN = "of an unknown type"


# The first match applies, so `nii.gz` precedes `gz`.
_EXTENSIONS = {
    FileType.DICOM: "dcm dicom ima",
    FileType.ZIP: "zip",
    FileType.VOLUME: "nii nii.gz mha mhd nrrd nhdr hdr hdr.gz img img.gz raw raw.gz zraw mgh mgz mnc gipl "
    "gipl.gz vtk vti mrb mrc par rec brik npy npz h5 hdf5 mat vol isq aim",
    FileType.DOCUMENT: "txt md rtf pdf doc docx odt ppt pptx csv csv.gz tsv xls xlsx ods xml json yaml yml "
    "toml htm html css js log ini inf cfg db md5 sha256 lock py ipynb sh bat exe dll jar ico lnk url pt",
    FileType.ARCHIVE: "tar tgz tbz tbz2 txz gz bz2 xz zst lz4 7z rar iso dmg cab zipx z01",
    FileType.VIDEO: "mp4 m4v avi mov mkv webm wmv mpg mpeg flv ogv 3gp",
    FileType.IMAGE: "png jpg jpeg jfif bmp tif tiff gif webp heic heif avif jp2 j2k jxl pgm ppm",
}
_SIGNATURES = {
    FileType.ZIP: (b"PK\3\4",),
    FileType.ARCHIVE: (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd"),
    FileType.VOLUME: (b"NRRD", b"ObjectType", b"\x5c\1\0\0", b"\x93NUMPY", b"\x89HDF"),
    FileType.IMAGE: (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*"),
}


def detect_file_type(path: Path) -> FileType:
    """Return the type of a readable file. DICOM content takes precedence over the extension."""
    if is_dicom(path):
        return FileType.DICOM
    if (file_type := get_file_type_from_name(path)) is not FileType.UNKNOWN:
        return file_type
    with path.open("rb") as stream:
        prefix = stream.read(16)
    return next((key for key in _SIGNATURES if prefix.startswith(_SIGNATURES[key])), FileType.UNKNOWN)


def get_file_type_from_name(path: Path) -> FileType:
    """Return the type that the extension indicates, without opening the file."""
    name = path.name.lower()
    if name.startswith(("readme", "license")) and not path.suffix:
        return FileType.DOCUMENT
    for file_type, extensions in _EXTENSIONS.items():
        if name.endswith(tuple(f".{extension}" for extension in extensions.split())):
            return file_type
    return FileType.UNKNOWN

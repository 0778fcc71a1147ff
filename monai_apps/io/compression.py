"""Verifies the checksums of compressed volumes, which ITK and NiBabel ignore."""

import gzip
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

_IS_COMPRESSED = re.compile(r"(?im)^(CompressedData\s*=\s*[T1]|encoding:\s*gz)")
# The end of the header in MetaImage and in NRRD, if the voxels follow in the same file.
_HEADER_END = re.compile(rb"(?is)ElementDataFile\s*=\s*LOCAL[ \t\r]*\n|\ANRRD.*?\r?\n\r?\n")
_MAX_EXCESS_BYTES = 2**20  # a stream may contain skipped bytes besides the voxels


def read_nifti_voxels(image: Any, dtype: type | None) -> np.ndarray:
    """Return the voxels of a NiBabel image. A gzipped file is read to its end, which checks its CRC."""
    for role, holder in image.file_map.items():
        if role == "header" and holder.filename.lower().endswith(".gz"):
            gzip.decompress(Path(holder.filename).read_bytes())
    if not (file_name := image.file_map["image"].filename).lower().endswith(".gz"):
        return np.asarray(image.dataobj, dtype)
    with gzip.open(file_name) as image.dataobj.file_like:
        voxels = np.asarray(image.dataobj, dtype)
        image.dataobj.file_like.read(_MAX_EXCESS_BYTES)
    return voxels


def verify_itk_checksum(header: str, files: list[Path], voxels: np.ndarray) -> None:
    """Raise `zlib.error` if a compressed MetaImage or NRRD volume is damaged.

    Args:
        header: The text of the header.
        files: The header's file, followed by the data file if that is separate.
        voxels: What ITK has decoded, in file order.
    """
    if not _IS_COMPRESSED.search(header):
        return
    content = memoryview(files[-1].read_bytes())
    if len(files) == 1:
        if files[0].suffix.lower() == ".nhdr" or not (match := _HEADER_END.search(content)):
            return  # one data file per slice
        content = content[match.end() :]
    # Comparing the trailer with the voxels avoids a second decompression, unless ITK has swapped bytes.
    if content[:2] == b"\x1f\x8b":
        is_verified = content[-8:-4] == zlib.crc32(voxels.data).to_bytes(4, "little")
    else:
        is_verified = content[-4:] == zlib.adler32(voxels.data).to_bytes(4, "big")
    if not is_verified:
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # zlib or gzip
        decompressor.decompress(content, voxels.nbytes + _MAX_EXCESS_BYTES)
        if not decompressor.eof:
            raise zlib.error("the compressed data has no valid end")

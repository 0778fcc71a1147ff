import gzip
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from monai_apps.errors import InputError
from monai_apps.lung.readers.formats import read_volume

VOXELS = np.random.default_rng(0).integers(-1000, 400, (12, 16, 20)).astype(np.int16)


@pytest.mark.parametrize(
    ("header_name", "data_name"),
    [
        ("a.mha", "a.mha"),
        ("a.mhd", "a.zraw"),
        ("a.nrrd", "a.nrrd"),
        ("a.nhdr", "a.raw.gz"),
        ("a.nii.gz", "a.nii.gz"),
        ("a.hdr.gz", "a.img.gz"),
    ],
)
def test_read_volume_rejects_damaged_compressed_data(tmp_path, header_name, data_name):
    path, data_path = tmp_path / header_name, tmp_path / data_name
    if header_name == "a.hdr.gz":
        nibabel.save(nibabel.Nifti1Pair(VOXELS.T, np.eye(4)), data_path)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path, useCompression=True)
    np.testing.assert_array_equal(read_volume(path).array, VOXELS)
    content = data_path.read_bytes()
    for index in range(len(content) // 3, len(content) - 16, 97):
        data_path.write_bytes(content[:index] + bytes([content[index] ^ 16]) + content[index + 1 :])
        with pytest.raises(InputError):
            read_volume(path)


@pytest.mark.parametrize(
    ("name", "header", "compress"),
    [
        (
            "a.mha",
            "NDims = 3\nBinaryDataByteOrderMSB = True\nCompressedData = True\nCompressedDataSize = {size}\n"
            "ElementSpacing = 1 1 1\nDimSize = 20 16 12\nElementType = MET_SHORT\nElementDataFile = LOCAL\n",
            zlib.compress,
        ),
        (
            "a.nrrd",
            "NRRD0004\ntype: short\ndimension: 3\nsizes: 20 16 12\nspacings: 1 1 1\nendian: big\n"
            "encoding: gzip\n\n",
            gzip.compress,
        ),
    ],
    ids=["mha", "nrrd"],
)
def test_read_volume_accepts_intact_big_endian_data(tmp_path, name, header, compress):
    content = compress(VOXELS.astype(">i2").tobytes())
    (tmp_path / name).write_bytes(header.format(size=len(content)).encode() + content)
    np.testing.assert_array_equal(read_volume(tmp_path / name).array, VOXELS)

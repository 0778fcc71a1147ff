"""The datasets and settings of the stored format-3 checkpoints.

A checkpoint stores a hash of its training data, so these builders must always give the same voxels and
pixels. They use only integer arithmetic and SHAKE-128, and write the CT volumes without a library.
"""

import hashlib
import math

import numpy as np
from PIL import Image

LUNG_SETTINGS = {"test_folds": 0, "val_folds": 1, "steps_per_epoch": 3, "network_def#widths": [4, 8, 8]}
BREAST_SETTINGS = {"outline_steps": 2, "steps_per_epoch": 3, "calibration_folds": 0, "val_share": 0.3}

_METAIMAGE_HEADER = """ObjectType = Image
NDims = 3
BinaryDataByteOrderMSB = False
TransformMatrix = 1 0 0 0 1 0 0 0 1
Offset = -70 -50 -48
ElementSpacing = 1.25 1.25 2
DimSize = 112 80 48
ElementType = MET_SHORT
ElementDataFile = LOCAL
"""


def _generate_noise(seed, shape):
    """Return integers from 0 to 255."""
    content = hashlib.shake_128(str(seed).encode()).digest(math.prod(shape))
    return np.frombuffer(content, np.uint8).reshape(shape).astype(np.int64)


def write_lung_dataset(dataset_directory):
    """Write four chest phantoms with one 8 mm nodule each, and `annotations.csv`."""
    dataset_directory.mkdir(parents=True)
    z_index, y_index, x_index = np.indices((48, 80, 112), np.int64)
    x, y, z = 5 * x_index - 280, 5 * y_index - 200, 8 * z_index - 192  # LPS, in units of 0.25 mm
    rows = ["seriesuid,coordX,coordY,coordZ,diameter_mm"]
    for index in range(4):
        volume_hu = np.where(49 * x**2 + 100 * y**2 < 49 * 264**2, 30, -1000)
        volume_hu[49 * (abs(x) - 124) ** 2 + 28 * y**2 + 16 * z**2 < 49 * 96**2] = -850
        volume_hu[(x - 124) ** 2 + (y - 8 * index) ** 2 + z**2 < 16**2] = 20
        volume_hu += _generate_noise(index, volume_hu.shape) // 8 - 16
        content = _METAIMAGE_HEADER.encode() + volume_hu.astype("<i2").tobytes()
        (dataset_directory / f"scan_{index}.mha").write_bytes(content)
        rows.append(f"scan_{index},31,{2 * index},0,8")
    (dataset_directory / "annotations.csv").write_text("\n".join(rows) + "\n")


def write_breast_dataset(dataset_directory):
    """Write 70 speckle images of two subtypes, their masks and `manifest.csv`."""
    dataset_directory.mkdir(parents=True)
    row_index, column_index = np.indices((128, 128), np.int64)
    rows = ["image,mask,patient,subtype,malignancy"]
    for index in range(70):
        subtype, malignancy, intensity = [("oval", "benign", 4), ("dark", "malignant", 1)][index % 2]
        mask = (row_index - 55 - index % 17) ** 2 + (column_index - 58 - index % 11) ** 2 < 20**2
        pixels = (60 + _generate_noise(index, mask.shape) // 2) * np.where(mask, intensity, 8) // 8
        Image.fromarray(pixels.astype(np.uint8)).save(dataset_directory / f"{index}.png")
        Image.fromarray(mask).save(dataset_directory / f"{index}_mask.png")
        rows.append(f"{index}.png,{index}_mask.png,patient {index},{subtype},{malignancy}")
    (dataset_directory / "manifest.csv").write_text("\n".join(rows) + "\n")

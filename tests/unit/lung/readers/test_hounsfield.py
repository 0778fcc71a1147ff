"""What only a whole scan's values can show: borders, other units and interleaved acquisitions."""

import numpy as np
import pytest

from monai_apps import Refusal
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.unit.lung.readers.test_discovery import create_axial_volume, read_scan, save_with_itk

CHEST = create_chest_phantom(0)[0]


def read_values(tmp_path, array):
    return read_scan(save_with_itk(tmp_path / "a.nii", CHEST.with_array(array))).array


@pytest.mark.parametrize("fill", [0, 4000])
@pytest.mark.parametrize("widths", [((0, 0), (9, 9), (9, 9)), ((0, 0), (0, 0), (0, 1)), ((3, 3),) * 3])
def test_read_clears_constant_border_only(tmp_path, widths, fill):
    found = read_values(tmp_path, np.pad(CHEST.array.astype(np.int32), widths, constant_values=fill))
    expected = np.pad(CHEST.array, widths, constant_values=-1024)
    # Where the border touches the body, a few voxels of just its value go with it.
    changed = expected[found != expected]
    assert (changed == fill).all() and len(changed) < 0.1 * np.sum(CHEST.array == 0)


@pytest.mark.parametrize(
    ("dtype", "padding", "tags"),
    [
        (np.uint16, 63536, {}),
        (np.uint16, 32768, {"PixelPaddingValue": 32768}),
        (np.uint16, 4090, {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": 4080}),
        (np.uint16, 63536, {"PixelPaddingValue": 63536, "BitsStored": 12, "HighBit": 11}),
        (np.int16, 1024, {"PixelPaddingValue": 1024}),
    ],
)
def test_read_clears_padding_connected_to_border(tmp_path, dtype, padding, tags):
    volume = create_axial_volume()
    volume.array[:, 1], volume.array[:, 9, 9] = 5, 0
    volume.array[:, 2:, [0, -1]] = volume.array[:, -1] = 5
    slices = create_ct_slices(volume)
    for data in slices:
        stored = data.pixel_array.astype(dtype)
        stored[0] = padding
        data.set_pixel_data(stored, "MONOCHROME2", 16)
        data.update(tags)
    volume.array[:, 0] = -1024
    np.testing.assert_array_equal(read_scan(save_series(slices, tmp_path)).array, volume.array)


@pytest.mark.parametrize(
    "values",
    [
        CHEST.array + 1024,
        np.pad(CHEST.array + 1024, 4, constant_values=-2000),
        CHEST.array - 1024,
        np.interp(CHEST.array, (-1000, 400), (0, 255)).astype(np.uint8),
    ],
    ids=["stored", "stored with padding", "rescaled twice", "windowed"],
)
def test_read_rejects_values_that_are_not_hu(tmp_path, values):
    with pytest.raises(Refusal, match="not a chest CT in HU"):
        read_values(tmp_path, values)


def test_read_accepts_subvolume_without_air(tmp_path):
    assert not read_values(tmp_path, np.zeros((16, 32, 32), np.int16)).any()


def test_read_rejects_untagged_interleaved_acquisitions(tmp_path):
    mixed = CHEST.array.copy()
    mixed[1::2] = np.roll(mixed, 6, axis=0)[1::2]
    with pytest.raises(Refusal, match="slices alternate"):
        read_scan(save_series(create_ct_slices(CHEST.with_array(mixed)), tmp_path / "ct"))
    with pytest.raises(Refusal, match="slices alternate"):
        read_values(tmp_path, mixed)

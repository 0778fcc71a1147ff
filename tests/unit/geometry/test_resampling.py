import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn.functional import avg_pool3d, interpolate

from monai_apps.geometry.morphology import dilate_mask
from monai_apps.geometry.resampling import downsample_volume, resample_volume
from monai_apps.geometry.volume import Volume, read_block
from monai_apps.lung.datasets.phantoms import create_chest_phantom


@pytest.mark.parametrize("seed", range(8))
def test_resample_volume_preserves_blob_position(seed):
    rng = np.random.default_rng(seed)
    axes = (
        Rotation.random(random_state=seed).as_matrix()
        if seed % 2
        else rng.permutation(np.eye(3)) * rng.choice([-1, 1], 3)
    )
    volume = Volume.from_axis_vectors(
        np.empty((40, 50, 60)), axes * rng.uniform(0.6, 2, (3, 1)), rng.uniform(-99, 99, 3)
    )
    centre = volume.to_lps(rng.uniform(18, 22, 3))
    distance = np.linalg.norm(volume.to_lps(np.moveaxis(np.indices((40, 50, 60)), 0, -1)) - centre, axis=-1)
    result = resample_volume(volume.with_array((2000 * np.exp(-(distance**2) / 18)).astype(np.int16)), 1.25)
    np.testing.assert_allclose(result.affine[:3, :3], 1.25 * np.eye(3)[::-1], atol=0.04)
    np.testing.assert_allclose(result.to_lps(ndimage.center_of_mass(result.array.clip(0))), centre, atol=0.1)


def test_resample_volume_is_independent_of_axis_order():
    volume, _ = create_chest_phantom(0)
    steps = volume.affine[:3, :3].T
    mirrored = Volume.from_axis_vectors(
        volume.array[::-1].swapaxes(1, 2), [-steps[0], steps[2], steps[1]], volume.to_lps([47, 0, 0])
    )
    one, other = resample_volume(volume, 1.25), resample_volume(mirrored, 1.25)
    np.testing.assert_array_equal(one.array, other.array)
    np.testing.assert_allclose(one.affine, other.affine, atol=1e-9)


def test_resample_and_downsample_match_pytorch():
    hu = np.random.default_rng(0).integers(-1000, 1000, (7, 40, 31), np.int16)
    volume = Volume.from_axis_vectors(hu, np.diag([2.5, 0.7, 0.9])[:, ::-1], (0, 0, 0))
    ours, image = resample_volume(volume, 1.25).array, torch.tensor(hu).float()[None]
    planes = interpolate(image, ours.shape[1:], mode="bilinear", antialias=True)[None]
    np.testing.assert_allclose(ours, interpolate(planes, ours.shape, mode="trilinear")[0, 0], atol=0.51)
    for factor in (2, 3):
        np.testing.assert_allclose(
            downsample_volume(volume, factor).array, avg_pool3d(image, factor, ceil_mode=True)[0], atol=1e-3
        )


@pytest.mark.parametrize(("fill", "padding"), [(None, {"mode": "symmetric"}), (-1, {"constant_values": -1})])
def test_read_block_matches_numpy_padding(fill, padding):
    array, rng = np.arange(60).reshape(3, 4, 5), np.random.default_rng(0)
    padded = np.pad(array, 20, **padding)
    for start in rng.integers(-12, 10, (30, 3)):
        expected = padded[tuple(slice(20 + first, 27 + first) for first in start)]
        np.testing.assert_array_equal(read_block(array, start, (7, 7, 7), fill), expected)


def test_dilate_mask_matches_scipy():
    mask = np.random.default_rng(0).random((9, 10, 11)) < 0.01
    np.testing.assert_array_equal(dilate_mask(mask, 2), ndimage.maximum_filter(mask, 5))

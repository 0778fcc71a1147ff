"""Batched reading and augmentation of training patches."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_apps.lung.datasets.labels import IGNORED, NODULE
from monai_apps.lung.training import augmentation
from monai_apps.lung.training.transforms import RandAffineElasticd
from monai_apps.lung.training.volume_store import VolumeStore

CPU = torch.device("cpu")
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))


@pytest.fixture
def random():
    return augmentation.BatchRandom(np.random.default_rng(0), CPU)


def create_spheres(radius, count=8):
    mask = torch.from_numpy(np.linalg.norm(np.indices((32,) * 3) - 15.5, axis=0) < radius).float()
    return (-850 + 890 * mask).repeat(count, 1, 1, 1), mask.repeat(count, 1, 1, 1)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("fill", [None, -1])
def test_volume_store_reads_same_blocks_from_device_buffer(device, fill):
    rng = np.random.default_rng(0)
    items = [{"image": rng.integers(99, size=(1, *rng.integers(3, 12, 3)), dtype=np.int16)} for _ in range(4)]
    indices, corners = rng.integers(4, size=20), rng.integers(-9, 12, (20, 3))
    store = VolumeStore(items, "image", torch.device(device), fill)
    store.load_to_device()
    expected = VolumeStore(items, "image", CPU, fill).read_blocks(indices, corners, 8)
    assert torch.equal(store.read_blocks(indices, corners, 8).cpu(), expected)


def test_affine_transform_moves_image_label_and_offset_together():
    mask = torch.zeros(16, 48, 48, 48)
    mask[:, 25:29, 20:24, 17:21] = NODULE  # centered at (3, -2, -5) from the middle
    batch = {"image": mask, "label": mask, "offset": np.tile([3, -2, -5], (16, 1))}
    result = RandAffineElasticd(32, prob=0.7, zoom=(0.8, 1.3)).set_random_state(0)(batch)
    for volumes in (result["image"], result["label"] == NODULE):
        centers = np.array([ndimage.center_of_mass(volume.numpy()) for volume in volumes]) - 15.5
        np.testing.assert_allclose(centers, result["offset"], atol=0.8)
    assert len(np.unique(result["offset"], axis=0)) > 8


def test_affine_transform_ignores_labels_beyond_source():
    batch = {
        "image": torch.zeros(2, 16, 16, 16),
        "label": torch.zeros(2, 16, 16, 16),
        "offset": np.zeros((2, 3)),
    }
    labels = RandAffineElasticd(16, prob=1, zoom=(0.5, 0.5)).set_random_state(0)(batch)["label"]
    assert (labels[:, 0, 0, 0] == IGNORED).all() and (labels[:, 8, 8, 8] == 0).all()


def test_add_emphysema_changes_only_lung(random):
    hu = torch.full((1, 32, 32, 32), -850.0)
    hu[:, :4] = 30
    result = augmentation.add_emphysema(hu, random)[0]
    assert (result[:4] == 30).all() and result[4:].min() == -990 and result[4:].max() == -850


def test_add_cavity_keeps_wall_of_large_nodule(random):
    hu, mask = create_spheres(10)
    is_gas = augmentation.add_cavity(hu, mask, random) < -900
    wall = (mask[0] > 0) & ~torch.from_numpy(ndimage.binary_erosion(mask[0]))
    assert is_gas.flatten(1).any(1).all() and not is_gas[:, wall].any() and not is_gas[mask == 0].any()


def test_add_cavity_skips_small_nodule(random):
    hu, mask = create_spheres(3)
    assert torch.equal(augmentation.add_cavity(hu, mask, random), hu)


def test_add_metal_marker_stays_inside_nodule(random):
    hu, mask = create_spheres(10)
    result = augmentation.add_metal_marker(hu, mask, random)
    assert (result.flatten(1).amax(1) > 1000).all() and result[mask == 0].max() < -800


def test_simulate_slice_thickness_blurs_only_along_z(random):
    stripes = (torch.arange(32) % 2 * 1000.0).expand(2, 32, 32, 32)
    assert augmentation.simulate_slice_thickness(stripes.movedim(3, 1), random, (2.4, 4))[:, 4:-4].std() < 200
    torch.testing.assert_close(augmentation.simulate_slice_thickness(stripes, random, (2.4, 4)), stripes)

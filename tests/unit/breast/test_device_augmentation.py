"""Batched augmentation of device-resident images."""

import numpy as np
import pytest
import torch

from monai_apps.breast.datasets.loading import load_dataset
from monai_apps.breast.model.backbones import create_backbone
from monai_apps.breast.model.learned_encoder import LearnedEncoder
from monai_apps.breast.model.quantization import dequantize_weights, quantize_weights
from monai_apps.breast.training.baselines import RandPixMixd, compute_class_balanced_probabilities
from monai_apps.breast.training.resident_images import ResidentImages
from monai_apps.errors import ConfigError
from monai_apps.runtime.devices import DeviceContext

IMAGE_SIZE, MAP_SIZE = 128, 32


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return LearnedEncoder.from_timm("test_vit", [0, 1], IMAGE_SIZE, pretrained=None)


@pytest.fixture(scope="module")
def dataset(breast_dataset_dir):
    return load_dataset(breast_dataset_dir)


@pytest.fixture(scope="module")
def resident_images(dataset, encoder):
    return ResidentImages(dataset, encoder, DeviceContext("cpu", "float32"))


def draw_batch(resident_images, rows, view, seed=0):
    """Return the images, class targets, flags and masks of one draw."""
    images, labels = resident_images.draw(rows, view, torch.ones(len(rows), 3), np.random.default_rng(seed))
    targets, flags, masks = labels.tensor_split([3, 7], dim=1)
    return images, targets, flags.bool(), masks.view(-1, 1, MAP_SIZE, MAP_SIZE)


def select_rows(dataset, subtype, count):
    return np.resize(np.flatnonzero([record.subtype == subtype for record in dataset.records]), count)


def test_draw_depends_only_on_generator(resident_images):
    first, repeated, other = (
        draw_batch(resident_images, np.arange(8), "strong", seed)[0] for seed in (0, 0, 1)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_draw_transforms_mask_with_image(dataset, resident_images):
    images, _, flags, masks = draw_batch(resident_images, select_rows(dataset, "bright", 96), "varied")
    has_lesion = flags[:, 0]
    images, masks = torch.nn.functional.adaptive_avg_pool2d(images, MAP_SIZE)[has_lesion], masks[has_lesion]
    correlations = [torch.stack(pair).flatten(1).corrcoef()[0, 1] for pair in zip(images, masks, strict=True)]
    assert torch.stack(correlations).quantile(0.1) > 0.35


def test_draw_labels_vertical_flip(dataset, resident_images):
    """A spiculated phantom has an acoustic shadow below its lesion."""
    images, _, flags, _ = draw_batch(resident_images, select_rows(dataset, "spiculated", 128), "varied")
    upper, lower = images[:, 0, 12:36, 48:80].mean(dim=(1, 2)), images[:, 0, -36:-12, 48:80].mean(dim=(1, 2))
    has_lesion, is_flipped = flags[:, 0], flags[:, 3]
    assert (
        (upper - lower)[has_lesion & is_flipped].median()
        < 0
        < (upper - lower)[has_lesion & ~is_flipped].median()
    )


def test_draw_clears_labels_of_background_crop(dataset, resident_images):
    _, targets, flags, masks = draw_batch(resident_images, select_rows(dataset, "oval", 256), "varied")
    has_lesion = flags[:, 0]
    assert not has_lesion.all()
    assert torch.equal(targets.any(dim=1), has_lesion)
    assert torch.equal(masks.flatten(1).any(dim=1), has_lesion)


def test_encode_rows_matches_inference(dataset, encoder, resident_images):
    preprocessed_images = [record.load() for record in dataset.records[:4]]
    expected = encoder.encode(preprocessed_images, resident_images.compute)
    actual = resident_images.encode_rows(encoder, np.arange(4))
    for region, descriptors in expected.inputs.items():
        assert torch.cosine_similarity(actual.inputs[region], descriptors).mean() > 0.95


def test_transformer_matches_timm():
    torch.manual_seed(0)
    encoder = LearnedEncoder.from_timm("test_vit", [2], 64, pretrained=None)
    torch.manual_seed(0)
    reference = create_backbone("test_vit", None, img_size=64, num_classes=0).eval()
    images = torch.randn(2, 1, 64, 64)
    [expected] = reference.forward_intermediates(images, [2], output_fmt="NLC", intermediates_only=True)
    torch.testing.assert_close(encoder.trunk(images)[0][:, :-1], expected, atol=1e-4, rtol=1e-4)


def test_from_timm_rejects_image_size_between_patches():
    with pytest.raises(ConfigError):
        LearnedEncoder.from_timm("test_vit", [0], 70, pretrained=None)


def test_quantize_weights_is_accurate_per_row_and_idempotent():
    matrix = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [[1e-3], [0], [100]]
    )
    quantized = quantize_weights({"weight": matrix})
    restored = dequantize_weights(quantized)
    assert ((restored["weight"] - matrix).abs().amax(dim=1) <= matrix.abs().amax(dim=1) / 250).all()
    assert torch.equal(quantize_weights(restored)["weight"]["values"], quantized["weight"]["values"])


def test_pixmix_changes_most_images_within_gray_range(resident_images):
    images = resident_images.get_images(np.arange(24))[:, 0, :32, :32]
    mixed = RandPixMixd().set_random_state(0)({"image": images})["image"]
    assert ((mixed - images).abs().mean(dim=(1, 2)) > 0.05).float().mean() > 0.5
    assert -2 < mixed.min() < mixed.max() < 2.5


def test_class_balanced_probabilities_are_equal_per_class():
    labels = torch.tensor([0] * 8 + [1] * 2)
    assert np.bincount(labels, compute_class_balanced_probabilities(labels)) == pytest.approx([0.5, 0.5])

"""Per-image augmentation on the CPU. Geometric operations also transform the lesion's mask and box."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from monai_apps.breast.preprocessing.images import PreprocessedImage

View = Literal["plain", "varied", "strong"]

_LONGEST_SIDE = 448
_SECTOR_PROBABILITY = 0.25
_MAGNITUDE = 0.3  # RandAugment's usual 9 of 30
_WORDS = ("RT BREAST", "LT 10:00", "LEFT UOQ", "RAD 3 CM FN", "L12-5", "1.24 cm", "AXILLA", "TRANS")

_PHOTOMETRIC: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    lambda image, level: ImageOps.solarize(image, round(255 * (1 - abs(level)))),
    lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.9 * level),
    lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
]
_GEOMETRIC: list[Callable[[float], list[list[float]]]] = [
    lambda level: [[np.cos(level / 2), -np.sin(level / 2), 0], [np.sin(level / 2), np.cos(level / 2), 0]],
    lambda level: [[1, 0.3 * level, 0], [0, 1, 0]],
    lambda level: [[1, 0, 0], [0.3 * level, 1, 0]],
    lambda level: [[1, 0, 0.3 * level], [0, 1, 0]],
    lambda level: [[1, 0, 0], [0, 1, 0.3 * level]],
]


def augment_image(preprocessed: PreprocessedImage, view: View, rng: np.random.Generator) -> PreprocessedImage:
    """Return the image unchanged (`plain`), as from another scanner (`varied`), or also with RandAugment."""
    if view == "plain":
        return preprocessed
    preprocessed = _sample_field_of_view(preprocessed, rng)
    image = _crop_to_sector(_simulate_scanner(preprocessed.image, rng), preprocessed, rng)
    preprocessed = PreprocessedImage(
        _draw_annotations(image, preprocessed, rng), preprocessed.mask, preprocessed.box
    )
    return apply_randaugment(preprocessed, rng) if view == "strong" else preprocessed


def apply_randaugment(
    preprocessed: PreprocessedImage, rng: np.random.Generator, operations: int = 2
) -> PreprocessedImage:
    """Apply RandAugment (Cubuk et al. 2020). Unlike torchvision's, it also transforms the mask."""
    for choice in rng.integers(len(_PHOTOMETRIC) + len(_GEOMETRIC), size=operations):
        level = _MAGNITUDE * rng.choice([-1, 1])
        if choice < len(_PHOTOMETRIC):
            preprocessed = PreprocessedImage(
                _PHOTOMETRIC[choice](preprocessed.image, level), preprocessed.mask, preprocessed.box
            )
        else:
            linear, shift = np.hsplit(np.array(_GEOMETRIC[choice - len(_PHOTOMETRIC)](level)), [2])
            size = np.array(preprocessed.image.size)
            preprocessed = _apply_affine(
                preprocessed,
                linear,
                size / 2 - linear @ size / 2 + shift[:, 0] * size,
                preprocessed.image.size,
            )
    return preprocessed


def _apply_affine(
    preprocessed: PreprocessedImage, linear: np.ndarray, offset: np.ndarray, size: tuple[int, int]
) -> PreprocessedImage:
    """Resample so that output pixel p is input pixel `linear @ p + offset`."""
    data = np.column_stack([linear, offset]).ravel().tolist()
    image = preprocessed.image.transform(size, Image.Transform.AFFINE, data, Image.Resampling.BILINEAR)
    mask = preprocessed.mask and preprocessed.mask.transform(size, Image.Transform.AFFINE, data)
    if mask or not preprocessed.box:
        box = mask.getbbox() if mask else None
        return PreprocessedImage(image, mask if box else None, box)
    low, high = np.reshape(preprocessed.box, (2, 2))
    inverse = np.linalg.inv(linear)
    centre, radius = inverse @ ((low + high) / 2 - offset), np.linalg.norm(inverse * (high - low) / 2, axis=1)
    low, high = np.clip([centre - radius, centre + radius], 0, size)
    return PreprocessedImage(
        image, None, (low[0], low[1], high[0], high[1]) if (high - low >= 2).all() else None
    )


def _get_lesion_corners(preprocessed: PreprocessedImage, rng: np.random.Generator) -> np.ndarray:
    """Return the box's corners, or random ones, so that cropping and calipers do not reveal the class."""
    if preprocessed.box:
        return np.reshape(preprocessed.box, (2, 2))
    centre, radius = rng.uniform((0.3, 0.25), (0.7, 0.6)), rng.uniform(0.05, 0.22)
    return np.array([centre - radius, centre + radius]) * preprocessed.image.size


def _sample_field_of_view(preprocessed: PreprocessedImage, rng: np.random.Generator) -> PreprocessedImage:
    """Crop around the lesion, rescale, and mirror horizontally with probability 0.5."""
    size = np.array(preprocessed.image.size)
    low, high = _get_lesion_corners(preprocessed, rng)
    # The skin at the top is cut less often than the depths. Negative cuts add a black border.
    cuts = (rng.uniform(0, 0.7) + rng.uniform(-0.25, 0.25, (2, 2))).clip(max=0.95)
    start, stop = cuts[0] * (1, 0.6) * low, size - cuts[1] * (size - high)
    shrink = max(1.0, (stop - start).max() / _LONGEST_SIDE)
    width, height = np.maximum((stop - start) / shrink, 32).astype(int).tolist()
    linear = np.diag((stop - start) / (width, height))
    if rng.random() < 0.5:
        linear[0, 0], start[0] = -linear[0, 0], stop[0]
    return _apply_affine(preprocessed, linear, start, (width, height))


def _simulate_scanner(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Vary smoothing, speckle, gray map, gain, and gain by depth."""
    if (choice := rng.random()) < 0.3:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.6)))
    elif choice < 0.65:
        # Speckle reduction, as on many newer scanners: flat patches with sharp edges.
        smaller = ImageOps.scale(image, rng.uniform(0.55, 1)).filter(
            ImageFilter.MedianFilter(int(rng.choice([3, 5])))
        )
        image = smaller.resize(image.size)
    if rng.random() < 0.5:
        image = image.filter(ImageFilter.UnsharpMask(rng.uniform(1, 4), int(rng.uniform(30, 120)), 0))
    values = (np.asarray(image, np.float32) / 255) ** np.exp(rng.uniform(-0.4, 0.4))
    values *= np.exp(
        rng.uniform(-0.2, 0.35) + rng.uniform(-0.3, 0.3) * np.linspace(-1, 1, image.height)[:, None]
    )
    if rng.random() < 0.4:
        grains = rng.standard_normal((image.height // 2, image.width // 4), np.float32)
        speckle = Image.fromarray(grains).resize(image.size, Image.Resampling.BICUBIC)
        values *= 1 + rng.uniform(0.03, 0.15) * np.asarray(speckle)
    if rng.random() < 0.25:  # the narrow dynamic range of older scanners
        values = (values - values.mean() / 2) * rng.uniform(1.3, 2.6)
    black = rng.uniform(-0.1, 0.08)
    return Image.fromarray((255 * ((values.clip(0) - black) / (1 - black)).clip(0, 1)).astype(np.uint8))


def _crop_to_sector(
    image: Image.Image, preprocessed: PreprocessedImage, rng: np.random.Generator
) -> Image.Image:
    """Randomly apply a curved probe's sector outline, which would otherwise indicate another organ."""
    if rng.random() > _SECTOR_PROBABILITY:
        return image
    rows, columns = np.ogrid[: image.height, : image.width]
    apex = rng.uniform(0.3, 2)  # its height above the image, in image heights
    down, across = rows / image.height + apex, columns / image.width - 0.5
    distance = np.hypot(down, across)
    is_inside = (abs(across) < down * rng.uniform(0.5, 0.65) / (apex + 1)) & (distance < apex + 1)
    is_inside &= distance > apex * rng.uniform(1, 1.06)
    left, top, right, bottom = map(int, preprocessed.box or (0, 0, 0, 0))
    return (
        Image.fromarray(np.asarray(image) * is_inside) if is_inside[top:bottom, left:right].all() else image
    )


def _draw_annotations(
    image: Image.Image, preprocessed: PreprocessedImage, rng: np.random.Generator
) -> Image.Image:
    """Burn in calipers and text regardless of the class."""
    draw, gray = ImageDraw.Draw(image), int(rng.integers(180, 256))
    size = np.array(image.size)
    if rng.random() < 0.3:
        low, high = _get_lesion_corners(preprocessed, rng)
        first, arm, dotted = rng.uniform(-0.5, 0.5), rng.uniform(3, 7), rng.random() < 0.5
        for angle in (first, first + np.pi / 2)[: rng.integers(1, 3)]:
            reach = (high - low) / 2 * (np.cos(angle), np.sin(angle))
            line = np.linspace((low + high) / 2 - reach, (low + high) / 2 + reach, 16)
            for x, y in line[[0, -1]]:
                draw.line([(x - arm, y), (x + arm, y), (x, y), (x, y - arm), (x, y + arm)], gray)
            for x, y in line if dotted else ():
                draw.rectangle([x, y, x + 1, y + 1], gray)
    if rng.random() < 0.3:
        position = rng.uniform((0, 0.7), (0.7, 0.92)) * size
        draw.text(
            (position[0], position[1]), str(rng.choice(_WORDS)), gray, font_size=int(rng.integers(12, 24))
        )
    return image

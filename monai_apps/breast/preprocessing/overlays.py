"""Detecting color overlays, and removing calipers and text."""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import restoration  # loads on first use

_CHROMA = 20
_THICKNESS = 5
_MARGIN, _MAX_LOGO_FRACTION = 0.15, 0.04

_MARK_WIDTH = 7
_MARK_LEVEL, _MARK_STEP, _MARK_PIXELS = 150, 60, 8
_FAINT, _VIVID = 30, 120
_MAX_ANNOTATION_FRACTION = 0.15


def has_color_overlay(image: Image.Image) -> bool:
    """Return whether an RGB image shows Doppler or elastography.

    A tint gives each brightness one color, and an overlay departs from it. Thin strokes such as calipers
    do not count, nor does what stays in the margin, such as a logo.
    """
    pixels = np.asarray(image.convert("YCbCr"))
    bands, chroma = pixels[..., 0] // 16, pixels[..., 1:] - np.float32(128)
    strength = np.linalg.norm(chroma, axis=2)
    if strength.max() < _CHROMA / 2:
        return False
    # A map of one color could pass for a tint, but for the gray tissue around it.
    is_grey = (strength < _CHROMA / 4) & (bands >= 3) & (bands < 13)
    if min(is_grey.mean(), _erode_mask(strength > _CHROMA).mean()) > _MAX_LOGO_FRACTION:
        return True
    for band in np.unique(bands):
        members = bands == band
        chroma[members] -= np.median(chroma[members], axis=0)
    colored = _erode_mask(np.linalg.norm(chroma, axis=2) > _CHROMA)
    patches, count = ndimage.label(colored)
    centers = np.reshape(ndimage.center_of_mass(colored, patches, range(1, count + 1)), (-1, 2))
    is_central = (abs(centers / colored.shape - 0.5) < 0.5 - _MARGIN).all(axis=1)
    return bool(is_central.any() or colored.mean() > _MAX_LOGO_FRACTION)


def remove_annotations(gray: Image.Image, color: Image.Image | None = None) -> Image.Image:
    """Inpaint calipers and text. An image without any is returned unchanged.

    Args:
        gray: The image.
        color: The same in RGB, in which colored marks stand out better.
    """
    brightness = np.asarray(gray)
    if color:
        channels: np.ndarray = np.stack([np.asarray(band) for band in color.split()])
        brightness = np.where(np.ptp(channels, axis=0) > _VIVID, channels.max(axis=0), brightness)
    marks = _find_annotations(brightness)
    # What is marks all over is no ultrasound image, and is left for the model to flag.
    if not 0 < marks.mean() < _MAX_ANNOTATION_FRACTION:
        return gray
    filled = restoration.inpaint_biharmonic(np.asarray(gray), marks)
    return Image.fromarray(np.rint(255 * filled).astype(np.uint8))


def _erode_mask(pixels: np.ndarray) -> np.ndarray:
    return ndimage.minimum_filter(pixels, _THICKNESS)


def _find_annotations(brightness: np.ndarray) -> np.ndarray:
    """Find thin, bright strokes with one-pixel edges. Even calcifications are blurred laterally."""
    values = brightness.astype(np.int16)
    step = values - ndimage.minimum_filter(values, (1, 3))
    upright = ndimage.white_tophat(values, (1, _MARK_WIDTH))
    certain = (values >= _MARK_LEVEL) & (np.minimum(step, upright) >= _MARK_STEP)
    if certain.sum() < _MARK_PIXELS:
        return np.zeros_like(certain)
    # Level strokes have no sideways step, but join those that do, in the same ink.
    is_ink = values >= np.quantile(values[certain], 0.75) - _FAINT / 2
    possible = (ndimage.white_tophat(values, _MARK_WIDTH) >= _FAINT) & (
        is_ink | ndimage.maximum_filter(certain, 5)
    )
    return ndimage.maximum_filter(ndimage.binary_propagation(certain, np.ones((3, 3)), possible), 3)

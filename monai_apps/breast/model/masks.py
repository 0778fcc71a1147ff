"""Converting lesion logits to a mask, and measuring masks."""

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import ConvexHull

from monai_apps.breast.preprocessing.images import Box, PreprocessedImage

SIZES = ("long_axis_px", "short_axis_px", "long_axis_mm", "short_axis_mm")

_SOFTNESS = 4.0
_LONGEST_SIDE = 256


def convert_logits_to_mask(
    logits: np.ndarray,
    size: tuple[int, int],
    box: Box | None = None,
    edge_logit: float = -1.0,
    peak_margin: float = 3.0,
) -> Image.Image:
    """Return the most likely lesion, within `box` if given, as 255 on 0 in an image of `size`.

    Its edge is at `edge_logit`, or `peak_margin` below the peak if that is lower, which keeps a faint lesion.
    """
    scale = min(1, _LONGEST_SIDE / max(size))
    width, height = (max(1, round(scale * side)) for side in size)
    values = np.array(Image.fromarray(logits).resize((width, height), Image.Resampling.BILINEAR))
    if box:
        left, top, right, bottom = np.clip(np.multiply(box, scale), 0, [width - 1, height - 1] * 2).astype(
            int
        )
        inside = np.s_[top : bottom + 1, left : right + 1]
        everywhere, values = values, np.full_like(values, -np.inf)
        values[inside] = everywhere[inside]
    edge = min(edge_logit, values.max() - peak_margin)
    areas, _ = ndimage.label(values > edge)
    strengths = np.bincount(areas.ravel(), np.exp(values / _SOFTNESS).ravel())
    lesion = ndimage.binary_fill_holes(areas == 1 + strengths[1:].argmax())
    smooth = Image.fromarray(255 * lesion.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    return smooth.point(lambda level: 255 * (level > 127))


def measure_axes(outline: Image.Image | None, preprocessed: PreprocessedImage) -> dict[str, float]:
    """Return `SIZES`: the largest component's maximum diameter, and its width perpendicular to that."""
    if not outline or not (box := outline.getbbox()):
        return dict.fromkeys(SIZES, np.nan)
    areas, _ = ndimage.label(np.asarray(outline.crop(box)), np.ones((3, 3)))
    lesion = areas == 1 + np.bincount(areas.ravel())[1:].argmax()
    edge = np.argwhere(lesion & ~ndimage.binary_erosion(lesion))[:, ::-1]
    # The middles of the pixels' sides: their corners would lengthen every diagonal.
    points = (edge[:, None] + [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]).reshape(-1, 2)
    hull = points[ConvexHull(points).vertices]
    axes_mm = _measure_hull(hull * preprocessed.spacing_mm) if preprocessed.spacing_mm else (np.nan, np.nan)
    return {
        name: round(value, 1) for name, value in zip(SIZES, (*_measure_hull(hull), *axes_mm), strict=True)
    }


def compute_dice(first_mask: Image.Image, second_mask: Image.Image) -> float:
    """Return the Dice coefficient of two masks."""
    first, second = np.asarray(first_mask) > 0, np.asarray(second_mask) > 0
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def _measure_hull(hull: np.ndarray) -> tuple[float, float]:
    lines = (hull[:, None] - hull).reshape(-1, 2)
    across, down = longest = lines[np.linalg.norm(lines, axis=1).argmax()]
    length = np.linalg.norm(longest)
    return float(length), float(np.ptp(hull @ (-down, across)) / length)

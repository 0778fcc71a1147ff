"""Rendering of CT planes. An image's grid is a volume of one slice, with rows from top to bottom."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.io.html_reports import create_svg_polylines, encode_data_url

WINDOWS = {"lung": (-1350, 150), "soft tissue": (-160, 240)}

# The patient directions that point down and to the right on the page, and the sides at its left and right.
_PLANES = {
    "Axial": ((0, 1, 0), (1, 0, 0), "RL"),
    "Coronal": ((0, 0, -1), (1, 0, 0), "RL"),
    "Sagittal": ((0, 0, -1), (0, 1, 0), "AP"),
}
_IMAGE_SIZE = 192
_FIELD_MM = 60.0


@dataclass(frozen=True)
class CloseUp:
    """A square image around a finding, for the `close_up` macro of `figures.html`."""

    name: str
    sides: str
    src: str
    contours: list[str]
    pixels_in_10_mm: float
    pixels: int = _IMAGE_SIZE


def apply_window(values: np.ndarray, window: Any = WINDOWS["lung"]) -> Image.Image:
    """Return an 8-bit image of `values`, from black at `window[0]` to white at `window[1]`."""
    return Image.fromarray(np.interp(values, window, (0, 255)).astype(np.uint8))


def trace_contours(mask: Volume, grid: Volume) -> list[str]:
    """Return the SVG polylines of the intersection of `mask` with the plane `grid`."""
    return create_svg_polylines(resample_to_grid(mask.with_array(mask.array.astype(np.float32)), grid)[0])


def render_close_ups(
    scan: Volume, center_lps: np.ndarray, mask: Volume | None, long_mm: float
) -> list[CloseUp]:
    """Render the axial, coronal and sagittal planes through a finding in the lung window.

    Args:
        scan: HU on the scan's own grid.
        center_lps: The point at the center of each image.
        mask: The finding to contour, if any.
        long_mm: Its long axis, which widens the field of view if necessary.
    """
    pixel_mm, views = max(_FIELD_MM, 2 * long_mm) / _IMAGE_SIZE, []
    for name, (down, right, sides) in _PLANES.items():
        axis_vectors = pixel_mm * np.array([np.cross(down, right), down, right])
        origin = center_lps - (_IMAGE_SIZE - 1) / 2 * (axis_vectors[1] + axis_vectors[2])
        grid = Volume.from_axis_vectors(np.empty((1, _IMAGE_SIZE, _IMAGE_SIZE)), axis_vectors, origin)
        src = encode_data_url(apply_window(resample_to_grid(scan, grid, AIR_HU)[0]))
        views.append(
            CloseUp(name, sides, src, trace_contours(mask, grid) if mask else [], round(10 / pixel_mm, 1))
        )
    return views

"""Preprocessing a frame: cropping to the ultrasound field, and removing burned-in annotations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from monai_apps.breast.preprocessing.field_of_view import Window, find_ultrasound_field, has_two_panes
from monai_apps.breast.preprocessing.overlays import has_color_overlay, remove_annotations
from monai_apps.breast.readers.images import Frame, Spacing, hash_image
from monai_apps.errors import warn

Region = Literal["mask", "box", "whole"]
REGIONS: tuple[Region, ...] = ("mask", "box", "whole")
Box = tuple[float, float, float, float]

COLOR_OVERLAY = "colour overlay"
TWO_PANES = "two panes"


@dataclass(frozen=True)
class PreprocessedImage:
    """A grayscale ultrasound field, with its lesion's mask and box if they are known.

    Attributes:
        image: Pillow mode L.
        mask: The lesion as 255 on 0.
        box: Left, top, right and bottom, in pixels. An image with a mask has one too.
        corner: Where its first pixel lies in the frame that it was cut from.
        case: The hash of that whole frame, by which models remember it.
        tissue: The hash of its window in that frame, before marks are removed.
        quality_flags: Why no model's figures hold for it: `COLOR_OVERLAY`, `TWO_PANES` or both.
        frame_size: The width and height of the frame that it was cut from.
        spacing_mm: A pixel's width and height, if the file gives them.
    """

    image: Image.Image
    mask: Image.Image | None = None
    box: Box | None = None
    corner: tuple[int, int] = (0, 0)
    case: str = ""
    tissue: str = ""
    quality_flags: tuple[str, ...] = ()
    frame_size: tuple[int, int] | None = None
    spacing_mm: Spacing | None = None

    @classmethod
    def from_frame(
        cls, frame: Frame, mask: Image.Image | None = None, box: Box | None = None
    ) -> PreprocessedImage:
        """Preprocess `frame`. `mask` and `box` are in the frame's pixel coordinates."""
        left, top, _, _ = window = _find_crop_window(frame, box)
        gray, color = frame.gray.crop(window), frame.color and frame.color.crop(window)
        quality_flags = {
            COLOR_OVERLAY: color and has_color_overlay(color),
            TWO_PANES: _are_panes_separate(frame.panes) or has_two_panes(np.asarray(gray)),
        }
        return cls(
            remove_annotations(gray, color),
            mask and mask.crop(window),
            box and (box[0] - left, box[1] - top, box[2] - left, box[3] - top),
            (left, top),
            hash_image(frame.gray),
            hash_image(gray),
            tuple(flag for flag, applies in quality_flags.items() if applies),
            frame.gray.size,
            frame.spacing_mm,
        )

    def get_roi_type(self, limit: Region = "mask") -> Region:
        """Return the most precise available ROI type that is not more precise than `limit`."""
        if self.mask and limit == "mask":
            return "mask"
        return "box" if self.box and limit != "whole" else "whole"

    def warn_about_quality(self) -> None:
        """Issue a warning for each of `quality_flags`."""
        for flag in self.quality_flags:
            warn(f"the figures are not reliable ({flag}), so give one plain B-mode image")

    def paste_into_frame(self, layer: Image.Image) -> Image.Image:
        """Paste `layer`, which has the size of `image`, into an empty image of the frame's size."""
        whole = Image.new(layer.mode, self.frame_size or layer.size)
        whole.paste(layer, self.corner)
        return whole


def _find_crop_window(frame: Frame, box: Box | None) -> Window:
    """Return the ultrasound field within the frame's regions, extended to contain `box`."""
    region_window = _compute_bounding_window(np.array(frame.panes or [(0, 0, *frame.gray.size)]))
    tissue = np.add(find_ultrasound_field(np.asarray(frame.gray.crop(region_window))), region_window[:2] * 2)
    return _compute_bounding_window(np.clip([tissue, box or tissue], 0, frame.gray.size * 2))


def _compute_bounding_window(boxes: np.ndarray) -> Window:
    left, top, right, bottom = map(int, (*boxes[:, :2].min(axis=0), *np.ceil(boxes[:, 2:].max(axis=0))))
    return left, top, right, bottom


def _are_panes_separate(panes: tuple[Window, ...]) -> bool:
    """Return whether any two panes each exclude the other's center."""
    boxes = np.reshape(panes, (-1, 2, 2))
    middles = boxes.mean(axis=1)[:, None]
    outside = ((middles < boxes[:, 0]) | (middles > boxes[:, 1])).any(axis=2)
    return bool((outside & outside.T).any())

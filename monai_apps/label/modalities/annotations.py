"""The review page's data model. The page holds every mask, so the server has no unsaved state."""

import base64
import hashlib
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, StringConstraints

from monai_apps.errors import wrap_errors
from monai_apps.geometry.rasterization import rasterize_findings
from monai_apps.geometry.volume import Volume
from monai_apps.io.html_reports import create_svg_polylines
from monai_apps.label.encoding import parse_json_object
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.readers.validation import check_shape

REVIEW_SUFFIX = ".review"

Voxel = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
SegmentName = Annotated[str, StringConstraints(strip_whitespace=True, max_length=64)]


class EncodedMask(BaseModel):
    """A boolean volume on any grid, as JSON: `bits` is packed, zlib-compressed and base64-encoded."""

    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    affine: list[FiniteFloat] = Field(min_length=16, max_length=16)
    bits: str

    def decode(self) -> Volume:
        """Return the boolean volume."""
        check_shape("The mask", self.shape)
        size = math.prod(self.shape)
        with wrap_errors("The mask", "cannot be decoded", "Draw it again."):
            packed = zlib.decompressobj().decompress(base64.b64decode(self.bits), size // 8 + 1)
            array = np.unpackbits(np.frombuffer(packed, np.uint8))[:size].reshape(self.shape)
        return Volume(array.astype(bool), np.reshape(self.affine, (4, 4)))


class Annotation(BaseModel):
    """A nodule or a lesion, with its measurements in `figures`. `mask` is None if there is no lesion."""

    mask: EncodedMask | None
    figures: dict[str, Any]
    origin: Literal["model", "reader"] = "model"
    decision: Literal["accepted", "rejected"]


class Review(BaseModel):
    """What the review page submits, and the content of `ID.review`.

    Attributes:
        marks: All annotations, including rejected ones.
        frame_segments: For ultrasound, the segment name of each labeled frame. Empty means no lesion.
        segment: Without `frame_segments`, the segment name of every frame that has an annotation.
        warnings: The warnings that the page showed.
        digest: Once stored, the SHA-256 of the label file that was rasterized from it.
    """

    marks: list[Annotation]
    frame_segments: dict[NonNegativeInt, SegmentName] | None = Field(None, min_length=1)
    segment: SegmentName = ""
    warnings: list[str] = []
    digest: str = ""

    @classmethod
    def read(cls, path: Path) -> Review:
        """Read and validate a review file."""
        with wrap_errors("The review", "is invalid", "Reload the page, and submit it again."):
            return cls.model_validate(parse_json_object(path.read_bytes(), "The review"))

    @classmethod
    def read_for_label(cls, label_path: Path) -> Review | None:
        """Return the review that a stored label was rasterized from, or None if it has another origin."""
        path = label_path.with_suffix(REVIEW_SUFFIX)
        review = cls.read(path) if path.exists() else None
        return review if review and review.digest == _hash_file(label_path) else None

    def write_for_label(self, label_path: Path) -> None:
        """Write this review next to the label that was rasterized from it."""
        content = self.model_copy(update={"digest": _hash_file(label_path)}).model_dump_json()
        label_path.with_suffix(REVIEW_SUFFIX).write_text(content, encoding="utf-8")

    def serialize_marks(self, display: Volume) -> list[dict[str, Any]]:
        """Return the annotations that have a mask, with their contours on the display volume."""
        return [
            mark.model_dump() | serialize_annotation(display, mark.mask.decode(), mark.figures)
            for mark in self.marks
            if mark.mask
        ]


class Edit(BaseModel):
    """A click in a CT, a stroke in ultrasound, or a mask to transform, in display volume indices.

    With `slab_mm`, `point` was clicked in a maximum intensity projection of that thickness.
    """

    point: Voxel | None = None
    slab_mm: FiniteFloat = Field(0, ge=0, le=50)
    stroke: list[Voxel] | None = Field(None, min_length=3)
    mask: EncodedMask | None = None
    scale: float = Field(1, ge=0.1, le=10)
    shift: tuple[FiniteFloat, FiniteFloat] = (0, 0)

    def transform_mask(self, display: Volume, scaled_axes: tuple[bool, bool, bool]) -> Volume:
        """Return `mask` scaled about its centroid, and shifted by rows and columns of `display`."""
        assert self.mask
        mask = self.mask.decode()
        centroid = np.argwhere(mask.array).mean(axis=0)
        centroid_lps = mask.to_lps(centroid) + display.affine[:3, 1:3] @ self.shift
        axes = mask.affine[:3, :3].T * np.where(scaled_axes, self.scale, 1)[:, None]
        return Volume.from_axis_vectors(mask.array, axes, centroid_lps - centroid @ axes)


class SliceOptions(BaseModel):
    """Selects a slice of the display volume. All but `index` apply only to CT.

    Attributes:
        index: The slice index.
        level: The window center in HU.
        width: The window width in HU.
        slab_mm: The thickness of a maximum intensity projection, or 0 for a single slice.
    """

    index: NonNegativeInt
    level: FiniteFloat = -600
    width: FiniteFloat = Field(1500, ge=1)
    slab_mm: FiniteFloat = Field(0, ge=0, le=50)


def serialize_annotation(display: Volume, mask: Volume, figures: dict[str, Any]) -> dict[str, Any]:
    """Return an annotation for the page, with its contours on each slice that its label would occupy."""
    if not mask.array.any():
        return {"mask": None, "figures": figures, "outlines": {}, "centre": None}
    mask = mask.crop_to_foreground(0)
    box = display.get_bounding_box(mask.get_corners_lps())
    region = rasterize_findings(display.crop(box), [(mask, 1)]).array
    padding = [(axis.start, 0) for axis in box[1:]]
    contours = {
        int(box[0].start + index): create_svg_polylines(np.pad(region[index], padding))
        for index in np.flatnonzero(region.any(axis=(1, 2)))
    }
    # The position in `figures` has priority, so that the page shows the slice that nodules.csv names.
    centroid_lps = mask.to_lps(np.argwhere(mask.array).mean(axis=0))
    depth, *pixel = display.to_index(
        [figures.get(*item) for item in zip(POSITION_COLUMNS, centroid_lps, strict=True)]
    )
    bits = base64.b64encode(zlib.compress(np.packbits(mask.array).tobytes())).decode()
    return {
        "mask": {"shape": mask.array.shape, "affine": mask.affine.ravel().tolist(), "bits": bits},
        "figures": figures,
        "outlines": contours,
        "centre": [min(contours, key=lambda index: abs(index - depth)), *pixel],
    }


def replace_nan(row: dict[str, Any]) -> dict[str, Any]:
    """Return a table row with None for each NaN, which JSON cannot represent."""
    return {name: None if value != value else value for name, value in row.items()}


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()

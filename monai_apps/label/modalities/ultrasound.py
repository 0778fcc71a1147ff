"""The ultrasound adapter. Each frame has its own label: a lesion with one subtype, or no lesion."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image, ImageDraw
from pydicom.sr.codedict import codes
from scipy import ndimage

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.model.classifier import UNDIAGNOSED_ANSWERS, LesionClassifier
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.images import Frame
from monai_apps.errors import InputError, warn
from monai_apps.geometry.rasterization import rasterize_findings
from monai_apps.geometry.volume import Volume
from monai_apps.io.dicom.derived_objects import create_segmentation, read_source_headers
from monai_apps.label.modalities.annotations import (
    Edit,
    Review,
    SliceOptions,
    replace_nan,
    serialize_annotation,
)
from monai_apps.label.modalities.breast_segments import NO_LESION, get_frame_labels, get_subtype_segments
from monai_apps.label.modalities.label_files import read_label_volume
from monai_apps.label.modalities.study import JsonObject, Study, cache_by_signature
from monai_apps.label.model_registry import ModelRegistry

_MIN_WIDTH_PIXELS = 5
_MAX_ASPECT_RATIO = 12


def predict_lesion(classifier: LesionClassifier, picture: PreprocessedImage) -> tuple[JsonObject, np.ndarray]:
    """Classify one image.

    Returns:
        A row of `predictions.csv` with `neighbours` and `segment` added, and the lesion mask on the frame.
        If the model sees no lesion or no breast, `segment` is empty, and so is a predicted mask.
    """
    picture.warn_about_quality()
    [(row, neighbors)] = classifier([picture], encoded := classifier.encode([picture]))
    [mask] = classifier.segment_lesions([picture], encoded)
    segment = get_subtype_segments(classifier.subtypes)[row["subtype"]]
    if row["answer"] in UNDIAGNOSED_ANSWERS:
        segment, mask = "", picture.mask or Image.new("L", mask.size)
    elif not mask.getbbox():  # an empty mask would be saved as no lesion
        warn("the model predicts no mask, so an ellipse at the center represents the lesion")
        ImageDraw.Draw(mask).ellipse([side * thirds / 3 for thirds in (1, 2) for side in mask.size], 255)
    prediction = replace_nan(row) | {"neighbours": neighbors, "segment": segment}
    return prediction, np.asarray(picture.paste_into_frame(mask)) > 0


@dataclass(frozen=True, eq=False)
class UltrasoundStudy(Study):
    """An ultrasound image or cine loop. See `Study` for the inherited methods.

    Attributes:
        records: One record for each mask file next to the image, or a single record without a mask.
    """

    kind = "US"
    records: tuple[Record, ...]

    def annotate_frame(self, models: ModelRegistry, index: int) -> list[JsonObject]:
        """Return the model's annotations of one frame."""
        frame = self._read_frame(index)
        return [
            self._annotate_picture(models, record.preprocess_frame(frame), index) for record in self.records
        ]

    def read_volume(self) -> Volume:
        frames = np.stack([np.asarray(frame.gray) for frame in self.records[0].read_frames()])
        return Volume.from_axis_vectors(frames, np.eye(3)[::-1], (0, 0, 0))

    def render_slice(self, options: SliceOptions) -> Image.Image:
        return self._get_color_frames()[options.index] or Image.fromarray(
            self.get_volume().array[options.index]
        )

    def compute_priority(self, model: LesionClassifier) -> float:
        """Return the highest `ood_score` among the lesions of the first frame."""
        frame = self._read_frame(0)
        return max(
            row["ood_score"] for row, _ in model([record.preprocess_frame(frame) for record in self.records])
        )

    def create_annotation(self, models: ModelRegistry, edit: Edit) -> JsonObject:
        volume = self.get_volume()
        if edit.stroke:
            index, image = round(edit.stroke[0][0]), Image.new("1", volume.array.shape[:0:-1])
            ImageDraw.Draw(image).polygon([(column, row) for _, row, column in edit.stroke], fill=1)
            mask = np.asarray(image)
        elif edit.mask:
            transformed = edit.transform_mask(volume, (False, True, True))
            index = _get_frame_index(transformed)
            mask = rasterize_findings(self._get_frame_grid(index), [(transformed, 1)]).array[0] > 0
        else:
            raise InputError("The edit of an ultrasound image has neither a stroke nor a mask.")
        if edit.stroke or edit.scale < 1:
            _check_lesion_width(mask)
        annotation = self._annotate_mask(models, mask, index)
        # The transformed mask keeps its own grid, so repeated resizing accumulates no resampling error.
        return annotation if edit.stroke else serialize_annotation(volume, transformed, annotation["figures"])

    def read_label(self, path: Path) -> Volume:
        if path.suffix == ".json":
            raise InputError("Boxes cannot name a subtype. Paint the lesion in its subtype's segment.")
        label = read_label_volume(path, volume := self.get_volume())
        if label.array.shape != volume.array.shape:  # there is no patient geometry to resample by
            raise InputError(f"The label has shape {label.array.shape}. Expected {volume.array.shape}.")
        return volume.with_array(label.array)

    def rasterize_review(self, review: Review) -> tuple[Volume, JsonObject]:
        segments, volume = _get_frame_segments(review), self.get_volume()
        names = list(dict.fromkeys(filter(None, segments.values())))
        masks = [mark.mask.decode() for mark in review.marks if mark.mask and mark.decision == "accepted"]
        lesion_frames = {index for index, name in segments.items() if name}
        if set(map(_get_frame_index, masks)) != lesion_frames or max(segments) >= len(volume.array):
            raise InputError(
                f"The review has the frame_segments {segments} for {len(volume.array)} frames. "
                "Expected a subtype for exactly the frames that have an accepted mask."
            )
        findings = [(mask, names.index(segments[_get_frame_index(mask)]) + 1) for mask in masks]
        info = {"label_info": [{"name": name} for name in names], "frames": sorted(segments)}
        return rasterize_findings(volume, findings), info

    def summarize_label(self, label: Volume, info: Mapping[str, Any]) -> JsonObject:
        names = list(dict.fromkeys(name for name, _ in get_frame_labels(label, info).values()))
        summary = ", ".join(name or NO_LESION for name in names)
        return {"summary": summary, "is_empty": not any(names), "segments": list(filter(None, names))}

    def restore_review(self, models: ModelRegistry, path: Path, info: Mapping[str, Any]) -> JsonObject:
        if review := Review.read_for_label(path):
            marks, segments = review.serialize_marks(self.get_volume()), _get_frame_segments(review)
            return {"marks": marks, "frame_segments": segments, "warnings": review.warnings}
        frame_labels = get_frame_labels(self.read_label(path), info)
        marks = [
            self._annotate_mask(models, mask, index) | {"origin": "reader", "decision": "accepted"}
            for index, (name, mask) in frame_labels.items()
            if name
        ]
        return {"marks": marks, "frame_segments": {index: name for index, (name, _) in frame_labels.items()}}

    def create_seg(self, label: Volume, info: Mapping[str, Any]) -> pydicom.Dataset:
        [(name, mask)] = get_frame_labels(label, info).values()
        frames = mask[None].astype(np.uint8)
        return create_segmentation(
            read_source_headers(self.files), frames, [name or NO_LESION], codes.SCT.Lesion, None
        )

    def supports_seg(self) -> bool:
        """Return false for a cine loop: highdicom requires patient positions for several frames."""
        return len(self.get_volume().array) == 1

    @cache_by_signature(
        5e8, lambda frames: 1 + sum(4 * frame.width * frame.height for frame in frames if frame)
    )
    def _get_color_frames(self) -> list[Image.Image | None]:
        return [frame.color for frame in self.records[0].read_frames()]

    def _read_frame(self, index: int) -> Frame:
        if (frame := next(islice(self.records[0].read_frames(), index, None), None)) is None:
            raise InputError(f"frame is {index}. Expected an index below {len(self.get_volume().array)}.")
        return frame

    def _get_frame_grid(self, index: int) -> Volume:
        return self.get_volume().crop(np.s_[index : index + 1, 0:, 0:])

    def _annotate_mask(self, models: ModelRegistry, mask: np.ndarray, index: int) -> JsonObject:
        image = Image.fromarray(mask).convert("L")
        return self._annotate_picture(
            models, PreprocessedImage.from_frame(self._read_frame(index), image, image.getbbox()), index
        )

    def _annotate_picture(self, models: ModelRegistry, picture: PreprocessedImage, index: int) -> JsonObject:
        with models.acquire_model() as classifier:
            prediction, mask = predict_lesion(classifier, picture)
        prediction["malignancy_threshold"] = classifier.calibrations[prediction["region"]].threshold
        frame_mask = self._get_frame_grid(index).with_array(mask[None])
        return serialize_annotation(self.get_volume(), frame_mask, prediction)


def _get_frame_index(mask: Volume) -> int:
    return round(mask.to_lps(np.argwhere(mask.array).mean(axis=0))[2])


def _get_frame_segments(review: Review) -> dict[int, str]:
    indices = [_get_frame_index(mark.mask.decode()) for mark in review.marks if mark.mask]
    return review.frame_segments or dict.fromkeys(indices or [0], review.segment)


def _check_lesion_width(mask: np.ndarray) -> None:
    """Reject the sliver that a nearly straight stroke encloses."""
    width = 2 * ndimage.distance_transform_edt(np.pad(mask, 1)).max()
    length = max(mask.any(axis=0).sum(), mask.any(axis=1).sum())
    if width < (min_width := max(_MIN_WIDTH_PIXELS, length / _MAX_ASPECT_RATIO)):
        raise InputError(
            f"The outline is {width:.0f} pixels wide. Expected at least {min_width:.0f}. Draw it again."
        )

"""The CT adapter. A label is a set of nodules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from scipy import ndimage

from monai_apps.errors import InputError, wrap_errors
from monai_apps.geometry.rasterization import rasterize_findings, rasterize_sphere
from monai_apps.geometry.resampling import reorient_volume
from monai_apps.geometry.volume import Volume
from monai_apps.io.dicom.derived_objects import create_segmentation
from monai_apps.label.encoding import parse_json_object
from monai_apps.label.modalities.annotations import (
    Edit,
    Review,
    SliceOptions,
    replace_nan,
    serialize_annotation,
)
from monai_apps.label.modalities.label_files import get_segment_names, read_label_volume, renumber_segments
from monai_apps.label.modalities.study import JsonObject, Study, cache_by_signature
from monai_apps.label.model_registry import ModelRegistry
from monai_apps.lung.analysis.measurements import SIZE_BANDS, Nodule, get_size_band, measure_mask
from monai_apps.lung.analysis.segmentation import segment_at_point
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.reporting.dicom_results import NODULE, select_source_frames
from monai_apps.lung.reporting.drawing import WINDOWS, apply_window
from monai_apps.lung.reporting.nodule_table import (
    COLUMNS,
    create_finding_rows,
    describe_slice_numbering,
    get_slice_number,
)

SEGMENT_VALUES = {f"nodule {band}": value for value, band in enumerate(SIZE_BANDS, start=1)}

_MIN_SIZE_MM, _MAX_SIZE_MM = 1, 300
_MAX_AIR_HU, _MIN_BODY_HU = -900, -500
_MAX_CLICK_DISTANCE_MM = 4
_UNCERTAINTY_RANGE = 0.2


def get_segment_value(mean_diameter_mm: float) -> int:
    """Return the label value of the size band that contains `mean_diameter_mm`."""
    return SEGMENT_VALUES[f"nodule {get_size_band(mean_diameter_mm)}"]


@dataclass(frozen=True, eq=False)
class CtStudy(Study):
    """A CT scan. See `Study` for the inherited methods."""

    kind = "CT"
    scan: Scan

    @property
    def slice_count(self) -> int:
        return len(self.scan.slices)

    def detect_nodules(
        self, models: ModelRegistry, false_positives: float, is_cancelled: Callable[[], bool]
    ) -> list[Nodule]:
        """Return the active model's nodules at `false_positives` per scan. Results are cached.

        Raises:
            InputError: If `is_cancelled()` is true once the model is available.
        """
        return self._detect_nodules(models, models.version, false_positives, is_cancelled=is_cancelled)

    def tabulate_nodules(self, nodules: Sequence[Nodule]) -> list[JsonObject]:
        """Return the rows of `nodules.csv`, without `seriesuid`."""
        rows = create_finding_rows(self.scan, self.get_volume(), nodules)
        return [replace_nan({name: row[name] for name in COLUMNS if name != "seriesuid"}) for row in rows]

    def serialize_nodules(self, nodules: Sequence[Nodule]) -> list[JsonObject]:
        """Return the review page's annotations of `nodules`."""
        return [
            serialize_annotation(self.get_display_volume(), nodule.mask, row)
            for nodule, row in zip(nodules, self.tabulate_nodules(nodules), strict=True)
        ]

    def read_volume(self) -> Volume:
        return self.scan.read()

    def get_display_volume(self) -> Volume:
        return reorient_volume(self.get_volume())

    def describe_display(self) -> JsonObject:
        display, volume = self.get_display_volume(), self.get_volume()
        slice_center = np.array(display.array.shape[1:]) / 2
        points_lps = [display.to_lps([index, *slice_center]) for index in range(len(display.array))]
        return super().describe_display() | {
            "numbers": [get_slice_number(self.scan, volume, point) for point in points_lps],
            "counting": describe_slice_numbering(self.scan, volume),
            "windows": [
                {"name": name, "level": (low + high) / 2, "width": high - low}
                for name, (low, high) in WINDOWS.items()
            ],
        }

    def render_slice(self, options: SliceOptions) -> Image.Image:
        display = self.get_display_volume()
        slab = display.array[_get_slab_indices(display, options.index, options.slab_mm)]
        return apply_window(slab.max(axis=0), options.level + options.width * np.array([-0.5, 0.5]))

    def compute_priority(self, model: NoduleDetector) -> float:
        """Return the number of candidates near the threshold, weighted by their proximity to it."""
        pipeline = LungPipeline(model)
        [candidates] = pipeline.infer([pipeline.create_sample(self.scan, self.read_volume())])
        distances = np.abs([candidate.probability - model.get_threshold() for candidate in candidates])
        return float(np.maximum(0, 1 - distances / _UNCERTAINTY_RANGE).sum())

    def create_annotation(self, models: ModelRegistry, edit: Edit) -> JsonObject:
        display = self.get_display_volume()
        if edit.point:
            index, row, column = _round_voxel(display, edit.point)
            indices = _get_slab_indices(display, index, edit.slab_mm)
            point = indices[display.array[indices, row, column].argmax()], *edit.point[1:]
            _check_inside_body(display, point)
            nodule = self._segment_nodule(models.get_model(), display.to_lps(point))
        elif edit.mask:
            mask = edit.transform_mask(display, (True, True, True))
            if not _MIN_SIZE_MM <= (size_mm := np.ptp(mask.get_corners_lps(), axis=0).max()) <= _MAX_SIZE_MM:
                raise InputError(
                    f"The size would be {size_mm:.1f} mm. Expected {_MIN_SIZE_MM} to {_MAX_SIZE_MM} mm."
                )
            centroid_lps = mask.to_lps(np.argwhere(mask.array).mean(axis=0))
            _check_inside_body(display, display.to_index(centroid_lps))
            nodule = measure_mask(mask, self.get_volume())
        else:
            raise InputError("The edit of a CT has neither a point nor a mask.")
        return self.serialize_nodules([nodule])[0]

    def read_label(self, path: Path) -> Volume:
        volume = self.get_volume()
        if path.suffix == ".json":
            return _rasterize_boxes(path, volume)
        label = read_label_volume(path, volume)
        if label.array.shape == volume.array.shape and np.allclose(label.affine, volume.affine, atol=0.01):
            return volume.with_array(label.array)
        if not volume.contains(label.to_lps(np.argwhere(label.array))).all():
            raise InputError("The label lies outside its scan. Save it with the scan's geometry.")
        components = [
            (mask, value)
            for value in np.unique(label.array[label.array > 0])
            for mask in _split_components(label.with_array(label.array == value))
        ]
        return rasterize_findings(volume, components)

    def rasterize_review(self, review: Review) -> tuple[Volume, JsonObject]:
        findings = [
            (mark.mask.decode(), get_segment_value(mark.figures["mean_diameter_mm"]))
            for mark in review.marks
            if mark.mask and mark.decision == "accepted"
        ]
        info = {"label_info": [{"name": name} for name in SEGMENT_VALUES]}
        return rasterize_findings(self.get_volume(), findings), info

    def summarize_label(self, label: Volume, info: Mapping[str, Any]) -> JsonObject:
        is_empty = not get_segment_names(label, info)
        return {"summary": "no nodule" if is_empty else "nodules marked", "is_empty": is_empty}

    def restore_review(self, models: ModelRegistry, path: Path, info: Mapping[str, Any]) -> JsonObject:
        if review := Review.read_for_label(path):
            return {"marks": review.serialize_marks(self.get_display_volume()), "warnings": review.warnings}
        nodules = [measure_mask(mask, self.get_volume()) for mask in _split_components(self.read_label(path))]
        marks = self.serialize_nodules(sorted(nodules, key=lambda nodule: -nodule.mean_diameter_mm))
        return {"marks": [mark | {"origin": "reader", "decision": "accepted"} for mark in marks]}

    def create_seg(self, label: Volume, info: Mapping[str, Any]) -> pydicom.Dataset:
        names = get_segment_names(label, info)
        sources, frames = select_source_frames(self.scan, label)
        labels = [name or "nodule" for name in names.values()] or ["no nodule"]
        return create_segmentation(sources, renumber_segments(frames, list(names)), labels, NODULE, None)

    def _segment_nodule(self, detector: NoduleDetector, point_lps: np.ndarray) -> Nodule:
        nodule = LungPipeline(detector).measure_at_point(volume := self.get_volume(), point_lps)
        distances_mm = np.linalg.norm(nodule.mask.to_lps(np.argwhere(nodule.mask.array)) - point_lps, axis=1)
        # A faint response can be connected to a stronger one elsewhere, which the detector then segments.
        is_at_point = distances_mm.min() <= _MAX_CLICK_DISTANCE_MM
        return nodule if is_at_point else measure_mask(segment_at_point(volume, point_lps), volume)

    @cache_by_signature(64)
    def _detect_nodules(
        self, models: ModelRegistry, version: object, false_positives: float, *, is_cancelled: Callable
    ) -> list[Nodule]:
        volume = self.get_volume()
        with models.acquire_model() as detector:
            if is_cancelled():
                raise InputError("The analysis was cancelled, because the page has opened another study.")
            pipeline = LungPipeline(detector, false_positives)
            return pipeline.predict_volume(self.scan, volume, self.scan.path.name).nodules


def _split_components(label: Volume) -> list[Volume]:
    components, _ = ndimage.label(label.array, np.ones((3, 3, 3)))
    return [
        label.crop(box).with_array(components[box] == number)
        for number, box in enumerate(ndimage.find_objects(components), start=1)
    ]


def _round_voxel(display: Volume, voxel: Any) -> np.ndarray:
    return np.clip(np.round(voxel), 0, np.array(display.array.shape) - 1).astype(int)


def _get_slab_indices(display: Volume, index: int, slab_mm: float) -> np.ndarray:
    radius = int(slab_mm / 2 / display.spacing_mm[0])
    return np.arange(max(0, index - radius), min(len(display.array), index + radius + 1))


def _check_inside_body(display: Volume, voxel: Any) -> None:
    """Reject air that the body does not enclose. A small field of view can leave lung unenclosed too."""
    index, row, column = _round_voxel(display, voxel)
    hu = display.array[index]
    local_hu = np.median(hu[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2])
    if local_hu < _MAX_AIR_HU and not ndimage.binary_fill_holes(hu > _MIN_BODY_HU)[row, column]:
        raise InputError(f"The position lies outside the body ({local_hu:.0f} HU). Expected a nodule.")


def _rasterize_boxes(path: Path, volume: Volume) -> Volume:
    """Return a label with a sphere for each ROI in a Slicer markups file."""
    label = volume.with_array(np.zeros(volume.array.shape, np.uint8))
    with wrap_errors("The label", "is not a Slicer markups file", "Submit the ROI boxes again."):
        for markup in parse_json_object(path.read_bytes(), "The label")["markups"]:
            # The plugin also submits its own tool's ROI, whose size is 0 until it is placed.
            if markup["type"] == "ROI" and min(markup["size"]) > 0:
                signs = (-1, -1, 1) if markup.get("coordinateSystem") == "RAS" else (1, 1, 1)
                if not volume.contains(center_lps := np.multiply(markup["center"], signs)):
                    raise InputError(f"The box at {center_lps.round()} lies outside the scan. Move it.")
                rasterize_sphere(label, np.r_[center_lps, np.mean(markup["size"])], 1)
    return label

"""Inference tasks. They use the same readers and models as the console script."""

import json
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from scipy import ndimage

from monai_apps import breast
from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.errors import InputError, wrap_errors
from monai_apps.geometry.rasterization import rasterize_findings
from monai_apps.geometry.volume import Volume
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.modalities.breast_segments import MALIGNANCY_SEGMENTS, OOD_SEGMENT, get_segment_values
from monai_apps.label.modalities.ct import SEGMENT_VALUES, CtStudy, get_segment_value
from monai_apps.label.modalities.study import JsonObject
from monai_apps.label.modalities.ultrasound import UltrasoundStudy, predict_lesion
from monai_apps.label.model_registry import ModelRegistry
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.readers.formats import write_itk
from monai_apps.serialization.model_file import load_model_file

InferResult = tuple[str | None, JsonObject]

_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


class _Task(InferTask):
    """A request has a `study`. With `review`, the result has the page's annotations instead of a file."""

    def is_valid(self) -> bool:
        """Return true: an invalid model file fails at start-up."""
        return True


class LungTask(_Task):
    """Returns nodules as a label volume, with one segment per size band."""

    infer_type = InferType.SEGMENTATION

    def __init__(self, models: ModelRegistry) -> None:
        description = f"Lung nodules in chest CT: {self.infer_type.value} (research only)"
        super().__init__(self.infer_type, SEGMENT_VALUES, 3, description)
        self.models = models

    def config(self) -> JsonObject:
        """Return the operating points. Viewers show a list as a menu, and preselect its first item."""
        detector = self.models.get_model()
        rates = sorted(detector.thresholds, key=lambda rate: rate != detector.false_positives)
        return {"false_positives": [f"{rate:g}" for rate in rates]}

    def __call__(self, request: JsonObject) -> InferResult:
        if not isinstance(study := request["study"], CtStudy):
            raise InputError("This is an ultrasound image. Choose the model breast_us_ood.")
        detector = self.models.get_model()
        with wrap_errors("false_positives", "is not a number", "Choose it from the menu."):
            rate = float(np.ravel(request.get("false_positives", detector.false_positives))[0])
        nodules = study.detect_nodules(self.models, rate, request["is_cancelled"])
        params = {
            "label_names": self.labels,
            "nodules": study.tabulate_nodules(nodules),
            "false_findings": detector.describe_rate(rate),
        }
        if request.get("review"):
            return None, params | {"marks": study.serialize_nodules(nodules)}
        return self._write_result(request, study.get_volume(), nodules), params

    def _write_result(self, request: JsonObject, volume: Volume, nodules: list[Nodule]) -> str:
        findings = [(nodule.mask, get_segment_value(nodule.mean_diameter_mm)) for nodule in nodules]
        return _write_label(request, rasterize_findings(volume, findings))


class LungBoxTask(LungTask):
    """Returns nodules as Slicer ROI boxes."""

    infer_type = InferType.DETECTION

    def _write_result(self, request: JsonObject, volume: Volume, nodules: list[Nodule]) -> str:
        with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as stream:
            json.dump({"@schema": _MARKUPS_SCHEMA, "markups": list(map(_create_roi, nodules))}, stream)
        return stream.name


class BreastTask(_Task):
    """Returns each lesion filled with its subtype and ringed with its malignancy band.

    A flagged image gets a border.
    """

    def __init__(self, models: ModelRegistry) -> None:
        description = "Breast lesion subtype, malignancy and OOD flag in ultrasound (research only)"
        super().__init__(InferType.SEGMENTATION, None, 2, description)
        self.models = models

    def info(self) -> JsonObject:
        """Return the task description with the active model's segments."""
        return super().info() | {"labels": _read_segment_values(*self.models.version)}

    def __call__(self, request: JsonObject) -> InferResult:
        if not isinstance(study := request["study"], UltrasoundStudy):
            raise InputError("This is a CT scan. Choose the model lung_nodule_cased.")
        if request.get("review"):
            return None, {"marks": study.annotate_frame(self.models, int(request.get("frame", 0)))}
        label, predictions = np.zeros_like(study.get_volume().array, np.uint8), []
        with self.models.acquire_model() as classifier:
            values = get_segment_values(classifier.subtypes)
            for plane, frame in zip(label, study.records[0].read_frames(), strict=True):
                for record in study.records:
                    prediction, mask = predict_lesion(classifier, record.preprocess_frame(frame))
                    _rasterize_prediction(plane, mask, prediction, values)
                    mask_name = record.mask and decode_surrogates(record.mask.name)
                    predictions.append(prediction | {"mask": mask_name})
        path = _write_label(request, study.get_volume().with_array(label))
        return path, {"label_names": values, "predictions": predictions}


class AutomaticTask(_Task):
    """Dispatches by modality, because Slicer runs the first listed task on every new sample."""

    def __init__(self, tasks: dict[str, Any]) -> None:
        description = "Lung nodules in CT, or the breast lesion in ultrasound (research only)"
        super().__init__(InferType.SEGMENTATION, None, 3, description)
        self.tasks = tasks

    def info(self) -> JsonObject:
        """Return the task description with all tasks' segments. Each response names its own."""
        names = [name for task in self.tasks.values() for name in task.info()["labels"]]
        values = {name: value for value, name in enumerate(names, start=1)}
        return super().info() | {"labels": values, "config": self.tasks["CT"].config()}

    def __call__(self, request: JsonObject) -> InferResult:
        return self.tasks[request["study"].kind](request)


@lru_cache(1)
def _read_segment_values(path: Path, mtime_ns: int) -> dict[str, int]:
    """Read only the classes, because loading the whole model may download its backbone."""
    return get_segment_values(Subtypes(**load_model_file(path, breast.BUNDLE)["classes"]))


def _create_roi(nodule: Nodule) -> JsonObject:
    center = nodule.center_lps.tolist()
    text = f"score {nodule.probability:.2f}, {nodule.mean_diameter_mm:.1f} mm"
    return {
        "type": "ROI",
        "roiType": "Box",
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "center": center,
        "size": [nodule.diameter_mm] * 3,
        "orientation": [-1, 0, 0, 0, -1, 0, 0, 0, 1],
        # The plugin renames every ROI, but keeps the label of its control point.
        "controlPoints": [{"id": "1", "label": text, "position": center, "positionStatus": "defined"}],
        "display": {"pointLabelsVisibility": True, "propertiesLabelVisibility": False, "fillOpacity": 0},
    }


def _write_label(request: JsonObject, label: Volume) -> str:
    extension = request.get("result_extension") or ".nrrd"
    if extension not in (".nii", ".nii.gz", ".nrrd", ".seg.nrrd"):
        raise InputError(f"result_extension is {extension!r}. Expected .nii, .nii.gz or .nrrd.")
    # Slicer would replace all its segments by the unnamed ones of a .seg.nrrd.
    with tempfile.NamedTemporaryFile(suffix=extension.removeprefix(".seg"), delete=False) as stream:
        write_itk(Path(stream.name), label, bool(request.get("result_compress", True)))
    return stream.name


def _rasterize_prediction(
    plane: np.ndarray, mask: np.ndarray, prediction: JsonObject, values: dict[str, int]
) -> None:
    """Add one lesion to `plane`. Its ring and border do not overwrite other lesions."""
    ring_width, is_background = max(2, min(mask.shape) // 80), plane == 0
    if prediction["is_ood"]:
        border = is_background.copy()
        border[3 * ring_width : -3 * ring_width, 3 * ring_width : -3 * ring_width] = False
        plane[border] = values[OOD_SEGMENT]
    if prediction["segment"]:
        ring = is_background & (ndimage.distance_transform_edt(~mask) <= ring_width)
        for name, lower_bound in MALIGNANCY_SEGMENTS.items():
            if prediction["malignancy"] is not None and prediction["malignancy"] >= lower_bound:
                plane[ring] = values[name]
        plane[mask] = values[prediction["segment"]]

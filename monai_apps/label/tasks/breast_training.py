"""Fine-tuning of the lesion classifier."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from monai_apps.breast.datasets.records import MALIGNANCY_LABELS, NORMAL, Record
from monai_apps.breast.metrics.weighted import compute_classification_metrics
from monai_apps.breast.model.calibration import get_min_calibration_size
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.images import Frame
from monai_apps.breast.training.initialization import BACKBONE_SETTINGS
from monai_apps.errors import InputError
from monai_apps.io.tables import write_csv
from monai_apps.label.datastore.datastore import StudyDatastore
from monai_apps.label.modalities.breast_segments import (
    get_frame_labels,
    get_subtype_segments,
    parse_segment_name,
)
from monai_apps.label.modalities.study import JsonObject
from monai_apps.label.tasks.training import TrainingTask

_MIN_LESION_COUNT = 28
_MAX_FRAMES_PER_LOOP = 5  # frames of one loop are nearly duplicates
_INHERITED_SETTINGS = (
    *BACKBONE_SETTINGS,
    "pretrained",
    "views",
    "states",
    "outliners",
    "calibration_folds",
    "flag_rate",
)


class BreastTrainingTask(TrainingTask):
    """Fine-tunes the initial model, or trains a new one on its backbone. See `TrainingTask` for the methods.

    It never starts from a promoted model: the labels that this has seen could not calibrate the result.
    """

    kind = "US"
    default_settings: ClassVar = {"max_epochs": 5, "steps_per_epoch": 20, "outline_steps": 100}

    def write_dataset(self, datastore: StudyDatastore, directory: Path) -> pd.DataFrame:
        active_model, initial_model = (
            self.models.get_model(),
            self.models.load_model(self.models.initial_path),
        )
        rows: list[JsonObject] = []
        for study_id, study, label, info in self.iterate_labels(datastore):
            frame_labels = list(get_frame_labels(label, info).items())
            for index, (segment, mask) in frame_labels[:: -(-len(frame_labels) // _MAX_FRAMES_PER_LOOP)]:
                subtype, group = parse_segment_name(segment) if segment else ("", NORMAL)
                row = {"image": f"{len(rows)}.png", "mask": segment and f"{len(rows)}_mask.png"}
                (image := Image.fromarray(study.get_volume().array[index])).save(directory / row["image"])
                if segment:
                    Image.fromarray(mask).save(directory / row["mask"])
                preprocessed = PreprocessedImage.from_frame(Frame(image))
                is_seen_initially = initial_model.has_seen(preprocessed)
                row |= {"patient": study.patient_id or study_id, "subtype": subtype, "malignancy": group}
                is_seen = is_seen_initially or active_model.has_seen(preprocessed)
                rows.append(row | {"stratum": segment, "seen_initially": is_seen_initially, "seen": is_seen})
        if (count := sum(bool(row["mask"]) for row in rows)) < _MIN_LESION_COUNT:
            raise InputError(f"{count} ultrasound lesions are labeled. Label at least {_MIN_LESION_COUNT}.")
        table = pd.DataFrame(rows)
        table["is_held_out"] = self.assign_holdout(table, table["mask"] != "")
        table = _select_classes(table, get_min_calibration_size(initial_model.flag_rate))
        manifest = table[["image", "mask", "patient", "subtype", "malignancy"]]
        write_csv(
            directory / "manifest.csv", manifest.assign(split=np.where(table["is_held_out"], "test", "train"))
        )
        return table

    def get_overrides(self, settings: dict[str, int], table: pd.DataFrame) -> JsonObject:
        initial_model: LesionClassifier = self.models.load_model(self.models.initial_path)
        overrides: JsonObject = {"device": str(initial_model.compute.device), "train_backbone": False}
        # A model of CNNs has no frozen backbone to inherit, and gets the default one.
        if "backbone" in initial_model.encoder.get_architecture():
            recipe = {"pretrained": "hub"} | initial_model.training["recipe"]
            overrides |= {name: recipe[name] for name in _INHERITED_SETTINGS if name in recipe}
            is_new = ~table.groupby("patient")["seen_initially"].transform("any")
            can_calibrate = is_new & ~table["is_held_out"] & (table["target"] != "")
            if can_calibrate.sum() >= get_min_calibration_size(initial_model.flag_rate):
                overrides["initial_model"] = self.models.initial_path
        return overrides

    def compute_metrics(
        self, model: LesionClassifier, directory: Path, table: pd.DataFrame
    ) -> dict[str, float]:
        records = (
            Record(directory / image, image, "", mask=directory / mask if mask else None)
            for image, mask in zip(table["image"], table["mask"], strict=True)
        )
        predictions = pd.DataFrame((model([record.load()])[0][0] for record in records), table.index)
        segments = predictions["subtype"].map(get_subtype_segments(model.subtypes))
        is_test, has_target = table["is_held_out"], table["target"] != ""
        mapping = _match_segments(segments[has_target & ~is_test], table["target"][has_target & ~is_test])
        test_segments = segments[has_target & is_test].replace(mapping)
        metrics = {"macro_f1": _compute_macro_f1(test_segments, table["target"][has_target & is_test])}
        truths = {"malignancy": table["malignancy"].map(MALIGNANCY_LABELS), "lesion": table["mask"] != ""}
        for name, truth in truths.items():
            is_scored = is_test & truth.notna() & predictions[name].notna()
            if truth[is_scored].nunique() == 2:
                metrics[f"{name}_auc"] = roc_auc_score(
                    truth[is_scored].astype(bool), predictions[name][is_scored]
                )
        return {name: float(value) for name, value in metrics.items()}


def _select_classes(table: pd.DataFrame, min_count: int) -> pd.DataFrame:
    """Add `target`, each row's class as a segment name. Too few subtype labels are reduced to groups."""
    has_subtype, has_group = table["subtype"] != "", table["malignancy"].isin(MALIGNANCY_LABELS)
    training = table[has_subtype & ~table["is_held_out"]]
    if (
        len(training) >= min_count
        and training["subtype"].nunique() > 1
        and set(training["malignancy"]) >= set(table["malignancy"][has_group])
        and (has_subtype & table["is_held_out"]).any()
    ):
        return table.assign(target=table["stratum"].where(has_subtype, ""))
    table = table[has_group | (table["mask"] == "")]
    if len(groups := set(table["malignancy"][has_group & ~table["is_held_out"]])) < len(MALIGNANCY_LABELS):
        raise InputError(
            f"The training patients have {len(training)} subtype labels and the groups {sorted(groups)}. "
            f"Label both benign and malignant lesions, or {min_count} lesions of two or more subtypes."
        )
    return table.assign(subtype="", target=table["malignancy"].where(has_group, ""))


def _match_segments(segments: pd.Series, targets: pd.Series) -> dict[str, str]:
    """Map a model's classes to the labels, so that renaming or merging subtypes does not count as an error.

    A class maps to its most frequent training label, but never from benign to malignant or back. A name that
    the labels still use keeps its meaning, unless remapping it too gives a higher training score.
    """
    most_frequent = {}
    for segment, labels in targets.groupby(segments):
        group = parse_segment_name(str(segment))[1]
        compatible = [name for name in labels if not group or parse_segment_name(name)[1] in (group, "")]
        most_frequent[str(segment)] = pd.Series(compatible or [segment]).mode()[0]
    renamed = {segment: label for segment, label in most_frequent.items() if segment not in set(targets)}
    return max(
        renamed, most_frequent, key=lambda mapping: _compute_macro_f1(segments.replace(mapping), targets)
    )


def _compute_macro_f1(segments: pd.Series, targets: pd.Series) -> float:
    weights = np.ones((1, len(targets)))
    return compute_classification_metrics(targets.to_numpy(str), segments.to_numpy(str), weights)["macro_f1"][
        0
    ]

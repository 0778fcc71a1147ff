"""The `evaluation` run: scoring a model on the held-out patients of a dataset."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ignite.engine import Events

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_LABELS, MALIGNANCY_ONLY, Record
from monai_apps.breast.datasets.subtype_names import get_subtype_key
from monai_apps.breast.metrics.tables import write_evaluation_tables
from monai_apps.breast.model.classifier import BATCH_SIZE, LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch, FeatureLookup
from monai_apps.breast.model.masks import compute_dice
from monai_apps.breast.ood.scorers import SCORERS
from monai_apps.breast.preprocessing.images import PreprocessedImage, Region
from monai_apps.engines.evaluator import Evaluator
from monai_apps.errors import InputError
from monai_apps.runtime.distributed import distributed_map, run_on_rank_zero

logger = logging.getLogger(__name__)


def create_held_out_datalist(
    classifier: LesionClassifier, dataset: ImageDataset, skip_test_split: bool = False
) -> list[dict[str, Any]]:
    """Return a datalist of the images whose patients the model was not fitted to, each with its `truth`.

    With `skip_test_split`, the patients of the dataset's own test split are omitted.
    """
    seen = np.isin(dataset.digests, classifier.training["seen"])
    # A fold's held-out patients come from the dataset's own train and val splits.
    is_fold = classifier.training["recipe"].get("fold") is not None and bool(seen.any())
    is_test = [is_fold or record.split in ("", "test") or record.is_unseen for record in dataset.records]
    rows = np.flatnonzero(~np.isin(dataset.groups, dataset.groups[seen]) & is_test)
    rows = np.setdiff1d(rows, dataset.get_declared_test_rows()) if skip_test_split else rows
    truth = tabulate_truth(dataset, rows, classifier.subtypes.names)
    has_malignancy = classifier.subtypes.malignant and truth["true_malignant"].notna().any()
    if KNOWN not in set(truth["role"]) and not has_malignancy:
        raise InputError(
            f"None of the {len(rows)} images that the model has not seen has one of its subtypes "
            f"({', '.join(classifier.subtypes.names)}) or a malignancy that it gives. "
            "Use another --dataset_dir, or cross_validation."
        )
    logger.info("Scoring %d of %d images", len(rows), len(dataset.records))

    rows_and_truths = zip(rows, truth.to_dict("records"), strict=True)
    return [{"image": dataset.records[row], "truth": labels} for row, labels in rows_and_truths]


class MetricsWriter:
    """A handler that calls `write_evaluation_tables`, and makes its metrics the evaluator's result."""

    def __init__(self, classifier: LesionClassifier, output_dir: Path | str, seed: int = 0) -> None:
        self.classifier, self.output_dir, self.seed = classifier, Path(output_dir), seed

    def attach(self, engine: Evaluator) -> None:
        """Register with the evaluator."""
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._score_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._write_tables)

    def _score_batch(self, engine: Any) -> None:
        for item in engine.state.output:
            truth = pd.DataFrame([item["truth"]])
            engine.state.results.append(
                score_batch(self.classifier, truth, [item["preprocessed"]], item["encoded"])
            )

    def _write_tables(self, engine: Evaluator) -> None:
        engine.result = run_on_rank_zero(
            write_evaluation_tables, _drop_training_patients(engine.state.results), self.output_dir, self.seed
        )


def predict_held_out_images(
    classifier: LesionClassifier, dataset: ImageDataset, feature_lookup: FeatureLookup
) -> pd.DataFrame:
    """Return the rows of `scores.csv`. `feature_lookup` caches backbone features between models."""
    items = create_held_out_datalist(classifier, dataset, skip_test_split=True)

    def predict_batch(start: int) -> pd.DataFrame:
        batch = items[start : start + BATCH_SIZE]
        preprocessed_images = [item["image"].load() for item in batch]
        truth = pd.DataFrame(item["truth"] for item in batch)
        encoded = classifier.encoder.encode(preprocessed_images, classifier.compute, feature_lookup)
        return score_batch(classifier, truth, preprocessed_images, encoded)

    return _drop_training_patients(distributed_map(predict_batch, range(0, len(items), BATCH_SIZE)))


def score_batch(
    classifier: LesionClassifier,
    truth: pd.DataFrame,
    preprocessed_images: list[PreprocessedImage],
    encoded: EncodedBatch,
) -> pd.DataFrame:
    """Return a row per ROI type and image. An image without that ROI is treated as a whole image."""
    truth = truth.assign(seen=list(map(classifier.has_seen, preprocessed_images)))
    tables = []
    for region in classifier.banks:
        output, restricted_images = (
            classifier.run_branches(encoded, region),
            [_restrict_roi(image, region) for image in preprocessed_images],
        )
        table = truth.join(pd.DataFrame(classifier.predict(output, restricted_images)))
        table = table.assign(
            **{scorer: classifier.compute_ood_scores(scorer, output).numpy() for scorer in SCORERS}
        )
        if region != "mask" and classifier.encoder.can_outline:
            outlines = zip(
                classifier.segment_lesions(restricted_images, encoded), preprocessed_images, strict=True
            )
            table["dice"] = [
                compute_dice(outline, image.mask) if image.mask else np.nan for outline, image in outlines
            ]
        tables.append(table)
    return pd.concat(tables)


def _restrict_roi(preprocessed: PreprocessedImage, region: Region) -> PreprocessedImage:
    """Remove any ROI that is more precise than `region`."""
    return (
        preprocessed
        if region == "mask"
        else replace(preprocessed, mask=None, box=preprocessed.box if region == "box" else None)
    )


def _drop_training_patients(tables: list[pd.DataFrame]) -> pd.DataFrame:
    # That a screen shows a training image is known only once its tissue has been cut out.
    table = pd.concat(tables)
    return table[~table.pop("seen").groupby(table["patient_group"].to_numpy()).transform("any").to_numpy()]


def tabulate_truth(dataset: ImageDataset, rows: np.ndarray, names: list[str]) -> pd.DataFrame:
    """Return the ground-truth columns of `scores.csv` for `rows`, in terms of the subtype `names`."""
    spelling = {get_subtype_key(name): name for name in names}
    table = [
        (
            str(dataset.records[row].path),
            dataset.groups[row],
            *_translate_labels(dataset.records[row], spelling),
        )
        for row in rows
    ]
    columns = ["image", "patient_group", "role", "true_subtype", "true_malignant"]
    return pd.DataFrame(table, columns=columns).assign(site=[dataset.records[row].site for row in rows])


def _translate_labels(record: Record, spelling: dict[str, str]) -> tuple[str, str, bool | None]:
    """Return role, subtype and malignancy in the model's terms, which may come from another dataset."""
    subtype = get_subtype_key(record.subtype)
    malignant = MALIGNANCY_LABELS.get(subtype, record.malignant)
    if spelling.keys() == MALIGNANCY_LABELS.keys() and malignant is not None and not record.is_unseen:
        subtype = "malignant" if malignant else "benign"
    if subtype in spelling:
        return KNOWN, spelling[subtype], malignant
    if record.role != KNOWN:
        return record.role, record.subtype, malignant
    if subtype in MALIGNANCY_LABELS:
        return MALIGNANCY_ONLY, "", malignant
    return "other subtypes", record.subtype, malignant

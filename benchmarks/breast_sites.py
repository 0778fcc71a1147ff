"""Score the breast model's recipe at each site that its calibration left out.

    python benchmarks/breast_sites.py TABLES --dataset_dir ... --output_dir OUT

Give the settings of a finished training on several sites with a trained backbone. Each site is predicted by
the network that was trained without it, with thresholds fitted on the other sites' predictions. TABLES gets
the files of `evaluation`, and the rates of the organ and orientation flags are printed.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import fire
import numpy as np
import pandas as pd
import torch

from monai_apps.breast import BUNDLE
from monai_apps.breast.metrics.evaluation import score_batch, tabulate_truth
from monai_apps.breast.metrics.tables import write_evaluation_tables
from monai_apps.breast.model.classifier import BATCH_SIZE, NO_BREAST, NOT_BREAST, UPSIDE_DOWN
from monai_apps.breast.ood.non_breast import NonBreastDetector
from monai_apps.config.bundles import run_bundle


class StoredOrganCheck(NonBreastDetector):
    """Takes a calibration fold's stored scores in place of the global features."""

    def compute_scores(self, global_features: torch.Tensor) -> torch.Tensor:
        return global_features[:, :2]


def predict_site(calibrator: Any, fold_index: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of scores.csv for one site, and the flags of all its network's held-out images."""
    dataset = calibrator.data.dataset
    fold_classifier, outputs = calibrator.load_fold(fold_index)
    rows = outputs.held_out_rows.numpy()
    classifier = calibrator.calibrate(excluded_rows=rows)
    flip_threshold, organs = (
        classifier.encoder.flip_threshold.item(),
        StoredOrganCheck(**vars(classifier.organs)),
    )
    classifier = replace(classifier, network=fold_classifier.network, organs=organs)
    # A fold with too few training images has no bank; its `unfamiliar` flag and OOD scores mean nothing.
    classifier.banks = {"whole": (fold_classifier.banks or classifier.banks)["whole"]}
    classifier.cases = fold_classifier.cases
    classifier.encoder.detect_flips = lambda global_features: global_features[:, 2] > flip_threshold
    scores = torch.cat([outputs.organ_scores, outputs.flip_logits], dim=1)
    encoded = replace(outputs.get_unaugmented(rows), global_features=scores, maps=outputs.maps.float())
    is_breast, tables = ~np.isin(rows, calibrator.data.organs), []
    for indices in np.array_split(np.flatnonzero(is_breast), is_breast.sum() // BATCH_SIZE + 1):
        truth = tabulate_truth(dataset, rows[indices], classifier.subtypes.names)
        preprocessed_images = [dataset.records[row].load() for row in rows[indices]]
        tables.append(
            score_batch(classifier, truth, preprocessed_images, encoded.select_rows(indices.tolist()))
        )
    is_flagged, is_rejected = organs.check_images(scores)
    records = [dataset.records[row] for row in rows]
    flags = {
        "group": [record.site or record.path.parent.name for record in records],
        NOT_BREAST: is_flagged,
        NO_BREAST: is_rejected,
        f"{UPSIDE_DOWN}, upright": scores[:, 2] > flip_threshold,
        f"{UPSIDE_DOWN}, flipped": scores[:, 3] > flip_threshold,
    }
    return pd.concat(tables).drop(columns="seen"), pd.DataFrame(flags)


def evaluate_sites(calibrator: Any, output_directory: Path) -> None:
    """Write the tables for all sites, and print the flag rates."""
    results = [predict_site(calibrator, index) for index in range(len(calibrator.data.site_folds))]
    predictions, flags = map(pd.concat, zip(*results, strict=True))
    write_evaluation_tables(predictions, output_directory)
    print(flags.groupby("group").agg(["sum", "mean"]).round(3).to_string())


def main(tables: str, **settings: Any) -> None:
    """Load the training's checkpoint and calibration folds, and evaluate them."""
    steps = ["@calibrator", "$@train#trainer.run()", "$@calibrator"]
    evaluate_sites(run_bundle(BUNDLE, "training", training=steps, **settings), Path(tables))


if __name__ == "__main__":
    fire.Fire(main)

"""Reproduce the TriAug paper's Tables 1 and 2 on BUS-BRA, by five folds of patients.

    python benchmarks/variants.py BUSBRA OUT

OUT gets each method's predictions per fold, and the tables are printed. The same command resumes.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from monai_apps.breast import BUNDLE
from monai_apps.breast.datasets import loading
from monai_apps.breast.datasets.records import KNOWN
from monai_apps.breast.metrics import weighted
from monai_apps.breast.ood import scorers
from monai_apps.config.bundles import run_bundle
from monai_apps.io.tables import write_csv

# The overlay in variants/, the row's title, and the scorer that the paper uses for it.
METHODS = {
    "triaug": ("TriAug", "knn"),
    "baseline": ("Baseline", "msp"),
    "regmixup": ("RegMixup", "msp"),
    "oltr": ("OLTR", "msp"),
    "pixmix": ("PixMix", "msp"),
    "s1x3": ("S1x3", "knn"),
    "s2x3": ("S2x3", "knn"),
}
SCORERS = {"msp": "Max-softmax", "odin": "ODIN", "mahalanobis": "Mahalanobis", "knn": "kNN"}
OOD_COLUMNS = {
    "auroc": "AUROC",
    "fpr_at_95_known_positive": "FPR@95",
    "aupr_in": "AUPR-In",
    "aupr_out": "AUPR-Out",
}
FOLD_COUNT = 5
SETTINGS = {
    "train_backbone": True,
    "image_size": 168,
    "batch_size": 32,
    "k_share": 0.37,  # the paper's k = 1000 of about 2,700 training images
    "folds": FOLD_COUNT,
    "max_epochs": 1,
    # Without validation, checkpoints and calibration, which the tables do not need.
    "train#trainer#train_handlers": ["@train#handlers#0"],
    "training": ["$@train#trainer.run()", "$(@classifier, @training_network, @data, @inputs)"],
}


def predict_fold(classifier: Any, network: Any, data: Any, inputs: Any) -> pd.DataFrame:
    """Predict the fold's test images and all unseen subtypes, from whole images without a mask or box."""
    records = data.dataset.records
    rows = np.r_[data.select_known(data.split.test), np.flatnonzero([record.is_unseen for record in records])]
    training_rows = data.select_known(data.split.train)
    output, training_output = (
        classifier.run_branches(inputs.encode_rows(classifier.encoder, part), "whole")
        for part in (rows, training_rows)
    )
    classifier.banks["whole"] = scorers.FeatureBank(training_output.features, data.labels[training_rows])
    scores = {name: classifier.compute_ood_scores(name, output) for name in SCORERS if name != "odin"}
    # As in the paper, ODIN perturbs the pixels.
    scores["odin"] = torch.cat(
        [scorers.compute_odin_score(network.eval(), batch) for batch in inputs.get_images(rows).split(64)]
    )
    return pd.DataFrame(
        {
            "image": [records[row].path.name for row in rows],
            "patient_group": data.dataset.groups[rows],
            "role": [records[row].role for row in rows],
            "true_subtype": [records[row].subtype for row in rows],
            "true_malignant": [records[row].malignant for row in rows],
            "subtype": np.array(data.subtypes.names)[output.logits.argmax(dim=1).numpy()],
            "malignancy_logit": data.subtypes.malignancy_logit(output.logits).numpy(),
            **{name: values.numpy() for name, values in scores.items()},
        }
    )


def train_methods(options: argparse.Namespace) -> None:
    """Write `OUT/METHOD_FOLD.csv` wherever it is missing. The images are read once."""
    settings = SETTINGS | {"dataset_dir": options.data, "output_dir": options.out}
    settings |= {"steps_per_epoch": options.steps, "pretrained": options.pretrained}
    for fold in options.folds:
        for method in options.methods:
            if (path := options.out / f"{method}_{fold}.csv").exists():
                continue
            if "data#dataset" not in settings:
                settings["data#dataset"] = loading.load_dataset(options.data)
            overlays = [] if method == "triaug" else [f"variants/{method}.yaml"]
            *trained, settings["inputs"] = run_bundle(BUNDLE, "training", overlays, fold=fold, **settings)
            write_csv(path, predict_fold(*trained, settings["inputs"]))


def compute_metrics(paths: list[Path], scorer: str) -> dict[str, np.ndarray]:
    """Return each metric followed by its values in 1,000 resamples of patients.

    Classification metrics pool the folds. OOD metrics are means over folds, whose scores differ in scale.
    """
    table = pd.concat(pd.read_csv(path).assign(fold=fold) for fold, path in enumerate(paths))
    weights = weighted.sample_patient_weights(table["patient_group"].to_numpy(), 1000, seed=0)
    is_known, scores = (table["role"] == KNOWN).to_numpy(), table[scorer].to_numpy()
    known = table[is_known]
    result = weighted.compute_classification_metrics(
        known["true_subtype"].to_numpy(str), known["subtype"].to_numpy(str), weights[:, is_known]
    )
    fold_masks = [(table["fold"] == fold).to_numpy() for fold in range(len(paths))]
    by_fold = [
        weighted.compute_ood_metrics(~is_known[mask], scores[mask], weights[:, mask]) for mask in fold_masks
    ]
    return result | {name: np.mean([fold[name] for fold in by_fold], axis=0) for name in OOD_COLUMNS}


def print_table(heading: str, rows: dict[str, dict[str, np.ndarray]], columns: dict[str, str]) -> None:
    """Print a Markdown table with 95% intervals."""
    print(f"\n| {heading} | {' | '.join(columns.values())} |\n|{'---|' * (1 + len(columns))}")
    for title, values in rows.items():
        cells = [
            "{:.2f} ({:.2f} to {:.2f})".format(
                values[name][0], *np.nanpercentile(values[name][1:], [2.5, 97.5])
            )
            for name in columns
        ]
        print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    """Train whatever is missing, and print both tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--folds", nargs="+", type=int, default=range(FOLD_COUNT))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--pretrained", default="hub")
    options = parser.parse_args()
    train_methods(options)
    paths = {
        method: [options.out / f"{method}_{fold}.csv" for fold in options.folds] for method in options.methods
    }
    rows = {METHODS[method][0]: compute_metrics(paths[method], METHODS[method][1]) for method in paths}
    print_table("Method", rows, {"f1": "F1", "recall": "Recall", "precision": "Precision"} | OOD_COLUMNS)
    if "triaug" in paths:
        rows = {title: compute_metrics(paths["triaug"], scorer) for scorer, title in SCORERS.items()}
        print_table("Scorer", rows, OOD_COLUMNS)


if __name__ == "__main__":
    main()

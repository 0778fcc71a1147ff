"""Evaluation tables with patient-bootstrap intervals."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.breast.datasets.records import (
    KNOWN,
    MALIGNANCY_ONLY,
    OTHER_ORGANS,
    WITHOUT_LESION,
    get_in_distribution_role,
)
from monai_apps.breast.metrics import weighted
from monai_apps.breast.metrics.plots import plot_evaluation
from monai_apps.breast.model.classifier import MALIGNANT, NO_LESION, NOT_BREAST, UNFAMILIAR
from monai_apps.breast.model.masks import SIZES
from monai_apps.breast.ood.scorers import SCORERS
from monai_apps.io.files import write_json
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.tables import write_csv

logger = logging.getLogger(__name__)

UNSEEN_LESIONS = "unseen lesions"

_RESAMPLES = 1000
_ALL = "all"
# The columns of scores.csv that follow those of release 0.2.0.
_TRAILING_COLUMNS = {"ood_reason", "lesion", "answer", "dice", "site", *SIZES}
FILES = [
    "metrics.json",
    "classification.csv",
    "ood.csv",
    "rejection.csv",
    "sites.csv",
    "scores.csv",
    "evaluation.png",
]

Row = tuple[dict[str, Any], dict[str, np.ndarray]]


def write_evaluation_tables(predictions: pd.DataFrame, output_dir: Path, seed: int = 0) -> dict[str, Any]:
    """Write four metric tables, `metrics.json`, each image's scores, and a plot.

    Args:
        predictions: What `predict_held_out_images` returned, for one model or several. An image that several
            models predicted counts once in all.
        output_dir: Where to write.
        seed: Seeds the bootstrap.
    """
    with OutputDirectory(output_dir, "breast evaluation", FILES) as output:
        result = _write_files(predictions, output.open(), seed)
        output.publish()
    return result


def _write_files(predictions: pd.DataFrame, output_dir: Path, seed: int) -> dict[str, Any]:
    makers = {
        "classification": _tabulate_classification,
        "ood": _tabulate_ood,
        "rejection": _tabulate_rejection,
        "sites": _tabulate_sites,
    }
    result: dict[str, list[dict[str, Any]]] = {name: [] for name in makers}
    for region, table in predictions.groupby("region", sort=False):
        weights = weighted.sample_patient_weights(table["patient_group"].to_numpy(), _RESAMPLES, seed)
        weights /= table.groupby("image")["image"].transform("size").to_numpy()
        for name, maker in makers.items():
            result[name] += [
                {"region": region, **keys, **_add_intervals(values)} for keys, values in maker(table, weights)
            ]
    write_json(output_dir / "metrics.json", result)
    for name, rows in result.items():
        write_csv(output_dir / f"{name}.csv", pd.DataFrame(rows).round(4))
    write_csv(output_dir / "scores.csv", predictions[sorted(predictions, key=_TRAILING_COLUMNS.__contains__)])
    plot_evaluation(output_dir / "evaluation.png", predictions)
    _log_metrics(result)
    return result


def _add_intervals(values: dict[str, np.ndarray]) -> dict[str, float]:
    """Return each defined metric with the bounds of its 95% interval."""
    result: dict[str, float] = {}
    for name, resampled in values.items():
        if np.isfinite(resampled[0]):
            low, high = np.nanpercentile(resampled[1:], [2.5, 97.5])
            result |= {name: float(resampled[0]), f"{name}_low": float(low), f"{name}_high": float(high)}
    return result


def _select_rows(
    table: pd.DataFrame, weights: np.ndarray, chosen: pd.Series
) -> tuple[pd.DataFrame, np.ndarray]:
    return table[chosen.to_numpy()], weights[:, chosen.to_numpy()]


def _tabulate_classification(table: pd.DataFrame, weights: np.ndarray) -> Iterator[Row]:
    known, known_weights = _select_rows(table, weights, table["role"] == KNOWN)
    values = {}
    if len(known):
        truth, predicted = known["true_subtype"].to_numpy(str), known["subtype"].to_numpy(str)
        values = weighted.compute_classification_metrics(truth, predicted, known_weights)
        values["calibration_error"] = weighted.compute_calibration_error(
            known["probability"].to_numpy(), truth == predicted, known_weights
        )
    familiar = table["role"] == get_in_distribution_role(table["role"])
    labelled = table["true_malignant"].notna() & table["malignancy"].notna()
    for suffix, chosen in (("", labelled & familiar), ("_all_lesions", labelled)):
        if chosen.any():
            part, part_weights = _select_rows(table, weights, chosen)
            malignant, probability = part["true_malignant"].to_numpy(bool), part["malignancy"].to_numpy()
            values[f"malignancy_auc{suffix}"] = weighted.compute_auroc(malignant, probability, part_weights)
            values[f"malignancy_calibration_error{suffix}"] = weighted.compute_calibration_error(
                probability, malignant, part_weights
            )
    yield {"images": table["image"][familiar.to_numpy()].nunique()}, values


def _tabulate_ood(table: pd.DataFrame, weights: np.ndarray) -> Iterator[Row]:
    familiar, present = get_in_distribution_role(table["role"]), set(table["role"])
    roles = sorted(present - {KNOWN, MALIGNANCY_ONLY}) if familiar in present else []
    lesions = [role for role in roles if role not in WITHOUT_LESION]
    groups = ({UNSEEN_LESIONS: lesions} if len(lesions) > 1 else {}) | {role: [role] for role in roles}
    for group, members in groups.items():
        part, part_weights = _select_rows(table, weights, table["role"].isin([familiar, *members]))
        is_unseen = (part["role"] != familiar).to_numpy()
        for scorer in ("ood_score", *SCORERS):
            keys = {"unseen": group, "images": part["image"][is_unseen].nunique(), "scorer": scorer}
            yield keys, weighted.compute_ood_metrics(is_unseen, part[scorer].to_numpy(), part_weights)


def _tabulate_rejection(table: pd.DataFrame, weights: np.ndarray) -> Iterator[Row]:
    groups = {role: table["role"] == role for role in table["role"].unique()}
    for subtype in table["true_subtype"][table["role"].to_numpy() == KNOWN].unique():
        groups[f"{KNOWN}: {subtype}"] = groups[KNOWN] & (table["true_subtype"] == subtype)
    for group in sorted(groups):
        part, part_weights = _select_rows(table, weights, groups[group])
        yield {"group": group, "images": part["image"].nunique()}, _compute_flag_rates(part, part_weights)


def _compute_flag_rates(table: pd.DataFrame, weights: np.ndarray) -> dict[str, np.ndarray]:
    reasons = table["ood_reason"].map(str)
    flags = {"flagged": table["is_ood"]} | {
        reason.replace(" ", "_"): reasons.str.contains(reason) for reason in (NOT_BREAST, UNFAMILIAR)
    }
    return {name: weighted.compute_mean(flag.to_numpy(), weights) for name, flag in flags.items()}


def _tabulate_sites(table: pd.DataFrame, weights: np.ndarray) -> Iterator[Row]:
    """Yield the metrics that need only benign, malignant and normal labels, pooled and then per site."""
    table, weights = _select_rows(table, weights, table["role"] != OTHER_ORGANS)
    yield _tabulate_site(_ALL, table, weights)
    for site in sites if len(sites := table["site"].unique()) > 1 else ():
        yield _tabulate_site(site, *_select_rows(table, weights, table["site"] == site))


def _tabulate_site(name: str, table: pd.DataFrame, weights: np.ndarray) -> Row:
    is_lesion = ~table["role"].isin(WITHOUT_LESION).to_numpy()
    is_graded = is_lesion & table[["true_malignant", "malignancy"]].notna().all(axis=1).to_numpy()
    is_cancer, malignancy = (
        is_graded & table["true_malignant"].eq(True).to_numpy(),
        table["malignancy"].to_numpy(),
    )
    is_positive, is_lesion_absent = (
        (table["answer"] == answer).to_numpy() for answer in (MALIGNANT, NO_LESION)
    )
    dice = table.reindex(columns=["dice"])["dice"].to_numpy(float)

    def compute_rate(values: np.ndarray, is_included: np.ndarray) -> np.ndarray:
        return weighted.compute_mean(values[is_included], weights[:, is_included])

    values = {}
    if is_graded.any():
        graded = is_cancer[is_graded], malignancy[is_graded], weights[:, is_graded]
        values = {
            "malignancy_auc": weighted.compute_auroc(*graded),
            "sensitivity": compute_rate(is_positive, is_cancer),
            "specificity": compute_rate(~is_positive, is_graded & ~is_cancer),
            "calibration_error": weighted.compute_calibration_error(graded[1], graded[0], graded[2]),
        }
    values["dice"] = compute_rate(dice, np.isfinite(dice))
    if table["lesion"].notna().all():
        values["lesion_auc"] = weighted.compute_auroc(is_lesion, table["lesion"].to_numpy(), weights)
        values |= {
            "cancers_seen": compute_rate(~is_lesion_absent, is_cancer),
            "normals_cleared": compute_rate(is_lesion_absent, ~is_lesion),
        }
    values |= _compute_flag_rates(table[is_lesion], weights[:, is_lesion])
    counts = {"lesions": table["image"][is_lesion].nunique(), "normals": table["image"][~is_lesion].nunique()}
    return {"site": name, **counts}, values


def _log_metrics(result: dict[str, list[dict[str, Any]]]) -> None:
    def format_metric(row: dict[str, Any], name: str) -> str:
        return (
            f"{name} {row[name]:.2f} ({row[name + '_low']:.2f} to {row[name + '_high']:.2f})"
            if name in row
            else ""
        )

    for row in result["classification"]:
        auc = format_metric(row, "malignancy_auc") or format_metric(row, "malignancy_auc_all_lesions")
        logger.info("Region %s: %s  %s", row["region"], format_metric(row, "macro_f1"), auc)
        for line in result["ood"]:
            if (line["region"], line["scorer"]) == (row["region"], "ood_score"):
                logger.info("  %s: %s", line["unseen"], format_metric(line, "auroc"))
    for row in (row for row in result["sites"] if row["region"] == "whole"):
        metric_values = (
            format_metric(row, name.removesuffix("_low")) for name in row if name.endswith("_low")
        )
        logger.info(
            "Whole images, %s:\n  %s",
            "all sites" if row["site"] == _ALL else row["site"],
            "\n  ".join(metric_values),
        )

"""Fitting a detector's thresholds and size calibration to held-out results, and summarizing those results.

Held-out results are a dictionary of primitive values, which the model file stores:

- `nodules`: one row per nodule, with `source`, `diameter_mm`, `texture`, `vendor`, `scan` (a hash), and the
  `score` and `measured_mm` of its best candidate, or None.
- `false_scores`: the scores of the false positives in each fully annotated scan.
- `is_unseen`: for each of those scans, whether the initial model never trained on it.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from monai_apps.io.tables import write_csv
from monai_apps.lung.analysis.measurements import SIZE_BANDS, get_size_band
from monai_apps.lung.metrics import froc
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.operating_points import MIN_SCANS, fit_operating_points
from monai_apps.lung.model.schema import TrainingRecord

logger = logging.getLogger(__name__)

type HeldOutResults = dict[str, list[Any]]

_MIN_SIZED_NODULES = 10
_BOOTSTRAP_COUNT = 300
_SUMMARY_COLUMNS = [
    "source", "group", "nodules", "cpm", "found", "diameter_error_mm", "found_low", "found_high", "cpm_low",
    "cpm_high",
]  # fmt: skip


def calibrate_detector(detector: NoduleDetector, held_out: HeldOutResults) -> NoduleDetector:
    """Return `detector` with thresholds and a diameter offset that are fitted to `held_out`.

    A fine-tuned detector keeps its thresholds if fewer than 5 scans are unseen, and its diameter offset if
    fewer than 10 nodules are detected. It then states no false-positive rate, as its network has changed.
    """
    false_scores, nodules = held_out["false_scores"], create_nodule_table(held_out)
    unseen = [scan for scan, is_unseen in zip(false_scores, held_out["is_unseen"], strict=True) if is_unseen]
    thresholds, rates = fit_operating_points(unseen or false_scores)
    if detector.thresholds and len(unseen) < MIN_SCANS:
        thresholds = detector.thresholds
        logger.info(
            "Keeping the initial thresholds: %d unseen validation scans of %d", len(unseen), MIN_SCANS
        )
    detector = replace(
        detector, thresholds=thresholds, rates=rates if unseen else {}, rate_scan_count=len(unseen)
    )
    detected = nodules[(nodules["source"] != "masses") & (nodules["score"] > detector.get_threshold())]
    if len(detected) >= _MIN_SIZED_NODULES:
        detector.diameter_offset_mm = float((detected["diameter_mm"] - detected["measured_mm"]).median())
    detector.training = detector.training | {
        "validation_cpm": compute_cpm_by_source(held_out),
        "held_out": held_out,
    }
    return detector


def save_calibrated_model(detector: NoduleDetector, held_out: HeldOutResults, output_directory: Path) -> None:
    """Calibrate `detector`, and write `model.pt` and `validation.csv`."""
    detector = calibrate_detector(detector, held_out)
    summary = summarize_validation(detector, create_nodule_table(held_out))
    write_csv(output_directory / "validation.csv", summary.round(3))
    detector.save(output_directory / "model.pt")
    logger.info("Wrote model.pt. %s", detector.describe_rate())


def merge_records(record: TrainingRecord, other: TrainingRecord) -> TrainingRecord:
    """Return the training `record`, with the scan hashes of the record `other` added."""
    return record | {
        "seen": sorted({*record["seen"], *other.get("seen", [])}),
        "learnt": sorted({*record["learnt"], *other.get("learnt", [])}),
    }


def concatenate_results(results: Sequence[HeldOutResults]) -> HeldOutResults:
    """Concatenate the held-out results of several samples or models."""
    return {key: [row for result in results for row in result[key]] for key in results[0]}


def create_nodule_table(held_out: HeldOutResults) -> pd.DataFrame:
    """Return one row per held-out nodule. A nodule without a candidate has a score of minus infinity."""
    table = pd.DataFrame(held_out["nodules"]).astype({"score": float, "measured_mm": float})
    return table.fillna({"score": -np.inf})


def compute_pooled_cpm(held_out: HeldOutResults) -> float:
    """Return the CPM of all held-out nodules."""
    return compute_cpm(held_out["false_scores"], create_nodule_table(held_out)["score"].to_numpy())


def compute_cpm_by_source(held_out: HeldOutResults) -> dict[str, float]:
    """Return the CPM of each source of held-out nodules."""
    groups = create_nodule_table(held_out).groupby("source", sort=False)["score"]
    return {
        str(source): compute_cpm(held_out["false_scores"], scores.to_numpy()) for source, scores in groups
    }


def compute_cpm(false_scores: Sequence[Sequence[float]], nodule_scores: np.ndarray) -> float:
    """Return the CPM of `nodule_scores`, ranked among the false-positive scores of each scan."""
    pooled = np.concatenate([[], *false_scores])
    matches = froc.FrocMatches(
        len(false_scores),
        nodule_scores,
        np.zeros(len(nodule_scores), int),
        pooled,
        np.zeros(len(pooled), int),
    )
    return float(froc.FrocCurve(matches).compute_sensitivity().mean())


def summarize_validation(detector: NoduleDetector, nodules: pd.DataFrame) -> pd.DataFrame:
    """Return the metrics of each source of `nodules`: overall, and by size, texture and vendor.

    The 95% interval of the sensitivity at the default threshold is Wilson's. That of the CPM is a bootstrap
    over nodules and scans.
    """
    rows, rng = [], np.random.default_rng(0)
    false_scores = detector.training["held_out"]["false_scores"]
    for source, table in nodules.groupby("source", sort=False):
        bands = table["diameter_mm"].map(get_size_band)
        groups = {"all": table} | {band: table[bands == band] for band in SIZE_BANDS}
        groups["subsolid"] = table[table["texture"].isin(["part-solid", "ground glass"])]
        for column in ("texture", "vendor"):
            groups |= {str(name): group for name, group in table[table[column] != ""].groupby(column)}
        offset_mm = (source != "masses") * detector.diameter_offset_mm
        for name, group in groups.items():
            if not len(scores := group["score"].to_numpy()):
                continue
            is_detected = scores > detector.get_threshold()
            error_mm = (group["measured_mm"] + offset_mm - group["diameter_mm"])[is_detected].abs().median()
            sensitivity_interval = binomtest(is_detected.sum(), len(group)).proportion_ci(method="wilson")
            resampled_cpms = [
                compute_cpm([false_scores[index] for index in scan_indices], rng.choice(scores, len(scores)))
                for scan_indices in rng.integers(
                    len(false_scores), size=(_BOOTSTRAP_COUNT, len(false_scores))
                )
            ]
            metrics = compute_cpm(false_scores, scores), is_detected.sum(), error_mm
            cpm_interval = np.percentile(resampled_cpms, [2.5, 97.5])
            rows.append((source, name, len(group), *metrics, *sensitivity_interval, *cpm_interval))
    return pd.DataFrame(rows, columns=_SUMMARY_COLUMNS)

"""The `froc` command, and the FROC report of every evaluation."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from monai_apps.errors import InputError, Refusal
from monai_apps.io.files import PathLike, atomic_write, write_json
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.tables import read_list, read_table
from monai_apps.lung.datasets import findings
from monai_apps.lung.metrics.froc import (
    MAX_CANDIDATES_PER_SCAN,
    FrocCurve,
    FrocMatches,
    check_annotation_convention,
    match_candidates,
)
from monai_apps.lung.model.operating_points import FP_PER_SCAN

logger = logging.getLogger(__name__)

FROC_FILES = ["froc.json", "froc.png"]

_PLOTTED_RATES = np.geomspace(FP_PER_SCAN[0], FP_PER_SCAN[-1], 121)
_REPORTED_INDICES = slice(None, None, 20)


def froc(
    candidates: PathLike,
    annotations: PathLike,
    scans: PathLike,
    output_dir: PathLike,
    excluded: PathLike | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Score candidates by LUNA16's rules, and write `froc.json` and `froc.png`.

    Args:
        candidates: Table of `seriesuid,coordX,coordY,coordZ,probability`.
        annotations: Table of `seriesuid,coordX,coordY,coordZ,diameter_mm`.
        scans: The ids of the scans to count, one per line; or the `inputs.csv` of `detect`.
        output_dir: The output directory.
        excluded: Table, like `annotations`, of findings that are not scored.
        seed: Seeds the bootstrap.

    Returns:
        The content of `froc.json`.
    """
    uids = _read_scan_ids(Path(scans))
    candidate_rows = findings.group_by_scan(findings.read_candidates(Path(candidates)))
    nodules = findings.group_by_scan(findings.read_annotations(Path(annotations)))
    ignored = findings.group_by_scan(findings.read_excluded(None if excluded is None else Path(excluded)))
    if not nodules.keys() & uids:
        raise InputError(f"{annotations}: has no nodule in the scans that {scans} lists. Check their ids.")
    if candidate_rows and not candidate_rows.keys() & uids:
        raise InputError(
            f"{candidates}: no id, such as {next(iter(candidate_rows))!r}, is in {scans}. Check the ids."
        )
    _reject_title_rows(
        scans, uids, known_ids=(candidate_rows.keys() | nodules.keys() | ignored.keys()) & set(uids)
    )
    check_annotation_convention(candidate_rows, {uid: nodules[uid] for uid in nodules.keys() & uids})
    if unlisted := candidate_rows.keys() - uids:
        logger.info("Ignoring the candidates of %d unlisted scans", len(unlisted))
    with OutputDirectory(output_dir, "froc", FROC_FILES) as output:
        staging = output.open()
        result = write_froc_report(match_candidates(uids, candidate_rows, nodules, ignored), staging, seed)
        output.publish()
    return result


def _read_scan_ids(path: Path) -> list[str]:
    """Return the ids in a list file, or those with the status `ok` in the `inputs.csv` of `detect`."""
    try:
        inputs = read_table(path, ["input", "status", "seriesuid"]).cells
    except Refusal:
        return read_list(path, "seriesuid")
    analyzed_ids = inputs["seriesuid"][inputs["status"] == "ok"]
    if failed_count := ((inputs["status"] == "failed") & ~inputs["seriesuid"].isin(analyzed_ids)).sum():
        logger.warning("Warning: %s: %d inputs failed, so their nodules are not counted", path, failed_count)
    return list(dict.fromkeys(analyzed_ids))


def _reject_title_rows(path: PathLike, uids: list[str], known_ids: set[str]) -> None:
    """Reject a title or header in the list, which would count as a scan and lower the false-positive rate."""
    for title_pattern in (r"[\s#=`]", r"^\D*$"):
        if not any(re.search(title_pattern, uid) for uid in known_ids):
            for uid in filter(re.compile(title_pattern).search, uids):
                raise InputError(
                    f"{path}: {uid!r} looks like a title, not a scan. List ids only, or head them seriesuid."
                )


def write_froc_report(matches: FrocMatches, output_dir: Path, seed: int = 0) -> dict[str, Any]:
    """Log the metrics, write `froc.json` and `froc.png`, and return the content of `froc.json`."""
    curve = FrocCurve(matches)
    sensitivity = curve.compute_sensitivity()
    rates = _PLOTTED_RATES.copy()
    rates[_REPORTED_INDICES] = FP_PER_SCAN  # exactly, because the curve has vertical steps
    resampled = curve.bootstrap(rates, seed=seed)
    band = np.percentile(resampled, [2.5, 97.5], axis=0)
    detected_count = int(np.isfinite(matches.nodule_scores).sum())
    result = {
        "cpm": float(sensitivity.mean()),
        "cpm_interval": np.percentile(resampled[:, _REPORTED_INDICES].mean(axis=1), [2.5, 97.5]).tolist(),
        "fp_per_scan": list(FP_PER_SCAN),
        "sensitivity": sensitivity.tolist(),
        "sensitivity_intervals": band[:, _REPORTED_INDICES].T.tolist(),
        "scans": matches.scan_count,
        "nodules": len(matches.nodule_scores),
        "true_positives": detected_count,
        "false_positives": len(matches.false_scores),
        "missed": len(matches.nodule_scores) - detected_count,
        "ignored_on_excluded": matches.excluded_count,
        "ignored_duplicates": matches.duplicate_count,
        "max_marks_per_scan": MAX_CANDIDATES_PER_SCAN,
    }
    write_json(output_dir / "froc.json", result)
    _plot_curve(output_dir / "froc.png", curve.compute_sensitivity(rates), band, _format_summary(result))
    logger.info("%s", _format_summary(result))
    logger.info("False positives per scan %s", _format_columns(FP_PER_SCAN, "g"))
    logger.info("Sensitivity              %s", _format_columns(sensitivity, ".3f"))
    return result


def _format_summary(result: dict[str, Any]) -> str:
    low, high = result["cpm_interval"]
    counts = f"scans: {result['scans']}, nodules: {result['nodules']}"
    return f"CPM {result['cpm']:.3f} (95% interval {low:.3f} to {high:.3f}; {counts})"


def _format_columns(values: Iterable[float], style: str) -> str:
    return "".join(f"{value:7{style}}" for value in values)


def _plot_curve(path: Path, sensitivity: np.ndarray, band: np.ndarray, title: str) -> None:
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplots()
    axes.fill_between(_PLOTTED_RATES, band[0], band[1], alpha=0.2, linewidth=0)
    axes.plot(_PLOTTED_RATES, sensitivity, marker="o", markevery=_REPORTED_INDICES)
    axes.set(xscale="log", ylim=(0, 1.02), xlabel="False positives per scan", ylabel="Sensitivity")
    axes.set_title(title, fontsize=10)
    axes.set_xticks(FP_PER_SCAN, [f"{rate:g}" for rate in FP_PER_SCAN])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)

"""Evaluation of a model on the scans of a dataset that it was neither trained nor validated on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ignite.engine import Events
from ignite.metrics import Metric

from monai_apps.engines.evaluator import Evaluator
from monai_apps.errors import InputError
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.tables import write_csv
from monai_apps.lung.datasets.annotation_checks import check_nodules_inside
from monai_apps.lung.datasets.cache import PreprocessingCache
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.findings import CANDIDATE_COLUMNS, group_by_scan
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.metrics.froc import FrocCurve, FrocMatches, check_annotation_convention, match_candidates
from monai_apps.lung.metrics.scoring import FROC_FILES, write_froc_report
from monai_apps.lung.model.candidates import convert_to_rows
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline
from monai_apps.runtime.distributed import all_gather_results, distributed_map, run_on_rank_zero

logger = logging.getLogger(__name__)


EVALUATION_FILES = ["candidates.csv", "seriesuids.csv", *FROC_FILES]


def create_evaluation_datalist(
    detector: NoduleDetector, dataset_dir: Path, test_folds: Sequence[int] | None, cache_dir: Path | None
) -> list[dict[str, Any]]:
    """Return a dictionary with `image` and `case` for each scan to score.

    Args:
        detector: The model.
        dataset_dir: See `load_dataset`.
        test_folds: The folds to score. None selects every patient that the model has not seen.
        cache_dir: The cache of the scans' content hashes.
    """
    cases = select_unseen_cases(detector, load_dataset(dataset_dir).cases, test_folds, cache_dir)
    return [{"image": case.scan, "case": case} for case in cases]


class FrocMetric(Metric):
    """LUNA16's CPM as an ignite metric, for an `Evaluator` whose samples have a `case` and `candidates`.

    Attributes:
        cases: After `compute`, the cases of all ranks.
        candidates: After `compute`, their candidates as a LUNA16 submission.
    """

    def __init__(self) -> None:
        super().__init__(skip_unrolling=True)

    def reset(self) -> None:
        """Discard the collected samples."""
        self._results: list[tuple[Case, np.ndarray]] = []

    def update(self, output: list[dict[str, Any]]) -> None:
        """Collect the samples of one iteration."""
        self._results += [(sample["case"], convert_to_rows(sample["candidates"])) for sample in output]

    def compute(self) -> float:
        """Return the CPM over all ranks. Every rank must call it."""
        self.cases, rows = zip(*all_gather_results(self._results), strict=True)
        self.candidates = _create_submission(self.cases, rows)
        return compute_cpm(self.candidates, self.cases)


class FrocWriter:
    """A handler that writes `candidates.csv`, `seriesuids.csv`, `froc.json` and `froc.png`.

    Args:
        metric: One of the evaluator's metrics.
        output_dir: The output directory.
        seed: Seeds the bootstrap.
    """

    def __init__(self, metric: FrocMetric, output_dir: Path | str, seed: int = 0) -> None:
        self.metric, self.output_directory, self.seed = metric, Path(output_dir), seed

    def attach(self, engine: Evaluator) -> None:
        """Register with the evaluator, whose `result` becomes the content of `froc.json`."""
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._write_results)

    def _write_results(self, engine: Evaluator) -> None:
        candidates, cases = self.metric.candidates, self.metric.cases
        engine.result = run_on_rank_zero(score_cases, candidates, cases, self.output_directory, self.seed)


def predict_candidates(detector: NoduleDetector, cases: Sequence[Case]) -> pd.DataFrame:
    """Return all candidates in the scans of `cases` as a LUNA16 submission."""
    pipeline = LungPipeline(detector)

    def predict_rows(case: Case) -> np.ndarray:
        [sample] = pipeline.preprocess(case.scan)
        check_nodules_inside(case, sample.volume)
        return convert_to_rows(*pipeline.infer([sample]))

    return _create_submission(cases, distributed_map(predict_rows, cases, "Detecting"))


def compute_cpm(candidates: pd.DataFrame, cases: Sequence[Case]) -> float:
    """Return the mean sensitivity of a LUNA16 submission at 1/8 to 8 false positives per scan."""
    return float(FrocCurve(match_cases(candidates, cases)).compute_sensitivity().mean())


def _create_submission(cases: Sequence[Case], candidates: Sequence[np.ndarray]) -> pd.DataFrame:
    rows = [(case.uid, *row) for case, scan_rows in zip(cases, candidates, strict=True) for row in scan_rows]
    return pd.DataFrame(rows, columns=CANDIDATE_COLUMNS)


def score_cases(
    candidates: pd.DataFrame, cases: Sequence[Case], output_dir: Path, seed: int, method: str = ""
) -> dict[str, Any]:
    """Write `candidates.csv`, `seriesuids.csv` and the FROC report, and return the content of `froc.json`.

    Args:
        candidates: A LUNA16 submission.
        cases: The scans to score.
        output_dir: The output directory.
        seed: Seeds the bootstrap.
        method: If not empty, the row label in `table1.csv`, which is then also written.
    """
    with OutputDirectory(output_dir, "lung evaluation", EVALUATION_FILES) as output:
        staging_directory = output.open()
        write_csv(staging_directory / "candidates.csv", candidates)
        write_csv(
            staging_directory / "seriesuids.csv", pd.DataFrame({"seriesuid": [case.uid for case in cases]})
        )
        result = write_froc_report(match_cases(candidates, cases), staging_directory, seed)
        if method:
            row = dict(
                zip((f"{rate:g}" for rate in result["fp_per_scan"]), result["sensitivity"], strict=True)
            )
            write_csv(
                staging_directory / "table1.csv",
                pd.DataFrame([{"method": method, **row, "average": result["cpm"]}]).round(3),
            )
        output.publish()
    return result


def match_cases(submission: pd.DataFrame, cases: Sequence[Case]) -> FrocMatches:
    """Match the candidates of a LUNA16 submission with the annotations of `cases`."""
    candidates, nodules = group_by_scan(submission), {case.uid: case.nodules for case in cases}
    check_annotation_convention(candidates, nodules)
    return match_candidates(list(nodules), candidates, nodules, {case.uid: case.excluded for case in cases})


def select_unseen_cases(
    detector: NoduleDetector, cases: Sequence[Case], folds: Sequence[int] | None, cache_dir: Path | None
) -> list[Case]:
    """Return the `cases` of patients that `detector` has not seen. `folds` must have no others."""
    seen_hashes, cache = set(detector.training["seen"]), PreprocessingCache(cache_dir, detector.spacing_mm)
    seen_patients = {case.patient for case in cases if cache.compute_fingerprint(case) in seen_hashes}
    selected = [case for case in cases if folds is None or case.fold in folds]
    unseen = [case for case in selected if case.patient not in seen_patients]
    if folds is not None and len(unseen) < len(selected):
        raise InputError(
            f"--test_folds {list(folds)}: the model has seen {len(selected) - len(unseen)} of these scans. "
            "Omit the setting to score only unseen scans."
        )
    if not any(len(case.nodules) for case in unseen):
        raise InputError(
            f"The {len(unseen)} scans that the model has not seen contain no nodule, so sensitivity "
            "is undefined. Choose other --test_folds or another --dataset_dir."
        )
    logger.info("Scoring %d of %d scans", len(unseen), len(cases))
    return unseen

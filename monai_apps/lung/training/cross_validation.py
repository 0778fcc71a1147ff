"""The `cross_validation` run: LUNA16's protocol, in which every fold is tested once."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.config.bundle_run import BundleRun
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.tables import write_csv
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.findings import read_candidates
from monai_apps.lung.datasets.folds import exclude_listed_test
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.metrics.evaluation import predict_candidates, score_cases, select_unseen_cases
from monai_apps.lung.model.networks import EnsembleNetwork
from monai_apps.lung.settings import LungTrainingSettings, load_detector
from monai_apps.runtime.distributed import run_on_rank_zero

logger = logging.getLogger(__name__)


def cross_validate(bundle_run: BundleRun[LungTrainingSettings]) -> dict[str, Any]:
    """Train `ensemble` models for each fold, and score all folds' candidates together.

    Writes `candidates.csv` (a LUNA16 submission), `froc.json`, `froc.png` and `table1.csv`, the paper's
    table. The same command resumes, and repeats no finished training or detection. Patients whom an
    `initial_model` has seen are trained on, but never scored. A datalist's `test` patients are not used.
    """
    settings = bundle_run.settings
    cases = exclude_listed_test(load_dataset(settings.dataset_dir).cases)
    if settings.initial_model:
        cases = select_unseen_cases(
            load_detector(bundle_run, settings.initial_model), cases, None, settings.cache_dir
        )
    tables, folds = [], sorted({case.fold for case in cases if case.fold is not None})
    for fold in folds:
        run_on_rank_zero(
            _create_fold_output(settings.output_dir / f"fold_{fold}", settings.ensemble).validate
        )
    for fold in folds:
        directory = settings.output_dir / f"fold_{fold}"
        models = []
        for member in range(settings.ensemble):
            logger.info("Fold %d, model %d of %d", fold, member + 1, settings.ensemble)
            models.append(directory / f"model_{member}" / "model.pt")
            changes = {"fold": fold, "seed": settings.seed + member, "output_dir": models[-1].parent}
            bundle_run.with_settings(**changes).execute("training")
        tables.append(
            _predict_fold(directory, models, [case for case in cases if case.fold == fold], bundle_run)
        )
    return run_on_rank_zero(
        score_cases, pd.concat(tables), cases, settings.output_dir, settings.seed, _get_method_name(settings)
    )


def _get_method_name(settings: LungTrainingSettings) -> str:
    """Return the name of the sampling method that `settings` select."""
    has_curriculum, has_mining = (
        settings.nodule_share_start != settings.nodule_share_floor,
        settings.mined_scans > 0,
    )
    if has_curriculum:
        name = "CASED" if has_mining else "Curriculum alone"
    else:
        name = "Mining alone" if has_mining else "Fixed ratio" if settings.nodule_share_floor else "Uniform"
    return name + ("-Sphere" if settings.labels == "spheres" else "")


def _predict_fold(
    directory: Path, models: list[Path], cases: list[Case], bundle_run: BundleRun
) -> pd.DataFrame:
    path = directory / f"candidates_of_{len(models)}.csv"
    if not path.exists() or any(model.stat().st_mtime > path.stat().st_mtime for model in models):
        detectors = [load_detector(bundle_run, model) for model in models]
        ensemble = replace(
            detectors[0], network=EnsembleNetwork([detector.network for detector in detectors])
        )
        run_on_rank_zero(
            _publish_candidates,
            _create_fold_output(directory, len(models)),
            predict_candidates(ensemble, cases),
        )
    return read_candidates(path)


def _create_fold_output(directory: Path, model_count: int) -> OutputDirectory:
    name = f"candidates_of_{model_count}.csv"
    legacy_markers = [name, f"model_{model_count - 1}/model.pt"]
    return OutputDirectory(directory, f"cross_validation of {model_count}", [name], legacy_markers)


def _publish_candidates(output: OutputDirectory, candidates: pd.DataFrame) -> None:
    with output:
        write_csv(output.open() / output.names[0], candidates)
        output.publish()

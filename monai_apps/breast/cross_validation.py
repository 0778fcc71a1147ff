"""The `cross_validation` run: a training for each fold, scored together."""

import logging
from typing import Any

import pandas as pd

from monai_apps.breast.datasets.loading import load_dataset
from monai_apps.breast.metrics.evaluation import predict_held_out_images
from monai_apps.breast.metrics.tables import write_evaluation_tables
from monai_apps.breast.model.encoders import FeatureLookup
from monai_apps.breast.settings import BreastTrainingSettings, load_classifier
from monai_apps.config.bundle_run import BundleRun
from monai_apps.runtime.distributed import run_on_rank_zero

logger = logging.getLogger(__name__)


def cross_validate(bundle_run: BundleRun[BreastTrainingSettings]) -> dict[str, Any]:
    """Train into `output_dir/fold_N`, and report each model's predictions for the patients it never saw.

    With several sites, each is a fold. Unseen groups are predicted by every model. The same command resumes,
    fold by fold.
    """
    settings = bundle_run.settings
    dataset = load_dataset(
        settings.dataset_dir, settings.other_organs_dir, settings.subtypes, settings.learn_unseen
    )
    count = (
        bundle_run.instantiate_component("splitter").count_site_folds(dataset)
        or settings.folds * settings.repeats
    )
    tables = []
    features: FeatureLookup = {}
    for fold in range(count):
        logger.info("Fold %d of %d", fold + 1, count)
        directory = settings.output_dir / f"fold_{fold}"
        bundle_run.with_settings(fold=fold, output_dir=directory).execute("training")
        classifier = load_classifier(bundle_run, directory / "model.pt")
        tables.append(predict_held_out_images(classifier, dataset, features).assign(fold=fold))
    return run_on_rank_zero(write_evaluation_tables, pd.concat(tables), settings.output_dir, settings.seed)

"""The `cross_fitting` run: an ensemble whose thresholds are fitted to out-of-fold predictions."""

import logging
from dataclasses import replace
from functools import reduce

from monai_apps.config.bundle_run import BundleRun
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.settings import LungTrainingSettings, load_detector
from monai_apps.lung.training import calibration
from monai_apps.runtime.distributed import run_on_rank_zero

logger = logging.getLogger(__name__)


def cross_fit(bundle_run: BundleRun[LungTrainingSettings]) -> None:
    """Train `members` networks, each with a fraction of the patients held out, and write their ensemble.

    Each member is validated once, after its last step, so its held-out patients select nothing. The pooled
    held-out results give the thresholds and `validation.csv`. One network finds the candidates: the first
    member, or with `search_widths` a further network that is trained on all patients. All networks score
    them. The mean score varies less than one network's, so the thresholds are conservative for it.

    The same command resumes.
    """
    settings = bundle_run.settings
    detectors, network_count = [], settings.members + bool(settings.search_widths)
    for index in range(network_count):
        logger.info("Network %d of %d", index + 1, network_count)
        directory = settings.output_dir / f"member_{index}"
        member_run = bundle_run.with_settings(
            member=index, seed=settings.seed + index, val_interval=settings.max_epochs, output_dir=directory
        )
        member_run.execute("training")
        detectors.append(load_detector(member_run, directory / "model.pt"))
    run_on_rank_zero(_save_ensemble, detectors, settings)


def _save_ensemble(detectors: list[NoduleDetector], settings: LungTrainingSettings) -> None:
    members = detectors[: settings.members]
    records = [member.training for member in members]
    held_out = calibration.concatenate_results([record["held_out"] for record in records])
    record = reduce(calibration.merge_records, records) | {"recipe": settings.get_hyperparameters()}
    record["member_scans"] = [member_record["learnt"] for member_record in records]
    record["scans"] += record.pop("validation_scans")
    del record["nodules"]  # it counts the first member's only
    search_network, *scoring_networks = (detector.network for detector in detectors[len(members) :] + members)
    # When fine-tuning, each member has the initial model's ensemble, and its thresholds unless it refit them.
    ensemble = replace(
        members[0],
        network=search_network,
        ensemble_members=scoring_networks + members[0].ensemble_members,
        thresholds=members[0].thresholds if settings.initial_model else {},
        training=record,
    )
    with OutputDirectory(
        settings.output_dir, "cross_fitting", settings.OUTPUT_FILES["cross_fitting"]
    ) as output:
        calibration.save_calibrated_model(ensemble, held_out, output.open())
        output.publish()

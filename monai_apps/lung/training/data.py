"""The training and validation data of one run."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from monai_apps.errors import InputError
from monai_apps.geometry.resampling import sample_nearest
from monai_apps.lung.datasets.annotation_checks import check_not_ras
from monai_apps.lung.datasets.cache import CachedCase, PreprocessingCache
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.folds import PatientSplit
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.datasets.subvolumes import load_subvolumes
from monai_apps.lung.model.schema import TrainingRecord
from monai_apps.lung.training.templates import find_source_nodules
from monai_apps.runtime.distributed import distributed_map

logger = logging.getLogger(__name__)

_MIN_NODULE_HU = -650


class LungTrainingData:
    """A dataset and its sub-volumes, split by patient and preprocessed. Test patients are never read.

    It is also the dataset of `RandCurriculumCropd`: `data[index]` is `load_training_arrays(images[index])`.

    Args:
        dataset_dir: Whole scans; see `load_dataset`.
        cache: Preprocesses the cases.
        test_folds: See `PatientSplit.from_folds`.
        val_folds: See `PatientSplit.from_folds`.
        crops_dir: Nodule crops for copy-paste augmentation; see `load_subvolumes`.
        cubes_dir: Nodule sub-volumes with enough context to train on directly.
        fold: If set, overrides the folds; see `PatientSplit.for_fold`.
        partly_marked_dir: Additional whole scans, which may contain unannotated nodules.
        member: If set, overrides the validation folds; see `PatientSplit.for_member`.
        members: The number of cross-fitted members.
        masses: Whether to train on the scans' low-resolution volumes too.

    Attributes:
        scans: The whole training scans, the fully annotated ones first.
        low_resolution_scans: The low-resolution volumes of the scans without an unannotated mass.
        images: `scans`, then the training cubes, then `low_resolution_scans`.
        mined_scans: The indices in `images` of the fully annotated scans.
        mined_low_resolution_scans: The indices in `images` of `low_resolution_scans`.
        mined_cubes: The indices in `images` of the cubes.
        source_nodules: The nodules for copy-paste augmentation.
        val_scans: The whole validation scans.
        val_cubes: The validation patients' nodules in cubes.
        val_crops: The validation patients' nodules in crops.
    """

    def __init__(
        self,
        dataset_dir: Path,
        cache: PreprocessingCache,
        test_folds: Sequence[int] | None = None,
        val_folds: Sequence[int] | None = None,
        crops_dir: Path | None = None,
        cubes_dir: Path | None = None,
        fold: int | None = None,
        partly_marked_dir: Path | None = None,
        member: int | None = None,
        members: int = 3,
        masses: bool = False,
    ) -> None:
        dataset = load_dataset(dataset_dir)
        dataset.cases += (
            load_dataset(partly_marked_dir, partly_marked=True).cases if partly_marked_dir else []
        )
        crops, cubes = (
            load_subvolumes(directory, dataset) if directory else [] for directory in (crops_dir, cubes_dir)
        )
        all_cases = [*dataset.cases, *crops, *cubes]
        if fold is not None:
            split = PatientSplit.for_fold(all_cases, fold)
        elif member is not None:
            split = PatientSplit.for_member(all_cases, test_folds, member, members)
        else:
            split = PatientSplit.from_folds(all_cases, test_folds, val_folds)
        used_cases = [case for case in all_cases if split.get_partition(case) != "test"]
        distributed_map(lambda case: cache.prepare_case(case).directory, used_cases, "Preparing")
        prepared = {
            case: cache.prepare_case(case) for case in used_cases
        }  # cached, unless each node has its own cache

        check_not_ras(
            {prepared[case]: case.nodules for case in used_cases if not (case.mask or case.is_subvolume)},
            _count_opacities,
        )

        def select_partition(cases: list[Case], name: str) -> list[CachedCase]:
            return [prepared[case] for case in cases if split.get_partition(case) == name]

        self.split, self.fingerprint = split, cache.compute_fingerprint
        self.scans, self.val_scans = (
            select_partition(dataset.cases, "train"),
            select_partition(dataset.cases, "val"),
        )
        self.images = self.scans + select_partition(cubes, "train")
        self.source_nodules = find_source_nodules(self.images + select_partition(crops, "train"))
        self.val_cubes, self.val_crops = (
            find_source_nodules(select_partition(cases, "val")) for cases in (cubes, crops)
        )
        self.mined_cubes = range(len(self.scans), len(self.images))
        self.mined_scans = range(sum(not scan.case.is_partly_marked for scan in self.scans))
        # An annotation of only the main lesion includes any mass.
        annotated_scans = [
            scan for scan in self.scans if len(scan.case.nodules) or not scan.case.is_partly_marked
        ]
        self.low_resolution_scans = [scan.low_resolution for scan in annotated_scans if masses]
        self.mined_low_resolution_scans = range(
            len(self.images), len(self.images) + len(self.low_resolution_scans)
        )
        self.images += self.low_resolution_scans
        if not self.scans or not self.source_nodules:
            raise InputError(
                f"{dataset_dir}: the test and validation folds leave no nodule to train on. "
                "Add scans, or give --crops_dir."
            )
        has_validation = any(
            len(scan.case.nodules) and not scan.case.is_partly_marked for scan in self.val_scans
        )
        if not has_validation and member != members:
            raise InputError(
                f"{dataset_dir}: no fully marked scan with a nodule is left for validation. "
                "Set --val_folds, or add scans."
            )
        self._used_cases = used_cases
        entries = sorted(
            f"{split.get_partition(case)} {entry.directory.name}" + " partly" * case.is_partly_marked
            for case, entry in prepared.items()
        )
        self.digest = hashlib.sha256(" ".join(entries).encode()).hexdigest()
        logger.info(
            "Training on %d scans and %d nodules; validating on %d scans; keeping %d for test",
            len(self.scans), len(self.source_nodules), len(self.val_scans),
            len(dataset.cases) - len(self.scans) - len(self.val_scans),
        )  # fmt: skip

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return load_training_arrays(self.images[index])

    def get_foreground(self, centers_only: bool) -> list[np.ndarray]:
        """Return each image's nodule voxels. `centers_only` gives one per nodule, so size does not matter."""
        return [
            np.floor(image.volume.to_index(image.nodules[:, :3])).clip(0).astype(int)
            if centers_only and not image.prefix
            else np.array(image.load_array("positives")[:: 500 if centers_only else 1])
            for image in self.images
        ]

    def summarize(self) -> TrainingRecord:
        """Return the data's part of the training record: counts and one-way hashes, but no names."""
        return {
            "scans": len(self.scans),
            "nodules": len(self.source_nodules),
            "validation_scans": len(self.val_scans),
            "val_folds": list(self.split.val_folds),
            "test_folds": list(self.split.test_folds),
            "seen": sorted(set(map(self.fingerprint, self._used_cases))),
            "learnt": sorted(
                {
                    self.fingerprint(case)
                    for case in self._used_cases
                    if self.split.get_partition(case) == "train"
                }
            ),
        }


def _count_opacities(scan: CachedCase, nodules: np.ndarray) -> int:
    """Count the `nodules` whose center is within a lung's search region and denser than aerated lung."""
    centers = nodules[scan.volume.contains(nodules[:, :3]), :3]
    is_opaque = sample_nearest(scan.volume, centers) > _MIN_NODULE_HU
    return int(np.count_nonzero(is_opaque & (sample_nearest(scan.lungs.proximity, centers) > 0)))


def load_training_arrays(image: CachedCase) -> dict[str, np.ndarray]:
    """Return the memory-mapped `image`, `label` and a whole scan's `searched`, each of shape (1, D, H, W)."""
    names = ["image", "label"] if image.case.is_subvolume else ["image", "label", "searched"]
    return {name: image.load_array(name)[None] for name in names}

"""A training's dataset, split and numeric labels."""

import hashlib
import logging
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import GroupKFold

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.datasets.records import KNOWN, NORMAL, OTHER_ORGANS
from monai_apps.breast.datasets.splits import DatasetSplitter, assign_stratified_folds
from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.breast.preprocessing.images import REGIONS
from monai_apps.breast.training.loss import soft_targets
from monai_apps.errors import InputError

logger = logging.getLogger(__name__)

_MAX_SITE_FOLDS = 5
_MIN_NORMAL_COUNT = 10
_OTHER_ORGAN_PROBABILITY = 0.07


class TrainingData:
    """A dataset, split by patient, with its labels as numbers.

    Args:
        dataset: The images. Its other organs are learned from.
        splitter: Splits the rest.
        balanced: For its `Subtypes`.

    Attributes:
        subtypes: Those of the training rows.
        labels: Each row's subtype as an index into them, or -1.
        targets: Each row's `soft_targets`.
        regions: The ROI types that the training rows have, most precise first.
        organs: The rows of other organs.
        site_folds: The training rows by site, if each site can be left out; otherwise empty.
        full_digest: Identifies the images, masks, boxes, labels, patients and the split.
        digest: Covers less. It is what the checkpoints of release 0.2.0 hold.
    """

    def __init__(self, dataset: ImageDataset, splitter: DatasetSplitter, balanced: bool = True) -> None:
        self.dataset, self.split, self.seed = dataset, splitter(dataset), splitter.seed
        records = dataset.records
        train = [records[row] for row in self.split.train]
        counts = Counter(record.subtype for record in train if record.role == KNOWN)
        if len(counts) < 2:
            raise InputError(
                f"The training split has only {list(counts)}. Give a --dataset_dir with two classes."
            )
        names = sorted(counts, key=lambda name: (-counts[name], name))
        groups = {record.subtype: record.malignant for record in train if record.role == KNOWN}
        malignant = [bool(groups[name]) for name in names] if set(groups.values()) == {False, True} else []
        if not malignant:
            logger.warning(
                "Not every subtype is marked benign or malignant, or one kind is missing: no malignancy"
            )
        self.subtypes = Subtypes(names, [counts[name] for name in names], malignant, balanced)
        labels = [
            names.index(item.subtype) if item.role == KNOWN and item.subtype in counts else -1
            for item in records
        ]
        self.labels = torch.tensor(labels)
        self.targets = soft_targets(self.subtypes, labels, [record.malignant for record in records])
        lesions = [records[row] for row in self.select_lesions(self.split.train)]
        best = 0 if any(item.mask for item in lesions) else 1 if any(item.box for item in lesions) else 2
        self.regions, self.organs = REGIONS[best:], dataset.find_rows(OTHER_ORGANS)
        self.site_folds = self._create_site_folds() if splitter.by_site else []
        self.digest, self.full_digest = self._compute_hashes()
        sizes = map(len, (self.split.train, self.split.val, self.split.test))
        logger.info("Training on %d images; validating on %d; keeping %d for test", *sizes)

    def select_known(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that have one of the model's subtypes."""
        return rows[self.labels.numpy()[rows] >= 0]

    def select_lesions(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that contain a lesion."""
        return rows[~np.isin(rows, self.dataset.find_rows(NORMAL))]

    def has_normals(self, rows: np.ndarray) -> bool:
        """Return whether `rows` contain enough normal images to train on."""
        return len(rows) - len(self.select_lesions(rows)) >= _MIN_NORMAL_COUNT

    def create_patient_folds(self, count: int) -> list[np.ndarray]:
        """Partition the training rows by patient into `count` folds."""
        parts = (
            assign_stratified_folds(self.dataset, self.split.train, count, self.seed)
            if count
            else np.empty(0)
        )
        return [self.split.train[parts == part] for part in range(count)]

    def exclude_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the training rows that are not in `rows`."""
        return np.setdiff1d(self.split.train, rows)

    def compute_sampling_probabilities(self, rows: np.ndarray) -> np.ndarray:
        """Return a probability for each row, so that large sites and patients with many images dominate less.

        A patient's weight grows with the square root of the image count, and a site's with the square root of
        its patients' weights. Other organs get `_OTHER_ORGAN_PROBABILITY` in total.
        """
        is_breast = ~np.isin(rows, self.organs)
        breast_rows = rows[is_breast]
        groups = 2 * self.dataset.groups[breast_rows] + np.isin(breast_rows, self.select_lesions(breast_rows))
        weights, sites = np.bincount(groups)[groups] ** -0.5, self.dataset.get_site_indices(breast_rows)
        weights *= np.bincount(sites, weights)[sites] ** -0.5
        probabilities = np.full(len(rows), _OTHER_ORGAN_PROBABILITY / max(len(rows) - len(breast_rows), 1))
        probabilities[is_breast] = (1 - _OTHER_ORGAN_PROBABILITY) * weights / weights.sum()
        return probabilities / probabilities.sum()

    def create_split_table(self) -> pd.DataFrame:
        """Return the rows of `split.csv`."""
        parts = {row: name for name in ("train", "val", "test") for row in getattr(self.split, name)}
        parts |= dict.fromkeys(self.organs, "train")
        rows = [
            (
                self.dataset.digests[row],
                str(record.path),
                record.subtype,
                record.role,
                parts.get(row, "unseen"),
            )
            for row, record in enumerate(self.dataset.records)
        ]
        return pd.DataFrame(rows, columns=["case", "image", "subtype", "role", "split"])

    def create_summary(self) -> dict[str, Any]:
        """Return what a model file records about the data: counts and hashes, but no names."""
        train = self.split.train
        return {
            "images": len(train),
            "patients": len(set(self.dataset.groups[train])),
            "sites": len(set(self.dataset.get_site_indices(train))),
            "seen": sorted({self.dataset.digests[row] for row in (*train, *self.split.val, *self.organs)}),
        }

    def _create_site_folds(self) -> list[np.ndarray]:
        train = self.split.train
        if (count := len(set(sites := self.dataset.get_site_indices(train)))) < 2:
            return []
        folds = [
            train[part] for _, part in GroupKFold(min(count, _MAX_SITE_FOLDS)).split(train, groups=sites)
        ]
        if all(
            self._get_label_types(self.exclude_rows(fold)) >= self._get_label_types(train) for fold in folds
        ):
            return folds
        logger.warning("One site has all the masks, or all benign or malignant lesions: no site is left out")
        return []

    def _get_label_types(self, rows: np.ndarray) -> set[str | bool | None]:
        records = [self.dataset.records[row] for row in self.select_lesions(rows)]
        regions = {"regions" for record in records if record.mask or record.box}
        return {*regions, *(record.malignant for record in records)} - {None}

    def _compute_hashes(self) -> tuple[str, str]:
        dataset, records = self.dataset, self.dataset.records
        used = [
            (part, dataset.digests[row], records[row].subtype, records[row].malignant, records[row].box)
            for part, rows in enumerate((self.split.train, self.split.val))
            for row in self.select_lesions(rows)
        ]
        # Patients and sites matter too: they decide the calibration folds.
        rows = np.r_[self.split.train, self.split.val]
        groups = pd.factorize(dataset.groups[rows])[0].tolist(), dataset.get_site_indices(rows).tolist()
        rest = [(dataset.contents[row], records[row].role) for row in (*rows, *self.organs)]
        short, full = (
            hashlib.sha256(repr(content).encode()).hexdigest() for content in (used, (used, rest, groups))
        )
        return short, full

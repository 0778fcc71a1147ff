"""Stratified splits by patient or by site."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.datasets.records import NORMAL, TRAINING_ROLES
from monai_apps.errors import InputError

_PARTS = 10


@dataclass(frozen=True)
class DatasetSplit:
    """Row indices of each subset. Unseen groups are in none of them."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def assign_stratified_folds(dataset: ImageDataset, rows: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Return a fold index for each of `rows`. Normal images take the fold of their patient's lesions."""
    lesions = np.array([row for row in rows if dataset.records[row].role != NORMAL], int)
    strata = [f"{dataset.records[row].subtype} {dataset.records[row].malignant}" for row in lesions]
    groups = dataset.groups[lesions]
    if len(set(groups)) < folds or max(map(strata.count, set(strata))) < folds:
        raise InputError(
            f"{len(set(groups))} patients are too few to deal each class into {folds} parts. Add more."
        )
    normal_groups = np.random.default_rng(seed).permutation(np.setdiff1d(dataset.groups[rows], groups))
    fold_of = {group: index % folds for index, group in enumerate(normal_groups)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # long tails are expected
        splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
        for fold, (_, held_out) in enumerate(splitter.split(lesions, strata, groups)):
            fold_of |= dict.fromkeys(groups[held_out], fold)
    return np.array([fold_of[group] for group in dataset.groups[rows]])


def _select_fold_rows(dataset: ImageDataset) -> np.ndarray:
    rows = np.setdiff1d(dataset.find_rows(*TRAINING_ROLES), dataset.get_declared_test_rows())
    if not len(rows):
        raise InputError(
            "Every patient is in the dataset's test split, so no fold can be trained. Change the split."
        )
    return rows


@dataclass(frozen=True)
class DatasetSplitter:
    """Selects cross-validation fold `fold` if given, else the dataset's own split, else a random split.

    The patients of the dataset's own test split are in no fold.

    Attributes:
        val_share: Of the patients, in tenths.
        test_share: Likewise.
        folds: The number of cross-validation folds.
        fold: Counts on through repeats: with 5 folds, 7 is the third fold of the second repeat.
        seed: Seeds the dealing.
        validate_folds: Give a fold a validation split too.
        by_site: Where there are several sites, each is a fold.
    """

    val_share: float
    test_share: float
    folds: int
    fold: int | None
    seed: int
    validate_folds: bool = False
    by_site: bool = True

    def count_site_folds(self, dataset: ImageDataset) -> int:
        """Return the number of folds if the folds are sites, and otherwise 0."""
        count = len(set(dataset.get_site_indices(_select_fold_rows(dataset))))
        return count if self.by_site and count > 1 else 0

    def __call__(self, dataset: ImageDataset) -> DatasetSplit:
        """Split the rows of `dataset` that can be trained on."""
        if self.fold is not None:
            return self._split_fold(dataset, _select_fold_rows(dataset), self.fold)
        rows = dataset.find_rows(*TRAINING_ROLES)
        parts, sites = (
            np.array([dataset.records[row].split for row in rows], object),
            dataset.get_site_indices(rows),
        )
        is_unassigned = ~np.isin(sites, sites[parts != ""])
        for row in rows[~is_unassigned & (parts == "")]:
            if dataset.records[row].role != NORMAL:
                raise InputError(
                    f"{dataset.records[row].origin}: has no split, though others do. Give it one."
                )
        if is_unassigned.any():
            ends = [round(share * _PARTS) for share in (self.test_share, self.test_share + self.val_share)]
            deciles = assign_stratified_folds(dataset, rows[is_unassigned], _PARTS, self.seed)
            parts[is_unassigned] = np.array(["test", "val", "train"])[np.digitize(deciles, ends)]
        return DatasetSplit(*(rows[parts == name] for name in ("train", "val", "test")))

    def _split_fold(self, dataset: ImageDataset, rows: np.ndarray, fold: int) -> DatasetSplit:
        if not (sites := self.count_site_folds(dataset)):
            held_out = (
                assign_stratified_folds(dataset, rows, self.folds, self.seed + fold // self.folds)
                == fold % self.folds
            )
        elif fold < sites:
            held_out = dataset.get_site_indices(rows) == fold
        else:
            raise InputError(
                f"--fold cannot be {fold}: the folds are the {sites} sites. Or use --by_site false."
            )
        rest, deciles = rows[~held_out], round(self.val_share * _PARTS)
        val = (
            assign_stratified_folds(dataset, rest, _PARTS, self.seed) < deciles
            if self.validate_folds
            else rest < 0
        )
        return DatasetSplit(rest[~val], rest[val], rows[held_out])

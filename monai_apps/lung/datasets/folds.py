"""Splitting scans by patient into training, validation and test."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from monai_apps.errors import ConfigError
from monai_apps.lung.datasets.case import Case

FOLD_COUNT = 10


def assign_folds(cases: list[Case]) -> list[Case]:
    """Assign patients round-robin to ten folds, those with nodules first, unless all cases have a fold."""
    if all(case.fold is not None for case in cases):
        return cases
    with_nodules = {case.patient for case in cases if len(case.nodules)}
    patients = sorted(_shuffle_patients(cases), key=lambda patient: patient not in with_nodules)
    folds = {patient: rank % FOLD_COUNT for rank, patient in enumerate(patients)}
    return [replace(case, fold=folds[case.patient]) for case in cases]


@dataclass(frozen=True)
class PatientSplit:
    """The held-out folds and patients, which determine the partition of every case."""

    test_folds: tuple[int, ...]
    val_folds: tuple[int, ...]
    test_patients: frozenset[str]
    val_patients: frozenset[str]

    @classmethod
    def from_folds(
        cls, cases: Sequence[Case], test_folds: Sequence[int] | None, val_folds: Sequence[int] | None
    ) -> PatientSplit:
        """Hold out the given folds. A datalist's `validation` and `test` patients always keep their split.

        Args:
            cases: The whole scans and sub-volumes.
            test_folds: May be empty. None selects the first fold with nodules.
            val_folds: None selects the next fold with nodules.
        """
        listed_val = _get_listed_patients(cases, "val")
        if any(case.split for case in cases):
            test_folds = test_folds or ()
        usable_folds = _list_folds_with_nodules(exclude_listed_test(cases))
        needs_val_fold = not (val_folds or listed_val)
        for name, folds in (("test_folds", test_folds), ("val_folds", val_folds)):
            if empty_folds := sorted(set(folds or ()) - set(usable_folds)):
                raise ConfigError(
                    f"--{name}: fold {empty_folds[0]} has no scan with a nodule. Choose from {usable_folds}."
                )
        if shared_folds := set(test_folds or ()) & set(val_folds or ()):
            raise ConfigError(
                f"Fold {min(shared_folds)} is in both --test_folds and --val_folds. Keep it in one."
            )
        free_folds = [fold for fold in usable_folds if fold not in (*(test_folds or ()), *(val_folds or ()))]
        if len(free_folds) < (test_folds is None) + needs_val_fold:
            raise ConfigError(
                f"Only folds {usable_folds} contain nodules, too few for validation and test. "
                "Add scans with nodules, or disable the test with --test_folds []."
            )
        test = (free_folds.pop(0),) if test_folds is None else tuple(test_folds)
        split = cls._hold_out_folds(cases, test, tuple(free_folds[:1] if needs_val_fold else val_folds or ()))
        return replace(split, val_patients=split.val_patients | listed_val)

    @classmethod
    def for_fold(cls, cases: Sequence[Case], fold: int) -> PatientSplit:
        """Hold out `fold` for testing, and the next fold with nodules for validation."""
        others = [other for other in _list_folds_with_nodules(exclude_listed_test(cases)) if other != fold]
        if not others or all(case.fold != fold for case in cases):
            raise ConfigError(
                f"--fold {fold}: is empty, or leaves no fold with nodules to validate on. Add scans."
            )
        return cls._hold_out_folds(cases, (fold,), (min(others, key=lambda other: (other < fold, other)),))

    @classmethod
    def for_member(
        cls, cases: Sequence[Case], test_folds: Sequence[int] | None, member: int, member_count: int
    ) -> PatientSplit:
        """Validate on every `member_count`-th non-test patient of each type; the last index has none."""
        split = cls.from_folds(cases, test_folds, None)
        if member == member_count:
            return replace(split, val_folds=(), val_patients=frozenset())
        patient_types: dict[str, tuple[bool, ...]] = {}
        for case in cases:
            case_type = case.is_subvolume, case.is_partly_marked, not len(case.nodules)
            patient_types[case.patient] = min(case_type, patient_types.get(case.patient, case_type))
        patients = sorted(
            (patient for patient in _shuffle_patients(cases) if patient not in split.test_patients),
            key=patient_types.__getitem__,
        )
        return replace(split, val_folds=(), val_patients=frozenset(patients[member::member_count]))

    @classmethod
    def _hold_out_folds(
        cls, cases: Sequence[Case], test: tuple[int, ...], val: tuple[int, ...]
    ) -> PatientSplit:
        test_patients, val_patients = (
            frozenset(case.patient for case in cases if case.fold in folds) for folds in (test, val)
        )
        return cls(test, val, test_patients | _get_listed_patients(cases, "test"), val_patients)

    def get_partition(self, case: Case) -> str:
        """Return `train`, `val` or `test`. For a patient in several folds, `test` takes precedence."""
        if case.patient in self.test_patients:
            return "test"
        return "val" if case.patient in self.val_patients else "train"


def exclude_listed_test(cases: Sequence[Case]) -> list[Case]:
    """Return `cases` without the patients of a datalist's `test` list."""
    test_patients = _get_listed_patients(cases, "test")
    return [case for case in cases if case.patient not in test_patients]


def _get_listed_patients(cases: Sequence[Case], split: str) -> frozenset[str]:
    return frozenset(case.patient for case in cases if case.split == split)


def _list_folds_with_nodules(cases: Sequence[Case]) -> list[int]:
    annotated_scans = [case for case in cases if not (case.is_subvolume or case.is_partly_marked)]
    return sorted({case.fold for case in annotated_scans if case.fold is not None and len(case.nodules)})


def _shuffle_patients(cases: Iterable[Case]) -> list[str]:
    """Return the patient ids in a pseudorandom order that depends only on the ids."""
    return sorted({case.patient for case in cases}, key=lambda name: hashlib.sha256(name.encode()).digest())

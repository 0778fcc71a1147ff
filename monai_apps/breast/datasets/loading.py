"""Loading and validating datasets in any supported layout."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import scipy  # its parts load on first use, and `classify` does not need this one

from monai_apps.breast.datasets import manifest
from monai_apps.breast.datasets.directories import find_dataset_images, find_images, read_class_directories
from monai_apps.breast.datasets.public import read_breast, read_bus_bra
from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_LABELS, MALIGNANCY_ONLY, OTHER_ORGANS, Record
from monai_apps.breast.datasets.subtype_names import get_subtype_key
from monai_apps.errors import InputError
from monai_apps.io.datalists import find_datalist
from monai_apps.io.input_scanner import InputScanner


@dataclass(frozen=True)
class ImageDataset:
    """Validated records, with their hashes and patient groups.

    Attributes:
        records: The rows.
        digests: Identifies each image by its pixels.
        groups: A number shared by the rows of one patient, and of patients with an identical image.
        contents: Identifies each image together with its lesion's mask or box.
    """

    records: list[Record]
    digests: list[str]
    groups: np.ndarray
    contents: list[str]

    def find_rows(self, *roles: str) -> np.ndarray:
        """Return the indices of the records that have one of `roles`."""
        return np.flatnonzero([record.role in roles for record in self.records])

    def get_declared_test_rows(self) -> np.ndarray:
        """Return the rows of every patient whom the dataset itself puts in its `test` split."""
        is_test = [record.split == "test" and not record.is_unseen for record in self.records]
        return np.flatnonzero(np.isin(self.groups, self.groups[is_test]))

    def get_site_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's site index, from 0. Patients who share an image have one site."""
        return pd.factorize(np.array([self.records[row].site for row in self.groups[rows]]))[0]


def load_dataset(
    source: Path | Sequence[Path],
    other_organs: Path | None = None,
    subtypes: Sequence[str] | None = None,
    learn_unseen: bool = False,
) -> ImageDataset:
    """Read and validate manifests, datalists, class directories, BrEaST or BUS-BRA.

    Args:
        source: A directory or a manifest, or several. Each is a site of its own, unless it names its sites.
        other_organs: A directory of ultrasound of something else, added as an unseen group.
        subtypes: The classes. Lesions of any other subtype keep only their malignancy.
        learn_unseen: Train on the lesions of unseen groups too, with their subtype if `subtypes` lists it.
    """
    records = _merge_sources([source] if isinstance(source, Path) else source, subtypes or ())
    records = _resolve_subtypes([_restrict_to_subtypes(record, subtypes, learn_unseen) for record in records])
    if missing := set(subtypes or ()) - {record.subtype for record in records}:
        raise InputError(f"No image has the subtype {min(missing)!r}. Check --subtypes.")
    if other_organs:
        records += [replace(record, role=OTHER_ORGANS) for record in find_dataset_images(other_organs)]
    digests, contents = map(list, zip(*(record.compute_hashes() for record in records), strict=True))
    linked = scipy.cluster.hierarchy.DisjointSet(range(len(records)))
    patients = [repr((record.site, record.patient)) for record in records]
    for kind, keys in (("patient", patients), ("image", digests)):
        first: dict[str, int] = {}
        for row, key in enumerate(keys):
            linked.merge(row, other := first.setdefault(key, row))
            _validate_same_split(kind, records[other], records[row])
    groups = np.array([min(linked.subset(row)) for row in range(len(records))])
    return ImageDataset(records, digests, groups, contents)


def find_inputs(path: Path, inputs: InputScanner) -> list[Record]:
    """Return the rows of the manifest at or in `path`, or without a manifest all images under it."""
    root = path
    if path.suffix.lower() == ".zip" and (members := inputs.find_files(path)):
        root = Path(os.path.commonpath([file.parent for file in members]))
    for table in (root, *(root / f"manifest{suffix}" for suffix in manifest.SUFFIXES)):
        if table.suffix.lower() in manifest.SUFFIXES and table.is_file():
            return manifest.read_manifest(table, labelled=False)
    table = root / "bus_data.csv"
    return read_bus_bra(table) if table.is_file() else find_images(path, inputs)


def _merge_sources(sources: Sequence[Path], subtypes: Sequence[str]) -> list[Record]:
    """Return the records of all sources. A subtype keeps its name in `subtypes` or its first source."""
    joined, names = [], {get_subtype_key(name): name for name in subtypes}
    distinct = len({source.name for source in sources}) == len(sources)
    for source, site in ((source, source.name if distinct else str(source)) for source in sources):
        if not (records := _read_source(source)):
            raise InputError(f"{source}: lists no image. Add a row for each.")
        if {
            get_subtype_key(record.subtype) for record in records if record.role == KNOWN
        } <= MALIGNANCY_LABELS.keys():
            records = [
                replace(
                    record,
                    role=MALIGNANCY_ONLY,
                    subtype="",
                    malignant=MALIGNANCY_LABELS[get_subtype_key(record.subtype)],
                )
                if record.role == KNOWN
                else record
                for record in records
            ]
        joined += [
            replace(
                record,
                site=record.site or site,
                subtype=names.get(get_subtype_key(record.subtype), record.subtype),
            )
            for record in records
        ]
        names = {
            get_subtype_key(record.subtype): record.subtype for record in records if record.role == KNOWN
        } | names
    return joined


def _restrict_to_subtypes(record: Record, subtypes: Sequence[str] | None, learn_unseen: bool) -> Record:
    if record.role == KNOWN and subtypes and record.subtype not in subtypes:
        role = "other subtypes" if record.malignant is None else MALIGNANCY_ONLY
    elif learn_unseen and record.is_unseen and record.subtype in (subtypes or ()):
        return replace(record, role=KNOWN)
    elif learn_unseen and record.is_unseen and record.malignant is not None:
        role = MALIGNANCY_ONLY
    else:
        return record
    return replace(record, role=role, subtype="")


def _read_source(source: Path) -> list[Record]:
    if not source.exists():
        raise InputError(f"{source}: no such file or directory. Check --dataset_dir.")
    if datalist := find_datalist(source):
        return manifest.read_labelled_datalist(datalist)
    files = [source] if source.is_file() else sorted(source.iterdir())
    tables = [
        file
        for file in files
        if file.suffix.lower() in manifest.SUFFIXES and not file.name.startswith((".", "~"))
    ]
    for table in sorted(tables, key=lambda table: table.stem.lower() != "manifest"):
        if table.stem.lower() == "manifest":
            return manifest.read_manifest(table)
        if table.name.startswith("BrEaST") and table.suffix == ".xlsx":
            return read_breast(table)
        if table.name == "bus_data.csv":
            return read_bus_bra(table)
    if len(tables) > 1:
        raise InputError(f"{source}: holds several tables. Give the manifest itself as --dataset_dir.")
    return (
        manifest.read_manifest(tables[0] if tables else source)
        if tables or source.is_file()
        else read_class_directories(source)
    )


def _resolve_subtypes(records: list[Record]) -> list[Record]:
    """Give each subtype one malignancy. Without any subtype, benign and malignant become the classes."""
    if not any(record.role == KNOWN for record in records):
        names = {False: "benign", True: "malignant", None: ""}
        return [
            replace(record, role=KNOWN, subtype=names[record.malignant])
            if record.role == MALIGNANCY_ONLY
            else record
            for record in records
        ]
    first: dict[str, Record] = {}
    for record in records:
        if record.role == KNOWN and record.malignant is not None:
            earlier = first.setdefault(record.subtype, record)
            if earlier.malignant != record.malignant:
                raise InputError(
                    f"{earlier.origin} and {record.origin}: {record.subtype} is benign in one and "
                    "malignant in the other. Correct one, or make them two subtypes."
                )
    return [
        replace(record, malignant=first[record.subtype].malignant)
        if record.role == KNOWN and record.subtype in first
        else record
        for record in records
    ]


def _validate_same_split(kind: str, first: Record, second: Record) -> None:
    if first.split and second.split and first.split != second.split:
        raise InputError(
            f"{first.origin} and {second.origin}: the same {kind} is in {first.split} and in {second.split}. "
            "Keep it in one split."
        )

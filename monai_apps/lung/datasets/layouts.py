"""The dataset layouts that training and evaluation accept."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from monai_apps.errors import InputError
from monai_apps.geometry.volume import compute_sphere_diameter
from monai_apps.io.datalists import find_datalist, read_datalist
from monai_apps.io.dicom.files import read_dicom
from monai_apps.io.tables import read_table
from monai_apps.lung.datasets import findings, lidc
from monai_apps.lung.datasets.case import Case, create_empty_findings
from monai_apps.lung.datasets.folds import assign_folds
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import read_volume
from monai_apps.lung.readers.scan import Scan

logger = logging.getLogger(__name__)

_TABLE_DIRECTORIES = (".", "CSVFILES", "evaluationScript/annotations")
_IMAGE_DIRECTORIES = ("images", "imagesTr")
_MASK_DIRECTORIES = ("masks", "labels", "labelsTr")


@dataclass
class ScanDataset:
    """Annotated scans with their folds, and the annotation tables by scan id.

    The tables may also cover absent scans, for sub-volumes of those.
    """

    cases: list[Case] = field(default_factory=list)
    nodules: dict[str, np.ndarray] = field(default_factory=dict)
    excluded: dict[str, np.ndarray] = field(default_factory=dict)
    geometries: dict[str, lidc.AxialGeometry] = field(default_factory=dict)

    def create_case(self, scan: Scan, uid: str) -> Case:
        """Return `scan` with the annotations that the tables have for `uid`."""
        patient = lidc.load_patient_ids().get(uid) or scan.patient or uid
        nodules, excluded = (
            table.get(uid, create_empty_findings()) for table in (self.nodules, self.excluded)
        )
        return Case(
            scan,
            uid,
            patient,
            nodules,
            excluded,
            geometry=self.geometries.get(uid),
            vendor=_read_vendor(scan),
        )


def _read_vendor(scan: Scan) -> str:
    """Return the first word of a DICOM series' Manufacturer, such as `GE` or `Siemens`, if any."""
    if not scan.slices:
        return ""
    manufacturer = str(read_dicom(scan.slices[0].path, stop_before_pixels=True).get("Manufacturer") or "")
    word = manufacturer.strip().partition(" ")[0]
    return word.title() if len(word) > 3 else word


def load_dataset(root: Path, partly_marked: bool = False) -> ScanDataset:
    """Load a LUNA16 directory, a datalist, scans with a table or masks, or an LIDC-IDRI DICOM tree.

    Args:
        root: The directory or the datalist.
        partly_marked: Whether the scans may contain unannotated nodules, and so may lack annotations.
    """
    if datalist := find_datalist(root):
        return _load_datalist(datalist, partly_marked)
    if not root.is_dir():
        raise InputError(
            f"{root}: no such directory. Check --{'partly_marked' if partly_marked else 'dataset'}_dir."
        )
    subsets = sorted(
        path for path in root.iterdir() if path.is_dir() and re.fullmatch(r"subset\d+", path.name)
    )
    images, masks = _find_directories(root, _IMAGE_DIRECTORIES), _find_directories(root, _MASK_DIRECTORIES)
    annotations = _find_table(root, "annotations")
    scans = _find_dataset_scans(subsets or images or [root], excluded_directories=masks)

    dataset = ScanDataset(geometries=_read_geometries(_find_table(root, "geometry")))
    dataset.excluded = findings.group_by_scan(
        findings.read_excluded(_find_table(root, "annotations_excluded"))
    )
    if annotations:
        dataset.nodules = findings.group_by_scan(findings.read_annotations(annotations))
    cases = [dataset.create_case(scan, scan.uid) for scan in scans]
    if masks and not subsets:
        cases = _attach_masks(cases, masks[0], partly_marked)
    elif annotations:
        _check_ids(annotations, dataset, scans, is_luna16=bool(subsets))
    elif not subsets and all(scan.uid in lidc.load_patient_ids() for scan in scans):
        cases = [_attach_lidc_findings(case) for case in cases]
    elif not partly_marked:
        raise InputError(f"{root}: has no annotations.csv and no masks directory. Add one of them.")

    if subsets:
        cases = [replace(case, fold=int(case.scan.path.relative_to(root).parts[0][6:])) for case in cases]
    dataset.cases = _finalize_cases(cases, root, partly_marked)
    return dataset


def _finalize_cases(cases: list[Case], root: Path, partly_marked: bool) -> list[Case]:
    cases = [replace(case, is_partly_marked=partly_marked) for case in cases]
    return assign_folds(_apply_scan_table(cases, _find_table(root, "scans")))


def _load_datalist(path: Path, partly_marked: bool) -> ScanDataset:
    dataset, cases = ScanDataset(), []
    for entry in read_datalist(path):
        scans = _find_dataset_scans([entry.image], excluded_directories=[])
        if len(scans) != 1:
            raise InputError(
                f"{entry.location}: {entry.image} contains {len(scans)} scans. List each on its own."
            )
        if not (entry.get_text("label") or partly_marked):
            raise InputError(
                f"{entry.location}: has no label. Expected a mask, empty if the scan has no nodule."
            )
        # Such lists often give every scan the same file name, in a directory of its own.
        scan = scans[0] if scans[0].slices else replace(scans[0], uid=entry.name)
        case = dataset.create_case(scan, scan.uid)
        fold = int(entry.get_text("fold")) if entry.get_text("fold").isdigit() else None
        case = replace(case, patient=entry.get_text("patient") or case.patient, split=entry.split, fold=fold)
        mask = Scan(scan.uid, path.parent / entry.get_text("label")) if entry.get_text("label") else None
        cases.append(replace(case, mask=mask, nodules=extract_mask_nodules(mask)) if mask else case)
    dataset.cases = _finalize_cases(cases, path.parent, partly_marked)
    return dataset


def _find_directories(root: Path, names: tuple[str, ...]) -> list[Path]:
    return [root / name for name in names if (root / name).is_dir()]


def _find_table(root: Path, stem: str) -> Path | None:
    paths = (
        root / directory / f"{stem}.{suffix}"
        for directory in _TABLE_DIRECTORIES
        for suffix in ("csv", "xlsx")
    )
    return next((path for path in paths if path.is_file()), None)


def _find_dataset_scans(directories: list[Path], excluded_directories: list[Path]) -> list[Scan]:
    search_result = find_scans(directories)
    if search_result.failed:
        raise InputError(next(iter(search_result.failed.values())))
    scans = [
        scan
        for scan in search_result.scans
        if not any(scan.path.is_relative_to(directory) for directory in excluded_directories)
    ]
    if duplicates := [scan for scan in scans if scan.uid == scan.path.as_posix()]:
        raise InputError(f"{duplicates[0].path}: another scan has the same name. Give each scan its own.")
    # LIDC has a few series with repeated or missing slices, which its users cannot export again.
    tolerant_options: dict[str, Any] = {"keep_first_duplicate": True, "bridge_gaps": True}
    return [
        replace(scan, **tolerant_options) if scan.uid in lidc.load_patient_ids() else scan for scan in scans
    ]


def _read_geometries(path: Path | None) -> dict[str, lidc.AxialGeometry]:
    """Read the native geometry from `geometry.csv`, for scans that were cropped or resampled."""
    if path is None:
        return {}
    table = read_table(path, ["seriesuid", "ox", "oy", "direction"])
    geometries = {}
    columns = (
        table.get_text_column("seriesuid"),
        table.get_numeric_column("ox"),
        table.get_numeric_column("oy"),
        table.get_text_column("direction"),
    )
    for row, uid, x, y, text in zip(table.cells.index, *columns, strict=True):
        try:
            direction = np.array(text.split(), float).reshape(3, 3)
        except ValueError:
            raise table.create_row_error(
                row, f"direction is {text!r}. Write nine numbers with spaces between."
            ) from None
        geometries[uid] = lidc.AxialGeometry(
            (x, y), tuple(direction[:2, 0].tolist()), tuple(direction[:2, 1].tolist())
        )
    return geometries


def _check_ids(annotations: Path, dataset: ScanDataset, scans: list[Scan], is_luna16: bool) -> None:
    """Reject annotations of unknown scans: a mistyped id would turn a positive scan into a negative one."""
    unknown = dataset.nodules.keys() - {scan.uid for scan in scans} - lidc.load_patient_ids().keys()
    if unknown and not is_luna16:
        raise InputError(
            f"{annotations}: no scan has the id {min(unknown)!r}. Use the DICOM series UID or the file name "
            f"without extensions (such as {scans[0].uid!r}), or delete its rows."
        )


def _attach_masks(cases: list[Case], directory: Path, partly_marked: bool) -> list[Case]:
    masks = {mask.uid: mask for mask in _find_dataset_scans([directory], excluded_directories=[])}
    for case in cases:
        if case.uid not in masks and not partly_marked:
            raise InputError(
                f"{directory}: has no mask named {case.uid}. Add one, empty if the scan has no nodule."
            )
    return [
        replace(case, mask=mask, nodules=extract_mask_nodules(mask))
        if (mask := masks.get(case.uid))
        else case
        for case in cases
    ]


def extract_mask_nodules(mask: Scan) -> np.ndarray:
    """Return the x, y, z and diameter of each connected component of `mask`, shape (N, 4)."""
    volume = read_volume(mask.path)
    components, _ = ndimage.label(volume.array > 0, np.ones((3, 3, 3)))
    rows = []
    for number, box in enumerate(ndimage.find_objects(components), start=1):
        voxels = np.argwhere(components[box] == number)
        center = volume.crop(box).to_lps(voxels.mean(axis=0))
        rows.append((*center, compute_sphere_diameter(len(voxels) * volume.voxel_mm3)))
    return np.reshape(rows, (-1, 4))


def _attach_lidc_findings(case: Case) -> Case:
    """Add LUNA16's reference standard: nodules with at least three contours. The others are excluded."""
    first_slice = case.scan.slices[0] if case.scan.slices else None
    geometry = case.geometry or (
        lidc.AxialGeometry(
            first_slice.position[:2], first_slice.orientation[:2], first_slice.orientation[3:5]
        )
        if first_slice
        else lidc.AxialGeometry.from_volume(case.scan.read())
    )
    nodules = lidc.load_annotated_nodules(case.uid, geometry)
    rows = np.reshape([(*nodule.center_lps, nodule.diameter_mm) for nodule in nodules], (-1, 4))
    is_accepted = np.array([nodule.reader_count >= lidc.MIN_READERS for nodule in nodules], bool)
    return replace(
        case, nodules=rows[is_accepted], excluded=np.r_[case.excluded, rows[~is_accepted]], geometry=geometry
    )


def _apply_scan_table(cases: list[Case], path: Path | None) -> list[Case]:
    """Apply `scans.csv`, which may give each scan's patient, fold and vendor."""
    if path is None:
        return cases
    table = read_table(path, ["seriesuid"], ["patient", "fold", "vendor"])
    rows = {uid: row for row, uid in table.get_text_column("seriesuid").items()}
    folds = table.get_numeric_column("fold") if any(table.cells["fold"]) else {}
    result = []
    for case in cases:
        if (row := rows.get(case.uid)) is None:
            raise InputError(f"{path}: has no row for the scan {case.uid}. Add one.")
        fold = int(folds[row]) if row in folds else case.fold
        patient, vendor = (
            table.cells["patient"][row] or case.patient,
            table.cells["vendor"][row] or case.vendor,
        )
        result.append(replace(case, patient=patient, fold=fold, vendor=vendor))
    return result

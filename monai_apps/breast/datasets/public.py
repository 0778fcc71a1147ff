"""BrEaST and BUS-BRA as downloaded, each with a protocol of known and unseen subtypes.

The diagnoses are the publishers'. Their grouping here is model-labeled.
"""

import logging
from pathlib import Path

from monai_apps.breast.datasets.manifest import MALIGNANCY, parse_box
from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_ONLY, NORMAL, Record
from monai_apps.errors import InputError
from monai_apps.io.tables import read_table

logger = logging.getLogger(__name__)

_BREAST_KNOWN = {
    "Invasive carcinoma of no special type (NST)": "NST",
    "Invasive lobular carcinoma": "ILC",
    "Fibroadenoma": "fibroadenoma",
    "Benign mammary dysplasia": "dysplasia",
    "Fibrosclerosis": "fibrosclerosis",
}
# These go with an invasive carcinoma without changing its subtype.
_BREAST_IN_SITU = {"Ductal carcinoma in situ (DCIS)", "Lobular carcinoma in situ (LCIS)"}
# Too close to a known subtype to count as unseen.
_BREAST_AMBIGUOUS = {"Fibrocystic change", "Fibroadenosis"}
_BREAST_CYSTS = {"Simple cyst", "Complex cyst / Non-simple cyst", "Cyst filled with thick fluid"}

_BUS_BRA_ROLES = {
    **dict.fromkeys(
        [
            "fibroadenoma", "fibrocystic changes", "hyperplasia", "intraductal papilloma", "lipoma",
            "sclerosing adenosis", "invasive ductal carcinoma", "invasive lobular carcinoma",
        ],
        KNOWN,
    ),
    **dict.fromkeys(
        ["adenocarcinoma", "ductal hyperplasia", "fibrosis", "metaplasia apocrina", "proliferative lesions"],
        MALIGNANCY_ONLY,
    ),
    "cyst": "cyst",
}  # fmt: skip


def read_breast(workbook: Path) -> list[Record]:
    """Read BrEaST (Pawlowska et al. 2024) from its clinical workbook and the adjacent image directory."""
    columns = [
        "CaseID",
        "Image_filename",
        "Mask_tumor_filename",
        "Interpretation",
        "Diagnosis",
        "Classification",
    ]
    table = read_table(workbook, columns, ["Mask_other_filename"])
    if count := (table.cells["Mask_other_filename"] != "").sum():
        logger.info("Not used: the further lesions of %d BrEaST images, which have no diagnosis", count)
    first = next(workbook.parent.rglob(table.cells["Image_filename"].iloc[0]), None)
    if first is None:
        raise InputError(f"{workbook.parent}: has BrEaST's workbook but not its images. Unpack them here.")
    records = []
    for row, (case, image, mask, interpretation, diagnosis, kind) in zip(
        table.cells.index, table.cells[columns].to_numpy(), strict=True
    ):
        subtype, role = (
            ("", NORMAL) if kind == "normal" else _classify_breast_diagnosis(diagnosis, interpretation)
        )
        mask_path = first.parent / mask if mask else None
        origin = f"{workbook}, row {row}"
        records.append(
            Record(first.parent / image, origin, case, subtype, MALIGNANCY.get(kind), role, mask_path)
        )
    return records


def _classify_breast_diagnosis(diagnosis: str, interpretation: str) -> tuple[str, str]:
    parts = set(diagnosis.split("&"))
    biopsied = diagnosis != "not applicable"
    if (parts if biopsied else set(interpretation.split("&"))) <= _BREAST_CYSTS:
        return "cyst", "cyst"
    main = list(parts - _BREAST_IN_SITU)
    if len(main) == 1 and main[0] in _BREAST_KNOWN:
        return _BREAST_KNOWN[main[0]], KNOWN
    if not biopsied or parts & {*_BREAST_KNOWN, *_BREAST_AMBIGUOUS}:
        return "", MALIGNANCY_ONLY
    return diagnosis, "rare"


def read_bus_bra(path: Path) -> list[Record]:
    """Read BUS-BRA (Gomez-Flores et al. 2024) from `bus_data.csv` and the adjacent `Images` and `Masks`.

    Without an `Images` directory it is an excerpt: the table's images that are in any subdirectory.
    """
    table = read_table(path, ["ID", "Case", "Histology", "Pathology", "BBOX"])
    is_whole = (path.parent / "Images").is_dir()
    files = {file.stem: file for file in sorted(path.parent.glob("Masks/*.png" if is_whole else "*/*"))}
    records = []
    for row, (name, case, histology, pathology, _) in zip(
        table.cells.index, table.cells.to_numpy(), strict=True
    ):
        role = _BUS_BRA_ROLES.get(histology, "rare")
        if image := path.parent / "Images" / f"{name}.png" if is_whole else files.get(name):
            subtype, mask = (
                "" if role == MALIGNANCY_ONLY else histology,
                files.get(name.replace("bus", "mask")),
            )
            # An excerpt's images may have been resized.
            box = parse_box(table, row, "BBOX") if is_whole else None
            records.append(
                Record(image, f"{path}, row {row}", case, subtype, MALIGNANCY.get(pathology), role, mask, box)
            )
    if not records:
        raise InputError(f"{path.parent}: has BUS-BRA's table but not its images. Unpack them here.")
    if not is_whole:
        logger.warning("%s: holds %d of BUS-BRA's %d images", path.parent, len(records), len(table.cells))
    return records

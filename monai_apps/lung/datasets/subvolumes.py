"""Directories of sub-volumes around nodules, which supplement a dataset of whole scans."""

from dataclasses import replace
from pathlib import Path

from monai_apps.io.tables import read_table
from monai_apps.lung.datasets import findings
from monai_apps.lung.datasets.case import Case, create_empty_findings
from monai_apps.lung.datasets.layouts import ScanDataset, extract_mask_nodules
from monai_apps.lung.readers.scan import Scan


def load_subvolumes(root: Path, dataset: ScanDataset) -> list[Case]:
    """Load the sub-volumes that `root/index.csv` lists.

    The table needs `file` and `seriesuid`. It may give `subset` (the fold), `patient`, `vendor`, and the
    nodule's `coordX`, `coordY`, `coordZ` and `diameter_mm`; without those, the nodule comes from the
    dataset's annotations or from a mask of the same name in `root/masks`.
    """
    table = read_table(
        root / "index.csv",
        ["file", "seriesuid"],
        [*findings.FINDING_COLUMNS[1:], "subset", "patient", "vendor"],
    )
    cells = table.cells
    listed_nodules = (
        findings.group_by_scan(findings.parse_points(table, findings.FINDING_COLUMNS))
        if any(cells["coordX"])
        else {}
    )
    folds = table.get_numeric_column("subset") if any(cells["subset"]) else {}
    whole_scans = {case.uid: case for case in dataset.cases}
    subvolumes = []
    for row, name, uid in zip(
        cells.index, table.get_text_column("file"), table.get_text_column("seriesuid"), strict=True
    ):
        relative_path = Path(name.replace("\\", "/"))
        path = next(
            (path for path in (root / "images" / relative_path, root / relative_path) if path.is_file()), None
        )
        if path is None:
            raise table.create_row_error(row, f"{name} does not exist. Check its name.")
        case = dataset.create_case(Scan(uid, path), uid)
        mask = root / "masks" / relative_path.name
        case = replace(
            case,
            patient=whole_scans[uid].patient if uid in whole_scans else cells["patient"][row] or case.patient,
            fold=whole_scans[uid].fold if uid in whole_scans else int(folds[row]) if row in folds else None,
            nodules=case.nodules if len(case.nodules) else listed_nodules.get(uid, create_empty_findings()),
            mask=Scan(uid, mask) if mask.is_file() else None,
            is_subvolume=True,
            vendor=cells["vendor"][row] or (whole_scans[uid].vendor if uid in whole_scans else ""),
        )
        if not len(case.nodules):
            if case.mask is None:
                raise table.create_row_error(
                    row, f"{name} has no coordinates, mask or annotation. Add one of them."
                )
            case = replace(case, nodules=extract_mask_nodules(case.mask))
        subvolumes.append(case)
    return subvolumes

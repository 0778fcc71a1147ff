"""Prints the results of the bundled lung model that are not in its `validation.csv`.

    python benchmarks/lung_card.py DATA TRAINING_DATA

DATA is described in docs/development.md. TRAINING_DATA contains `lung_scans`, the model's `dataset_dir`, and
`rider_pair`, the two same-day scans of one RIDER Lung CT patient.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import pandas as pd

from monai_apps import compare, detect, froc

POSITION = ["coordX", "coordY", "coordZ"]
SIZE = ["long_axis_mm", "short_axis_mm", "volume_mm3"]
# Opposite corners in LPS millimeters, from NLST-Sybil and from Lung-PET-CT-Dx.
CANCER_BOXES = {
    "NLST-101287": [(-7, -6, 1174), (15, 12, 1188)],
    "Lung_Dx-A0002": [(-103, -136, 176), (-23, -72, 232)],
}


def print_deeplung_cpm(data: Path, scans_directory: Path, output_directory: Path) -> None:
    """Score DeepLung's published detections on the whole scans that the model was cross-fitted on."""
    uids = {
        path.name.removesuffix(path.suffix * path.is_file()) for path in scans_directory.glob("subset*/*")
    }
    (scan_list := output_directory / "scans.txt").write_text("\n".join(sorted(uids)))
    result = froc(
        data / "ct/froc/deeplung_dpn26.csv.gz",
        scans_directory / "annotations.csv",
        scan_list,
        output_directory / "froc",
        scans_directory / "annotations_excluded.csv",
    )
    print("DeepLung:", {key: result[key] for key in ("scans", "nodules", "cpm", "cpm_interval")})


def print_known_cancers(data: Path) -> None:
    """Print the findings inside each known cancer's box, and the number of other findings."""
    for name, (low, high) in CANCER_BOXES.items():
        nodules = detect(data / f"ct/other_scanners/images/{name}.nii.gz")
        positions = nodules[POSITION].to_numpy()
        is_inside = ((positions >= low) & (positions <= high)).all(axis=1)
        print(f"{name}: {(~is_inside).sum()} other findings, and\n{nodules.loc[is_inside, SIZE]}")


def print_rider_results(directory: Path) -> None:
    """Print the largest finding of each scan, and the changes between them, of which there should be none."""
    paths = [next(directory.glob(f"*_{name}.nii")) for name in ("test", "retest")]
    print(pd.concat(detect(path).nlargest(1, "volume_mm3")[SIZE] for path in paths))
    print(compare(*paths)["change"].value_counts())


def main() -> None:
    """Print all results."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("training_data", type=Path)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        print_deeplung_cpm(args.data, args.training_data / "lung_scans", Path(directory))
    print_known_cancers(args.data)
    print_rider_results(args.training_data / "rider_pair")


if __name__ == "__main__":
    main()

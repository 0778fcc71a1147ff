"""`compare` on synthetic pairs of visits, and the repeatability that its limits come from.

python benchmarks/lung_changes.py DATA repeatability  real nodules, measured again in a simulated rescan
python benchmarks/lung_changes.py DATA pairs          how many changes are named rightly
python benchmarks/lung_changes.py DATA strangers      whether different patients are refused without their ids
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from lung_nodules import Marked, marked_nodules
from lung_visits import Motion, paste, reconstructed, turned
from scipy import ndimage
from scipy.spatial import KDTree

from monai_apps import compare
from monai_apps.geometry.resampling import reorient_volume, resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.lung_masks import find_lungs
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.longitudinal.changes import compute_change_limit
from monai_apps.lung.longitudinal.registration import MIN_MEDIAN_NCC, RegistrationImage, register_scans
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_nifti

CHANGES = ["new", "stable", "grown", "shrunk", "gone"]
IMPLANTS = 15


def repeatability(nodules: list[Marked]) -> None:
    """Each nodule as it was scanned, against itself turned, shifted and reconstructed differently."""
    rows, rng = [], np.random.default_rng(0)
    for one in nodules:
        if first := one.measured():
            for slices, slice_mm in (
                ("to 2.5 mm", rng.choice([1.25, 2, 2.5])),
                ("3 to 5 mm", rng.choice([3, 4, 5])),
            ):
                if second := one.measured(
                    reconstructed(turned(one.volume, one.sphere[:3], rng), slice_mm, rng)
                ):
                    size, other = sorted([first.mean_diameter_mm, second.mean_diameter_mm])
                    rows.append(
                        (
                            slices,
                            size,
                            other - size,
                            round(other - size, 1) <= compute_change_limit(size),
                        )
                    )
    table = pd.DataFrame(rows, columns=["slices", "size", "difference", "within"])
    groups = table.groupby(["slices", pd.cut(table["size"], [0, 6, 10, 15, 99], right=False)])
    summary = groups["difference"].describe(percentiles=[0.5, 0.95])[["count", "50%", "95%"]]
    print(
        summary.assign(within=groups["within"].mean()).round(2),
        table.groupby("slices")["within"].mean(),
        sep="\n",
    )


def visits(
    scan: Volume, donors: list[Marked], rng: np.random.Generator
) -> tuple[Volume, Volume, pd.DataFrame, list[np.ndarray]]:
    """A scan and a synthetic second visit, in either order, the implants' changes, and their voxels.

    Growth and shrinkage are by 30 to 80% of the diameter, and at least 2.5 mm.
    """
    motion = Motion.draw(scan.get_corners_lps().mean(axis=0), rng)
    both, rows = [scan.with_array(scan.array.astype(np.float32)), motion.applied(scan)], []
    order, pasted_lps = rng.permutation(2), [[], []]
    for number, site in enumerate(_sites(scan, rng)):
        change, donor = CHANGES[number % len(CHANGES)], donors[rng.integers(len(donors))]
        size = donor.sphere[3]
        larger = max(rng.uniform(1.3, 1.8), 1 + 2.5 / size)
        scales = {
            "new": (0, 1),
            "stable": (1, 1),
            "grown": (1, larger),
            "shrunk": (larger, 1),
            "gone": (1, 0),
        }
        places = site, motion.inverse(site)
        if both[1].contains(places[1] + [[0, 0, 15], [0, 0, -15]]).all():
            for index, scale in zip(order, scales[change], strict=True):
                if scale:
                    pasted_lps[index].append(paste(both[index], donor, places[index], scale))
            rows.append((*places[order[1]], change, size, donor.outlined.texture))
    both = [
        both[0].with_array(both[0].array.round().astype(np.int16)),
        reconstructed(both[1], rng.choice([1.25, 2, 2.5]), rng),
    ]
    truth = pd.DataFrame(rows, columns=[*POSITION_COLUMNS, "truth", "size", "texture"])
    return both[order[0]], both[order[1]], truth, [np.concatenate(pasted_lps[index]) for index in order]


def pairs(scans: list[Volume], donors: list[Marked], seed: int) -> None:
    """An implant below the threshold in both scans is `missed`. The scans' own findings are `host`."""
    tables = []
    for number, scan in enumerate(scans):
        prior, current, truth, pasted_lps = visits(scan, donors, np.random.default_rng([seed, number]))
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{name}.nii") for name in ("prior", "current")]
            write_nifti(paths[0], prior)
            write_nifti(paths[1], current)
            tables.append(scored(compare(*paths), truth, pasted_lps))
    summarise(pd.concat(tables))


def scored(found: pd.DataFrame, truth: pd.DataFrame, pasted_lps: list[np.ndarray]) -> pd.DataFrame:
    """The implants with what was `said` of each, and then the other findings.

    Another finding is a `fragment` if it contains pasted voxels of the prior or current scan, else `host`.
    """
    said, others = [], found
    for implant in truth.to_dict("records"):
        distance = np.linalg.norm(
            others[POSITION_COLUMNS] - [implant[name] for name in POSITION_COLUMNS], axis=1
        )
        hits = others[distance < implant["size"] / 2 + 4]
        said.append(hits["change"].iloc[0] if len(hits) else "missed")
        others = others.drop(hits.index[:1])
    radii_mm = others[["prior_mm", "current_mm"]].max(axis=1).to_numpy(float) / 2
    is_fragment = np.zeros(len(others), bool)
    for prefix, points_lps in zip(("prior_", ""), pasted_lps, strict=True):
        positions_lps = others[[prefix + name for name in POSITION_COLUMNS]].to_numpy(float)
        is_fragment |= KDTree(points_lps).query(positions_lps)[0] < radii_mm
    others = others.assign(truth=np.where(is_fragment, "fragment", "host"), said=others["change"])
    return pd.concat([truth.assign(said=said), others])


def summarise(table: pd.DataFrame) -> None:
    """The confusion table, and the share that is right."""
    print(pd.crosstab(table["truth"], table["said"]))
    implants = table[table["truth"].isin(CHANGES)]
    right, found = (implants["truth"] == implants["said"]).sum(), (implants["said"] != "missed").sum()
    for name, count in (("that were found", found), ("in all", len(implants))):
        print(f"Right: {right} of {count} {name} ({right / count:.1%})")


def strangers(scans: list[Volume]) -> None:
    """Every scan against every other, and against a second visit of its own in 5 mm slices."""
    chests, own, rng = list(map(_chest, scans)), [], np.random.default_rng(0)
    for scan, chest in zip(scans, chests, strict=True):
        again = reconstructed(Motion.draw(scan.get_corners_lps().mean(axis=0), rng).applied(scan), 5, rng)
        own.append(register_scans(_chest(again), chest).median_ncc)
    others = [register_scans(*pair).median_ncc for pair in combinations(chests, 2)]
    for name, values in (("The same patient (synthetic)", own), ("Different patients", others)):
        refused = np.less(values, MIN_MEDIAN_NCC).sum()
        print(f"{name}: {min(values):.2f} to {max(values):.2f}; {refused} of {len(values)} refused")


def _chest(scan: Volume) -> RegistrationImage:
    image = resample_volume(scan, 1.25)
    return RegistrationImage(image, find_lungs(image, ""))


def _sites(scan: Volume, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Points at least 5 mm inside the lungs and 45 mm apart. Large implants reach the wall and vessels."""
    lung = find_lungs(resample_volume(scan, 1.25), "").aerated
    depth = ndimage.distance_transform_edt(lung.array, lung.spacing_mm)
    points = rng.permutation(lung.to_lps(np.argwhere(depth >= 5)))
    for _ in range(IMPLANTS):
        if len(points):
            yield points[0]
            points = points[np.linalg.norm(points - points[0], axis=1) > 45]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["repeatability", "pairs", "strangers"])
    parser.add_argument("--fit", action="store_true", help="take the nodules that the limits were chosen on")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    hosts = (reorient_volume(scan.read()) for scan in find_scans([options.data / "ct/luna16"]).scans)
    chosen = (
        one for one in marked_nodules(options.data) if one.is_test != options.fit and one.source == "crops"
    )
    match options.part:
        case "repeatability":
            repeatability(list(chosen))
        case "pairs":
            pairs(list(hosts) * 2, [one for one in chosen if 4 <= one.sphere[3] <= 20], seed=options.fit)
        case "strangers":
            strangers(list(hosts))

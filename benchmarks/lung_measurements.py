"""Types and axes against LIDC's readers, beside the readers against each other.

python benchmarks/lung_measurements.py DATA        the tables of docs/findings.md
python benchmarks/lung_measurements.py DATA --fit  the weights in lung/analysis/density.py, from the others
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from lung_nodules import Marked, marked_nodules, rescanned
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.axes import measure_axes, measure_axial_axes
from monai_apps.lung.analysis.density import measure_density
from monai_apps.lung.analysis.segmentation import compute_mask_diameter

SIZES = ["mean", "long", "short", "sphere"]
BENIGN_CALCIUM = (1, 2, 3, 5)
RESAMPLES = 1000


def fit(nodules: list[Marked]) -> None:
    """Each nodule is seen as it is, in larger pixels and in thicker slices."""
    cues, subsolid = [], []
    for one in nodules:
        if nodule := one.measured():
            for spacing in ((0, 0, 0), (0, 1.25, 1.25), (2.5, 0, 0)):
                cues.append(
                    measure_density(
                        nodule.mask, rescanned(one.volume, np.array(spacing), np.zeros(3))
                    ).features
                )
                subsolid.append(np.median([reading.texture for reading in one.outlined.readings]) <= 3)
    model = LogisticRegression(alpha=0.01, class_weight="balanced", max_iter=1000).fit(
        np.array(cues)[:, 1:], subsolid
    )
    print("SUBSOLID_WEIGHTS =", tuple(np.r_[model.intercept_, model.coef_[0]].round(2).tolist()))


def comparisons(one: Marked) -> list[dict]:
    """A row for our measurement against all its readers, and one for each reader against the others."""
    readings = one.outlined.readings
    axes = np.array([measure_axes(reading.mask, one.volume.spacing_mm[0]) for reading in readings])
    sizes = np.column_stack(
        [axes.mean(axis=1), axes, [compute_mask_diameter(reading.mask) for reading in readings]]
    )
    textures = np.array([reading.texture for reading in readings])
    calcium = np.isin([reading.calcification for reading in readings], BENIGN_CALCIUM)

    def row(who: str, size: np.ndarray, kind: str, others: np.ndarray) -> dict:
        texture = np.median(textures[others])
        return dict(zip(SIZES, size - sizes[others].mean(axis=0), strict=True)) | {
            "who": who,
            "source": one.source,
            "patient": one.patient,
            "subset": one.subset,
            "size": sizes[:, 0].mean(),
            "type": kind,
            "truth": _type(texture, calcium[others].mean() > 0.5),
            "mean_texture": textures[others].mean(),
        }

    everyone = np.arange(len(readings))
    rows = [row("readers", sizes[n], _type(textures[n], calcium[n]), everyone != n) for n in everyone]
    if not (nodule := one.measured()):
        return []
    ours = np.array([nodule.mean_diameter_mm, nodule.long_axis_mm, nodule.short_axis_mm, nodule.diameter_mm])
    solid_size = lung_rads.NoduleSize(
        lung_rads.NoduleType.SOLID, nodule.mean_diameter_mm, nodule.mean_diameter_mm
    )
    details = {
        "luna": nodule.diameter_mm - one.sphere[3],
        "axial_bias": nodule.mean_diameter_mm - np.mean([measure_axial_axes(item.mask) for item in readings]),
        "is_below_solid": nodule.category
        != lung_rads.select_highest([nodule.category, lung_rads.categorize_baseline(solid_size)]),
        "is_raised": "uncertain" in nodule.note,
        "category": nodule.category,
    }
    return [row("ours", ours, nodule.type.value, everyone) | details, *rows]


def report(table: pd.DataFrame) -> None:
    """Medians of absolute errors in millimetres, and balanced accuracies with 95% intervals over patients."""
    crops = table[table["source"] == "crops"]
    groups = {
        "crops": crops,
        "under 6 mm": crops[crops["size"] < 6],
        "6 to 15 mm": crops[crops["size"].between(6, 15, "left")],
        "15 mm and over": crops[crops["size"] >= 15],
        "subsolid": crops[_is_subsolid(crops["truth"])],
        "subset 1": crops[crops["subset"] == 1],
        "cubes": table[table["source"] == "cubes"],
    }
    for name, group in groups.items():
        for who, rows in group.groupby("who"):
            errors = ", ".join(f"{size} {rows[size].abs().median():.2f}" for size in [*SIZES, "luna"])
            print(f"{name}, {who} ({len(rows)}): {errors}; bias of the mean {rows['mean'].median():+.2f}")
    for name in ("crops", "subset 1", "cubes"):
        for who, rows in groups[name].groupby("who"):
            for rule, truth in (("median", _is_subsolid(rows["truth"])), ("mean", rows["mean_texture"] < 4)):
                print(
                    f"{name}, {who}, {truth.sum()} subsolid by {rule} rating:",
                    _accuracy(rows, truth.to_numpy()),
                )
    ours = crops[crops["who"] == "ours"]
    print(pd.crosstab(ours["truth"], ours["type"]))
    print("Category below a solid nodule's, and raised for an uncertain type:")
    print(ours.groupby("truth")[["is_below_solid", "is_raised"]].sum())
    print(
        pd.crosstab(
            *(
                ours[ours["is_below_solid"] & (ours["truth"] == "solid")][name]
                for name in ("type", "category")
            )
        )
    )
    print(f"Median bias against the readers' axial mean diameter: {ours['axial_bias'].median():+.2f} mm")


def _accuracy(rows: pd.DataFrame, truth: np.ndarray) -> str:
    said, patients = _is_subsolid(rows["type"]).to_numpy(), list(rows.groupby("patient").indices.values())
    draws = np.random.default_rng(0).integers(len(patients), size=(RESAMPLES, len(patients)))
    samples = (np.concatenate([patients[n] for n in draw]) for draw in draws)
    scores = [balanced_accuracy_score(truth[one], said[one]) for one in samples if truth[one].any()]
    low, high = np.percentile(scores, [2.5, 97.5])
    return f"{balanced_accuracy_score(truth, said):.3f} ({low:.2f} to {high:.2f})"


def _type(texture: float, is_calcified: bool) -> str:
    if texture <= 3:
        return "ground-glass" if texture <= 2 else "part-solid"
    return "calcified" if is_calcified else "solid"


def _is_subsolid(types: pd.Series) -> pd.Series:
    return types.isin(["ground-glass", "part-solid"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    chosen = [one for one in marked_nodules(options.data) if one.is_test != options.fit]
    if options.fit:
        fit([one for one in chosen if one.source == "crops"])
    else:
        rows = [comparisons(one) for one in chosen]
        print(f"{len(chosen)} nodules, of which {rows.count([])} have no candidate")
        report(pd.DataFrame([row for some in rows for row in some]))

"""The evaluation plot."""

from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay, roc_curve

from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_ONLY, get_in_distribution_role
from monai_apps.io.files import atomic_write


@matplotlib.rc_context({"text.parse_math": False})  # class names are text, even with dollar signs
def plot_evaluation(path: Path, predictions: pd.DataFrame) -> None:
    """Plot the confusion matrix and the malignancy and OOD ROC curves for each ROI type."""
    regions = list(predictions.groupby("region", sort=False))
    figure = Figure(figsize=(14, 4.4 * len(regions)), layout="constrained")
    for (region, table), axes in zip(regions, figure.subplots(len(regions), 3, squeeze=False), strict=True):
        familiar = get_in_distribution_role(table["role"])
        known = table[table["role"] == familiar]
        if familiar == KNOWN:
            ConfusionMatrixDisplay.from_predictions(
                known["true_subtype"], known["subtype"], normalize="true", values_format=".2f",
                ax=axes[0], cmap="Blues", colorbar=False, xticks_rotation=30,
            )  # fmt: skip
        axes[0].set_title(f"Subtype ({region})")
        labelled = known.dropna(subset=["true_malignant", "malignancy"])
        _plot_roc(axes[1], labelled["true_malignant"].astype(bool), labelled["malignancy"], familiar)
        axes[1].set(
            title=f"Malignancy ({region})", xlabel="Benign called malignant", ylabel="Malignant found"
        )
        for role in sorted(set(table["role"]) - {KNOWN, MALIGNANCY_ONLY}):
            part = table[table["role"].isin([familiar, role])]
            _plot_roc(axes[2], part["role"] == role, part["ood_score"], role)
        axes[2].set(title=f"Unfamiliarity ({region})", xlabel="Known flagged", ylabel="Unseen flagged")
    with atomic_write(path) as partial:
        figure.savefig(partial, dpi=90)


def _plot_roc(axes: Axes, positive: pd.Series, scores: pd.Series, label: str) -> None:
    if positive.nunique() == 2:
        axes.plot(*roc_curve(positive, scores)[:2], label=label)
        axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, zorder=0)
        axes.legend(loc="lower right")

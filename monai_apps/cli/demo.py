"""The `demo` command, which needs no download."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from monai_apps import breast, classify, detect, lung
from monai_apps.breast.datasets import phantoms as breast_phantoms
from monai_apps.breast.readers.images import read_image
from monai_apps.config.bundles import run_bundle
from monai_apps.io.files import PathLike
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.tables import read_list
from monai_apps.lung.datasets import phantoms as lung_phantoms
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.readers.formats import read_volume

logger = logging.getLogger(__name__)

_NOTICE = "The demo's data is synthetic: its metrics do not apply to real patients."
_PANEL_COUNT = 5
_LEGACY_MARKERS = ["lung/data/images/phantom_15.nii.gz"]


def demo(output_dir: PathLike) -> None:
    """Train, evaluate and apply both bundles on synthetic data in `output_dir`, and plot `demo.png`."""
    output_dir = Path(output_dir)
    logger.info(_NOTICE)
    figure = Figure(figsize=(14, 6), layout="constrained")
    figure.suptitle(_NOTICE)
    lung_panels, breast_panels = figure.subplots(2, _PANEL_COUNT, subplot_kw={"xticks": [], "yticks": []})
    with OutputDirectory(output_dir, "demo", ["demo.png"], _LEGACY_MARKERS) as output:
        staging_directory = output.open()
        _write_datasets(output_dir)
        _run_lung_demo(output_dir / "lung", lung_panels)
        _run_breast_demo(output_dir / "breast", breast_panels)
        figure.savefig(staging_directory / "demo.png")
        output.publish()
    reports = [output_dir / name / "results" / "report.html" for name in ("lung", "breast")]
    logger.info("\n%s\nOpen %s, and the reports %s and %s", _NOTICE, output_dir / "demo.png", *reports)


def _write_datasets(output_dir: Path) -> None:
    """Write the phantoms, unless an earlier run has: its checkpoints resume only with the same data."""
    writers = {
        "lung/data": partial(lung_phantoms.write_phantoms, count=16),
        "breast/data": partial(breast_phantoms.write_phantoms, count=105),
    }
    for name, write_dataset in writers.items():
        with OutputDirectory(output_dir, f"demo {name}", [name], _LEGACY_MARKERS) as output:
            if not output.contains_output(name):
                write_dataset(output.open() / name)
                output.publish()


def _train_and_evaluate(bundle: str, directory: Path, **settings: float) -> Path:
    dataset_dir, model = directory / "data", directory / "run" / "model.pt"
    paths = {"dataset_dir": dataset_dir, "output_dir": model.parent, "cache_dir": directory / "cache"}
    run_bundle(bundle, "training", ["demo.yaml"], **paths, **settings)
    run_bundle(
        bundle, "evaluation", dataset_dir=dataset_dir, output_dir=directory / "evaluation", model=model
    )
    return model


def _run_lung_demo(directory: Path, panels: np.ndarray) -> None:
    logger.info("\n== Lung nodules, in chest phantoms ==")
    # After this short training, background scores can reach the default threshold and merge candidates.
    model = _train_and_evaluate(lung.BUNDLE, directory, candidate_threshold=0.4)
    series_uids = read_list(directory / "evaluation" / "seriesuids.csv", "seriesuid")
    scans = {uid: directory / "data" / "images" / f"{uid}.nii.gz" for uid in series_uids}
    nodules = detect(scans.values(), directory / "results", model, report=True).nlargest(
        _PANEL_COUNT, "probability"
    )
    for axes, nodule in zip(panels, nodules.to_dict("records"), strict=False):
        volume = read_volume(scans[nodule["seriesuid"]])
        slice_index, row, column = volume.to_index([nodule[name] for name in POSITION_COLUMNS])
        axes.imshow(volume.array[round(slice_index)], cmap="gray", vmin=-1000, vmax=300)
        axes.add_patch(
            Circle((column, row), nodule["diameter_mm"] / volume.spacing_mm[2], fill=False, color="orange")
        )
        axes.set_title(f"{nodule['diameter_mm']:.0f} mm, score {nodule['probability']:.2f}")


def _run_breast_demo(directory: Path, panels: np.ndarray) -> None:
    logger.info("\n== Breast lesions, in speckle phantoms ==")
    model = _train_and_evaluate(breast.BUNDLE, directory)
    split = pd.read_csv(model.with_name("split.csv"))
    examples = split[split["split"].isin(["test", "unseen"])].groupby("subtype").head(2)[:_PANEL_COUNT]
    predictions = classify(examples["image"], directory / "results", model, report=True)
    for axes, true_subtype, row in zip(
        panels, examples["subtype"], predictions.to_dict("records"), strict=False
    ):
        axes.imshow(read_image(Path(row["image"])), cmap="gray", vmin=0, vmax=255)
        title = row["ood_reason"] if row["is_ood"] else f"{row['subtype']} {row['probability']:.2f}"
        axes.set(title=title, xlabel=f"true subtype: {true_subtype}")

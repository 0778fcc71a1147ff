"""Checks a GPU against the CPU for both bundles, then takes its timings. A failed check ends it.

    python benchmarks/gpu.py DATA [SECTION ...]

DATA is the folder described in docs/development.md. With `--device cpu` it checks that CPU's precision.
"""

import copy

import numpy as np
import pandas as pd
import torch
from speed import SECTIONS, parser, print_table
from timing import BREAST, LUNG, Bench, Rows, seconds

from monai_apps import classify, detect
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.runtime.devices import DeviceContext

EXACT = {"device": "cpu", "precision": "float32"}
SCORE_TOLERANCE, POSITION_TOLERANCE_MM, LOSS_TOLERANCE = 0.03, 0.5, 0.1
OOD_TOLERANCE = 0.25  # standard deviations; bfloat16 in the backbone moves a few images by nearly 0.2


def agreement(bench: Bench) -> Rows:
    """The shipped models' results, and the first training steps, against the CPU's in float32."""
    detect(bench.series, bench.out, **bench.options)
    found = pd.read_csv(bench.out / "candidates.csv")  # a nodule at the threshold may fall on either side
    exact = detect(bench.series, bench.out, **EXACT)
    distances = np.linalg.norm(
        exact[POSITION_COLUMNS].to_numpy()[:, None] - found[POSITION_COLUMNS].to_numpy(), axis=2
    )
    yield _within("Nodules' positions, in mm", distances.min(axis=1), POSITION_TOLERANCE_MM)
    scores = found["probability"].to_numpy()[distances.argmin(axis=1)]
    yield _within("Nodules' scores", scores - exact["probability"], SCORE_TOLERANCE)

    exact, found = (classify(bench.images[:32], bench.out, **options) for options in (EXACT, bench.options))
    columns = exact.filter(regex="^probability_|^malignancy").columns
    yield _within("Breast probabilities", found[columns] - exact[columns], SCORE_TOLERANCE)
    yield _within("Breast `ood_score`", found["ood_score"] - exact["ood_score"], OOD_TOLERANCE)
    changed = (found[["answer", "is_ood"]] != exact[["answer", "is_ood"]]).any(axis=1)
    yield _within("Breast answers and flags, in images", changed.sum(), 1)  # which may lie at a threshold

    for bundle, settings in ((LUNG, {}), (BREAST, {"dropout": 0})):  # devices draw dropout differently
        losses = []
        for options in (EXACT, bench.options):
            trainer = bench.trainer(bundle, steps_per_epoch=5, **settings | options)
            trainer.run()
            losses.append(float(trainer.state.metrics["loss"]))
        yield _within(
            f"`{bundle}`'s loss over five steps, relative", losses[1] / losses[0] - 1, LOSS_TOLERANCE
        )


def whole_trainings(bench: Bench) -> Rows:
    """With mining, validation, calibration and checkpoints."""
    for bundle in (LUNG, BREAST):
        stages = ["$@train#trainer.run()", *(["$@calibrator()"] if bundle == BREAST else [])]
        settings = {"handlers": True, "max_epochs": 2, "steps_per_epoch": 50, "training": stages}
        spent = seconds(lambda: bench.trainer(bundle, **settings), 1)
        yield f"`{bundle}`, from its data to `model.pt` in 100 steps", f"{spent:.1f} s"


@torch.inference_mode()
def alternatives(bench: Bench) -> Rows:
    """What each choice gains on this device, and what the ones that are not taken would."""
    compute, device = bench.compute, bench.compute.device
    network = compute.optimize_for_inference(NoduleDetector.load().network)
    hu = 300 * torch.randn(1, 1, *[256 if device.type == "cuda" else 64] * 3, device=device)
    plain = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    ways = {
        "as shipped": (compute, network),
        "in float32": (DeviceContext(str(device), "float32"), network),
        "without channels-last": (compute, plain),
        "compiled": (compute, torch.compile(network)),
        "with CUDA graphs": (compute, torch.compile(network, mode="reduce-overhead")),
    }
    for name, (runner, model) in ways.items():
        first, later = (seconds(lambda: runner(hu, model), repeats) for repeats in (1, 9))
        yield f"The lung network {name}", f"{1e3 * later:.1f} ms; the first call, {first:.2f} s"


def _within(name: str, differences: object, tolerance: float) -> tuple[str, str]:
    largest = np.abs(np.asarray(differences)).max()
    if not largest <= tolerance:
        raise SystemExit(f"{name}: differs from the CPU's by {largest:.3g}, which is over {tolerance}.")
    return name, f"within {largest:.2g} of the CPU's"


if __name__ == "__main__":
    sections = {
        section.__name__: section for section in (agreement, whole_trainings, alternatives)
    } | SECTIONS
    args = parser(f"{__doc__}\nSections: {', '.join(sections)}.", "cuda").parse_args()
    chosen = [sections[name] for name in args.sections or sections]
    print_table(args.data, DeviceContext(args.device, args.precision), chosen)

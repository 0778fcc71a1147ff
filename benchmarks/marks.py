"""How much the breast model depends on what scanners draw: calipers, text, screens, colour and second panes.

    python benchmarks/marks.py DATA TABLES

TABLES is the output of benchmarks/breast_sites.py. Synthetic marks are classified by the shipped model.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from monai_apps import classify

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.screens import draw_calipers, embed_in_screen

IMAGES = 40


def measure_synthetic_marks(data: Path) -> None:
    """Synthetic marks and screens, beside the clean image."""
    masks = sorted(data.glob("us/BrEaST/*/case*_tumor.png"))[-IMAGES:]
    clean = [Image.open(mask.with_stem(mask.stem.removesuffix("_tumor"))) for mask in masks]
    boxes = [Image.open(mask).convert("L").getbbox() for mask in masks]
    bare = classify(clean)
    for name, images in {
        "calipers and text": map(draw_calipers, clean, boxes, strict=True),
        "a screen": map(embed_in_screen, clean),
    }.items():
        table = classify(list(images))
        moved = (table[["malignancy", "lesion"]] - bare[["malignancy", "lesion"]]).abs()
        changed = (table[["subtype", "answer"]] != bare[["subtype", "answer"]]).sum()
        print(
            f"{IMAGES} of BrEaST with {name}:",
            moved.agg(["mean", "max"]).round(3).to_dict(),
            changed.to_dict(),
        )
    pairs = [
        np.hstack([one.convert("L"), other.convert("L").resize(one.size)])
        for one, other in zip(clean[::2], clean[1::2], strict=True)
    ]
    reasons = classify(pairs)["ood_reason"].map(str)
    print(f"{len(pairs)} pairs side by side: {reasons.str.contains('two panes').sum()} flagged as two panes")


def measure_uclm_marks(data: Path, tables: Path) -> None:
    """Real marks, as BUS-UCLM's authors labelled them."""
    labels = pd.read_csv(data / "us/BUS-UCLM/labels.csv")
    scores = pd.read_csv(tables / "scores.csv").query("region == 'whole'")
    names = [table["image"].map(lambda path: Path(path).name) for table in (labels, scores)]
    columns = ["malignancy", "dice", "lesion", "ood_reason"]
    table = labels.set_index(names[0]).join(scores.set_index(names[1])[columns])
    plain = table.query("not doppler and not combined")
    normals = plain.query("label == 'normal' and not marks")
    for has_marks, lesions in plain.query("label != 'normal'").groupby("marks"):
        both = pd.concat([lesions, normals])
        print(
            f"{len(lesions)} lesions {'with' if has_marks else 'without'} marks:",
            f"malignancy AUC {roc_auc_score(lesions['label'] == 'malignant', lesions['malignancy']):.2f},",
            f"Dice {lesions['dice'].mean():.2f},",
            f"AUC against {len(normals)} unmarked normals",
            f"{roc_auc_score(both['label'] != 'normal', both['lesion']):.2f}",
        )
    for column, reason in (("doppler", "colour overlay"), ("combined", "two panes")):
        flagged = (
            table["ood_reason"].map(str).str.contains(reason).groupby(table[column]).agg(["sum", "size"])
        )
        print(f"Flagged as {reason}, by the label {column}:", flagged.to_dict("index"))


if __name__ == "__main__":
    data, tables = map(Path, sys.argv[1:])
    measure_synthetic_marks(data)
    measure_uclm_marks(data, tables)

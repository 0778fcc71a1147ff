"""Aggregating predictions over the frames of a cine loop and the images of a patient."""

import math
from collections import defaultdict
from typing import Any

import pandas as pd

from monai_apps.breast.model.classifier import NO_BREAST, UNDIAGNOSED_ANSWERS

Row = dict[Any, Any]

_TOP_FRAME_FRACTION = 0.25
_COPIED_COLUMNS = ["image", "answer", "malignancy", "lesion", "subtype"]


def aggregate_predictions(predictions: pd.DataFrame, files: list[str]) -> pd.DataFrame:
    """Return the rows of `summary.csv`: one per site and patient, or else per file.

    Each repeats the prediction of the `image` that decides it. A patient's most suspicious lesion does, so
    that a cancer is not averaged away by her cysts. A flag on any of her files stays.

    Args:
        predictions: The rows of `predictions.csv`.
        files: Each row's file, which the frames of a loop share.
    """
    texts = predictions.reindex(columns=["site", "patient", "mask", "ood_reason"]).astype(object).fillna("")
    # Several boxes in one image repeat its name. The nth repetition belongs to the file's nth lesion.
    lesion_indices = texts.groupby([predictions["image"], "site", "patient", "mask"]).cumcount()
    groups: dict[tuple[str, str, str], dict[tuple[str, str, int], list[Row]]] = defaultdict(dict)
    rows = predictions.assign(**texts).to_dict("records")
    for row, file, lesion_index in zip(rows, files, lesion_indices, strict=True):
        lesions = groups[row["site"], row["patient"], "" if row["patient"] else file]
        lesions.setdefault((file, row["mask"], lesion_index), []).append(row)
    summary = pd.DataFrame(
        {
            "patient": patient,
            "file": file,
            **_aggregate_lesions([lesions[key] for key in sorted(lesions)]),
            "site": site,
        }
        for (site, patient, file), lesions in groups.items()
    )
    return summary if "site" in predictions else summary.drop(columns="site")


def _aggregate_lesions(lesions: list[list[Row]]) -> Row:
    """Return one summary row from the frames of each lesion."""
    images, typical = (
        [row for frames in lesions for row in frames],
        list(map(_select_representative_frame, lesions)),
    )
    best = sorted(
        _select_informative_rows(typical), key=lambda row: (_get_malignancy(row), row["ood_score"])
    )[-1]
    reasons = dict.fromkeys(reason for row in typical for reason in row["ood_reason"].split("; ") if reason)
    return {
        "images": len(images),
        "flagged": sum(row["is_ood"] for row in images),
        **{name: best[name] for name in _COPIED_COLUMNS},
        "is_ood": bool(reasons),
        "ood_reason": "; ".join(reasons),
    }


def _select_informative_rows(images: list[Row]) -> list[Row]:
    """Return the rows with a breast lesion, or else those with a breast, or else all."""
    lesions = [row for row in images if row["answer"] not in UNDIAGNOSED_ANSWERS]
    return lesions or [row for row in images if row["answer"] != NO_BREAST] or images


def _select_representative_frame(frames: list[Row]) -> Row:
    """Return the frame of median malignancy among those with the highest lesion probability."""
    frames = _select_informative_rows(frames)
    if not any(math.isnan(row["lesion"]) for row in frames):
        frames = sorted(frames, key=lambda row: -row["lesion"])[
            : math.ceil(_TOP_FRAME_FRACTION * len(frames))
        ]
    return sorted(frames, key=_get_malignancy)[len(frames) // 2]


def _get_malignancy(row: Row) -> float:
    return 0 if math.isnan(row["malignancy"]) else row["malignancy"]  # a model may give none

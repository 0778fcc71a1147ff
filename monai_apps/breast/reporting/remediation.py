"""Remediation messages for batches in which most images are flagged."""

import pandas as pd

from monai_apps.breast.model.classifier import NOT_BREAST, UNFAMILIAR, UPSIDE_DOWN
from monai_apps.breast.preprocessing.images import COLOR_OVERLAY, TWO_PANES

_MIN_IMAGE_COUNT = 10
_REMEDIES = {
    UNFAMILIAR: "If they are ordinary lesions, the scanner is new to the model: run `monai-apps recalibrate` "
    "on 19 or more of them, and use the model that it writes.",
    NOT_BREAST: "If they are of breasts, fine-tune the model on labelled ones with --initial_model. "
    "Recalibrating does not move this check.",
    UPSIDE_DOWN: "Flip them so that the skin is at the top.",
    COLOR_OVERLAY: "Give the plain B-mode images.",
    TWO_PANES: "Save each pane on its own.",
}


def get_remediation_message(predictions: pd.DataFrame) -> str:
    """Return the most frequent flag and its remedy, or an empty string if at most half are flagged."""
    if len(predictions) < _MIN_IMAGE_COUNT or predictions["is_ood"].mean() <= 0.5:
        return ""
    reason = predictions["ood_reason"].dropna().str.split("; ").explode().mode()[0]
    count = f"{predictions['is_ood'].sum()} of {len(predictions)}"
    return f"Most images are flagged ({count}), mainly as {reason}. {_REMEDIES[reason]}"

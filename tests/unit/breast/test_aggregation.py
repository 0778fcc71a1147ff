import numpy as np
import pandas as pd

from monai_apps import classify
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.reporting.aggregation import aggregate_predictions
from monai_apps.breast.reporting.remediation import get_remediation_message


def predictions(*rows):
    table = pd.DataFrame(rows, columns=["image", "patient", "lesion", "malignancy", "ood_reason"])
    answer = np.where(table["lesion"] < 0.1, "no lesion seen", "looks benign")
    answer = np.where(table["ood_reason"] == "not breast", "not a breast image", answer)
    return table.assign(
        answer=answer, mask=np.nan, subtype="", ood_score=0, is_ood=table["ood_reason"].notna()
    )


def combined(*rows):
    table = predictions(*rows)
    return aggregate_predictions(table, [name.partition("#")[0] for name in table["image"]])


def test_aggregation_selects_most_suspicious_lesion_of_patient():
    table = combined(
        ("cyst", "P", 1, 0.1, None),
        ("cancer", "P", 1, 0.8, None),
        ("normal", "P", 0, 0.9, None),
        ("liver", "P", 1, 0.95, "not breast"),
        ("clear", "Q", 0, 0.9, None),
        ("nobody's", None, 1, 0.3, None),
    )
    assert table["image"].tolist() == ["cancer", "clear", "nobody's"]
    assert table[["images", "flagged"]].to_numpy().tolist() == [[4, 1], [1, 0], [1, 0]]
    assert table["ood_reason"].tolist() == ["not breast", "", ""]
    assert table["answer"][1] == "no lesion seen" and table["file"].tolist() == ["", "", "nobody's"]


def test_aggregation_selects_median_of_clearest_frames():
    frames = [(0.3, 0.1)] * 9 + [(0.9, 0.7), (0.99, 0.99), (0.95, 0.6)]
    table = combined(*((f"loop#{number}", None, *frame, None) for number, frame in enumerate(frames)))
    assert table[["file", "images", "malignancy"]].to_numpy().tolist() == [["loop", 12, 0.7]]


def test_classify_keeps_patient_ids_as_text(breast_model, tmp_path):
    for seed, kind in enumerate(["oval", "spiculated", "oval"]):
        create_lesion_phantom(kind, 1000 + seed)[0].save(tmp_path / f"{seed}.png")
    (tmp_path / "m.csv").write_text("image,patient\n0.png,007A\n1.png,007a \n2.png,=B1\n")
    table = classify(tmp_path / "m.csv", tmp_path / "out", breast_model, report=True)
    assert table["patient"].tolist() == ["007A", "007A", "=B1"]
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    assert (
        summary["answer"].tolist() == ["looks malignant", "looks benign"] and summary["patient"][1][0] != "="
    )
    assert "patient 007A" not in (tmp_path / "out/report.html").read_text()


def test_remediation_message_requires_flagged_majority():
    def advised(*reasons):
        return get_remediation_message(predictions(*(("a", None, 1, 0.5, reason) for reason in reasons)))

    assert "monai-apps recalibrate` on" in advised(*["unfamiliar"] * 5, "not breast", *[None] * 4)
    assert "--initial_model" in advised(*["two panes; not breast", "not breast"] * 5)
    assert advised(*["unfamiliar", None] * 5) == advised("unfamiliar") == ""

"""`summary.csv` must keep different patients and lesions apart."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from monai_apps import classify
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.reporting.aggregation import aggregate_predictions
from tests.helpers.dicom_files import create_image_dataset

MODEL_PATH = Path(__file__).parents[2] / "formats/breast_3.pt"


@pytest.mark.parametrize(
    ("manifests", "expected_sites"),
    [
        ({"m.csv": "image,patient,site\na.png,1,north\nb.png,1,south"}, ["north", "south"]),
        ({"m.csv": "image,patient\na.png,1", "n.csv": "image,patient\nb.png,1"}, ["m.csv", "n.csv"]),
        (
            {"m.csv": "image,patient,site\na.png,1,north", "n.csv": "image,patient,site\nb.png,1,north"},
            ["north"],
        ),
    ],
)
def test_summary_has_one_row_per_patient_of_each_site(tmp_path, monkeypatch, manifests, expected_sites):
    monkeypatch.chdir(tmp_path)
    for name, subtype in (("a.png", "oval"), ("b.png", "spiculated")):
        create_lesion_phantom(subtype, 0)[0].save(name)
    for name, text in manifests.items():
        Path(name).write_text(text)
    classify(list(manifests), "output", MODEL_PATH)
    assert pd.read_csv("output/summary.csv")["site"].tolist() == expected_sites


def test_summary_reports_most_suspicious_of_several_boxes_in_one_image():
    predictions = pd.DataFrame(
        {"answer": ["looks benign", "looks malignant"], "malignancy": [0.1, 0.9], "lesion": [0.99, 0.95]}
    ).assign(image="a.png", subtype="any", ood_score=0.0, is_ood=False)
    assert aggregate_predictions(predictions, ["a.png", "a.png"])["answer"].tolist() == ["looks malignant"]


def test_classify_omits_sizes_and_warns_for_placeholder_spacing(tmp_path):
    dataset = create_image_dataset(
        np.asarray(create_lesion_phantom("oval", 0)[0]), Modality="US", PixelSpacing=[1, 1]
    )
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    [row] = classify(tmp_path / "a.dcm", tmp_path, MODEL_PATH).itertuples()
    assert row.long_axis_px > 0 and np.isnan(row.long_axis_mm)
    assert "PixelSpacing" in pd.read_csv(tmp_path / "inputs.csv")["message"][0]

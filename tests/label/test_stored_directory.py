"""A Label directory written by release 0.3.0 opens with every label, review and upload name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from monai_apps.breast.model.classifier import LesionClassifier
from tests.helpers.runs import BREAST
from tests.helpers.servers import run_label_server

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats/label_directory_0.3.0"
EXPECTED_SUMMARIES = {
    "ct_boxes": "nodules marked",
    "ct_review": "nodules marked",
    "1_ US": "benign",
    "us__lesion": "cyst (benign)",
    "us__loop": "malignant",
    "us__normal": "no lesion",
    "us__twin.png": "ragged (malignant)",
}


@pytest.fixture(scope="module")
def client(tmp_path_factory, lung_model, breast_model):
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path_factory.mktemp("stored") / "studies")
    (promoted_directory := directory / "models" / BREAST).mkdir(parents=True)
    classifier = LesionClassifier.load(breast_model)
    subtypes = replace(classifier.subtypes, names=["promoted", *classifier.subtypes.names[1:]])
    replace(classifier, subtypes=subtypes).save(promoted_directory / "model.pt")
    with run_label_server(directory.parent, directory, lung_model, breast_model) as client:
        yield client


def get_label(client, study_id):
    return client.get("/review/api/study", params={"image": study_id}).json()["label"]


def test_worklist_lists_stored_labels_under_their_ids(client):
    worklist = client.get("/review/api/worklist").json()
    assert {row["id"]: row["note"] for row in worklist["studies"]} == EXPECTED_SUMMARIES | {"us__twin": ""}
    assert not worklist["problems"] and "cyst (benign)" in worklist["subtypes"]


def test_download_label_returns_stored_bytes(client):
    for study_id in EXPECTED_SUMMARIES:
        extension = ".json" if study_id == "ct_boxes" else ".nrrd"
        response = client.get("/datastore/label", params={"label": study_id, "tag": "final"})
        assert response.content == (FIXTURE_DIRECTORY / "labels/final" / (study_id + extension)).read_bytes()


def test_study_restores_ct_review_and_boxes(client):
    stored = json.loads((FIXTURE_DIRECTORY / "labels/final/ct_review.review").read_text())
    label = get_label(client, "ct_review")
    assert [{key: mark[key] for key in stored["marks"][0]} for mark in label["marks"]] == stored["marks"]
    assert label["warnings"] == stored["warnings"]
    assert len(get_label(client, "ct_boxes")["marks"]) == 2


def test_study_restores_ultrasound_outline_on_its_frame(client):
    for study_id, frame_index in (("us__lesion", 0), ("us__loop", 1)):
        [mark] = get_label(client, study_id)["marks"]
        np.testing.assert_allclose(mark["centre"], [frame_index, 60, 60])
    assert get_label(client, "us__loop")["frame_segments"] == {"1": "malignant"}
    assert get_label(client, "us__normal")["frame_segments"] == {"0": ""}


def test_upload_name_resolves_to_stored_label(client):
    assert client.get("/datastore/label/info", params={"label": "1: US", "tag": "final"}).json()["summary"]


def test_model_option_overrides_model_promoted_earlier(client):
    segments = client.get("/info/").json()["models"][BREAST]["labels"]
    assert "oval (benign)" in segments and "promoted (benign)" not in segments

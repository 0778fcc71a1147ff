"""Requests and inputs that several Label test modules use."""

import io
import json

import highdicom as hd
import numpy as np
import pandas as pd

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from tests.helpers.servers import decode_volume, save_label

EMPTY_MASK = bytes(128 * 128)


def create_image(seed, shape="oval"):
    return create_lesion_phantom(shape, seed)[0]


def save_lesion(client, study_id, seed=0, segment="benign", shape="oval", **params):
    mask = np.asarray(create_lesion_phantom(shape, seed)[1], np.uint8).clip(0, 1)
    return save_label(client, study_id, "label.bin", mask.tobytes(), [segment], **params)


def save_nodule_boxes(client, dataset_directory):
    for study_id, nodules in pd.read_csv(dataset_directory / "annotations.csv").groupby("seriesuid"):
        boxes = [
            {"type": "ROI", "center": row[1:4].tolist(), "size": [row[4]] * 3} for row in nodules.to_numpy()
        ]
        save_label(client, study_id, "boxes.json", json.dumps({"markups": boxes})).raise_for_status()


def remove_labels(client, kind):
    for study_id, row in get_rows(client).items():
        if (row["kind"], row["state"]) == (kind, "labelled") and not study_id.startswith("old_"):
            client.delete("/datastore/label", params={"id": study_id, "tag": "final"}).raise_for_status()


def get_worklist(client):
    response = client.get("/review/api/worklist")
    assert response.status_code == 200, response.text
    return response.json()


def get_rows(client, prefix=""):
    return {row["id"]: row for row in get_worklist(client)["studies"] if row["id"].startswith(prefix)}


def download_image(client, study_id, directory):
    return decode_volume(client.get("/datastore/image", params={"image": study_id}).content, directory)


def download_label(client, study_id, directory):
    response = client.get("/datastore/label", params={"label": study_id, "tag": "final"})
    return decode_volume(response.content, directory) if response.is_success else None


def find_segs(pacs, **query):
    """Return the matching SEGs, oldest first."""
    ids = pacs.post("/tools/find", json={"Level": "Instance", "Query": {"Modality": "SEG", **query}}).json()
    segs = [hd.seg.segread(io.BytesIO(pacs.get(f"/instances/{key}/file").content)) for key in ids]
    return sorted(segs, key=lambda seg: (seg.ContentDate, seg.ContentTime))

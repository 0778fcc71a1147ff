import json
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

from monai_apps import classify, detect
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.geometry.rasterization import rasterize_sphere
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_itk
from tests.helpers.runs import BREAST, LUNG
from tests.helpers.screens import draw_color_overlay, embed_in_screen
from tests.helpers.servers import decode_volume, request_inference, save_label
from tests.label.helpers import remove_labels, save_nodule_boxes

SERIES = "1.2.3.4.5"


@pytest.fixture
def client(directory_server):
    return directory_server


def test_info_lists_models_with_viewer_types(client):
    info = client.get("/info/").json()
    kinds = {name: model["type"] for name, model in info["models"].items()}
    assert kinds == dict.fromkeys(["automatic", BREAST, LUNG], "segmentation") | {
        f"{LUNG}_boxes": "detection"
    }
    assert info["datastore"]["total"] >= 81 and "spiculated (malignant)" in info["labels"]


def test_infer_matches_detect_on_downloaded_grid(client, studies, lung_model, tmp_path):
    params, content = request_inference(
        client, LUNG, SERIES, false_positives="1", result_extension=".nii.gz", result_dtype="uint8"
    )
    expected = detect(studies / "series", tmp_path, lung_model).drop(columns="seriesuid")
    pd.testing.assert_frame_equal(pd.DataFrame(params["nodules"]), expected, atol=1e-4)
    mask = decode_volume(content, tmp_path, "a.nii.gz")
    image = decode_volume(client.get("/datastore/image", params={"image": SERIES}).content, tmp_path)
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-3)
    assert mask.array.shape == image.array.shape and np.median(image.array[mask.array > 0]) > -400
    assert mask.array[tuple(mask.to_index(expected[POSITION_COLUMNS][:2]).round().astype(int).T)].all()


def test_infer_returns_uncompressed_nrrd_in_slice_order(client):
    params = {
        "result_extension": ".nrrd",
        "result_dtype": "uint8",
        "result_compress": False,
    }
    response = client.post(
        f"/infer/{LUNG}", params={"image": SERIES, "output": "image"}, data={"params": json.dumps(params)}
    )
    header, voxels = response.content.split(b"\n\n", 1)
    volume, truth = create_chest_phantom(99)
    mask = np.frombuffer(voxels, np.uint8).reshape(volume.array.shape)
    assert (
        b"encoding: raw" in header and mask[tuple(volume.to_index(truth[:, :3]).round().astype(int).T)].all()
    )


def test_infer_boxes_include_scores(client):
    params, content = request_inference(client, f"{LUNG}_boxes", SERIES)
    box, nodule = json.loads(content)["markups"][0], params["nodules"][0]
    assert box["center"] == pytest.approx([nodule[name] for name in POSITION_COLUMNS], abs=0.01)
    assert f"{nodule['probability']:.2f}" in box["controlPoints"][0]["label"]


@pytest.mark.parametrize(
    ("name", "expected"), [("001", {"spiculated (malignant)"}), ("006", {"UNFAMILIAR: needs review"})]
)
def test_infer_encodes_breast_prediction_as_segments(client, studies, breast_model, tmp_path, name, expected):
    params, content = request_inference(client, BREAST, f"us__{name}")
    values = np.unique(decode_volume(content, tmp_path).array)
    segments = {name for name, value in params["label_names"].items() if value in values}
    rings = {segment for segment in segments if segment.startswith("malignancy")}
    assert segments - rings == expected and len(rings) == (name == "001")  # 006 is classified as not breast
    row = classify(studies / f"us/{name}.png", tmp_path, breast_model).iloc[0]
    assert params["predictions"][0]["ood_score"] == pytest.approx(row["ood_score"], abs=1e-3)


def test_next_sample_orders_by_ood_score_without_repetition(client):
    samples = [client.post("/activelearning/least_familiar", json={}).json() for _ in range(2)]
    assert [int(sample["id"][4:]) % 7 for sample in samples] == [6, 6] and samples[0]["score"] > samples[1][
        "score"
    ]
    assert client.post("/activelearning/most_doubtful", json={}).json()["scored"] > 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "elsewhere.example"}, 403),
    ],
)
def test_request_filter_allows_only_listed_origins(client, headers, status):
    assert client.get("/datastore/", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("model", "image", "cause"),
    [
        ("absent", SERIES, "Unknown model"),
        (LUNG, "absent", "There is no CT series"),
        (BREAST, SERIES, "This is a CT scan"),
    ],
)
def test_infer_rejects_unknown_model_id_or_modality(client, model, image, cause):
    response = client.post(f"/infer/{model}", params={"image": image})
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_infer_reads_uploads_but_no_path_outside_studies(client, lung_dataset_dir):
    scan = lung_dataset_dir / "images/phantom_00.nii.gz"
    assert client.post(f"/infer/{LUNG}", params={"image": str(scan)}).status_code == 422
    assert client.post(
        f"/infer/{LUNG}", params={"output": "json"}, files={"file": (scan.name, scan.read_bytes())}
    ).json()["nodules"]


def test_infer_rejects_path_in_shared_temporary_directory(client):
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        create_lesion_phantom("oval", 0)[0].save(file.name)
        assert client.post(f"/infer/{BREAST}", params={"image": file.name}).status_code == 422
        assert client.post(f"/infer/wsi_v2/{BREAST}", params={"image": file.name}).status_code == 404


@pytest.mark.parametrize("name", ["a.mhd", "a.mha", "a.nhdr", "a.nrrd"])
def test_upload_rejects_detached_header(client, tmp_path, name):
    header = tmp_path / ("a.mhd" if ".mh" in name else "a.nhdr")
    write_itk(header, create_chest_phantom(99)[0], compress=False)
    content = header.read_text().replace("a.raw", str(tmp_path / "a.raw")).encode() + b"\n"
    for response in (
        client.post(f"/infer/{LUNG}", files={"file": (name, content)}),
        client.put("/datastore/image", files={"file": (name, content)}),
        save_label(client, SERIES, name, content),
    ):
        assert response.status_code == 422 and "its own voxels" in response.text


def test_infer_rasterizes_masks_on_screen_capture_with_warning(client, studies, tmp_path):
    image, mask = create_lesion_phantom("oval", 1000)
    masks = [
        embed_in_screen(mask.convert("L").rotate(0, translate=(0, y)), has_annotations=False) for y in (0, 45)
    ]
    screen = draw_color_overlay(embed_in_screen(image), (150, 90, 160, 100))
    with tempfile.TemporaryDirectory(dir=studies, prefix="new") as directory:
        for name, content in zip(("a", "a_mask", "a_mask_1"), (screen, *masks), strict=True):
            content.save(f"{directory}/{name}.png")
        params, content = request_inference(client, BREAST, f"{Path(directory).name}__a")
    subtypes = [value for name, value in params["label_names"].items() if name.endswith(")")]
    np.testing.assert_array_equal(
        np.isin(decode_volume(content, tmp_path).array[0], subtypes), np.any(masks, axis=0)
    )
    assert [row["mask"] for row in params["predictions"]] == ["a_mask.png", "a_mask_1.png"]
    assert len(params["warnings"]) == 1 and "colour overlay" in params["warnings"][0]


def test_search_lists_zip_next_to_damaged_files(client, studies):
    with tempfile.TemporaryDirectory(dir=studies, prefix="new") as directory:
        for name in ("bad.png", "bad.dcm", "bad.zip", "bad.nii"):
            Path(directory, name).write_bytes(b"partly copied")
        with zipfile.ZipFile(f"{directory}/more.zip", "w") as archive:
            archive.write(studies / "us/000.png", "a.png")
        assert request_inference(client, BREAST, f"{Path(directory).name}__more.zip__a")[0]["predictions"]
        assert "bad" not in client.post("/activelearning/random", json={}).json()["id"].rpartition("__")[2]


def test_save_label_rejects_wrong_size_and_two_subtypes(client):
    assert "cannot be read" in save_label(client, SERIES, "label.bin", b"short").text
    two = np.arange(128 * 128, dtype=np.uint8) % 3
    assert "exactly one segment" in save_label(client, "us__000", "label.bin", two.tobytes(), ["a", "b"]).text


def test_train_lung_promotes_model_trained_on_masks_and_boxes(client, studies, lung_dataset_dir, tmp_path):
    trained_path = studies / "models" / LUNG / "model.pt"
    remove_labels(client, "CT")
    failure = client.post(f"/train/{LUNG}", params={"run_sync": True}, json={})
    assert "Label at least 4" in failure.text and not trained_path.exists()
    save_nodule_boxes(client, lung_dataset_dir)
    scan, nodules = create_chest_phantom(99)
    mask = scan.with_array(np.zeros(scan.array.shape, np.uint8))
    for nodule in nodules:
        rasterize_sphere(mask, nodule, 1)
    write_itk(tmp_path / "label.nrrd", mask)
    for _ in range(2):
        assert (
            save_label(client, SERIES, "label.nrrd", (tmp_path / "label.nrrd").read_bytes()).status_code
            == 200
        )
    assert len(list(studies.glob(f"labels/final/**/{SERIES}.nrrd"))) == 2
    settings = {"max_epochs": 1, "steps_per_epoch": 3}
    stats = client.post(f"/train/{LUNG}", params={"run_sync": True}, json=settings).json()
    # Three steps barely change the weights, which detect all these nodules.
    assert stats["before"] == stats["after"] == {"cpm": 1}
    assert stats["replaced"] and trained_path.exists()
    trained_path.unlink()  # other tests expect the initial model
    assignment = json.loads(trained_path.with_name("held_out.json").read_text())["held_out"]
    # The served model was fitted to every fold but the first.
    seen = [
        sha256(case.uid.encode()).hexdigest() for case in load_dataset(lung_dataset_dir).cases if case.fold
    ]
    assert any(assignment.values()) and {assignment.get(patient, False) for patient in seen} == {False}


def test_root_serves_review_page_and_no_ohif(client):
    for path in ("/ohif/", "/ohif/index.html", "/static/ohif/index.html", "/proxy/dicom/studies"):
        assert client.get(path).status_code == 404
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert "<title>Review" in client.get("/", headers=link, follow_redirects=True).text
    assert client.get("/review/api/worklist", headers=link).status_code == 403


def test_slice_is_served_while_another_request_blocks(client, studies):
    """The other request waits for a lock that this test holds."""
    with ThreadPoolExecutor() as pool:
        with FileLock(studies / ".labels.lock"):
            blocked = pool.submit(client.put, "/datastore/image/info", params={"image": SERIES})
            for index in range(48):
                response = client.get(
                    "/review/api/slice", params={"image": SERIES, "index": index}, timeout=30
                )
                assert response.content.startswith(b"\x89PNG") and not blocked.done()
        assert blocked.result().status_code == 200

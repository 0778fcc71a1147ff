import json
import shutil
import subprocess

import numpy as np
import pytest
from pydicom import uid

from monai_apps import detect
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from tests.helpers.dicom_files import save_series
from tests.helpers.pacs import (
    create_chest_series,
    create_scout_series,
    create_ultrasound_series,
    upload_datasets,
)
from tests.helpers.runs import BREAST, LUNG
from tests.helpers.servers import create_slicer_client, decode_volume, request_inference, save_label
from tests.label.helpers import EMPTY_MASK, download_label, find_segs, get_rows, save_lesion

CT, US = "1.2.3.4.5", "1.2.3.4.6"


def create_pixels(seed):
    return np.asarray(create_lesion_phantom("oval", seed)[0])


@pytest.fixture(scope="module")
def client(pacs, pacs_server):
    [image] = create_ultrasound_series(US, create_pixels(500))
    image.compress(uid.RLELossless)
    upload_datasets(
        pacs,
        [
            *create_chest_series(CT, 99),
            image,
            *create_scout_series("1.2.5"),
            *create_scout_series("1.2.6", SeriesDescription="Topogram 0.6"),
        ],
    )
    pacs_server.get("/datastore/image", params={"image": CT}).raise_for_status()
    return pacs_server


@pytest.mark.parametrize(
    ("series", "model", "strategy"), [(CT, LUNG, "most_doubtful"), (US, BREAST, "least_familiar")]
)
def test_pacs_sample_is_inferred_and_stored_as_seg(client, pacs, series, model, strategy):
    sample = client.post(f"/activelearning/{strategy}", json={}).json()
    assert (sample["id"], sample["PatientID"]) == (series, f"patient {series}")
    params, mask = request_inference(client, model, series)
    response = save_label(client, series, "label.nrrd", mask, params["label_names"])
    assert response.status_code == 200, response.text
    seg = find_segs(pacs, PatientID=f"patient {series}")[-1]
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == series and seg.pixel_array.any()
    assert seg.SegmentSequence[0].SegmentLabel in params["label_names"]
    assert client.post(f"/activelearning/{strategy}", json={}).json() == {}


def test_worklist_omits_scout_or_marks_it_unreadable(client):
    client.post("/activelearning/random", json={}).raise_for_status()
    rows = {row["id"]: row for row in client.get("/review/api/worklist").json()["studies"]}
    assert (
        "1.2.6" not in rows
        and rows["1.2.5"]["state"] == "unreadable"
        and "localizer" in rows["1.2.5"]["note"]
    )


def test_save_label_accepts_boxes_for_pacs_series(client):
    boxes = request_inference(client, f"{LUNG}_boxes", CT)[1]
    assert save_label(client, CT, "boxes.json", boxes).status_code == 200
    assert client.get("/datastore/label", params={"label": CT, "tag": "final"}).json() == json.loads(boxes)


def test_save_label_stores_loop_locally(client, pacs, pacs_directory):
    upload_datasets(pacs, create_ultrasound_series("1.2.7", [create_pixels(500)] * 2))
    params, mask = request_inference(client, BREAST, "1.2.7")
    assert len(params["predictions"]) == 2
    assert save_label(client, "1.2.7", "label.nrrd", mask, params["label_names"]).status_code == 200
    assert (pacs_directory / "monai-label/labels/final/1.2.7.nrrd").is_file()


def test_ultrasound_ids_are_stable_as_series_grows(client, pacs, tmp_path):
    def get_pixels(key):
        return decode_volume(client.get("/datastore/image", params={"image": key}).content, tmp_path).array[0]

    late, *images = create_ultrasound_series("1.2.8", *map(create_pixels, (501, 502, 503)))
    upload_datasets(pacs, images[::-1])
    np.testing.assert_array_equal(
        [get_pixels("1.2.8"), get_pixels("1.2.8_2")], [create_pixels(502), create_pixels(503)]
    )
    upload_datasets(pacs, [late])
    np.testing.assert_array_equal(
        [get_pixels("1.2.8_3"), get_pixels("1.2.8")], [create_pixels(501), create_pixels(502)]
    )


def test_upload_is_labeled_next_to_pacs(client, pacs_directory, lung_dataset_dir, tmp_path):
    plugin = create_slicer_client(client, tmp_path)
    plugin.upload_image(str(lung_dataset_dir / "images/phantom_03.nii.gz"), "from: disk")
    plugin.save_label("from: disk", plugin.infer(LUNG, "from: disk", {})[0])
    assert (pacs_directory / "monai-label/labels/final/from_ disk.nrrd").is_file()


def test_pacs_accepts_dicom_results_of_detect(client, pacs, lung_model, tmp_path):
    detect(
        save_series(create_chest_series(CT, 99), tmp_path / "ct"), tmp_path / "out", lung_model, dicom=True
    )
    before = pacs.get("/studies").json()
    responses = [
        pacs.post("/instances", content=path.read_bytes()) for path in tmp_path.glob("out/dicom/*.dcm")
    ]
    assert [response.json()["Status"] for response in responses] == ["Success"] * 2
    assert sorted(pacs.get("/studies").json()) == sorted(before)


def test_slice_is_rejected_after_series_grows(client, pacs):
    slices = create_chest_series("1.2.9", 97)
    upload_datasets(pacs, slices[8:])
    opened = client.get("/review/api/study", params={"image": "1.2.9"}).json()
    query = {"image": "1.2.9", "index": 0, "grid": opened["grid"]}
    assert (
        opened["numbers"] == list(range(9, 49)) and client.get("/review/api/slice", params=query).is_success
    )
    upload_datasets(pacs, slices[:8])
    client.get("/review/api/worklist")
    assert "Open it again" in client.get("/review/api/slice", params=query).text


def delete_patient(pacs, patient_id):
    [key] = pacs.post("/tools/find", json={"Level": "Patient", "Query": {"PatientID": patient_id}}).json()
    pacs.delete(f"/patients/{key}").raise_for_status()


def create_series(modality, series_uid):
    return (
        create_chest_series(series_uid, 96)
        if modality == "CT"
        else create_ultrasound_series(series_uid, create_pixels(504))
    )


@pytest.mark.parametrize(("modality", "series_uid"), [("CT", "1.2.10"), ("US", "1.2.11")])
def test_seg_has_patient_as_corrected_in_pacs(client, pacs, modality, series_uid):
    upload_datasets(pacs, instances := create_series(modality, series_uid))
    params, mask = request_inference(client, "automatic", series_uid)
    delete_patient(pacs, f"patient {series_uid}")
    for instance in instances:
        instance.PatientID, instance.PatientBirthDate = f"corrected {series_uid}", "19600101"
    upload_datasets(pacs, instances)
    save_label(client, series_uid, "label.nrrd", mask, params["label_names"]).raise_for_status()
    assert not find_segs(pacs, PatientID=f"patient {series_uid}")
    assert find_segs(pacs, PatientID=f"corrected {series_uid}")[0].PatientBirthDate == "19600101"
    assert get_rows(client)[series_uid]["state"] == "labelled"


def test_save_label_does_not_recreate_deleted_patient(client, pacs):
    upload_datasets(pacs, create_series("US", "1.2.12"))
    request_inference(client, BREAST, "1.2.12")
    delete_patient(pacs, "patient 1.2.12")
    assert save_lesion(client, "1.2.12").status_code == 422
    assert not find_segs(pacs, PatientID="patient 1.2.12")


@pytest.mark.parametrize(("modality", "series_uid"), [("CT", "1.2.13"), ("US", "1.2.14")])
def test_empty_label_supersedes_earlier_seg(client, pacs, modality, series_uid):
    upload_datasets(pacs, create_series(modality, series_uid))
    empty_mask = bytes(48 * 80 * 112) if modality == "CT" else EMPTY_MASK
    params, mask = request_inference(client, "automatic", series_uid)
    save_label(client, series_uid, "label.bin", empty_mask).raise_for_status()
    save_label(client, series_uid, "label.nrrd", mask, params["label_names"]).raise_for_status()
    save_label(client, series_uid, "label.bin", empty_mask).raise_for_status()
    segs = find_segs(pacs, PatientID=f"patient {series_uid}")
    assert [seg.pixel_array.any() for seg in segs] == [True, False]


@pytest.mark.parametrize(
    ("series_uid", "tags"),
    [
        ("1.2.15", {}),
        ("1.2.16", {"SOPClassUID": uid.UltrasoundMultiFrameImageStorage, "NumberOfFrames": 1}),
        ("1.2.17", {"FrameOfReferenceUID": "1.2.17.1", "PixelSpacing": [0.1, 0.1]}),
    ],
    ids=["still", "one_frame_loop", "frame_of_reference"],
)
def test_ultrasound_seg_passes_dciodvfy(client, pacs, tmp_path, series_uid, tags):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs Debian's dicom3tools")
    [image] = create_series("US", series_uid)
    image.update(tags)
    upload_datasets(pacs, [image])
    save_lesion(client, series_uid).raise_for_status()
    [seg] = find_segs(pacs, PatientID=f"patient {series_uid}")
    seg.save_as(tmp_path / "seg.dcm")
    report = subprocess.run(["dciodvfy", tmp_path / "seg.dcm"], capture_output=True, text=True).stderr
    assert "Segmentation" in report and "Error" not in report
    assert (
        seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence[0].ReferencedSOPClassUID
        == image.SOPClassUID
    )


def test_label_is_unused_after_pixels_are_replaced_under_same_uids(client, pacs, pacs_directory, tmp_path):
    upload_datasets(pacs, [image := create_series("US", "1.2.18")[0]])
    save_lesion(client, "1.2.18").raise_for_status()
    delete_patient(pacs, "patient 1.2.18")
    image.PixelData = create_pixels(505).tobytes()
    upload_datasets(pacs, [image])
    shutil.rmtree(pacs_directory / "monai-label/.series")
    assert download_label(client, "1.2.18", tmp_path) is None
    assert get_rows(client)["1.2.18"]["state"] == "new"

"""A label and a cached copy belong to one image, whatever happens to the files."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.runs import BREAST, LUNG
from tests.helpers.servers import request_inference, save_label
from tests.label.helpers import (
    create_image,
    download_image,
    download_label,
    get_rows,
    get_worklist,
    save_lesion,
)


@pytest.fixture
def client(directory_server):
    return directory_server


def get_states(client, directory):
    prefix = f"{directory.name}__"
    return {study_id.removeprefix(prefix): row["state"] for study_id, row in get_rows(client, prefix).items()}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_id_is_not_reassigned_to_file_with_same_stem(client, study_directory, tmp_path, is_deleted):
    create_image(1).save(study_directory / "x.png")
    save_lesion(client, study_id := f"{study_directory.name}__x").raise_for_status()
    if is_deleted:
        (study_directory / "x.png").unlink()
    create_image(2).save(study_directory / "x.jpg")
    if is_deleted:
        assert get_states(client, study_directory) == {"x.jpg": "new"}
    else:
        assert get_states(client, study_directory) == {"x": "labelled", "x.jpg": "new"}
        np.testing.assert_array_equal(download_image(client, study_id, tmp_path).array[0], create_image(1))


def test_label_is_unused_while_its_file_has_other_pixels(client, study_directory, tmp_path):
    create_image(1).save(path := study_directory / "x.png")
    save_lesion(client, study_id := f"{study_directory.name}__x").raise_for_status()
    create_image(2).save(path)
    assert download_label(client, study_id, tmp_path) is None
    assert get_states(client, study_directory) == {"x": "new"}
    assert client.get("/review/api/study", params={"image": study_id}).json()["label"] is None
    assert not client.get("/datastore/", params={"output": "all"}).json()["objects"][study_id]["labels"]
    assert any(study_id in problem for problem in get_worklist(client)["problems"])
    create_image(1).save(path, compress_level=0)  # the same pixels in other bytes
    assert get_states(client, study_directory) == {"x": "labelled"}


def test_ct_label_survives_header_correction_but_not_other_voxels(client, study_directory):
    uid = "1.8.1"
    save_series(create_ct_slices(create_chest_phantom(1)[0], uid), study_directory)
    save_label(client, uid, "label.nrrd", request_inference(client, LUNG, uid)[1]).raise_for_status()
    save_series(create_ct_slices(create_chest_phantom(1)[0], uid, PatientID="corrected"), study_directory)
    assert get_rows(client)[uid]["state"] == "labelled"
    save_series(create_ct_slices(create_chest_phantom(2)[0], uid), study_directory)
    assert get_rows(client)[uid]["state"] == "new"


def test_save_label_rejects_mask_of_overwritten_image(client, study_directory):
    create_image(1).save(path := study_directory / "x.png")
    params, mask = request_inference(client, BREAST, study_id := f"{study_directory.name}__x")
    create_image(2).save(path)
    assert save_label(client, study_id, "label.nrrd", mask, params["label_names"]).status_code == 422


def test_cached_copy_and_its_name_follow_swapped_directories(client, study_directory, tmp_path):
    def get_name():
        return client.get("/datastore/image/info", params={"image": study_id}).json()["name"]

    for seed, name in enumerate("ab"):
        (study_directory / name).mkdir()
        create_image(seed).save(study_directory / name / "x.png")
    save_lesion(client, study_id := f"{study_directory.name}__a__x").raise_for_status()
    download_image(client, study_id, tmp_path)
    original_name = get_name()
    for source, target in ("ac", "ba", "cb"):
        (study_directory / source).rename(study_directory / target)
    np.testing.assert_array_equal(download_image(client, study_id, tmp_path).array[0], create_image(1))
    assert get_name() != original_name
    assert get_states(client, study_directory)["a__x"] == "new"


def test_search_keeps_extracted_zip_for_running_request(client, study_directory, tmp_path):
    with zipfile.ZipFile(study_directory / "a.zip", "w") as archive:
        frames = [create_image(seed) for seed in range(3)]
        frames[0].save(tmp_path / "loop.tif", save_all=True, append_images=frames[1:])
        create_image(0).point(lambda value: 255 * (value > 100)).save(tmp_path / "mask.png")
        archive.write(tmp_path / "loop.tif", "loop.tif")
        for index in range(12):  # each mask file is opened again for each frame
            archive.write(tmp_path / "mask.png", f"loop_mask_{index}.png")
    get_worklist(client)
    with ThreadPoolExecutor() as executor:
        request = executor.submit(request_inference, client, BREAST, f"{study_directory.name}__a.zip__loop")
        while not request.done():
            frames[0].save(study_directory / "new.png")
            get_worklist(client)
    assert len(request.result()[0]["predictions"]) == 36


@pytest.mark.parametrize("stem", [os.fsdecode(b"caf\xe9"), "n" * 240], ids=["latin1", "long"])
def test_unusual_file_name_is_listed_analyzed_and_labeled(client, study_directory, stem):
    create_image(1).save(study_directory / f"{stem}.png")
    shutil.copy(study_directory / f"{stem}.png", study_directory / f"{stem}_mask.png")
    (study_directory / f"{stem}.zip").write_bytes(b"truncated")
    [study_id] = get_rows(client, study_directory.name)
    assert request_inference(client, BREAST, study_id)[0]["predictions"]
    save_lesion(client, study_id).raise_for_status()
    assert get_rows(client)[study_id]["state"] == "labelled"
    assert client.get("/datastore/image", params={"image": study_id}).is_success
    assert client.get("/logs/").is_success

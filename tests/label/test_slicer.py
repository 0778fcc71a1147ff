"""The requests of Slicer's plugin, in its order and through MONAI Label's own client."""

import numpy as np
import pytest
import SimpleITK as sitk

from monai_apps import classify
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_itk
from tests.helpers.runs import LUNG
from tests.helpers.servers import create_slicer_client, wait_until
from tests.label.helpers import save_nodule_boxes

NAME = "3: CHEST 1.25mm"


@pytest.fixture
def plugin(directory_server, tmp_path):
    return create_slicer_client(directory_server, tmp_path)


def write_volume(directory, seed):
    write_itk(path := directory / f"{seed}.nii.gz", create_chest_phantom(seed)[0])
    return str(path)


def run_inference(plugin, model, name, **kwargs):
    """Return the result's file and parameters, and the `label_info` that the plugin would submit it with."""
    file, params = plugin.infer(model, name, {"result_extension": ".nrrd", "result_dtype": "uint8"}, **kwargs)
    return (
        file,
        params,
        {"label_info": [{"name": key, "idx": idx} for key, idx in params["label_names"].items()]},
    )


def get_error_message(call, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        call(*args, **kwargs)
    return caught.value.msg


def test_first_model_accepts_both_modalities(plugin):
    info = plugin.info()
    first = next(name for name, model in info["models"].items() if info["labels"][0] in model["labels"])
    for name, key in (("phantom_01", "nodules"), ("us__001", "predictions")):
        params = run_inference(plugin, first, name)[1]
        assert params[key] and set(params["label_names"]) < set(info["labels"])


def test_infer_uses_session_until_it_is_removed(plugin, tmp_path):
    session = plugin.create_session(write_volume(tmp_path, 70))["session_id"]
    assert plugin.get_session(session)
    nodule = run_inference(plugin, LUNG, "phantom_01", session_id=session)[1]["nodules"][0]
    distances = np.linalg.norm(
        create_chest_phantom(70)[1][:, :3] - [nodule[f"coord{axis}"] for axis in "XYZ"], axis=1
    )
    assert distances.min() < 4
    plugin.remove_session(session)
    assert "session has ended" in get_error_message(
        run_inference, plugin, LUNG, "phantom_01", session_id=session
    )


def test_uploads_with_one_name_get_separate_labels(plugin, studies, tmp_path):
    keys = []
    for seed in (71, 72, 72):
        keys.append(plugin.upload_image(write_volume(tmp_path, seed), NAME)["image"])
        file, _, segments = run_inference(plugin, LUNG, NAME)
        assert plugin.save_label(NAME, file, params=segments)["label"] == keys[-1]
        origin = sitk.ReadImage(plugin.download_label(NAME, "final")).GetOrigin()
        assert origin == pytest.approx(create_chest_phantom(seed)[0].affine[:3, 3])
    assert keys == ["3_ CHEST 1_25mm", "3_ CHEST 1_25mm_2", "3_ CHEST 1_25mm_2"]


def test_upload_named_like_study_does_not_replace_it(plugin, directory_server, tmp_path):
    plugin.upload_image(write_volume(tmp_path, 73), "phantom_07")
    file, _, segments = run_inference(plugin, LUNG, "phantom_07")
    assert plugin.save_label("phantom_07", file, params=segments)["label"] == "phantom_07_2"
    other = create_slicer_client(directory_server, tmp_path, "another reader")
    origin = sitk.ReadImage(run_inference(other, LUNG, "phantom_07")[0]).GetOrigin()
    assert origin == pytest.approx(create_chest_phantom(7)[0].affine[:3, 3])


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd"])
def test_upload_of_one_slice_is_ultrasound(plugin, breast_model, tmp_path, extension):
    image, name = create_lesion_phantom("spiculated", 600)[0].crop((0, 0, 128, 120)), f"1: US{extension}"
    sitk.WriteImage(sitk.GetImageFromArray(np.asarray(image)[None]), path := str(tmp_path / f"a{extension}"))
    session = plugin.create_session(path)["session_id"]
    file, params, segments = run_inference(plugin, "automatic", name, session_id=session)
    expected = classify(image, model=breast_model).iloc[0]
    assert params["predictions"][0]["ood_score"] == pytest.approx(expected["ood_score"], abs=1e-3)
    key = plugin.upload_image(path, name)["image"]
    plugin.save_label(name, file, params=segments)
    assert plugin.datastore()["objects"][key]["labels"]["final"]["info"]["summary"].endswith("(malignant)")


def test_save_label_reports_conflict_once(plugin, directory_server, tmp_path):
    key = plugin.next_sample("random", {})["id"]
    file, _, segments = run_inference(plugin, "automatic", key)
    create_slicer_client(directory_server, tmp_path, "another reader").save_label(
        key, file, params=dict(segments)
    )
    assert "Another reader has saved" in get_error_message(plugin.save_label, key, file, params=segments)
    assert plugin.save_label(key, file, params=segments)["label"] == key


def test_train_stop_ends_running_training(plugin, directory_server, lung_dataset_dir, studies):
    def get_stats():
        return plugin.info()["train_stats"][LUNG]

    save_nodule_boxes(directory_server, lung_dataset_dir)
    plugin.train_start(LUNG, {"max_epochs": 1000})
    wait_until(lambda: get_stats().get("stage") == "Training" or plugin.train_status()["status"] == "ERROR")
    assert get_stats()["step"] >= 1 and next(iter(plugin.info()["train_stats"])) == LUNG
    assert plugin.train_stop()["status"] == "STOPPED" and not plugin.train_status(check_if_running=True)
    wait_until(lambda: get_stats().get("status") == "stopped")
    assert not (studies / "models" / LUNG / "model.pt").exists()
    log = directory_server.get("/logs/", params={"lines": 2000, "html": True, "refresh": 0}).text
    assert "gone.png" in log and plugin.train_status()["details"][0] in log

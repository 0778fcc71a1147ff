"""The review page with ultrasound, in Chromium."""

import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from monai_apps.breast.model.calibration import LesionPresenceCalibrator
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.serialization.model_file import load_model_file
from tests.helpers.runs import BREAST
from tests.helpers.screens import draw_color_overlay
from tests.helpers.servers import request_inference, save_label, wait_until
from tests.label.helpers import (
    EMPTY_MASK,
    create_image,
    download_label,
    get_rows,
    remove_labels,
    save_lesion,
)
from tests.label.review_page import expect

SQUARE = ((4, 4), (4, 34), (24, 34), (24, 4))
BENIGN = {"is_ood": False, "answer": "looks benign", "segment": "oval (benign)"}


@pytest.fixture
def client(directory_server):
    return directory_server


@pytest.fixture
def add_study(study_directory):
    """Returns a function that writes images as one study, and returns its id."""

    def write_frames(*frames):
        name = f"{len(list(study_directory.iterdir()))}"
        frames[0].save(study_directory / f"{name}.tif", save_all=True, append_images=frames[1:])
        return f"{study_directory.name}__{name}"

    return write_frames


@pytest.fixture
def study_id(add_study):
    return add_study(create_image(700, "spiculated"))


@contextmanager
def remove_promoted_model(studies):
    try:
        yield (path := studies / "models" / BREAST / "model.pt")
    finally:
        path.unlink(missing_ok=True)


def get_bounds(mask):
    pixels = np.argwhere(mask)
    return [pixels.min(axis=0), pixels.max(axis=0)]


def test_lesion_is_drawn_moved_and_saved_with_typed_subtype(open_page, client, study_id, tmp_path):
    page, [row] = (
        open_page(client).open_study(study_id),
        request_inference(client, BREAST, study_id)[0]["predictions"],
    )
    expect(page.findings).to_contain_text(re.compile(rf"Malignancy\s*{100 * row['malignancy']:.0f}%"))
    expect(page.findings).to_contain_text(re.compile(r"looks malignant from \d+%"))
    page.drag_mouse(*SQUARE).drag_mouse((14, 19), (50, 40), (64, 49)).press_keys("1")
    page.tab.get_by_label("Another subtype").press_sequentially("rare, 2")
    page.tab.click("#submit")
    expect(page.message).to_contain_text("Choose benign or malignant")
    page.tab.get_by_label("Benign or malignant").select_option("benign")
    page.tab.click("#submit")
    expect(page.message).to_have_text("Saved.")
    assert get_rows(client)[study_id]["note"] == "rare, 2 (benign)"
    mask = download_label(client, study_id, tmp_path).array[0]
    np.testing.assert_allclose(get_bounds(mask), [(54, 34), (74, 64)], atol=1)
    contours = page.get_contours()
    expect(page.reload_page().tab.get_by_label("rare, 2 (benign)")).to_be_checked()
    np.testing.assert_array_equal(page.get_contours(), contours)


def test_stroke_from_inside_outline_redraws_and_straight_drag_is_rejected(
    open_page, client, study_id, tmp_path
):
    page = open_page(client).open_study(study_id).drag_mouse(*SQUARE)
    page.drag_mouse((14, 19), (14, 60), (50, 60), (50, 19), (18, 19))
    expect(page.drag_mouse((100, 10), (101, 50), (100, 90)).message).to_contain_text("pixels wide")
    page.press_keys("1").submit_label()
    mask = download_label(client, study_id, tmp_path).array[0]
    np.testing.assert_allclose(get_bounds(mask), [(14, 19), (50, 60)], atol=1)


def test_preselected_subtype_is_cleared_when_prediction_changes(open_page, client, study_id):
    page = open_page(client)
    page.override_figures("**/infer/**", **BENIGN)
    page.override_figures(
        "**/api/mark*", is_ood=False, answer="looks malignant", segment="spiculated (malignant)"
    )
    expect(page.open_study(study_id).tab.get_by_label("oval (benign)")).to_be_checked()
    expect(page.press_keys("+", "Enter").message).to_contain_text("Choose a subtype")
    expect(page.press_keys("Control+z").tab.get_by_label("oval (benign)")).to_be_checked()


def test_inconsistent_prediction_is_explained_and_not_preselected(open_page, client, study_id):
    page = open_page(client)
    page.override_figures("**/infer/**", **BENIGN | {"answer": "looks malignant"})
    expect(page.open_study(study_id).findings).to_contain_text("subtype disagrees")
    assert not page.tab.locator(":checked[type=radio]").count()


def test_abbreviated_subtype_is_spelled_out(open_page, client, study_id):
    save_lesion(client, study_id, segment="ILC (malignant)").raise_for_status()
    page = open_page(client).open_study(study_id)
    expect(page.tab.get_by_label("ILC: invasive lobular carcinoma (malignant)")).to_be_checked()


def test_doppler_image_is_displayed_in_color(open_page, client, add_study):
    page = open_page(client).open_study(add_study(draw_color_overlay(create_image(701), (50, 50, 70, 70))))
    assert page.get_color(60, 60) == [255, 0, 0]


def test_other_organ_has_no_result_and_is_skipped_without_label(
    open_page, client, add_study, breast_dataset_dir, tmp_path
):
    study_id = add_study(Image.open(breast_dataset_dir / "images/006.png"))
    page = open_page(client).open_study(study_id)
    expect(page.findings).to_contain_text("not a breast image")
    assert "%" not in page.findings.inner_text() and not page.get_contours()
    expect(page.press_keys("Enter").message).to_contain_text("skip the study")
    page.tab.click("#skip")
    expect(page.get_row(study_id)).to_contain_text("skipped")
    assert download_label(client, study_id, tmp_path) is None
    page.drag_mouse(*SQUARE).press_keys("1").submit_label()
    expect(page.get_row(study_id)).to_contain_text("labeled")


def test_no_lesion_is_preselected_and_can_be_overruled(
    open_page, client, study_id, studies, breast_model, tmp_path
):
    with remove_promoted_model(studies) as path:
        replace(
            LesionClassifier.load(breast_model),
            presence=LesionPresenceCalibrator(slope=0, offset=-5, threshold=0.5),
        ).save(path)
        page = open_page(client).open_study(study_id)
        expect(page.tab.get_by_label("No lesion")).to_be_checked()
        assert "Malignancy" not in page.findings.inner_text() and not page.get_contours()
        page.submit_label()
        assert not download_label(client, study_id, tmp_path).array.any()
        page.reload_page().drag_mouse(*SQUARE)
        expect(page.press_keys("Enter").message).to_contain_text("Choose a subtype")
        page.press_keys("1").submit_label()
        assert download_label(client, study_id, tmp_path).array[0, 14, 19]


def test_each_frame_has_its_own_result_and_label(open_page, client, add_study, tmp_path):
    def show_frame(index):
        page.show_slice(index, f"Frame {index + 1} of 4")
        expect(page.findings).to_contain_text(
            re.compile(rf"Malignancy\s*{100 * rows[index]['malignancy']:.0f}%")
        )
        return page.wait_until_idle()

    study_id = add_study(
        *(create_image(710 + index, shape) for index, shape in enumerate(["oval", "spiculated"] * 2))
    )
    page, rows = (
        open_page(client).open_study(study_id),
        request_inference(client, BREAST, study_id)[0]["predictions"],
    )
    show_frame(1).tab.get_by_role("radio", name="malignant", exact=True).check()
    page.submit_label()
    assert download_label(client, study_id, tmp_path).array.any(axis=(1, 2)).tolist() == [0, 1, 0, 0]
    show_frame(3).press_keys("0")
    show_frame(2).tab.get_by_role("radio", name="benign", exact=True).check()
    page.submit_label()
    assert download_label(client, study_id, tmp_path).array.max(axis=(1, 2)).tolist() == [0, 1, 2, 0]
    label = client.get("/review/api/study", params={"image": study_id}).json()["label"]
    assert label["frame_segments"] == {"1": "malignant", "2": "benign", "3": ""}
    page.reload_page()
    expect(page.tab.locator("#labeled-frames button")).to_have_text(["2", "3", "4"])


def test_leaving_unsaved_work_asks_for_confirmation(open_page, client, study_id):
    page = open_page(client).open_study(study_id)
    page.press_keys("0").get_row("us__000").click()
    page.tab.evaluate("setTimeout(() => location.reload())")
    wait_until(lambda: page.tab.title() and len(page.dialogs) == 2, 20)
    assert page.dialogs == ["confirm", "beforeunload"]
    expect(page.tab.get_by_label("No lesion")).to_be_checked()


def test_conflict_needs_explicit_replacement_of_each_version(open_page, client, study_id):
    page = open_page(client).open_study(study_id)
    save_lesion(client, study_id, client_id="second reader").raise_for_status()
    expect(page.press_keys("0", "Enter", "Enter").press_keys("Enter").message).to_contain_text("(benign)")
    save_lesion(client, study_id, segment="malignant", client_id="second reader").raise_for_status()
    page.tab.click("#replace")
    expect(page.message).to_contain_text("(malignant)")
    page.tab.click("#replace")
    expect(page.get_row(study_id)).to_contain_text("no lesion")
    save_lesion(client, study_id, client_id="third reader").raise_for_status()
    expect(page.press_keys("Enter").message).to_contain_text("Another reader")
    assert get_rows(client)[study_id]["note"] == "benign"


def test_training_accepts_group_labels_with_few_subtypes(open_page, client, add_study, studies, breast_model):
    remove_labels(client, "US")
    assert client.post(f"/train/{BREAST}", params={"run_sync": True}, json={}).status_code == 422
    page = open_page(client)
    page.tab.click("#open-training")
    expect(page.tab.locator(f"form[name={BREAST}]")).to_contain_text(
        re.compile("Started 20.*Not trained.*at least 28")
    )
    page.tab.keyboard.press("Escape")
    shapes = ["oval", "spiculated"] * 22
    study_ids = [add_study(create_image(800 + index, shape)) for index, shape in enumerate(shapes)]
    for index, (study_id, shape) in enumerate(zip(study_ids, shapes, strict=True)):
        group = "benign" if shape == "oval" else "malignant"
        save_lesion(
            client, study_id, 800 + index, group if index < 41 else f"{shape} ({group})", shape
        ).raise_for_status()
    save_label(client, add_study(create_image(899, "normal")), "label.bin", EMPTY_MASK).raise_for_status()
    with remove_promoted_model(studies) as path:
        card = page.start_training(BREAST, max_epochs=1, outline_steps=5)
        expect(card).to_contain_text("The new model is now served")
        expect(card.locator("table")).to_contain_text(
            re.compile("10 test cases of 10 patients.*malignancy AUC")
        )
        content = load_model_file(path, BREAST)
        assert set(content["classes"]["names"]) == {"benign", "malignant"}
        assert set(content["training"]["seen"]) > set(
            load_model_file(breast_model, BREAST)["training"]["seen"]
        )
        assert "oval (benign)" not in client.get("/info/").json()["models"][BREAST]["labels"]


def test_training_learns_renamed_subtypes(client, add_study, studies):
    remove_labels(client, "US")
    segments = {"oval": "smooth (benign)", "spiculated": "ragged (malignant)"}
    shapes = [*segments] * 20
    study_ids = [add_study(create_image(800 + index, shape)) for index, shape in enumerate(shapes)]
    for index, (study_id, shape) in enumerate(zip(study_ids, shapes, strict=True)):
        save_lesion(client, study_id, 800 + index, segments[shape], shape).raise_for_status()
    with remove_promoted_model(studies):
        settings = {"max_epochs": 1, "outline_steps": 5}
        assert client.post(f"/train/{BREAST}", params={"run_sync": True}, json=settings).json()["replaced"]
        assert request_inference(client, BREAST, "us__001")[0]["predictions"][0]["subtype"] == "ragged"

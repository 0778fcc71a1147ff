"""The review page with CT scans, in Chromium and against Orthanc."""

import re

import numpy as np
import pytest

from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices
from tests.helpers.pacs import create_chest_series, create_patient_tags, create_scout_series, upload_datasets
from tests.helpers.runs import LUNG
from tests.helpers.servers import request_inference, wait_until
from tests.label.helpers import download_label, find_segs
from tests.label.review_page import expect

MARKUP = "<img><b>bold</b>"
UNLABELED_ID = "1.3.82"
MEDIASTINUM = (39, 56)  # row and column


@pytest.fixture(scope="module")
def client(pacs, pacs_server):
    upload_datasets(
        pacs, create_chest_series("1.3.80", 80, PatientName="Vale^Ann", PatientID="A-0001", SeriesNumber=3)
    )
    upload_datasets(
        pacs,
        create_chest_series("1.3.81", 81, PatientName=f"Sørén^{MARKUP}", SpecificCharacterSet="ISO_IR 192"),
    )
    upload_datasets(pacs, create_chest_series(UNLABELED_ID, 82))
    upload_datasets(pacs, create_chest_series("1.3.10001", 83, PatientID="B", StudyDate="20001231"))
    no_lungs = create_chest_phantom(0)[0]
    no_lungs.array[:, 8:-8, 8:-8] = 30
    upload_datasets(
        pacs,
        [*create_scout_series("1.5.1"), *create_ct_slices(no_lungs, "1.5.2", **create_patient_tags("1.5.2"))],
    )
    pacs_server.get("/review/api/worklist").raise_for_status()
    return pacs_server


def open_with_two_findings(page, study_id):
    """Open a phantom without the small test model's false positives, which rank last."""

    def truncate_marks(route):
        content = route.fetch().json()
        route.fulfill(json=content | {"marks": content["marks"][:2]})

    page.tab.route("**/infer/**", truncate_marks)
    expect(page.open_study(study_id).states).to_have_text(["open", "open"])
    return page


@pytest.fixture
def page(open_page, client):
    return open_with_two_findings(open_page(client), UNLABELED_ID)


def test_corrected_ct_is_saved_sent_and_restored(open_page, client, pacs, tmp_path):
    scan, nodules = create_chest_phantom(80)
    page = open_with_two_findings(open_page(client), "1.3.80")
    rows = request_inference(client, LUNG, "1.3.80")[0]["nodules"][:2]
    expect(page.findings).to_contain_text(f"1. {rows[0]['mean_diameter_mm']:.1f} mm")
    expect(page.tab.locator("#position")).to_have_text(f"Slice {rows[0]['slice']}")
    _, *pixel = scan.to_index(min(nodules, key=lambda nodule: abs(nodule[0] - rows[0]["coordX"]))[:3])
    assert min(np.linalg.norm(contour.mean(axis=0) - pixel) for contour in page.get_contours()) < 2
    expect(page.press_keys("+", "+", "Enter").message).to_contain_text("Finding 2 is still open")
    size_mm = float(page.findings.locator("h3").first.inner_text().split()[1])
    assert size_mm == pytest.approx(1.21 * rows[0]["mean_diameter_mm"], rel=0.1)
    page.press_keys("ArrowRight", "r").tab.mouse.click(*page.to_screen(*MEDIASTINUM))
    expect(page.states).to_have_text(["accepted", "rejected", "added"])
    page.submit_label()

    label = download_label(client, "1.3.80", tmp_path)
    centers = label.to_index([[row[f"coord{axis}"] for axis in "XYZ"] for row in rows]).round().astype(int)
    assert (label.array[tuple(centers.T)] > 0).tolist() == [True, False]
    assert np.abs(np.argwhere(label.array)[:, 1:] - MEDIASTINUM).max(axis=1).min() <= 5
    [seg] = find_segs(pacs, PatientID="A-0001")
    assert seg.pixel_array.sum() == np.count_nonzero(label.array)
    expect(page.get_row("1.3.80")).to_contain_text("labeled")
    headings = page.findings.locator(".card > .row:first-child")
    submitted = headings.all_text_contents()
    page.reload_page()
    expect(headings).to_have_text(submitted)


def test_key_during_measurement_applies_to_measured_finding(page):
    page.run_during_request("**/api/mark*", lambda: page.tab.mouse.click(*page.to_screen(*MEDIASTINUM)), "r")
    expect(page.states).to_have_text(["open", "open"])
    page.run_during_request("**/api/mark*", lambda: page.tab.keyboard.press("+"), "r")
    expect(page.states).to_have_text(["rejected", "open"])


def test_click_outside_body_adds_nothing_and_drops_queued_keys(page):
    page.run_during_request("**/api/mark*", lambda: page.tab.mouse.click(*page.to_screen(2, 2)), "r")
    expect(page.message).to_contain_text("outside the body")
    expect(page.states).to_have_text(["open", "open"])


def test_click_never_duplicates_finding(page):
    page.tab.wait_for_selector("#stage circle")
    center = page.get_contours()[0].mean(axis=0)
    page.press_keys("o").tab.mouse.click(*page.to_screen(*center))
    page.wait_until_idle().tab.mouse.dblclick(*page.to_screen(*MEDIASTINUM))
    assert page.wait_until_idle().states.all_text_contents() == ["open", "open", "added"]


def test_undo_and_redo_restore_decisions(page):
    expect(page.press_keys("a", "r", "Control+z").states).to_have_text(["accepted", "open"])
    expect(page.press_keys("Control+z").states).to_have_text(["open", "open"])
    expect(page.message).to_be_hidden()
    expect(page.press_keys("Control+Shift+z", "Control+y").states).to_have_text(["accepted", "rejected"])


def test_cards_show_category_slice_and_planes(page, client):
    row = request_inference(client, LUNG, UNLABELED_ID)[0]["nodules"][1]
    collapsed_card = page.findings.locator(".card").nth(1)
    expect(collapsed_card).to_contain_text(f"Lung-RADS {row['category']} by size · slice {row['slice']}")
    expect(page.findings.locator("figcaption")).to_have_text(["RCoronalL", "ASagittalP"])
    assert page.findings.locator(".planes polygon").count() >= 2


def test_viewer_windows_projects_and_pans(page):
    scan, nodules = create_chest_phantom(82)
    index, *pixel = scan.to_index(nodules[0, :3])
    offset = int(nodules[0, 3] / 4) + 2  # slices of 2 mm
    page.show_slice(round(index) + offset)
    single_slice_value = page.get_color(*pixel)[0]
    page.press_keys("m")
    wait_until(lambda: page.get_color(*pixel)[0] > single_slice_value + 50, 20)
    expect(page.press_keys("m", "w").tab.locator("#window")).to_contain_text("soft tissue")
    soft_tissue_value = page.get_color(*MEDIASTINUM)[0]
    page.drag_mouse((10, 10), (20, 10), button="right")
    expect(page.tab.locator("#window")).to_contain_text("W 400 L ")
    assert page.get_color(*MEDIASTINUM)[0] < soft_tissue_value - 50
    before = page.press_keys("z").to_screen(0, 0)
    box = page.tab.locator("#viewer").bounding_box()
    page.tab.mouse.move(start_x := box["x"] + box["width"] / 2 + 150, start_y := box["y"] + box["height"] / 2)
    page.tab.mouse.down()
    page.tab.mouse.move(start_x - 40, start_y + 30)
    page.tab.mouse.up()
    np.testing.assert_allclose(np.subtract(page.to_screen(0, 0), before), (-40, 30), atol=1)
    expect(page.states).to_have_text(["open", "open"])


def test_search_matches_only_displayed_text(page):
    rows, search = page.tab.locator("#studies button"), page.tab.get_by_label("Search")
    search.fill("0001")
    expect(rows).to_have_text([re.compile("Vale Ann · A-0001.*series 3 · 48 slices")])
    search.fill("20001231")
    expect(rows).to_have_count(0)
    search.fill("ct")
    search.press("Enter")  # ambiguous
    expect(page.tab.locator("#title")).to_contain_text(UNLABELED_ID)
    search.fill("CT, soren")
    search.press("Enter")
    expect(page.wait_until_idle().tab.locator("#title")).to_contain_text(MARKUP)
    assert not page.tab.locator("img").count() and not page.dialogs


def test_next_opens_study_of_chosen_strategy(open_page, client):
    page = open_page(client)
    page.tab.select_option("#strategy", "most_doubtful")
    page.tab.click("#next")
    expect(page.wait_until_idle().tab.locator("#subtitle")).to_contain_text("CT")


def test_analysis_is_cancelled_after_leaving_and_cached_after_completion(client):
    def request_analysis(client_id):
        params = f'{{"review": true, "client_id": "{client_id}", "false_positives": 8}}'
        return client.post(f"/infer/{LUNG}", params={"image": "1.3.10001"}, data={"params": params})

    client.get("/review/api/study", params={"image": UNLABELED_ID, "client_id": "left"}).raise_for_status()
    assert request_analysis("left").status_code == 422
    marks = request_analysis("present").json()["marks"]
    assert request_analysis("left").json()["marks"] == marks  # only a cached result passes the cancellation


def test_failed_analysis_cannot_be_saved_as_clear(open_page, client):
    page = open_page(client).open_study("1.5.2")
    expect(page.message).to_have_text(
        client.post(f"/infer/{LUNG}", params={"image": "1.5.2"}).json()["detail"]
    )
    expect(page.findings).to_have_text("There is no result")
    expect(page.press_keys("Enter").message).to_contain_text("cannot be saved as clear")
    page.get_row("1.5.1").click()
    expect(page.tab.locator("#viewer-message")).to_contain_text("localizer")
    expect(page.tab.locator("#stage")).to_be_hidden()


def test_labels_of_release_0_2_open_upright(open_page, directory_server, tmp_path):
    page, before = (
        open_page(directory_server).open_study("old_ct"),
        download_label(directory_server, "old_ct", tmp_path),
    )
    scan, nodules = create_chest_phantom(98)
    expect(page.findings.locator(".card")).to_have_count(2)
    expect(page.tab.locator("#problems")).to_contain_text("gone.png")
    for index, *pixel in scan.to_index(nodules[:, :3]):
        page.show_slice(round(index), f"Slice {48 - round(index)}")
        assert min(np.linalg.norm(contour.mean(axis=0) - pixel) for contour in page.get_contours()) < 1
        assert page.get_color(*pixel)[0] > 200
    page.submit_label()
    np.testing.assert_array_equal(
        download_label(directory_server, "old_ct", tmp_path).array > 0, before.array > 0
    )
    expect(page.open_study("old_us").tab.get_by_label("smooth (benign)")).to_be_checked()

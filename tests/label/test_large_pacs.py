"""2,000 series behind a mock. Requests are counted here, and timed in benchmarks/server.py."""

import pytest

from tests.helpers.pacs import run_mock_pacs
from tests.helpers.runs import BREAST
from tests.helpers.servers import create_slicer_client, request_inference, run_label_server
from tests.label.helpers import get_rows, get_worklist, save_lesion


@pytest.fixture(scope="module")
def mock():
    with run_mock_pacs(2000) as pacs:
        yield pacs


@pytest.fixture(scope="module")
def client(mock, tmp_path_factory, lung_model, breast_model):
    directory = tmp_path_factory.mktemp("large")
    with run_label_server(directory, mock.url, lung_model, breast_model, **mock.SETTINGS) as client:
        yield client


def test_info_lists_all_pages_without_download(client, mock):
    mock.asked.clear()
    assert client.get("/info/").json()["datastore"]["total"] == 1800 + 200 * 3
    assert mock.asked["search"] <= 1 and not mock.asked["download"]


@pytest.mark.parametrize("strategy", ["random", "least_familiar", "most_doubtful"])
def test_next_sample_searches_once_and_limits_downloads(client, mock, tmp_path, strategy):
    mock.asked.clear()
    sample = create_slicer_client(client, tmp_path).next_sample(strategy, {})
    assert mock.asked["search"] <= 1
    assert client.get("/datastore/image", params={"image": sample["id"]}).content.startswith(b"NRRD")
    assert mock.asked["download"] < 20


def test_download_retries_on_429_and_503(client, mock):
    client.get("/info/")
    mock.busy += [429, 503]
    assert request_inference(client, BREAST, "1.9.11_2")[0]["predictions"] and not mock.busy


def test_slow_search_blocks_no_request(client, mock):
    mock.searching.clear()
    assert client.get("/info/", timeout=30).json()["datastore"]["total"] == 2400
    assert client.post("/activelearning/random", json={}, timeout=30).json()["id"]
    mock.searching.set()


@pytest.mark.parametrize(
    "settings",
    [
        {"rejects": True},
        {"store_response": (b"<h1>Sign in</h1>", "text/html")},
        {"store_response": (b"{}",)},
        {"store_response": (b"",)},
    ],
    ids=["failure", "sign_in_page", "no_instance", "empty"],
)
def test_save_label_stays_unsent_until_pacs_confirms_seg(client, mock, monkeypatch, settings):
    with monkeypatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(mock, name, value)
        assert save_lesion(client, "1.9.21").status_code == 422
    assert get_rows(client)["1.9.21"]["state"] == "unsent"
    save_lesion(client, "1.9.21").raise_for_status()
    assert get_rows(client)["1.9.21"]["state"] == "labelled"


def test_worklist_reports_search_truncated_by_warning_299(client, mock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mock, "result_limit", 700)
        assert ["299" in problem for problem in get_worklist(client)["problems"]] == [True]
    assert not get_worklist(client)["problems"]

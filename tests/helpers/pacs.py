"""DICOM series for a PACS, and a mock DICOMweb server with fault injection."""

import io
import json
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from pydicom import Dataset, dcmread, uid

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, create_image_dataset

PAGE_SIZE = 500


def create_patient_tags(series, **tags):
    return {"PatientID": f"patient {series}", "StudyInstanceUID": f"{series}.0"} | tags


def create_chest_series(series, seed, **tags):
    return create_ct_slices(create_chest_phantom(seed)[0], series, **create_patient_tags(series, **tags))


def create_scout_series(series, **tags):
    return create_chest_series(series, 0, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **tags)[:1]


def create_ultrasound_series(series, *pixels, **tags):
    """Return a single-frame or multi-frame instance for each array."""
    images = []
    for number, array in enumerate(map(np.asarray, pixels), start=1):
        storage = uid.UltrasoundImageStorage if array.ndim == 2 else uid.UltrasoundMultiFrameImageStorage
        instance_tags = {
            "Modality": "US",
            "SOPClassUID": storage,
            "SeriesInstanceUID": series,
            "InstanceNumber": number,
        }
        images.append(
            image := create_image_dataset(array, **instance_tags | create_patient_tags(series, **tags))
        )
        del image.FrameOfReferenceUID
    return images


def encode_dataset(dataset):
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def upload_datasets(orthanc, datasets):
    for dataset in datasets:
        orthanc.post("/instances", content=encode_dataset(dataset)).raise_for_status()


class MockPacs(ThreadingHTTPServer):
    """Uses URL prefixes, a password and pagination. Per ten series, one is a scout and one ultrasound.

    Attributes:
        asked: Request counts, by `search` (the first page for CT), `download` and `store`.
        busy: HTTP statuses with which to reject the next requests.
        rejects: Whether a store succeeds, yet lists its object as failed.
        searching: Clear it to make searches hang.
        store_response: The body and media type of every store response, instead of a correct one.
        result_limit: The number of results after which a search ends with Warning 299.
    """

    SETTINGS = {  # noqa: RUF012
        "MONAI_LABEL_QIDO_PREFIX": "qido",
        "MONAI_LABEL_WADO_PREFIX": "wado",
        "MONAI_LABEL_STOW_PREFIX": "stow",
        "MONAI_LABEL_DICOMWEB_SEARCH_FILTER": '{"StudyDate": "20260101-"}',
        "MONAI_LABEL_DATASTORE_USERNAME": "reader",
        "MONAI_LABEL_DATASTORE_PASSWORD": "secret",
    }

    def __init__(self, count):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/web"
        self.asked, self.busy, self.rejects, self.searching = Counter(), [], False, Event()
        self.searching.set()
        self.store_response = self.result_limit = None
        self.answers = {"CT": [], "US": []}
        for number in range(count):
            modality, files = {0: ("CT", 1), 1: ("US", 3)}.get(number % 10, ("CT", 48))
            series = Dataset()
            series.update(
                create_patient_tags(name := f"1.9.{number}", SeriesInstanceUID=name, Modality=modality)
            )
            series.NumberOfSeriesRelatedInstances = files
            self.answers[modality].append(series.to_json_dict())

    def series(self, name):
        number = int(name.rpartition(".")[2])
        if number % 10 == 1:
            return create_ultrasound_series(
                name, *(create_lesion_phantom("oval", number + seed)[0] for seed in range(3))
            )
        return create_chest_series(name, number) if number % 10 else create_scout_series(name)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pacs, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != "Basic cmVhZGVyOnNlY3JldA==":
            self.reply(401)
        elif pacs.busy:
            self.reply(pacs.busy.pop())
        elif url.path == "/web/qido/series" and query.get("StudyDate") == "20260101-":
            offset = int(query.get("offset", 0))
            pacs.asked["search"] += (query["Modality"], offset) == ("CT", 0)
            pacs.searching.wait()
            results = pacs.answers[query["Modality"]]
            page = results[: pacs.result_limit][offset : offset + PAGE_SIZE]
            has_more = page and offset + len(page) < len(results)
            self.reply(
                200, json.dumps(page).encode(), warning=has_more and '299 pacs "There are more results"'
            )
        elif url.path.startswith("/web/wado/studies/"):
            pacs.asked["download"] += 1
            start = b"--edge\r\nContent-Type: application/dicom\r\n\r\n"
            parts = [
                start + encode_dataset(dataset) + b"\r\n"
                for dataset in pacs.series(url.path.rpartition("/")[2])
            ]
            self.reply(200, b"".join(parts) + b"--edge--", "multipart/related; boundary=edge")
        elif url.path == "/web/stow/studies":
            pacs.asked["store"] += 1
            stored = dcmread(io.BytesIO(body.partition(b"\r\n\r\n")[2]), stop_before_pixels=True)
            response, item = Dataset(), Dataset()
            item.ReferencedSOPInstanceUID = stored.SOPInstanceUID
            if pacs.rejects:
                item.FailureReason, response.FailedSOPSequence = 272, [item]
            else:
                response.ReferencedSOPSequence = [item]
            self.reply(200, *pacs.store_response or [response.to_json().encode()])
        else:
            self.reply(404)

    do_POST = do_GET

    def reply(self, status, body=b"", media_type="application/dicom+json; charset=utf-8", warning=None):
        self.send_response(status)
        if warning:
            self.send_header("Warning", warning)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_pacs(count):
    with MockPacs(count) as pacs:
        Thread(target=pacs.serve_forever, daemon=True).start()
        try:
            yield pacs
        finally:
            pacs.searching.set()
            pacs.shutdown()

"""Invalid requests and settings get an error that names the cause, and change nothing."""

import http.client
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from monai_apps.geometry.volume import Volume
from monai_apps.lung.readers.formats import write_itk
from tests.helpers.runs import BREAST, LUNG
from tests.helpers.servers import save_label, wait_until
from tests.label.helpers import EMPTY_MASK, get_worklist

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def client(directory_server):
    return directory_server


@pytest.mark.parametrize("text", ["{", "[]", '{"a": NaN}', '{"a": 1e999}', r'{"a": "\ud800"}'])
def test_endpoints_reject_invalid_json(client, studies, text):
    query, label = {"image": "us__002"}, {"label": ("label.bin", EMPTY_MASK)}
    upload = {"file": ("a.png", (studies / "us/002.png").read_bytes())}
    responses = [
        client.post(f"/infer/{BREAST}", params=query, data={"params": text}),
        client.put("/datastore/label", params=query, data={"params": text}, files=label),
        client.put("/datastore/image", data={"params": text}, files=upload),
        client.put("/datastore/image/info", params=query, data={"info": text}),
        save_label(client, "us__002", "label.review", text),
        save_label(client, "phantom_02", "boxes.json", text),
        *(
            client.post(path, params=query, content=text, headers=JSON_HEADERS)
            for path in ("/activelearning/random", "/review/api/mark", f"/train/{LUNG}")
        ),
    ]
    assert [response.status_code for response in responses] == [422] * len(responses)
    assert client.get("/datastore/", params={"output": "all"}).is_success and get_worklist(client)


def test_endpoints_reject_non_finite_and_mistyped_values(client, tmp_path):
    review = {"marks": [{"mask": None, "figures": {"malignancy": float("nan")}, "decision": "rejected"}]}
    write_itk(tmp_path / "a.nrrd", Volume(np.full((1, 128, 128), np.nan), np.eye(4)[[2, 1, 0, 3]]))
    responses = [
        client.post(
            "/review/api/mark?image=phantom_02", content='{"point": [NaN, 1, 1]}', headers=JSON_HEADERS
        ),
        client.get("/review/api/slice", params={"image": "phantom_02", "index": 0, "level": "nan"}),
        client.post(f"/infer/{LUNG}?image=phantom_02", data={"params": '{"model": []}'}),
        client.put(
            "/datastore/label?image=us__002",
            data={"params": '{"label_info": 3}'},
            files={"label": ("label.bin", EMPTY_MASK)},
        ),
        save_label(client, "us__002", "label.review", json.dumps(review)),
        save_label(client, "us__002", "label.nrrd", (tmp_path / "a.nrrd").read_bytes()),
    ]
    assert [response.status_code for response in responses] == [422] * len(responses)


def test_upload_above_size_limit_is_rejected_before_it_is_read(client):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=10)
    headers = {"Content-Length": str(2**31 + 1), "Content-Type": "multipart/form-data; boundary=edge"}
    connection.request("PUT", "/datastore/image", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_train_drops_bundle_path(client, tmp_path):
    task = client.post(f"/train/{BREAST}", json={"bundle_path": str(tmp_path)}).json()
    wait_until(lambda: client.delete("/train/").json())
    assert "bundle_path" not in task["request"]


def test_serve_rejects_enabled_authentication(tmp_path):
    command = [shutil.which("monai-apps", path=Path(sys.executable).parent), "label", "--port", "0"]
    environment = os.environ | {"MONAI_LABEL_AUTH_ENABLE": "true"}
    result = subprocess.run(
        [*command, "--studies", tmp_path], env=environment, capture_output=True, text=True, timeout=90
    )
    assert result.returncode == 1 and "MONAI_LABEL_AUTH_ENABLE" in result.stderr


def test_server_survives_file_that_crashes_decoder(client, study_directory, real_data_dir):
    content = bytearray((real_data_dir / "us/dicom/JPGLosslessP14SV1_1s_1f_8b.dcm").read_bytes())
    content[2481] = 0
    (study_directory / "crash.dcm").write_bytes(content)
    response = client.post(f"/infer/{BREAST}", params={"image": f"{study_directory.name}__crash"})
    assert response.status_code == 422 and "crash.dcm" in response.text
    assert client.get("/info/").is_success

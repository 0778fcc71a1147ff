"""Starts a MONAI Label server and an Orthanc PACS on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import SimpleITK as sitk

from monai_apps.lung.readers.formats import convert_itk_image

httpx = pytest.importorskip("httpx", reason="needs MONAI Label: run `make label`")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, port, path, log, **settings):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | settings
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent, env=environment) as process,
    ):
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
                for _ in range(600):
                    assert process.poll() is None, log.read_text()
                    try:
                        client.get(path)
                        break
                    except httpx.ConnectError:
                        time.sleep(0.2)
                yield client
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


def run_label_server(directory, studies, lung_model, breast_model, *options, **settings):
    pytest.importorskip("monailabel", reason="needs MONAI Label: run `make label`")
    port = find_free_port()
    models = ["--lung-model", lung_model, "--breast-model", breast_model]
    command = [
        Path(sys.executable).with_name("monai-apps"),
        "label",
        "--studies",
        studies,
        "--port",
        str(port),
        *models,
        *options,
    ]
    return run_server(command, port, "/info/", directory / f"label-{port}.log", **settings)


def run_orthanc(directory):
    plugin = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
    if not (shutil.which("Orthanc") and plugin.exists()):
        pytest.skip("needs Debian's orthanc and orthanc-dicomweb")
    port = find_free_port()
    settings = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "Plugins": [str(plugin)],
    }
    (directory / "orthanc.json").write_text(json.dumps(settings | {"DicomWeb": {"Enable": True}}))
    return run_server(["Orthanc", directory / "orthanc.json"], port, "/system", directory / "orthanc.log")


def create_slicer_client(client, directory, name="reader"):
    """Return MONAI Label's client, which the Slicer plugin uses too."""
    from monailabel.client import MONAILabelClient

    return MONAILabelClient(str(client.base_url), str(directory), name)


def decode_volume(content, directory, name="a.nrrd"):
    (directory / name).write_bytes(content)
    return convert_itk_image(sitk.ReadImage(directory / name))


def request_inference(client, model, image, **params):
    """Send the Slicer plugin's request, and return the response's parameters and file content."""
    from requests_toolbelt import MultipartDecoder

    response = client.post(f"/infer/{model}", params={"image": image}, data={"params": json.dumps(params)})
    assert response.status_code == 200, response.text
    info, file = MultipartDecoder(response.content, response.headers["content-type"]).parts
    return json.loads(info.content), file.content


def save_label(client, image, name, content, segments=(), **params):
    params["label_info"] = [{"name": segment, "idx": index + 1} for index, segment in enumerate(segments)]
    return client.put(
        "/datastore/label",
        params={"image": image},
        data={"params": json.dumps(params)},
        files={"label": (name, content)},
    )


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result

"""A damaged or unusual input must fail alone, by name, and leave no patient file behind."""

import io
import os
import shutil
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import gdcm
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow
from PIL import Image
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from monai_apps import Refusal, classify, detect
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.readers.images import read_image
from monai_apps.cli.main import main
from monai_apps.config.bundles import get_bundle_directory, run_bundle
from monai_apps.errors import InputError
from monai_apps.io.input_scanner import InputScanner
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, create_image_dataset, save_series
from tests.helpers.runs import BREAST, LUNG, get_error_message

LUNG_MODEL, BREAST_MODEL = (Path(__file__).parents[1] / f"formats/{name}_3.pt" for name in ("lung", "breast"))
IMAGE = create_lesion_phantom("oval", 0)[0]


def compress_as_lossless_jpeg(path):
    reader, converter, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    converter.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    converter.SetInput(reader.GetImage())
    assert converter.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(converter.GetOutput())
    assert writer.Write()


def damage_huffman_table_marker(path):
    """GDCM aborts the process on the result."""
    content = path.read_bytes()
    index = content.index(b"\xff\xc4", content.index(b"\xff\xd8\xff"))
    path.write_bytes(content[:index] + b"\0" + content[index + 1 :])


def write_lossless_ultrasound(path):
    path.parent.mkdir(exist_ok=True)
    dataset = create_image_dataset(np.asarray(IMAGE), Modality="US", SOPClassUID=uid.UltrasoundImageStorage)
    dataset.save_as(path, enforce_file_format=True)
    compress_as_lossless_jpeg(path)
    return path


def read_statuses(output_directory):
    table = pd.read_csv(output_directory / "inputs.csv")
    return {Path(row.input).name: row.status for row in table.itertuples()}


def create_zip(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def encode_png():
    stream = io.BytesIO()
    IMAGE.save(stream, "PNG")
    return stream.getvalue()


def test_classify_command_isolates_decoder_crash(tmp_path, capsys, caplog):
    for name in ("a.dcm", "b.dcm", "c.dcm"):
        write_lossless_ultrasound(tmp_path / "images" / name)
    damage_huffman_table_marker(tmp_path / "images/b.dcm")
    arguments = ["classify", str(tmp_path / "images"), "-o", str(tmp_path), "--model", str(BREAST_MODEL)]

    assert main([*arguments, "--verbose"]) == 1
    assert read_statuses(tmp_path) == {"a.dcm": "ok", "b.dcm": "failed", "c.dcm": "ok"}
    assert "Traceback" in capsys.readouterr().err and "DecodingError: the decoder crashed" in caplog.text

    caplog.clear()
    assert main(arguments) == 1
    assert "Traceback" not in capsys.readouterr().err + caplog.text


def test_lung_inference_run_isolates_decoder_crash(tmp_path):
    for name, series_uid in (("damaged", "1.2.1"), ("intact", "1.2.2")):
        for path in save_series(
            create_ct_slices(create_chest_phantom(0)[0], series_uid), tmp_path / "scans" / name
        ).iterdir():
            compress_as_lossless_jpeg(path)
    damage_huffman_table_marker(tmp_path / "scans/damaged/20.dcm")
    settings = {"dataset_dir": tmp_path / "scans", "output_dir": tmp_path, "model": LUNG_MODEL}
    assert "damaged/20.dcm" in get_error_message(run_bundle, LUNG, "inference", **settings)
    assert read_statuses(tmp_path) == {"damaged": "failed", "intact": "ok"}


def test_read_image_rejects_jpeg_with_missing_scan_data(tmp_path):
    dataset = dcmread(path := write_lossless_ultrasound(tmp_path / "a.dcm"))
    codestream = dataset.PixelData[dataset.PixelData.index(b"\xff\xd8") :]
    dataset.PixelData = encapsulate([codestream[:4000] + b"\xff\xd9"])
    dataset.save_as(path)
    with pytest.raises(InputError, match=r"a\.dcm"):
        read_image(path)


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are forked only on Linux")
def test_read_image_decodes_in_forked_loader_worker(tmp_path):
    path = write_lossless_ultrasound(tmp_path / "a.dcm")
    read_image(path)  # starts this process's decoder
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    [image] = torch.utils.data.DataLoader([path], None, collate_fn=read_image, **options)
    assert image.tobytes() == IMAGE.tobytes()


def test_bundle_command_accepts_renamed_config_numeric_paths_and_dl_directory(tmp_path):
    (tmp_path / "dl").mkdir()
    write_lossless_ultrasound(tmp_path / "1.10/a.dcm")
    shutil.copy(get_bundle_directory(BREAST) / "configs/inference.yaml", tmp_path / "renamed.yaml")
    options = ["--dataset_dir", "1.10", "--output_dir=2027_01_09", "--model", BREAST_MODEL, "--verbose"]
    command = [sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", "renamed.yaml"]
    process = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert read_statuses(tmp_path / "2027_01_09") == {"a.dcm": "ok"}


@pytest.mark.parametrize("bundle", [LUNG, BREAST])
def test_renamed_training_config_is_validated_like_the_original(tmp_path, bundle):
    config_path = shutil.copy(get_bundle_directory(bundle) / "configs/train.yaml", tmp_path / "renamed.yaml")

    def initialize(**settings):
        ConfigWorkflow(str(config_path), logging_file=False, workflow_type=None, **settings).initialize()

    initialize(max_epochs=3)
    assert "--max_epochs" in get_error_message(initialize, max_epohcs=3)
    assert "--output_dir" in get_error_message(initialize, output_dir=20270109)  # as YAML parses 2027_01_09


def test_masks_are_written_for_longest_file_names(lung_dataset_dir, tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a" * 250 + "1.png", "a" * 250 + "2.png", "乳" * 83 + ".png"):
        IMAGE.save(tmp_path / "images" / name)
    table = classify(tmp_path / "images", tmp_path / "breast", BREAST_MODEL, masks=True)
    assert [Image.open(tmp_path / "breast" / name).size for name in set(table["outline"])] == [IMAGE.size] * 3

    scan_path = shutil.copy(lung_dataset_dir / "images/phantom_00.nii.gz", tmp_path / ("肺" * 82 + ".nii.gz"))
    detect(scan_path, tmp_path / "lung", LUNG_MODEL, masks=True)
    assert len(list((tmp_path / "lung/masks").iterdir())) == 1


def test_classify_reports_damaged_zip_and_uses_none_of_it(tmp_path):
    content = create_zip({"a.png": encode_png(), "b.png": b"intact content"})
    (tmp_path / "truncated.zip").write_bytes(content[:-100])
    (tmp_path / "corrupt.zip").write_bytes(content.replace(b"intact", b"broken"))
    (tmp_path / "intact.zip").write_bytes(create_zip({"c.png": encode_png()}))
    with pytest.raises(Refusal, match="cannot be unpacked"):
        classify(sorted(tmp_path.iterdir()), tmp_path / "output", BREAST_MODEL)
    assert read_statuses(tmp_path / "output") == {
        "c.png": "ok",
        "corrupt.zip": "failed",
        "truncated.zip": "failed",
    }


def test_display_path_cost_is_independent_of_zip_count(tmp_path):
    def count_function_calls(zip_count):
        (directory := tmp_path / str(zip_count)).mkdir()
        for index in range(zip_count):
            (directory / f"{index}.zip").write_bytes(create_zip({"a.png": b""}))
        events = []
        with InputScanner() as inputs:
            file = next(iter(inputs.find_files(directory)))
            assert inputs.to_display_path(file) == str(directory / "0.zip/a.png")
            sys.setprofile(lambda *_: events.append(None))
            inputs.to_display_path(file)
            sys.setprofile(None)
        return len(events)

    assert count_function_calls(50) == count_function_calls(2)


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("interface", ["python", "bundle"])
def test_termination_signal_deletes_unpacked_files(tmp_path, monkeypatch, interface, signal_name):
    signal_number = getattr(signal, signal_name)
    (tmp_path / "a.zip").write_bytes(create_zip({"a.png": encode_png()}))
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    work_directory_modes = []

    def send_signal(*_, **__):
        assert list(temporary_directory.rglob("a.png"))
        work_directories = filter(Path.is_dir, (tmp_path / "output").iterdir())
        work_directory_modes.extend(stat.S_IMODE(path.stat().st_mode) for path in work_directories)
        if signal.getsignal(signal_number) is not signal.SIG_DFL:  # which would end pytest
            os.kill(os.getpid(), signal_number)

    monkeypatch.setattr("monai_apps.breast.datasets.records.read_frames", send_signal)
    default_handler = signal.signal(signal_number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + signal_number)):
            if interface == "python":
                classify(tmp_path / "a.zip", tmp_path / "output", BREAST_MODEL)
            else:
                settings = {"dataset_dir": tmp_path / "a.zip", "output_dir": tmp_path / "output"}
                run_bundle(BREAST, "inference", model=BREAST_MODEL, **settings)
        assert signal.getsignal(signal_number) is signal.SIG_DFL
    finally:
        signal.signal(signal_number, default_handler)
    assert not list(temporary_directory.glob("monai-apps-*"))
    assert work_directory_modes == [0o700]


def test_label_server_survives_decoder_crash(tmp_path):
    from tests.helpers.servers import run_label_server  # the import skips the test without MONAI Label

    write_lossless_ultrasound(tmp_path / "studies/intact.dcm")
    damage_huffman_table_marker(write_lossless_ultrasound(tmp_path / "studies/damaged.dcm"))
    with run_label_server(tmp_path, tmp_path / "studies", LUNG_MODEL, BREAST_MODEL) as client:
        damaged_response, intact_response = (
            client.post("/infer/breast_us_ood", params={"image": image_id, "output": "json"})
            for image_id in ("damaged", "intact")
        )
    assert damaged_response.is_client_error and "damaged.dcm" in damaged_response.text
    assert intact_response.is_success

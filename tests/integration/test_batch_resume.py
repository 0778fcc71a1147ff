"""Interrupting and resuming `detect` and `classify`, their progress, and reports of several pages."""

import logging
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from monai_apps import classify, detect
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.io import html_reports
from monai_apps.io.output_directory import RESUME_DIRECTORY_NAME
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_nifti
from monai_apps.runtime import batch as batch_runner
from monai_apps.runtime import progress, threads
from tests.helpers.runs import FORMATS_DIRECTORY, LUNG, get_error_message


class BatchFixture:
    """Four inputs, and a command that records which of them it processes."""

    def __init__(self, command, directory, monkeypatch):
        self.command, self.input_path, self.output_directory = (
            command,
            directory / "in",
            directory / "output_directory",
        )
        self.model = FORMATS_DIRECTORY / ("lung_3.pt" if command is detect else "breast_3.pt")
        self.input_path.mkdir()
        for number in range(4):
            self.write_input(number, seed=number)
        process_input, self.processed_indices, self.stop_after = batch_runner._process_input, [], None

        def record_and_process(pipeline, writer, item, result):
            if len(self.processed_indices) == self.stop_after:
                raise KeyboardInterrupt
            self.processed_indices.append(int(item.path.stem))
            process_input(pipeline, writer, item, result)

        monkeypatch.setattr(batch_runner, "_process_input", record_and_process)
        monkeypatch.setattr(threads, "get_cpu_count", lambda: 1)

    def write_input(self, number, seed):
        if self.command is detect:
            write_nifti(self.input_path / f"{number}.nii", create_chest_phantom(seed)[0])
        else:
            create_lesion_phantom("oval", seed)[0].save(self.input_path / f"{number}.png")

    def run(self, stop_after=None, **options):
        self.processed_indices, self.stop_after = [], stop_after
        options = {"output_dir": self.output_directory, "model": self.model, "report": True} | options
        return self.command(self.input_path, **{"masks": self.command is detect} | options)

    def interrupt(self, after=2):
        with pytest.raises(KeyboardInterrupt):
            self.run(after)


@pytest.fixture(params=[detect, classify], ids=["detect", "classify"])
def batch(request, tmp_path, monkeypatch):
    return BatchFixture(request.param, tmp_path, monkeypatch)


@pytest.fixture
def image_batch(tmp_path, monkeypatch):
    return BatchFixture(classify, tmp_path, monkeypatch)


def read_files(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def test_run_batch_resumes_with_same_files_as_uninterrupted_run(batch, tmp_path):
    batch.interrupt()
    assert [path.name for path in batch.output_directory.iterdir()] == [RESUME_DIRECTORY_NAME]
    table = batch.run()
    assert batch.processed_indices == [2, 3]
    assert table.equals(batch.run(output_dir=tmp_path / "unbroken"))
    assert (
        read_files(batch.output_directory) == read_files(tmp_path / "unbroken")
        and not (batch.output_directory / RESUME_DIRECTORY_NAME).exists()
    )


def test_run_batch_reprocesses_modified_input(batch):
    batch.interrupt()
    batch.write_input(0, seed=9)
    batch.run()
    assert batch.processed_indices == [0, 2, 3]


@pytest.mark.parametrize("change", ["model", "precision", "report"])
def test_run_batch_ignores_cache_of_other_model_or_setting(batch, change):
    batch.interrupt(1)
    other_path = batch.model.with_stem(batch.model.stem.replace("3", "2"))
    with pytest.raises(KeyboardInterrupt):
        batch.run(1, **{change: {"model": other_path, "precision": "float16", "report": False}[change]})
    assert batch.processed_indices == [0]


def test_run_batch_reuses_results_until_zip_changes(image_batch, tmp_path):
    image_batch.input_path = shutil.make_archive(tmp_path / "set", "zip", image_batch.input_path)
    image_batch.interrupt()
    image_batch.interrupt(1)
    assert image_batch.processed_indices == [2]
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "in")
    assert len(image_batch.run()) == 4 == len(image_batch.processed_indices)


def test_run_batch_retries_failed_and_corrupt_entries(image_batch):
    (image_batch.input_path / "0.png").write_bytes(b"partly copied")
    image_batch.interrupt(3)
    (image_batch.input_path / "1.png").unlink()
    for entry in image_batch.output_directory.rglob("finished.json"):
        if "2.png" in entry.read_text():
            entry.write_text("{")
    assert "1 of 3 inputs failed" in get_error_message(image_batch.run)
    assert (
        image_batch.processed_indices == [0, 2, 3]
        and not (image_batch.output_directory / RESUME_DIRECTORY_NAME).exists()
    )


def test_run_batch_keeps_cached_results_of_other_inputs(image_batch):
    image_batch.interrupt()
    image_batch.stop_after = None
    classify(image_batch.input_path / "3.png", image_batch.output_directory, image_batch.model)
    image_batch.run()
    assert image_batch.processed_indices == [2, 3]


def test_run_batch_leaves_locked_cache_unchanged(image_batch):
    image_batch.interrupt()
    with FileLock(image_batch.output_directory / f"{RESUME_DIRECTORY_NAME}.lock"):
        assert len(image_batch.run()) == 4 == len(image_batch.processed_indices)
    image_batch.run()
    assert image_batch.processed_indices == [2, 3]


def test_run_batch_ignores_cache_inside_input_directory(image_batch):
    image_batch.output_directory = image_batch.input_path / "results"
    with pytest.raises(KeyboardInterrupt):
        image_batch.run(3, masks=True)
    assert len(image_batch.run(masks=True)) == 4 and image_batch.processed_indices == [3]


def test_detect_resumes_after_sigkill_without_temporary_files(tmp_path, monkeypatch):
    batch = BatchFixture(detect, tmp_path, monkeypatch)
    batch.model = get_pretrained_model_path(LUNG)
    script = Path(sys.executable).with_name("monai-apps")
    with subprocess.Popen(
        [script, "detect", batch.input_path, "-o", batch.output_directory, "--masks", "--report"]
    ) as process:
        while process.poll() is None and not any(batch.output_directory.rglob("finished.json")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not list(batch.output_directory.glob(".*"))
    batch.run()
    assert 0 < len(batch.processed_indices) < 4
    batch.run(output_dir=tmp_path / "unbroken")
    assert read_files(batch.output_directory) == read_files(tmp_path / "unbroken")


def test_classify_prints_output_directory_and_nothing_on_stderr(breast_dataset_dir, breast_model, tmp_path):
    script = Path(sys.executable).with_name("monai-apps")
    command = [
        script,
        "classify",
        breast_dataset_dir / "images/000.png",
        "--model",
        breast_model,
        "-o",
        tmp_path,
    ]
    completed_process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (completed_process.stdout.splitlines()[-1], completed_process.stderr) == (
        f"Results are in {tmp_path}",
        "",
    )


def test_track_progress_logs_total_and_remaining_time(caplog, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        assert list(progress.track_progress("ab", "Analyzing", total=5, initial=3)) == ["a", "b"]
    assert any(re.search(r"Analyzing.* 4/5 \[\d\d:\d\d<\d\d:\d\d", line) for line in caplog.messages)


def test_paginated_report_lists_each_input_once_on_linked_pages(batch, monkeypatch):
    monkeypatch.setattr(html_reports, "ENTRIES_PER_PAGE", 3)
    batch.run()
    first, second = (
        batch.output_directory / html_reports.REPORT_FILE_NAME,
        batch.output_directory / html_reports.PAGE_DIRECTORY_NAME / "2.html",
    )
    names_by_page = [re.findall(r"<h2>.*(\d)\.(?:nii|png)", page.read_text()) for page in (first, second)]
    assert list(map(len, names_by_page)) == [3, 1] and {*names_by_page[0], *names_by_page[1]} == set("0123")
    for page, other_path in ((first, second), (second, first)):
        [link] = set(re.findall(r'href="([^"]+\.html)"', page.read_text()))
        assert (page.parent / link).resolve() == other_path
    batch.run(report=False)
    assert not (batch.output_directory / html_reports.PAGE_DIRECTORY_NAME).exists()

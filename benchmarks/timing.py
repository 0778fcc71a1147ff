"""Stopwatches, and the inputs that several benchmarks share."""

import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch
from ignite.engine import Events
from ignite.handlers import Timer

from monai_apps.config.bundles import get_bundle_directory, run_bundle
from monai_apps.engines.trainer import Trainer
from monai_apps.io.html_reports import PAGE_DIRECTORY_NAME, REPORT_FILE_NAME
from monai_apps.runtime.devices import DeviceContext

SCRIPT = Path(sys.executable).with_name("monai-apps")
LUNG, BREAST = "lung_nodule_cased", "breast_us_ood"

Rows = Iterator[tuple[str, str]]

_RUNS = count()


@dataclass
class Bench:
    """The data folder of docs/development.md, a scratch folder, and where networks run."""

    data: Path
    out: Path
    compute: DeviceContext

    @property
    def options(self) -> dict[str, str]:
        """The settings that choose that device and precision."""
        return {"device": str(self.compute.device), "precision": self.compute.precision}

    @property
    def flags(self) -> list[str]:
        """The same for a command line, with an output folder."""
        return [f"--{name}={value}" for name, value in self.options.items()] + [f"--output-dir={self.out}"]

    @cached_property
    def series(self) -> Path:
        """A native DICOM series."""
        with tarfile.open(self.data / "ct/lidc_dicom/LIDC-IDRI-0001.tar.xz") as archive:
            archive.extractall(self.out / "studies", filter="data")
        return self.out / "studies/LIDC-IDRI-0001"

    @property
    def images(self) -> list[Path]:
        """Whole ultrasound images."""
        return sorted(self.data.glob("us/BrEaST/*/case???.png"))

    def inference(self, bundle: str, inputs: Path, repeats: int = 3) -> str:
        """What `command` measures of a bundle's `inference` run."""
        options = self.options | {"dataset_dir": inputs, "output_dir": self.out}
        options["config_file"] = get_bundle_directory(bundle) / "configs/inference.yaml"
        flags = [f"--{name}={value}" for name, value in options.items()]
        return command(sys.executable, "-Wignore", "-m", "monai.bundle", "run", *flags, repeats=repeats)

    def largest_page(self) -> str:
        """Of the last report."""
        sizes = [
            page.stat().st_size
            for page in (self.out / REPORT_FILE_NAME, *self.out.glob(f"{PAGE_DIRECTORY_NAME}/*"))
        ]
        return f"{len(sizes)} pages of at most {max(sizes) / 1e6:.1f} MB"

    def trainer(self, bundle: str, *overlays: str, handlers: bool = False, **settings: Any) -> Trainer:
        """A bundle's trainer on the real data, not yet run. Without `handlers` it only takes steps."""
        if bundle == LUNG:
            folders = {"dataset_dir": "luna16", "crops_dir": "nodule_crops", "cubes_dir": "nodule_cubes"}
            settings |= {name: self.data / "ct" / folder for name, folder in folders.items()}
            settings |= {"test_folds": 1, "val_folds": 6}
        else:
            settings["dataset_dir"] = self.data / "us/BrEaST"
        if not handlers:
            settings["train#trainer#train_handlers"] = ["@train#handlers#0"]  # the schedule
        settings = {"output_dir": self.out / f"run_{next(_RUNS)}", "training": ["$@train#trainer"]} | settings
        return run_bundle(bundle, "training", overlays, **{"max_epochs": 1} | self.options | settings)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median time of some work, including what it left a GPU to do."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def command(*arguments: object, repeats: int = 3) -> str:
    """The median time of a command, and its peak memory."""
    peaks = [0]

    def run() -> None:
        with psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peaks.append(process.memory_info().rss)
                time.sleep(0.01)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)

    return f"{seconds(run, repeats):.2f} s, {max(peaks) / 1e9:.2f} GB"


def step_seconds(trainer: Trainer) -> tuple[float, float]:
    """The median time of a training step, and the share of all steps' time spent waiting for batches."""
    times: list[tuple[float, float]] = []
    waiting = Timer().attach(
        trainer, Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.GET_BATCH_STARTED
    )
    whole = Timer().attach(trainer, Events.GET_BATCH_STARTED)
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: times.append((whole.value(), waiting.value()))
    )
    trainer.run()
    steps, waits = zip(*times[1:], strict=True)  # the first starts the workers
    return statistics.median(steps), sum(waits) / sum(steps)


def beside(ours: float, peer: float) -> str:
    """A peer's time, and how many times ours it is."""
    return f"{peer:.3g} s ({peer / ours:.3g} times as long)"


def describe_step(step: float, waiting: float) -> str:
    """What `step_seconds` returned, in words."""
    return f"{step:.3g} s, {waiting:.1%} of it waiting for data"

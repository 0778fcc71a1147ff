"""Lung training: preparing scans, waiting for batches, and LUNA16's size."""

import copy
import tempfile
import tracemalloc
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from monai import transforms
from timing import LUNG, Bench, Rows, beside, describe_step, seconds, step_seconds

from monai_apps.geometry.resampling import resample_volume
from monai_apps.lung.datasets.cache import PreprocessingCache
from monai_apps.lung.datasets.layouts import load_dataset
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_nifti
from monai_apps.lung.training.sampler import CurriculumSampler
from monai_apps.lung.training.templates import InsertionPoints

LUNA16_SCANS = 888


def preparation(bench: Bench) -> Rows:
    """One native scan, as NIfTI so that MONAI's reader takes it too."""
    root = bench.out / "one_scan"
    write_nifti(path := root / "images/scan.nii", find_scans([bench.series]).scans[0].read())
    (root / "annotations.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,diameter_mm\nscan,56.2,86.3,-115.9,23\n"
    )
    [case] = load_dataset(root).cases
    ours = seconds(lambda: resample_volume(case.scan.read(), 1.25))
    yield "Reading and resampling a scan", f"{ours:.2f} s"
    whole = seconds(
        lambda: PreprocessingCache(Path(tempfile.mkdtemp(dir=bench.out)), 1.25).prepare_case(case)
    )
    yield "The same with its digest, lungs, labels and cache entry", f"{whole:.2f} s"
    steps = [transforms.LoadImage(ensure_channel_first=True), transforms.Orientation("RAS", labels=None)]
    peer = transforms.Compose([*steps, transforms.Spacing(1.25)])
    yield "MONAI's `LoadImage`, `Orientation` and `Spacing`", beside(ours, seconds(lambda: peer(path)))


def lung_steps(bench: Bench) -> Rows:
    """Once the curriculum has levelled off."""
    step, waiting = step_seconds(bench.trainer(LUNG, steps_per_epoch=60, nodule_share_start=0.45))
    yield "A lung training step", describe_step(step, waiting)


def luna16_size(bench: Bench) -> Rows:
    """Time sampling from the real scans repeated to LUNA16's count, each with a full hard-negative set."""
    trainer, rng = bench.trainer(LUNG), np.random.default_rng(0)
    locations, _, reader = trainer.dataset.batch_transform.transforms[:3]
    default, data = locations.sampler, copy.copy(reader.stores["image"].items)
    data.images = list(islice(cycle(data.scans), LUNA16_SCANS))
    shapes = [scan.load_array("image").shape for scan in data.images]
    tracemalloc.start()
    InsertionPoints(dict(enumerate(data.images)))
    sampler = CurriculumSampler(
        shapes, data.get_foreground(True), default.cell_size, default.foreground_share, default.hard_share
    )
    for index, shape in enumerate(shapes):
        sampler.update_hard(index, rng.integers(shape, size=(300, 3)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield (
        f"The sampler and insertion points of {LUNA16_SCANS} scans, {len(sampler.hard):,} hard cells",
        f"{peak_bytes / 1e6:.0f} MB",
    )
    yield (
        "Sampling 16 cells from them",
        f"{1e6 * seconds(lambda: sampler.draw_batch(1000, rng, 16), 999):.0f} µs",
    )
    steps = iter(range(1000, 2000))
    yield "Building a lung batch", f"{1e3 * seconds(lambda: trainer.dataset[next(steps)], 31):.0f} ms"

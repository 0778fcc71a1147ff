"""Lung detection beside the zoo's detector, through each interface and at ten times the usual size."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import torch
from lung_visits import Motion
from monai.apps.detection.networks.retinanet_network import RetinaNet, resnet_fpn_feature_extractor
from monai.networks.nets import resnet50
from timing import LUNG, SCRIPT, Bench, Rows, beside, command, seconds
from torch.utils.flop_counter import FlopCounterMode

from monai_apps import detect
from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.lung_masks import find_lungs
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.readers.discovery import find_scans
from monai_apps.lung.readers.formats import write_nifti

ZOO_VOXEL_MM3 = 0.703125**2 * 1.25
COPIES = 10
COHORTS = (100, 2000)


def zoo_network_seconds(scan: Volume, device: torch.device, dtype: torch.dtype) -> float:
    """The zoo's RetinaNet on one tile, scaled to the scan. Leaving out its windows' overlap favours it."""
    backbone = resnet50(spatial_dims=3, n_input_channels=1, conv1_t_stride=(2, 2, 1), conv1_t_size=(7, 7, 7))
    features = resnet_fpn_feature_extractor(backbone, 3, returned_layers=[1, 2])
    network = RetinaNet(3, 1, 3, features, (16, 16, 8)).eval().to(device)
    tile = torch.zeros(1, 1, *((512, 512, 192) if device.type == "cuda" else (128, 128, 64)), device=device)
    with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        tiles = scan.array.size * scan.voxel_mm3 / ZOO_VOXEL_MM3 / tile.numel()
        return tiles * seconds(lambda: network(tile), 5)


def detection(bench: Bench) -> Rows:
    """In a process that is already running. A further scan is what each of ten more adds to a batch."""
    compute, scan = bench.compute, find_scans([bench.series]).scans[0].read()
    many, extras = _copies(bench), {"masks": True, "report": True, "dicom": True}

    def further(**options: bool) -> tuple[float, float]:
        one = seconds(lambda: detect(bench.series, bench.out, **bench.options | options))
        batch = seconds(lambda: detect([bench.series, many], bench.out, **bench.options | options))
        return one, (batch - one) / COPIES

    one, ours = further()
    yield "`detect`, DICOM to its tables: one scan; each further one", f"{one:.2f} s; {ours:.2f} s"
    peers = (
        [torch.float16] if compute.device.type == "cuda" else dict.fromkeys([torch.float32, compute.dtype])
    )
    for dtype in peers:
        zoo = zoo_network_seconds(scan, compute.device, dtype)
        yield f"The zoo's RetinaNet, network only, {str(dtype).removeprefix('torch.')}", beside(ours, zoo)
    yield "`detect` with `masks`, `report` and `dicom`", "{:.2f} s; {:.2f} s".format(*further(**extras))
    others = find_scans([bench.data / "ct/other_scanners/images"]).scans
    spent = seconds(lambda: detect([one.path for one in others], bench.out, **bench.options), 1)
    yield f"`detect`, each of {len(others)} NIfTI scans of other scanners", f"{spent / len(others):.2f} s"

    detector = NoduleDetector.load(device_context=compute)
    image = resample_volume(scan, detector.spacing_mm)
    hu = find_lungs(image, "").crop(image).array
    with FlopCounterMode(display=False) as counter:
        detector.predict_logits(hu)
    rate = counter.get_total_flops() / seconds(lambda: detector.predict_logits(hu))
    side = 8192 if compute.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=compute.device, dtype=compute.dtype)
    best = 2 * side**3 / seconds(lambda: matrix @ matrix, 7)
    yield "The lung network's rate", f"{rate / 1e9:.0f} GFLOP/s ({rate / best:.0%} of a matrix product's)"


def detection_commands(bench: Bench) -> Rows:
    """From the start of a new process."""
    yield "`monai-apps detect`", command(SCRIPT, "detect", bench.series, *bench.flags)
    yield "The lung bundle's `inference` run", bench.inference(LUNG, bench.series)

    many = _copies(bench)
    yield f"`monai-apps detect`, {COPIES} series", command(SCRIPT, "detect", many, *bench.flags, repeats=1)
    yield f"The `inference` run, {COPIES} series", bench.inference(LUNG, many, repeats=1)

    scan = find_scans([bench.series]).scans[0].read()
    steps = scan.affine[:3, :3].T / [[8], [1], [1]]
    thin = Volume.from_axis_vectors(np.repeat(scan.array, 8, axis=0), steps, scan.affine[:3, 3])
    write_nifti(path := bench.out / "thin.nii", thin)
    yield (
        f"`monai-apps detect`, {len(thin.array):,} slices",
        command(SCRIPT, "detect", path, *bench.flags, repeats=1),
    )

    tables = {"annotations": "annotations", "excluded": "annotations_excluded", "scans": "seriesuids"}
    flags = [f"--{flag}={bench.data}/ct/luna16/{name}.csv" for flag, name in tables.items()]
    candidates = bench.data / "ct/froc/deeplung_dpn26.csv.gz"
    yield "`monai-apps froc`, 888 scans", command(SCRIPT, "froc", candidates, *flags, "-o", bench.out)


def comparison(bench: Bench) -> Rows:
    """The series against a moved copy of it."""
    [scan], rng = find_scans([bench.series]).scans, np.random.default_rng(0)
    volume = scan.read()
    moved = Motion.draw(volume.get_corners_lps().mean(axis=0), rng).applied(volume)
    (current := bench.out / "current").mkdir()
    for item, hu in zip(scan.stack, moved.array, strict=True):
        image = pydicom.dcmread(item.path)
        image.PixelData = (hu - item.intercept).astype(np.int16).tobytes()
        image.SeriesInstanceUID = "2.25.1"
        image.save_as(current / item.path.name)
    yield "`monai-apps compare`", command(SCRIPT, "compare", bench.series, current, *bench.flags)


def lung_cohort(bench: Bench) -> Rows:
    """Small phantoms, to show what grows with the number of scans."""
    write_nifti(phantom := bench.out / "phantom.nii.gz", create_chest_phantom(0)[0])
    for count in COHORTS:
        (folder := bench.out / f"cohort_{count}").mkdir()
        for number in range(count):
            shutil.copy(phantom, folder / f"{number}.nii.gz")
        spent = command(SCRIPT, "detect", folder, "--report", "--masks", *bench.flags, repeats=1)
        work = f"`monai-apps detect --report --masks`, {count:,} small phantoms (synthetic)"
        yield work, f"{spent}; {bench.largest_page()}"


def _copies(bench: Bench) -> Path:
    if not (many := bench.out / "many").exists():
        many.mkdir()
        for file in bench.series.rglob("*.dcm"):
            dataset = pydicom.dcmread(file)
            for copy in range(1, COPIES + 1):
                dataset.SeriesInstanceUID = f"2.25.{copy}"
                dataset.save_as(many / f"{copy}_{file.name}")
    return many

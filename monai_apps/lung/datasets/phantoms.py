"""Synthetic chest phantoms, for the demo and the tests. They say nothing about real performance."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from monai_apps.geometry.volume import Volume
from monai_apps.io.tables import write_csv
from monai_apps.lung.datasets.findings import create_finding_table
from monai_apps.lung.readers.formats import write_nifti

_SHAPE = (48, 80, 112)
_AXIS_VECTORS = [(0, 0, 2.0), (0, 1.25, 0), (1.25, 0, 0)]
_LUNG_RADII = np.array([24.0, 32.0, 42.0])


def create_chest_phantom(seed: int, nodules: int = 2) -> tuple[Volume, np.ndarray]:
    """Return a small body with lungs, vessels and `nodules` spheres, and their x, y, z and diameter."""
    rng = np.random.default_rng(seed)
    volume = Volume.from_axis_vectors(
        np.full(_SHAPE, -1000.0), _AXIS_VECTORS, rng.uniform(-200, 0, 3).round()
    )
    body_center = volume.to_lps((np.array(_SHAPE) - 1) / 2)
    points = volume.get_points_lps() - body_center
    volume.array[np.linalg.norm(points[..., :2] / (66, 46), axis=-1) < 1] = 30
    lung_centers = np.array([[-31.0, 0, 0], [31.0, 0, 0]])
    for lung_center in lung_centers:
        lung = np.linalg.norm((points - lung_center) / _LUNG_RADII, axis=-1) < 1
        offsets, hu = points[lung] - lung_center, np.full(lung.sum(), -850.0)
        for _ in range(10):
            start, direction = rng.uniform(-0.6, 0.6, 3) * _LUNG_RADII, rng.normal(size=3)
            distance = np.linalg.norm(np.cross(offsets - start, direction), axis=1) / np.linalg.norm(
                direction
            )
            hu[distance < rng.uniform(0.9, 2)] = 0
        volume.array[lung] = hu
    rows = np.empty((nodules, 4))
    for index in range(nodules):
        center, diameter = (
            lung_centers[index % 2] + rng.uniform(-0.45, 0.45, 3) * _LUNG_RADII,
            rng.uniform(6, 12),
        )
        volume.array[np.linalg.norm(points - center, axis=-1) < diameter / 2] = 20
        rows[index] = (*(body_center + center), diameter)
    noisy = ndimage.gaussian_filter(volume.array, 0.6) + rng.normal(0, 15, _SHAPE)
    return volume.with_array(noisy.clip(-1024).astype(np.int16)), rows


def write_phantoms(directory: Path, count: int) -> None:
    """Write `count` phantoms and `annotations.csv` into `directory`. Every fourth has no nodule."""
    tables = []
    for index in range(count):
        volume, nodules = create_chest_phantom(index, nodules=0 if index % 4 == 3 else 2)
        write_nifti(directory / "images" / f"phantom_{index:02d}.nii.gz", volume)
        tables.append(create_finding_table(f"phantom_{index:02d}", nodules))
    write_csv(directory / "annotations.csv", pd.concat(tables))

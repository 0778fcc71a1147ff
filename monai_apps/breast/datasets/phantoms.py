"""Synthetic ultrasound-like images, for the demo and the tests. They say nothing about real performance."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from monai_apps.io.files import atomic_write
from monai_apps.io.tables import write_csv

_SIDE = 128
# Name: width over height, spikiness, brightness inside, brightness below, and whether it counts as malignant.
_KINDS = {
    "oval": (1.7, 0.0, 0.45, 1.0, False),
    "spiculated": (0.8, 0.3, 0.1, 0.35, True),
    "bright": (1.2, 0.0, 1.8, 1.0, False),
    "striped": (1.0, 0.0, 1.0, 1.0, False),
    "normal": (1.0, 0.0, 1.0, 1.0, False),
}


def create_lesion_phantom(kind: str, seed: int) -> tuple[Image.Image, Image.Image]:
    """Return a speckle image with one lesion, and the lesion's mask."""
    rng = np.random.default_rng(seed)
    aspect, spikes, inside, below, _ = _KINDS[kind]
    down, across = np.indices((_SIDE, _SIDE)) - rng.uniform(0.4, 0.6, 2)[:, None, None] * _SIDE
    radius = rng.uniform(16, 22)
    edge = radius * (1 + spikes * np.sin(7 * np.arctan2(down, across) + rng.uniform(0, 6)))
    mask = np.hypot(down * aspect**0.5, across / aspect**0.5) < edge
    echo = np.where(mask, inside, np.where((down > 0) & (np.abs(across) < radius), below, 1.0))
    if kind == "striped":
        echo = echo * (1 + np.sign(np.sin(across / 2.5)))
    speckle = ndimage.gaussian_filter(rng.rayleigh(0.8, mask.shape), (0.5, 1.2))
    pixels = (rng.uniform(100, 130) * ndimage.gaussian_filter(echo, 1) * speckle).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8)), Image.fromarray(mask)


def write_phantoms(directory: Path, count: int, first_seed: int = 0) -> None:
    """Write a long-tailed dataset with `manifest.csv`. The striped images are kept unseen."""
    kinds = ["oval", "spiculated", "oval", "bright", "spiculated", "oval", "striped"]
    rows = []
    for index in range(count):
        kind = kinds[index % len(kinds)]
        names = f"images/{index:03d}.png", f"masks/{index:03d}.png"
        for name, image in zip(names, create_lesion_phantom(kind, first_seed + index), strict=True):
            with atomic_write(directory / name) as partial:
                image.save(partial)
        malignancy = "malignant" if _KINDS[kind][-1] else "benign"
        rows.append((*names, f"phantom {index}", kind, malignancy, "striped" if kind == "striped" else ""))
    columns = ["image", "mask", "patient", "subtype", "malignancy", "unseen"]
    write_csv(directory / "manifest.csv", pd.DataFrame(rows, columns=columns))

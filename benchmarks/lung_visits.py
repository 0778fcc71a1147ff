"""Synthetic visits: a real scan in another position, breath and reconstruction, with pasted nodules."""

from dataclasses import dataclass

import numpy as np
import torch
from lung_nodules import Marked, rescanned
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn.functional import grid_sample, interpolate

from monai_apps.geometry.rasterization import rasterize_mask
from monai_apps.geometry.resampling import resample_to_grid
from monai_apps.geometry.volume import AIR_HU, Volume
from monai_apps.lung.analysis.segmentation import estimate_lung_hu


@dataclass(frozen=True)
class Motion:
    """Takes a point of the second visit to the first.

    The patient lies up to 5 degrees differently about each axis and anywhere on the table. The lungs are up
    to 10% longer or shorter and 3% wider, and waves of 10 to 25 cm move them by about 4 mm along each axis.
    """

    centre: np.ndarray
    offset: np.ndarray
    matrix: np.ndarray
    waves: np.ndarray
    phases: np.ndarray
    amplitudes: np.ndarray

    @classmethod
    def draw(cls, centre: np.ndarray, rng: np.random.Generator) -> Motion:
        """At random."""
        matrix = _turn(rng) * (1 + rng.uniform(-1, 1) * np.array([0.03, 0.03, 0.1]))
        waves = rng.normal(size=(3, 6))
        waves *= 2 * np.pi / rng.uniform(100, 250, 6) / np.linalg.norm(waves, axis=0)
        return cls(
            centre, rng.uniform(-200, 200, 3), matrix, waves, rng.uniform(0, 7, 6), rng.normal(0, 2.3, (6, 3))
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        relative = points - self.offset - self.centre
        return (
            self.centre
            + relative @ self.matrix.T
            + np.sin(relative @ self.waves + self.phases) @ self.amplitudes
        )

    def inverse(self, points: np.ndarray) -> np.ndarray:
        """By fixed-point iteration."""
        guess = points + self.offset
        for _ in range(100):
            guess = guess + 0.5 * (points - self(guess))
        return guess

    def applied(self, volume: Volume) -> Volume:
        """The second visit's scan. Lungs that are larger hold as much tissue, so they are darker."""
        grid = Volume.from_axis_vectors(
            volume.array, volume.affine[:3, :3].T, volume.affine[:3, 3] + self.offset
        )
        last = np.array(volume.array.shape) - 1
        knots = np.stack(np.meshgrid(*(np.linspace(0, end, 48) for end in last), indexing="ij"), -1)
        field = torch.tensor(2 * volume.to_index(self(grid.to_lps(knots))) / last - 1).float().flip(-1)
        field = interpolate(
            field.movedim(-1, 0)[None], volume.array.shape, mode="trilinear", align_corners=True
        )
        tissue = torch.tensor(volume.array - float(AIR_HU)).float()[None, None]
        tissue = grid_sample(tissue, field.movedim(1, -1), padding_mode="border", align_corners=True)[
            0, 0
        ].numpy()
        tissue *= np.interp(tissue, (300, 800), (np.linalg.det(self.matrix), 1))
        return grid.with_array(tissue + AIR_HU)


def turned(volume: Volume, centre: np.ndarray, rng: np.random.Generator) -> Volume:
    """A small volume as if the patient had lain up to 5 degrees differently about each axis."""
    matrix = np.eye(4)
    matrix[:3, :3] = _turn(rng)
    matrix[:3, 3] = centre - matrix[:3, :3] @ centre
    to_index = np.linalg.inv(volume.affine) @ matrix @ volume.affine
    return volume.with_array(
        ndimage.affine_transform(volume.array.astype(np.float32), to_index, mode="nearest")
    )


def reconstructed(volume: Volume, slice_mm: float, rng: np.random.Generator) -> Volume:
    """In other slices and pixels, with a softer or a sharper kernel, and with new noise."""
    volume = rescanned(
        volume, np.array([slice_mm, 0, 0]), rng.uniform(0, 1, 3) * [slice_mm / volume.spacing_mm[0], 0, 0]
    )
    soft = ndimage.gaussian_filter(volume.array, [0, *(0.7 / volume.spacing_mm[1:])])
    sharpness = rng.uniform(0, 2)
    noise = rng.standard_normal(soft.shape, np.float32) * (10 + 15 * sharpness)
    hu = soft + sharpness * (volume.array - soft) + noise
    return volume.with_array(hu.clip(AIR_HU, 3000).round().astype(np.int16))


def paste(host: Volume, donor: Marked, centre: np.ndarray, scale: float) -> np.ndarray:
    """Put a real nodule, enlarged by a factor, into a scan of floats. It displaces air, and leaves tissue.

    Returns:
        The LPS positions of the voxels whose attenuation rose by more than 100 HU, shape (N, 3).
    """
    source = donor.volume.crop_around(donor.sphere[:3], donor.sphere[3] + 5)
    drawn = source.with_array(np.zeros(source.array.shape, bool))
    for reading in donor.outlined.readings:
        rasterize_mask(drawn, reading.mask, True)
    outside_mm = ndimage.distance_transform_edt(~drawn.array, source.spacing_mm)
    lung = estimate_lung_hu(source.array[outside_mm > 2])
    tissue = (source.array - lung) / (40 - lung) * np.clip(2 - outside_mm, 0, 1)
    matrix = np.diag([scale, scale, scale, 1.0])
    matrix[:3, 3] = centre - scale * donor.sphere[:3]
    part, graft = (
        host.crop_around(centre, scale * (donor.sphere[3] + 5)),
        source.with_array(tissue).apply_transform(matrix),
    )
    # A slice shows the mean of its thickness.
    depths = [
        Volume.from_axis_vectors(part.array, part.affine[:3, :3].T, part.to_lps([z, 0, 0]))
        for z in (-1 / 3, 0, 1 / 3)
    ]
    increase_hu = np.mean([resample_to_grid(graft, one) for one in depths], axis=0) * np.maximum(
        40 - part.array, 0
    )
    part.array[:] += increase_hu
    return part.to_lps(np.argwhere(increase_hu > 100))


def _turn(rng: np.random.Generator) -> np.ndarray:
    return Rotation.from_euler("xyz", rng.uniform(-5, 5, 3), degrees=True).as_matrix()

"""CASED's sampler (eq. 1), for any imbalanced segmentation in any number of dimensions.

Images are divided into non-overlapping cells, the paper's M patches. This module knows only their
shapes and where the foreground is, and depends only on NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Decay:
    """A probability that halves its distance from `floor` every `half_life` steps."""

    start: float
    half_life: float
    floor: float = 0.0

    def __call__(self, step: int) -> float:
        """Return the probability at `step`."""
        return self.floor + (self.start - self.floor) * 2 ** (-step / self.half_life)


class Source(Enum):
    """The distribution from which a cell was sampled."""

    FOREGROUND = "foreground"
    HARD = "hard"
    UNIFORM = "uniform"


class Draw(NamedTuple):
    """A cell, as its image's index and its first voxel."""

    image: int
    corner: tuple[int, ...]
    source: Source


class DrawBatch(NamedTuple):
    """Several cells.

    Attributes:
        images: Their images' indices, shape (N,).
        corners: Their first voxels, shape (N, dimensions).
        is_foreground: Whether each came from `Source.FOREGROUND`.
        is_hard: Whether each came from `Source.HARD`.
    """

    images: np.ndarray
    corners: np.ndarray
    is_foreground: np.ndarray
    is_hard: np.ndarray


class CurriculumSampler:
    """Samples cells: initially those with foreground, then increasingly the model's false positives.

    At step t a draw is a foreground cell with probability `foreground_share(t)`, the paper's f_n.
    Otherwise it is a known false positive with probability `hard_share(t)`, and else any cell. With both
    floors at zero the distribution tends to uniform, as the paper requires of a curriculum.

    Memory grows with the number of foreground and hard cells, not with the number of cells.

    Args:
        shapes: The shape of each image.
        foreground: For each image, the indices of its foreground voxels, shape (N, dimensions).
        cell_size: The side of a cell, in voxels.
        foreground_share: The curriculum.
        hard_share: The probability of a hard negative among the other cells.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        foreground: Sequence[np.ndarray],
        cell_size: int,
        foreground_share: Decay,
        hard_share: Decay,
    ) -> None:
        self.cell_size, self.foreground_share, self.hard_share = cell_size, foreground_share, hard_share
        self._grids = -(-np.array(shapes) // cell_size)
        self._offsets = np.cumsum([0, *self._grids.prod(axis=1)])
        cells = [np.unique(self._get_cell_ids(image, foreground[image])) for image in range(len(shapes))]
        self.foreground = np.concatenate(cells)
        self.hard = np.empty(0, np.int64)

    def draw(self, step: int, rng: np.random.Generator) -> Draw:
        """Sample one cell; see `draw_batch`."""
        [image], [corner], [is_foreground], [is_hard] = self.draw_batch(step, rng, 1)
        source = Source.FOREGROUND if is_foreground else Source.HARD if is_hard else Source.UNIFORM
        return Draw(int(image), tuple(corner.tolist()), source)

    def draw_batch(self, step: int, rng: np.random.Generator, count: int) -> DrawBatch:
        """Sample `count` independent cells. If no image has foreground, a foreground draw is uniform."""
        is_foreground = rng.random(count) < self.foreground_share(step)
        is_hard = ~is_foreground & (rng.random(count) < self.hard_share(step)) & bool(len(self.hard))
        cells = rng.integers(self._offsets[-1], size=count)
        for pool, is_selected in ((self.foreground, is_foreground), (self.hard, is_hard)):
            if len(pool) and is_selected.any():
                cells[is_selected] = pool[rng.integers(len(pool), size=np.count_nonzero(is_selected))]
        images = np.searchsorted(self._offsets, cells, side="right") - 1
        grids = self._grids[images]
        strides = grids.prod(axis=1, keepdims=True) // grids.cumprod(axis=1)
        positions = (cells - self._offsets[images])[:, None] // strides % grids
        return DrawBatch(images, positions * self.cell_size, is_foreground, is_hard)

    def update_hard(self, image: int, voxels: np.ndarray, limit: int | None = None) -> None:
        """Replace one image's hard cells by those that contain false-positive voxels.

        Args:
            image: The image's index.
            voxels: The false positives' indices by descending logit, shape (N, dimensions).
            limit: The maximum number of cells, so that no image dominates the hard set.
        """
        cells = self._get_cell_ids(image, voxels)
        cells = cells[np.sort(np.unique(cells, return_index=True)[1])][:limit]
        is_other_image = (self.hard < self._offsets[image]) | (self.hard >= self._offsets[image + 1])
        self.hard = np.union1d(self.hard[is_other_image], cells)

    def state_dict(self) -> dict[str, Any]:
        """Return the hard set, which is the only mutable state."""
        return {"hard": self.hard.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        hard = np.array(state["hard"], np.int64)
        self.hard = hard[hard < self._offsets[-1]]  # another release may have cropped the images otherwise

    def _get_cell_ids(self, image: int, voxels: np.ndarray) -> np.ndarray:
        positions = np.asarray(voxels, np.int64).T // self.cell_size
        return self._offsets[image] + np.ravel_multi_index(tuple(positions), tuple(self._grids[image]))

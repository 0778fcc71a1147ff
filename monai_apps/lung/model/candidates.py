"""Conversion of a logit volume to scored candidates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.special import expit, logit

from monai_apps.geometry.volume import Box, Volume
from monai_apps.lung.analysis.lung_masks import LungMasks
from monai_apps.lung.model.schema import ScoreMethod

MAX_CANDIDATES = 1000
_PEAK_TEMPERATURE = 3.0  # without it, most nodules would score 1.00
_SIZE_SCALE_MM3 = 100.0
_MAX_SIZE_TERM = 4.0  # reached at a diameter of 22 mm
_MAX_POINT_DISTANCE_MM = 2.0
_MIN_POINT_THRESHOLD = 0.02
_BLOCK_SIZE = 4
_FULL_CONNECTIVITY = np.ones((3, 3, 3))


@dataclass(frozen=True)
class Candidate:
    """A connected component of a logit volume.

    Attributes:
        center_lps: The probability-weighted centroid, in millimeters.
        probability: The score, 0 to 1.
        box: The bounding box in `logits`.
        mask: The component's voxels within `box`.
        peak: The maximum logit.
        logits: The whole logit volume.
        is_mass: Whether it was detected at low resolution.
    """

    center_lps: np.ndarray
    probability: float
    box: Box
    mask: np.ndarray
    peak: float
    logits: Volume
    is_mass: bool = False

    @property
    def voxels(self) -> np.ndarray:
        """The indices of the component in `logits`, shape (N, 3)."""
        return np.argwhere(self.mask) + [side.start for side in self.box]

    def is_near(self, point_lps: np.ndarray) -> bool:
        """Return whether the component is within 2 mm, or one voxel if that is more, of `point_lps`."""
        gap_mm = np.linalg.norm(self.logits.to_lps(self.voxels) - point_lps, axis=1).min()
        return bool(gap_mm <= max(_MAX_POINT_DISTANCE_MM, self.logits.spacing_mm.max()))


def find_candidates(
    logits: Volume, threshold: float, score: ScoreMethod, lungs: LungMasks | None = None
) -> list[Candidate]:
    """Return the 26-connected components above `threshold`, by descending score.

    Args:
        logits: The network's output.
        threshold: The voxel probability to exceed.
        score: `mean` is the paper's mean probability. Otherwise the score follows the maximum logit, and so
            is independent of `threshold`.
        lungs: If set, components outside the lungs are discarded.
    """
    candidates = []
    for box, mask in _iterate_components(logits.array > logit(threshold)):
        voxels = np.argwhere(mask) + [side.start for side in box]
        if lungs and not lungs.contains_finding(logits.to_lps(voxels)):
            continue
        values = logits.array[box][mask].astype(float)  # so that confident scores stay distinct
        probabilities = expit(values)
        center = logits.to_lps(probabilities @ voxels / probabilities.sum())
        probability = float(probabilities.mean()) if score == "mean" else convert_logit_to_score(values.max())
        candidates.append(Candidate(center, probability, box, mask, values.max(), logits))
    return sort_by_score(candidates)[:MAX_CANDIDATES]


def find_candidate_at(logits: Volume, point_lps: np.ndarray, threshold: float) -> Candidate | None:
    """Return the best candidate near `point_lps`, with `threshold` lowered for a weak response."""
    peak = logits.crop_around(point_lps, _MAX_POINT_DISTANCE_MM).array.max()
    threshold = min(threshold, max(_MIN_POINT_THRESHOLD, expit(peak) / 3))
    return next(
        (
            candidate
            for candidate in find_candidates(logits, threshold, "peak")
            if candidate.is_near(point_lps)
        ),
        None,
    )


def add_size_term(candidates: list[Candidate], weight: float) -> list[Candidate]:
    """Raise each score's logit by `weight` times a logarithm of the candidate's volume, and sort again.

    The peak logit is no higher in a large nodule than in a small one, but most false positives are small.
    """
    adjusted = []
    for candidate in candidates:
        logits = candidate.logits
        volume_mm3 = np.count_nonzero(logits.array[candidate.box][candidate.mask] > 0) * logits.voxel_mm3
        term = weight * min(np.log1p(volume_mm3 / _SIZE_SCALE_MM3), _MAX_SIZE_TERM)
        adjusted.append(
            replace(
                candidate,
                probability=convert_logit_to_score(_PEAK_TEMPERATURE * logit(candidate.probability) + term),
            )
        )
    return sort_by_score(adjusted) if weight else candidates


def sort_by_score(candidates: list[Candidate]) -> list[Candidate]:
    """Return `candidates` by descending score."""
    return sorted(candidates, key=lambda candidate: -candidate.probability)


def _iterate_components(mask: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each component's box and mask. The input is sparse, so connected blocks are labeled first."""
    voxels = np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))
    blocks = np.zeros(-(-np.array(mask.shape) // _BLOCK_SIZE), bool)
    blocks[tuple(voxels.T // _BLOCK_SIZE)] = True
    groups = ndimage.label(blocks, _FULL_CONNECTIVITY)[0][tuple(voxels.T // _BLOCK_SIZE)]
    for (members,) in ndimage.value_indices(groups).values() if len(groups) else ():
        corner = voxels[members].min(axis=0)
        region = np.zeros(np.ptp(voxels[members], axis=0) + 1, bool)
        region[tuple((voxels[members] - corner).T)] = True
        components, _ = ndimage.label(region, _FULL_CONNECTIVITY)
        for number, box in enumerate(ndimage.find_objects(components), start=1):
            shifted_box = (
                slice(offset + side.start, offset + side.stop)
                for offset, side in zip(corner, box, strict=True)
            )
            yield tuple(shifted_box), components[box] == number


def convert_logit_to_score(peak: float) -> float:
    """Return the temperature-scaled sigmoid of the logit `peak`."""
    return float(expit(peak / _PEAK_TEMPERATURE))


def convert_to_rows(candidates: list[Candidate]) -> np.ndarray:
    """Return the x, y, z and score of each candidate, shape (N, 4)."""
    return np.reshape([(*candidate.center_lps, candidate.probability) for candidate in candidates], (-1, 4))

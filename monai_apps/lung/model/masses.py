"""Detection of masses in a low-resolution volume, and their merging with nodule candidates."""

from dataclasses import replace

import numpy as np

from monai_apps.geometry.resampling import sample_nearest
from monai_apps.geometry.volume import Volume, compute_sphere_diameter
from monai_apps.lung.analysis.lung_masks import MIN_MASS_MM, LungMasks
from monai_apps.lung.model.candidates import Candidate, find_candidates, sort_by_score

_VOXEL_THRESHOLD = 0.5  # the probability at a mass's edge
_MIN_LUNG_FRACTION = 0.25  # a mass may invade the chest wall or the mediastinum
_MIN_MASS_SCORE = 0.6  # a mass with a lower score must not replace a nodule
_MIN_DIAMETER_RATIO = 0.8


def find_masses(logits: Volume, lungs: LungMasks) -> list[Candidate]:
    """Return the components of the low-resolution `logits` that are large and partly inside a lung."""
    return [
        replace(candidate, is_mass=True)
        for candidate in find_candidates(logits, _VOXEL_THRESHOLD, "peak")
        if _compute_diameter_mm(candidate) >= MIN_MASS_MM
        and lungs.contains_finding(points := logits.to_lps(candidate.voxels))
        and lungs.compute_fraction_inside(points) >= _MIN_LUNG_FRACTION
    ]


def merge_masses(nodules: list[Candidate], masses: list[Candidate]) -> list[Candidate]:
    """Return one list by descending score, in which each confident mass replaces the nodules inside it."""
    candidates = list(nodules)
    for mass in masses:
        if mass.probability < _MIN_MASS_SCORE:
            continue
        mass_mask = mass.logits.with_array(np.zeros(mass.logits.array.shape, bool))
        mass_mask.array[mass.box] = mass.mask
        fragments = [
            item
            for item in candidates
            if sample_nearest(mass_mask, item.logits.to_lps(item.voxels)).mean() > 0.3
        ]
        # The full-resolution mask is more accurate if it is nearly complete.
        complete = [
            item
            for item in fragments
            if _compute_diameter_mm(item) > _MIN_DIAMETER_RATIO * _compute_diameter_mm(mass)
        ]
        best = replace([*complete, mass][0], probability=max(item.probability for item in (mass, *fragments)))
        candidates = [item for item in candidates if not any(item is fragment for fragment in fragments)] + [
            best
        ]
    return sort_by_score(candidates)


def _compute_diameter_mm(candidate: Candidate) -> float:
    inside = candidate.logits.array[candidate.box][candidate.mask] > 0
    return compute_sphere_diameter(inside.sum() * candidate.logits.voxel_mm3)

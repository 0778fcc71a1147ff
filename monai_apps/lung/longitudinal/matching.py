"""Matching the findings of two scans, such that every finding of either scan is in exactly one match."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from monai_apps.geometry.resampling import sample_nearest
from monai_apps.geometry.volume import AIR_HU, Volume, apply_affine, create_translation
from monai_apps.lung.analysis.anatomy import Anatomy
from monai_apps.lung.analysis.measurements import Nodule, measure_mask
from monai_apps.lung.analysis.segmentation import refine_mask, segment_candidate
from monai_apps.lung.longitudinal.registration import Registration
from monai_apps.lung.model.candidates import Candidate, convert_to_rows
from monai_apps.runtime.threads import parallel_map

_MIN_CANDIDATE_SCORE = 0.35  # below this, a candidate at the registered position is usually a vessel
_MAX_CENTER_DISTANCE_MM = 3.0
_MIN_OVERLAP_FRACTION = 0.3
_MIN_COVERED_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class TimePoint:
    """One scan and the detector's output for it.

    Attributes:
        volume: HU on the scan's own grid.
        anatomy: That of `volume`.
        candidates: All candidates, in descending order of score.
        slice_mm: The slice thickness or spacing, whichever is larger.
        diameter_offset_mm: The detector's; see `segment_candidate`.
    """

    volume: Volume
    anatomy: Anatomy
    candidates: list[Candidate]
    slice_mm: float
    diameter_offset_mm: float


@dataclass(frozen=True, eq=False)
class Observation:
    """One position in one scan.

    Attributes:
        time_point: The scan.
        position_lps: The position in that scan's coordinates, in millimeters.
        nodule: The nodule there, if any.
        initial_mask: The nodule's mask before `refine_mask`.
        is_covered: Whether the scan contains the whole finding.
    """

    time_point: TimePoint
    position_lps: np.ndarray
    nodule: Nodule | None = None
    initial_mask: Volume | None = None
    is_covered: bool = True

    @property
    def diameter_mm(self) -> float:
        """The nodule's mean diameter, or 0 without a nodule."""
        return self.nodule.mean_diameter_mm if self.nodule else 0.0

    @property
    def mask(self) -> Volume:
        """The nodule's mask. The observation must have a nodule."""
        assert self.nodule
        return self.nodule.mask

    def with_mask(self, mask: Volume) -> Observation:
        """Return an observation of the nodule in `mask`, in the same scan."""
        nodule = measure_mask(mask, self.time_point.volume, self.time_point.anatomy)
        return replace(self, position_lps=nodule.center_lps, nodule=nodule, initial_mask=mask)


@dataclass(frozen=True, eq=False)
class Match:
    """Corresponding observations in two scans, at least one of which has a nodule.

    Attributes:
        source, target: The observations. In `match_findings`'s results, the prior and the current one.
        affine: The local 4 x 4 matrix from the source's LPS coordinates to the target's.
        is_confirmed: Whether the surrounding lung confirms `affine`.
        is_partitioned: Whether a nodule is part of a finding that matches several in the other scan.
    """

    source: Observation
    target: Observation
    affine: np.ndarray
    is_confirmed: bool
    is_partitioned: bool = False

    def swap_scans(self) -> Match:
        """Return the match with source and target exchanged."""
        return replace(self, source=self.target, target=self.source, affine=np.linalg.inv(self.affine))


def match_findings(
    prior: TimePoint, current: TimePoint, registration: Registration, threshold: float
) -> list[Match]:
    """Return a match for every finding whose score exceeds `threshold` in either scan.

    Findings are first paired one to one, in descending order of overlap. A remaining finding that lies inside
    a finding of the other scan gets a partition of that finding's mask.

    Args:
        prior: The earlier scan.
        current: The later scan.
        registration: From `current` to `prior`.
        threshold: The score above which a candidate is a finding.
    """
    prior_findings, current_findings = (_observe_findings(scan, threshold) for scan in (prior, current))
    matches: list[Match] = []

    def is_matched(finding: Observation) -> bool:
        return any(finding in (match.source, match.target) for match in matches)

    def order_by_time(match: Match) -> Match:
        return match if match.source.time_point is prior else match.swap_scans()

    # A nodule that has grown asymmetrically may be matched from the prior scan only, so both are projected.
    projections: list[Match] = []
    for findings, other_findings, other_scan, direction in (
        (current_findings, prior_findings, prior, registration),
        (prior_findings, current_findings, current, registration.invert()),
    ):
        pending = [
            _project_finding(finding, other_scan, direction)
            for finding in findings
            if not is_matched(finding)
        ]
        projections += pending
        pairs = [replace(match, target=other) for match in pending for other in other_findings]
        scores = np.array([_score_pair(pair) for pair in pairs])
        for index in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]:
            if not (is_matched(pairs[index].source) or is_matched(pairs[index].target)):
                matches.append(order_by_time(pairs[index]))
    for projection in projections:
        if not is_matched(projection.source):
            other_findings = current_findings if projection.source.time_point is prior else prior_findings
            matches.append(order_by_time(_match_remaining(projection, other_findings, threshold)))
    for _ in range(2):  # once in each direction
        matches = [match.swap_scans() for match in _partition_sources(matches)]
    return [
        _check_target_coverage(_check_target_coverage(match).swap_scans()).swap_scans() for match in matches
    ]


def align_centers(source: Observation, target: Observation, affine: np.ndarray) -> np.ndarray:
    """Return `affine`, translated so that it maps the position of `source` to that of `target`."""
    return create_translation(target.position_lps - apply_affine(affine, source.position_lps)) @ affine


def _observe_findings(scan: TimePoint, threshold: float) -> list[Observation]:
    candidates = [candidate for candidate in scan.candidates if candidate.probability > threshold]
    with parallel_map(partial(_observe_candidate, scan), candidates) as observations:
        return list(observations)


def _observe_candidate(scan: TimePoint, candidate: Candidate) -> Observation:
    initial_mask = segment_candidate(candidate, scan.diameter_offset_mm)
    nodule = measure_mask(refine_mask(initial_mask, scan.volume), scan.volume, scan.anatomy)
    return Observation(
        scan, candidate.center_lps, nodule, initial_mask, _is_covered(nodule.mask, scan.volume)
    )


def _project_finding(finding: Observation, scan: TimePoint, registration: Registration) -> Match:
    """Return the match of `finding` with its registered position in `scan`, without a nodule there."""
    candidates = [candidate for candidate in scan.candidates if candidate.probability > _MIN_CANDIDATE_SCORE]
    hints_lps = convert_to_rows(candidates)[:, :3]
    affine, is_confirmed = registration.locate_nodule(finding.position_lps, finding.diameter_mm, hints_lps)
    is_covered = _is_covered(finding.mask.apply_transform(affine), scan.volume)
    target = Observation(scan, apply_affine(affine, finding.position_lps), is_covered=is_covered)
    return Match(finding, target, affine, is_confirmed)


def _measure_center_distance(match: Match) -> float:
    return float(
        np.linalg.norm(apply_affine(match.affine, match.source.position_lps) - match.target.position_lps)
    )


def _measure_overlap(match: Match) -> float:
    """Return the fraction of the source's mask that lies inside the target's."""
    if _measure_center_distance(match) > match.source.diameter_mm + match.target.diameter_mm:
        return 0.0
    mask = match.source.mask.apply_transform(match.affine)
    return float(sample_nearest(match.target.mask, mask.to_lps(np.argwhere(mask.array))).mean())


def _score_pair(match: Match) -> float:
    """Return a score that increases with the Dice coefficient, or 0 if the nodules do not correspond."""
    assert match.source.nodule and match.target.nodule
    volumes_mm3 = match.source.nodule.volume_mm3, match.target.nodule.volume_mm3
    intersection_mm3, distance_mm = _measure_overlap(match) * volumes_mm3[0], _measure_center_distance(match)
    if intersection_mm3 < _MIN_OVERLAP_FRACTION * min(volumes_mm3) and distance_mm > _MAX_CENTER_DISTANCE_MM:
        return 0.0
    return 2 * intersection_mm3 / sum(volumes_mm3) + 0.01 / (1 + distance_mm)


def _match_remaining(projection: Match, findings: list[Observation], threshold: float) -> Match:
    """Match with the finding that contains the source, or else with a candidate at or below `threshold`."""
    pairs = [replace(projection, target=finding) for finding in findings]
    if pairs and _measure_overlap(best_pair := max(pairs, key=_measure_overlap)) >= _MIN_OVERLAP_FRACTION:
        return best_pair
    scan, position_lps = projection.target.time_point, projection.target.position_lps
    mask = projection.source.mask.apply_transform(projection.affine)
    for candidate in scan.candidates if projection.target.is_covered else []:
        if _MIN_CANDIDATE_SCORE < candidate.probability <= threshold and (
            np.linalg.norm(candidate.center_lps - position_lps) < _MAX_CENTER_DISTANCE_MM
            or sample_nearest(mask, candidate.center_lps)
            or candidate.is_near(position_lps)
        ):
            return replace(projection, target=_observe_candidate(scan, candidate))
    return projection


def _partition_sources(matches: list[Match]) -> list[Match]:
    """Divide each source that is in several matches, assigning every voxel to the nearest target's mask."""
    results = []
    for match in matches:
        group = [other for other in matches if other.source is match.source]
        if len(group) > 1:
            mask = match.source.mask
            points_lps = mask.to_lps(np.argwhere(mask.array))
            distances_mm = [
                KDTree(other.target.mask.to_lps(np.argwhere(other.target.mask.array))).query(
                    apply_affine(other.affine, points_lps)
                )[0]
                for other in group
            ]
            partition = mask.array.copy()
            partition[mask.array] = distances_mm[group.index(match)] <= np.min(distances_mm, axis=0)
            source = match.source.with_mask(mask.with_array(partition)) if partition.any() else match.source
            match = replace(match, source=source, is_partitioned=True)
        results.append(match)
    return results


def _check_target_coverage(match: Match) -> Match:
    """Mark the target as not covered if its scan truncates the source's mask, which its own may not show."""
    if not match.source.nodule or _is_covered(
        match.source.mask.apply_transform(match.affine), match.target.time_point.volume
    ):
        return match
    return replace(match, target=replace(match.target, is_covered=False))


def _is_covered(mask: Volume, scan: Volume) -> bool:
    """Return whether `mask` lies between the end slices of `scan` and outside its padding."""
    points_lps = mask.to_lps(np.argwhere(mask.array))
    indices = scan.to_index(points_lps)
    is_inside = ((indices > 0) & (indices < np.array(scan.array.shape) - 1)).all(axis=1)
    padding_fraction = np.mean(sample_nearest(scan, points_lps) <= AIR_HU)
    return bool(is_inside.mean() >= _MIN_COVERED_FRACTION and padding_fraction < _MIN_COVERED_FRACTION)

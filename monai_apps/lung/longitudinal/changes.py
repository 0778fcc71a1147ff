"""Classifying the change of each finding between two scans.

The detector's masks are noisy, so a change in diameter counts only if the tissue confirms it; see
`TissueComparison`. A nodule that is missed or badly segmented in one scan is therefore still stable.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from monai_apps.geometry.volume import apply_affine, create_translation
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.axes import measure_axial_axes
from monai_apps.lung.analysis.segmentation import refine_mask
from monai_apps.lung.longitudinal.matching import Match, Observation, TimePoint, align_centers, match_findings
from monai_apps.lung.longitudinal.registration import Registration
from monai_apps.lung.longitudinal.tissue import TissueComparison
from monai_apps.lung.readers.validation import is_thick

_RELATIVE_REPEATABILITY = 0.1  # of a large nodule's mean diameter; see benchmarks/lung_changes.py
# The diameter change that the tissue must imply, in multiples of `compute_change_limit`: to confirm the
# masks' change, and to establish a change that the masks do not show.
_CONFIRMING_FACTOR, _OVERRULING_FACTOR = 0.6, 1.25
_MIN_RETAINED_FRACTION = 0.35  # with less of a nodule's tissue, the other scan does not have the nodule
_MAX_OPACIFIED_FRACTION = 0.3
_MIN_TYPED_MM = 6.0  # a smaller nodule's solid component depends on the slice positions
_MAX_REGISTRATION_ERROR_MM = 8.0
_MAX_DIAMETER_RATIO = 1.5


class Change(StrEnum):
    """In descending order of urgency."""

    GROWN = "grown"
    NEW = "new"
    NOT_COVERED = "not covered"
    STABLE = "stable"
    SHRUNK = "shrunk"
    GONE = "gone"


@dataclass(frozen=True)
class Track:
    """One finding in both scans.

    Attributes:
        prior, current: The observations.
        apparent_change: The change as measured.
        solid_part_grew: Whether the solid component's diameter increased by more than 1.5 mm.
        is_measurable: False if fluid, consolidation or motion may explain `apparent_change`.
        uncertainties: Reasons why the evidence is unreliable. With any, the category is not lowered.
        remarks: Other information for the radiologist.
    """

    prior: Observation
    current: Observation
    apparent_change: Change
    solid_part_grew: bool = False
    is_measurable: bool = True
    uncertainties: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def change(self) -> Change:
        """The reported change."""
        return self.apparent_change if self.is_measurable else Change.NOT_COVERED

    @property
    def note(self) -> str:
        """The remarks, the uncertainties and both nodules' notes."""
        nodule_notes = [item.nodule.note for item in (self.current, self.prior) if item.nodule]
        return "; ".join(filter(None, dict.fromkeys([*self.remarks, *self.uncertainties, *nodule_notes])))

    def compute_category(self, days: int | None) -> str:
        """Return the Lung-RADS category at a follow-up after `days`, which is None if unknown."""
        prior, current = self.prior.nodule, self.current.nodule
        baseline_categories = [nodule.category for nodule in (prior, current) if nodule]
        if current and self.apparent_change is Change.NEW:
            category = lung_rads.categorize_new(current.size)
        elif current and self.apparent_change is Change.GROWN:
            grown_category = lung_rads.categorize_grown(current.size, self.solid_part_grew)
            category = lung_rads.select_highest([grown_category, *baseline_categories])
        elif self.uncertainties:
            category = lung_rads.select_highest(baseline_categories)
        elif prior and current:
            category = lung_rads.categorize_not_grown(prior.size, current.size, days)
        else:
            category = lung_rads.NEGATIVE
        return lung_rads.categorize_scan([category], is_complete=self.change is not Change.NOT_COVERED)

    def compute_doubling_days(self, days: int | None) -> float | None:
        """Return the volume doubling time of a nodule whose size changed; negative if it shrank."""
        prior, current = self.prior.nodule, self.current.nodule
        if not (days and prior and current and self.change in (Change.GROWN, Change.SHRUNK)):
            return None
        doublings = np.log2(current.volume_mm3 / prior.volume_mm3)
        is_consistent = doublings and (doublings > 0) == (self.change is Change.GROWN)
        return float(days / doublings) if is_consistent else None


def compute_change_limit(diameter_mm: float) -> float:
    """Return the difference in millimeters that a change must exceed: Lung-RADS's, or the repeatability."""
    return max(lung_rads.GROWTH_MM, _RELATIVE_REPEATABILITY * diameter_mm)


def track_findings(
    prior: TimePoint, current: TimePoint, registration: Registration, threshold: float
) -> list[Track]:
    """Return a track for every finding of either scan. See `match_findings` for the arguments."""
    tracks = {
        match: _classify_match(match) for match in match_findings(prior, current, registration, threshold)
    }
    # A new and a gone finding of similar size at nearly the same position are one misregistered nodule.
    for new_match in [match for match, track in tracks.items() if track.change is Change.NEW]:
        for match in [match for match, track in tracks.items() if track.change is Change.GONE]:
            smaller_mm, larger_mm = sorted([match.source.diameter_mm, new_match.target.diameter_mm])
            distance_mm = np.linalg.norm(match.target.position_lps - new_match.target.position_lps)
            if distance_mm < _MAX_REGISTRATION_ERROR_MM and larger_mm < _MAX_DIAMETER_RATIO * smaller_mm:
                affine = align_centers(match.source, new_match.target, match.affine)
                tracks[match] = _classify_match(
                    Match(match.source, new_match.target, affine, is_confirmed=False)
                )
                del tracks[new_match]
                break
    return list(tracks.values())


def _classify_match(match: Match) -> Track:
    """Return the track of a match whose source is the prior scan."""
    prior, current = match.source, match.target
    if not (prior.is_covered and current.is_covered):
        reason = f"the {'current' if prior.is_covered else 'prior'} scan does not cover the whole finding"
        return Track(prior, current, Change.NOT_COVERED, uncertainties=(reason,))
    tissue = TissueComparison.from_match(match)
    for role, comparison, other in (("current", tissue, prior), ("prior", tissue.swap_scans(), current)):
        if other.nodule and comparison.opacified_fraction > _MAX_OPACIFIED_FRACTION:
            return _classify_obscured(prior, current, role)
    track = _measure_change(match, tissue)
    if _has_motion(prior) or _has_motion(current):
        track = _discount_motion(track)
    return replace(track, uncertainties=(*track.uncertainties, *_list_uncertainties(track, match, tissue)))


def _classify_obscured(prior: Observation, current: Observation, obscured_role: str) -> Track:
    reason = f"fluid or consolidation obscures it in the {obscured_role} scan, so its size is unreliable"
    has_grown = prior.nodule and _is_change(prior.diameter_mm, current.diameter_mm)
    apparent_change = Change.GROWN if has_grown else Change.NOT_COVERED
    return Track(prior, current, apparent_change, is_measurable=False, uncertainties=(reason,))


def _measure_change(match: Match, tissue: TissueComparison) -> Track:
    """Return the track that the diameters and the tissue support."""
    has_both = bool(match.source.nodule and match.target.nodule)
    is_increase = match.target.diameter_mm > match.source.diameter_mm
    if has_both and (tissue.lost_fraction or tissue.swap_scans().lost_fraction):
        is_increase = not tissue.lost_fraction
    # From here on, the source is the scan with the larger nodule.
    match, tissue = (match.swap_scans(), tissue.swap_scans()) if is_increase else (match, tissue)
    larger, smaller = match.source, match.target
    if not smaller.nodule and tissue.retained_fraction < _MIN_RETAINED_FRACTION:
        return Track(smaller, larger, Change.NEW) if is_increase else Track(larger, smaller, Change.GONE)

    implied_mm = larger.diameter_mm * tissue.diameter_ratio
    implied_change = (larger.diameter_mm - implied_mm) / compute_change_limit(implied_mm)
    is_confirmed = implied_change > _CONFIRMING_FACTOR
    if not smaller.nodule or (not is_confirmed and _is_change(smaller.diameter_mm, larger.diameter_mm)):
        smaller = _transfer_mask(match, tissue.diameter_ratio if is_confirmed else 1)
    elif not is_confirmed and _is_change(larger.diameter_mm, smaller.diameter_mm):
        larger = _transfer_mask(match.swap_scans(), 1)
    prior, current = (smaller, larger) if is_increase else (larger, smaller)
    assert prior.nodule and current.nodule
    solid_part_grew = round(current.nodule.solid_mm - prior.nodule.solid_mm, 1) > lung_rads.GROWTH_MM
    change = Change.GROWN if is_increase else Change.SHRUNK
    if is_confirmed and _is_change(smaller.diameter_mm, larger.diameter_mm):
        return Track(prior, current, change, solid_part_grew)
    if is_increase and solid_part_grew and current.diameter_mm >= _MIN_TYPED_MM and tissue.is_source_denser:
        return Track(prior, current, Change.GROWN, True, remarks=("its solid part has grown",))
    if implied_change > 1:
        reason = f"its tissue has {'increased' if is_increase else 'decreased'} more than the sizes show"
        change = change if implied_change > _OVERRULING_FACTOR else Change.STABLE
        return Track(prior, current, change, solid_part_grew, uncertainties=(reason,))
    if round(abs(current.diameter_mm - prior.diameter_mm), 1) > lung_rads.GROWTH_MM:
        reason = "the sizes differ, but within measuring error"
        return Track(prior, current, Change.STABLE, uncertainties=(reason,))
    return Track(prior, current, Change.STABLE)


def _transfer_mask(match: Match, scale: float) -> Observation:
    """Return the target, segmented from the source's initial mask after scaling that by `scale`."""
    source = match.source
    assert source.initial_mask
    # The affine's rotation is omitted, as it would tilt the mask's slices.
    matrix = create_translation(apply_affine(match.affine, source.position_lps)) @ np.diag(
        [scale, scale, scale, 1]
    )
    mask = source.initial_mask.apply_transform(matrix @ create_translation(-source.position_lps))
    return match.target.with_mask(refine_mask(mask, match.target.time_point.volume))


def _has_motion(observation: Observation) -> bool:
    z, radius_mm = observation.position_lps[2], observation.diameter_mm / 2
    motion_ranges = observation.time_point.anatomy.motion_ranges
    return any(start_z - radius_mm <= z <= stop_z + radius_mm for start_z, stop_z in motion_ranges)


def _discount_motion(track: Track) -> Track:
    """Return `track` as stable if its axial diameters agree, which motion along z does not affect."""
    track = replace(track, uncertainties=("respiratory motion makes its size unreliable",), remarks=())
    if track.prior.nodule and track.current.nodule:
        diameters_mm = sorted(np.mean(measure_axial_axes(item.mask)) for item in (track.prior, track.current))
        if track.change is Change.STABLE or not _is_change(*diameters_mm):
            return replace(track, apparent_change=Change.STABLE)
    return replace(track, is_measurable=False, remarks=(f"it appears {track.change}",))


def _list_uncertainties(track: Track, match: Match, tissue: TissueComparison) -> list[str]:
    prior, current = track.prior.nodule, track.current.nodule
    is_detected_in_both = match.source.nodule and match.target.nodule
    may_be_lowered = track.change in (Change.STABLE, Change.SHRUNK, Change.GONE)
    slice_mm = max(item.time_point.slice_mm for item in (track.prior, track.current))
    is_obscured = not prior and tissue.opacified_fraction > _MAX_OPACIFIED_FRACTION
    conditions = {
        "the surrounding lung differs too, so the matching position is uncertain": not (
            match.is_confirmed or is_detected_in_both
        ),
        "it is merged with a neighbor in one scan, so its size there is approximate": match.is_partitioned,
        "it lies in new fluid or consolidation": is_obscured,
        "solid tissue remains at its position": not current and tissue.has_target_remnant,
        f"slices of {slice_mm:.3g} mm are too thick to lower its category": may_be_lowered
        and is_thick(slice_mm),
        "its type differs between the scans": may_be_lowered
        and prior
        and current
        and prior.type != current.type
        and prior.category != current.category,
        "metal prevents a reliable comparison": any(
            nodule and nodule.has_metal for nodule in (prior, current)
        ),
        "a cavity has formed": prior and current and current.has_cavity and not prior.has_cavity,
    }
    return [reason for reason, applies in conditions.items() if applies]


def _is_change(smaller_mm: float, larger_mm: float) -> bool:
    return round(larger_mm - smaller_mm, 1) > compute_change_limit(smaller_mm)

"""The size, type and category of a nodule."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monai_apps.errors import warn
from monai_apps.geometry.resampling import reorient_volume
from monai_apps.geometry.volume import Volume, compute_sphere_diameter
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.anatomy import Anatomy
from monai_apps.lung.analysis.axes import measure_axes
from monai_apps.lung.analysis.density import measure_density
from monai_apps.lung.analysis.lung_rads import NoduleType
from monai_apps.lung.analysis.segmentation import refine_mask, segment_candidate
from monai_apps.lung.analysis.sides import Side, determine_side
from monai_apps.lung.datasets.findings import POSITION_COLUMNS
from monai_apps.lung.model.candidates import Candidate

SIZE_BANDS = {"under 6 mm": 0, "6 to 8 mm": 6, "8 to 15 mm": 8, "15 mm and over": 15}

_ROUNDED_COLUMNS = ["diameter_mm", "long_axis_mm", "volume_mm3", "mean_hu", "short_axis_mm"]
_UNROUNDED_COLUMNS = ["probability", "side", "solid_mm", "category", "mean_diameter_mm", "note"]


@dataclass(frozen=True)
class Nodule:
    """A measured finding.

    Attributes:
        center_lps: The center of mass, in millimeters.
        probability: The candidate's score, or NaN if the network did not segment it.
        side: The lung that contains it.
        long_axis_mm: The longest chord in any plane; see `measure_axes`.
        short_axis_mm: The longest perpendicular chord in the same plane.
        volume_mm3: The volume of `mask`.
        mean_hu: The mean attenuation of its core, in the scan's own voxels; see `Density`.
        type: Its composition.
        solid_mm: The mean diameter of its solid component, which is 0 for ground glass.
        mask: Its segmentation, on a small grid that is finer than the network's.
        may_be_solid, has_metal, has_cavity: See `Density`.
    """

    center_lps: np.ndarray
    probability: float
    side: Side
    long_axis_mm: float
    short_axis_mm: float
    volume_mm3: float
    mean_hu: float
    type: NoduleType
    solid_mm: float
    mask: Volume
    may_be_solid: bool = False
    has_metal: bool = False
    has_cavity: bool = False

    @property
    def diameter_mm(self) -> float:
        """The diameter of the sphere with the same volume, as in LUNA16."""
        return compute_sphere_diameter(self.volume_mm3)

    @property
    def mean_diameter_mm(self) -> float:
        """The mean of the long and short axes, to one decimal, as in Lung-RADS."""
        return _compute_mean_diameter(self.long_axis_mm, self.short_axis_mm)

    @property
    def size(self) -> lung_rads.NoduleSize:
        """The properties that determine its category."""
        return lung_rads.NoduleSize(self.type, self.mean_diameter_mm, self.solid_mm, self.may_be_solid)

    @property
    def category(self) -> str:
        """The Lung-RADS category at a baseline screen."""
        return lung_rads.categorize_baseline(self.size)

    @property
    def note(self) -> str:
        """Why `category` or the measurements need review, or an empty string."""
        is_raised = self.category != lung_rads.categorize_baseline(replace(self.size, may_be_solid=False))
        notes = {
            f"type {self.type} is uncertain, so the category is that of a solid nodule": is_raised,
            "metal, such as a marker, makes the type and size unreliable": self.has_metal,
            "the size includes a cavity": self.has_cavity,
        }
        return "; ".join(note for note, applies in notes.items() if applies)

    def to_row(self) -> dict[str, Any]:
        """Return its cells of `nodules.csv`, except those that `create_finding_rows` adds from the scan."""
        return (
            dict(zip(POSITION_COLUMNS, self.center_lps.round(2).tolist(), strict=True))
            | {name: round(getattr(self, name), 2) for name in _ROUNDED_COLUMNS}
            | {name: getattr(self, name) for name in _UNROUNDED_COLUMNS}
            | {"type": self.type.value}
        )


def measure_findings(candidates: list[Candidate], scan: Volume, offset_mm: float) -> list[Nodule]:
    """Measure each candidate in `scan`, and warn about the scan's anatomy and each finding's `note`."""
    anatomy = Anatomy(scan)
    anatomy.warn_about_scan()
    nodules = [measure_candidate(candidate, scan, offset_mm, anatomy) for candidate in candidates]
    for note in dict.fromkeys(nodule.note for nodule in nodules if nodule.note):
        numbers = [str(number) for number, nodule in enumerate(nodules, start=1) if nodule.note == note]
        warn(f"{'finding' if len(numbers) == 1 else 'findings'} {', '.join(numbers)}: {note}")
    return nodules


def measure_candidate(
    candidate: Candidate, scan: Volume, offset_mm: float = 0.0, anatomy: Anatomy | None = None
) -> Nodule:
    """Segment and measure `candidate`. See `segment_candidate` and `measure_mask` for the arguments."""
    nodule = measure_mask(refine_mask(segment_candidate(candidate, offset_mm), scan), scan, anatomy)
    return replace(nodule, center_lps=candidate.center_lps, probability=candidate.probability)


def measure_mask(mask: Volume, scan: Volume, anatomy: Anatomy | None = None) -> Nodule:
    """Measure the nodule in a mask.

    Args:
        mask: A boolean volume on any grid. It must not be empty.
        scan: HU on the scan's own grid.
        anatomy: That of `scan`, to share between its nodules.
    """
    mask, anatomy = reorient_volume(mask.crop_to_foreground(1)), anatomy or Anatomy(scan)
    centroid_lps = mask.to_lps(np.argwhere(mask.array).mean(axis=0))
    long_axis_mm, short_axis_mm = measure_axes(mask, anatomy.scan.spacing_mm[0])
    diameter_mm, density = _compute_mean_diameter(long_axis_mm, short_axis_mm), measure_density(mask, scan)
    subsolid_mm = {NoduleType.GROUND_GLASS: 0.0, NoduleType.PART_SOLID: round(density.solid_mm, 1)}
    return Nodule(
        center_lps=centroid_lps,
        probability=np.nan,
        side=determine_side(anatomy, centroid_lps),
        long_axis_mm=long_axis_mm,
        short_axis_mm=short_axis_mm,
        volume_mm3=float(mask.array.sum() * mask.voxel_mm3),
        mean_hu=density.core_hu,
        type=density.type,
        solid_mm=min(subsolid_mm.get(density.type, diameter_mm), diameter_mm),
        mask=mask,
        may_be_solid=density.may_be_solid,
        has_metal=density.has_metal,
        has_cavity=density.has_cavity,
    )


def get_size_band(diameter_mm: float) -> str:
    """Return the key of `SIZE_BANDS` whose range contains `diameter_mm`."""
    return [name for name, min_mm in SIZE_BANDS.items() if diameter_mm >= min_mm][-1]


def _compute_mean_diameter(long_mm: float, short_mm: float) -> float:
    return round((round(long_mm, 2) + round(short_mm, 2)) / 2, 1)

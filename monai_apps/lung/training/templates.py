"""The inputs of copy-paste augmentation: nodule templates, and the points where they may be inserted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from monai_apps.geometry.volume import AIR_HU, read_block
from monai_apps.lung.datasets.cache import CachedCase
from monai_apps.lung.datasets.labels import NODULE

SOFT_TISSUE_HU = 40.0

_DEFAULT_LUNG_HU = -850.0
_MIN_SOLID_DENSITY = 0.65
_JUXTAPLEURAL_PROBABILITY = 0.3


@dataclass(frozen=True, eq=False)
class SourceNodule:
    """One labeled nodule of a cached case.

    Attributes:
        source: The case.
        annotation: LPS x, y, z and diameter, in millimeters.
        center: Its fractional voxel index in the case.
        diameter_voxels: Its diameter in the case's voxels.
    """

    source: CachedCase
    annotation: np.ndarray
    center: np.ndarray
    diameter_voxels: float

    def read_context(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the HU and the mask in a cube around the nodule. Outside the case, HU is below air."""
        size = 2 * int(np.ceil(0.8 * self.diameter_voxels + 3))
        corner = np.round(self.center - (size - 1) / 2).astype(int)
        hu = read_block(self.source.load_array("image"), corner, (size,) * 3, fill=AIR_HU - 1).astype(
            np.float32
        )
        return hu, read_block(self.source.load_array("label"), corner, (size,) * 3, fill=0) == NODULE

    @cached_property
    def template(self) -> dict[str, np.ndarray]:
        """`tissue` and `label`, each of shape (1, S, S, S) with an even S.

        `tissue` is the fraction of each voxel that is tissue and not lung, above 1 for calcium. It fades to
        0 just outside the label.
        """
        hu, mask = self.read_context()
        margin = 0.8 + 0.06 * self.diameter_voxels
        distances, is_scanned = ndimage.distance_transform_edt(~mask), hu >= AIR_HU
        lung_values = hu[is_scanned & (distances > margin) & (hu < -600)]
        lung_hu = np.median(lung_values) if len(lung_values) > 20 else _DEFAULT_LUNG_HU
        weights = np.clip((margin + 1.5 - distances) / 1.5, 0, 1) * is_scanned
        tissue = (hu - lung_hu) / (SOFT_TISSUE_HU - lung_hu) * weights
        return {"tissue": tissue[None].astype(np.float32), "label": mask[None]}

    @cached_property
    def density(self) -> float:
        """The median tissue fraction inside the label: about 0.8 if solid, and 0.3 for ground glass."""
        return float(np.median(self.template["tissue"][self.template["label"]]))

    @property
    def is_solid(self) -> bool:
        """Whether `density` is that of a solid nodule."""
        return self.density > _MIN_SOLID_DENSITY


def find_source_nodules(sources: Sequence[CachedCase]) -> list[SourceNodule]:
    """Return each labeled nodule of `sources` once, from the first case that contains all of it."""
    nodules: dict[tuple[str, bytes], SourceNodule] = {}
    for source in sources:
        volume, positives = source.volume, source.load_array("positives")
        for annotation in source.nodules:
            center, diameter = volume.to_index(annotation[:3]), annotation[3] / volume.spacing_mm.mean()
            # A nodule near the edge of a sub-volume is a neighbor of its central one, and may be truncated.
            is_complete = (
                not source.case.is_subvolume or np.abs(center / volume.array.shape - 0.5).max() < 0.3
            )
            if is_complete and (np.linalg.norm(positives - center, axis=1) < max(1, diameter / 2)).any():
                nodules.setdefault(
                    (source.case.uid, annotation.tobytes()),
                    SourceNodule(source, annotation, center, diameter),
                )
    return list(nodules.values())


class InsertionPoints:
    """The lung voxels of some scans at which a nodule may be inserted, sorted by depth below the pleura.

    Args:
        scans: Whole scans, by their index in the training images.
    """

    def __init__(self, scans: dict[int, CachedCase]) -> None:
        tables = [np.insert(scan.load_array("sites"), 0, index, axis=1) for index, scan in scans.items()]
        rows = np.concatenate([np.empty((0, 5)), *tables])
        rows = rows[np.argsort(rows[:, 4], kind="stable")]
        self.points, self.depths = np.ceil(rows[:, :4]).astype(np.int32), rows[:, 4].copy()

    def __len__(self) -> int:
        return len(self.depths)

    def sample_point(self, diameter_voxels: float, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Return an image index and a voxel index. For 30% of samples, the nodule touches the pleura."""
        radius = diameter_voxels / 2
        start, stop = np.searchsorted(self.depths, [0.3 * radius, radius + 0.5], side="right").tolist()
        if start == stop or rng.random() >= _JUXTAPLEURAL_PROBABILITY:
            start, stop = min(stop, int(0.99 * len(self))), len(self)
        point = self.points[rng.integers(start, stop)]
        return int(point[0]), point[1:]

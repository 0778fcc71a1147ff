"""The preprocessing cache: each case is resampled and labeled once, and memory-mapped for training."""

import hashlib
import logging
import re
import shutil
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from monai_apps.errors import OutputError, collect_warnings
from monai_apps.geometry.rasterization import rasterize_sphere
from monai_apps.geometry.resampling import downsample_volume, resample_volume, sample_nearest
from monai_apps.geometry.volume import Volume
from monai_apps.io.files import atomic_write, create_cache_directory
from monai_apps.lung.analysis.lung_masks import MIN_MASS_MM, LungMasks, find_lungs
from monai_apps.lung.analysis.lung_segmentation import sample_insertion_points
from monai_apps.lung.datasets.annotation_checks import check_nodules_inside
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.labels import IGNORED, NODULE, LabelSource, rasterize_labels
from monai_apps.lung.readers.scan import Scan

logger = logging.getLogger(__name__)

# Increment it whenever preprocessing changes, to invalidate older entries.
_VERSION = 5
# Checkpoints identify their data by the entries' names, so this part of the key must not change.
_KEY_VERSION = 2


@dataclass(frozen=True, eq=False)
class CachedCase:
    """A cache entry: a case at the network's spacing, cropped to its lungs. Arrays are loaded on demand."""

    case: Case
    directory: Path
    prefix: str = ""

    def load_array(self, name: str) -> np.ndarray:
        """Return the memory-mapped array `name`.

        Args:
            name: `image` (HU), `label`, `positives` (voxel indices) or `affine`. A whole scan also has
                `searched` (the mask of valid findings) and `sites` (see `sample_insertion_points`).
        """
        return _load_memory_map(self.directory, self.prefix + name)

    @property
    def volume(self) -> Volume:
        """The image with its geometry."""
        return Volume(self.load_array("image"), np.array(self.load_array("affine")))

    @property
    def low_resolution(self) -> CachedCase:
        """The low-resolution volume of a whole scan, in which only masses are labeled."""
        return CachedCase(self.case, self.directory, "overview_")

    @property
    def lungs(self) -> LungMasks:
        """A whole scan's lungs."""
        aerated, proximity, affine = (
            _load_memory_map(self.directory, f"lungs_{name}") for name in ("air", "near", "affine")
        )
        return LungMasks(Volume(aerated, np.array(affine)), Volume(proximity, np.array(affine)))

    @property
    def nodules(self) -> np.ndarray:
        """The case's nodules that lie in the image."""
        return self.case.nodules[self.volume.contains(self.case.nodules[:, :3])]


class PreprocessingCache:
    """A directory of preprocessed cases, keyed by their content and these arguments. Runs may share it.

    Args:
        root: The directory. None selects the user's cache.
        spacing_mm: The isotropic voxel spacing.
        labels: See `rasterize_labels`.
        min_readers: See `rasterize_labels`.
        crop_lungs: Whether scans are cropped to their lungs, and findings restricted to them.
    """

    def __init__(
        self,
        root: Path | None,
        spacing_mm: float,
        labels: LabelSource = "outlines",
        min_readers: int = 3,
        crop_lungs: bool = True,
    ) -> None:
        self.root = create_cache_directory(root, "lung")
        self.spacing_mm, self.labels, self.min_readers = spacing_mm, labels, min_readers
        self.crop_lungs = crop_lungs

    def prepare_case(self, case: Case) -> CachedCase:
        """Return the entry of `case`, and build it if it is missing."""
        key = _hash_values(
            _KEY_VERSION,
            self.spacing_mm,
            self.labels,
            self.min_readers,
            self.compute_content_hash(case.scan),
            case.uid,
            case.mask and self.compute_content_hash(case.mask),
            case.nodules.tolist(),
            case.excluded.tolist(),
            case.geometry,
            case.is_subvolume,
        )
        directory = self.root / f"{'lungs' if self.crop_lungs else 'whole'}_{_VERSION}" / key
        if not directory.is_dir():
            with collect_warnings() as warnings:
                _write_entry(directory, self._compute_arrays(case))
            for warning in warnings:
                logger.warning("Warning: %s: %s", case.scan.path, warning.message)
        return CachedCase(case, directory)

    def compute_content_hash(self, scan: Scan) -> str:
        """Return the hash of the scan's files, which is cached until they are modified."""
        files = scan.files
        file_signatures = [
            (str(file.resolve()), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file in files
        ]
        hash_path = self.root / "digests" / _hash_values(file_signatures)
        if not hash_path.is_file():
            with atomic_write(hash_path) as temporary_path:
                temporary_path.write_text(_hash_values(sorted(map(_hash_file, files))))
        return hash_path.read_text()

    def compute_fingerprint(self, case: Case) -> str:
        """Return the one-way hash by which a model file identifies the scan of `case`."""
        is_global = re.fullmatch(r"\d+(\.\d+){4,}", case.uid) or case.uid.startswith("2.25.")
        return (_hash_values(case.uid) if is_global else self.compute_content_hash(case.scan))[:16]

    def _compute_arrays(self, case: Case) -> dict[str, np.ndarray]:
        scan = case.scan.read()
        image = resample_volume(scan, self.spacing_mm)
        if case.is_subvolume:
            return _create_labeled_arrays(
                image, rasterize_labels(case, scan, image, self.labels, self.min_readers)
            )
        check_nodules_inside(case, scan)
        lungs = find_lungs(image, case.scan.path)
        insertion_points = sample_insertion_points(downsample_volume(image, 2).array, lungs.aerated.array)
        fine, coarse = (
            lungs.crop(image) if self.crop_lungs else image,
            lungs.create_low_resolution_volume(image),
        )
        if not fine.contains(case.nodules[:, :3]).all():
            logger.warning("%s: a nodule is annotated outside the lungs and cannot be found", case.scan.path)
        arrays = {"lungs_air": lungs.aerated.array, "lungs_near": lungs.proximity.array}
        for prefix, grid in (("", fine), ("overview_", coarse)):
            label = rasterize_labels(case, scan, grid, self.labels, self.min_readers)
            for nodule in case.nodules[case.nodules[:, 3] < MIN_MASS_MM] if prefix else ():
                rasterize_sphere(grid.with_array(label), nodule * (1, 1, 1, 1.5), IGNORED)
            grid_arrays = _create_labeled_arrays(grid, label) | _resample_lung_arrays(
                grid, lungs, insertion_points
            )
            grid_arrays["searched"] |= not self.crop_lungs
            arrays |= {prefix + name: array for name, array in grid_arrays.items()}
        return arrays | {"lungs_affine": lungs.proximity.affine}


def _create_labeled_arrays(image: Volume, label: np.ndarray) -> dict[str, np.ndarray]:
    positives = np.argwhere(label == NODULE).astype(np.int16)
    hu = np.rint(image.array).astype(np.int16)
    return {"image": hu, "label": label, "positives": positives, "affine": image.affine}


def _resample_lung_arrays(
    grid: Volume, lungs: LungMasks, insertion_points: np.ndarray
) -> dict[str, np.ndarray]:
    """Resample the search mask and the insertion points from the lungs' grid to `grid`."""
    plane = np.moveaxis(np.indices((1, *grid.array.shape[1:]))[:, 0], 0, -1)
    searched = [
        sample_nearest(lungs.proximity, grid.to_lps(np.add(plane, (slice_index, 0, 0))))
        for slice_index in range(len(grid.array))
    ]
    depth = insertion_points[:, 3] * lungs.proximity.spacing_mm.mean() / grid.spacing_mm.mean()
    insertion_points = np.column_stack(
        [grid.to_index(lungs.proximity.to_lps(insertion_points[:, :3])), depth]
    )
    return {"searched": np.stack(searched) > 0, "sites": insertion_points.astype(np.float32)}


@lru_cache(maxsize=160)  # well within the usual limit on open files
def _load_memory_map(directory: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r"))


def _hash_values(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _write_entry(directory: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write an entry atomically. Of two concurrent writers, the first wins."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=".partial-", dir=directory.parent))
    try:
        for name, array in arrays.items():
            np.save(staging_directory / f"{name}.npy", np.ascontiguousarray(array))
        staging_directory.chmod(directory.parent.stat().st_mode)
        staging_directory.rename(directory)
    except OSError as error:
        if not directory.is_dir():
            raise OutputError(
                f"{directory.parent}: cannot be written ({error}). Free space or set --cache_dir."
            ) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)

"""Real nodules with their readers' marks, each with the shipped network that never saw its patient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_apps.geometry.rasterization import rasterize_mask
from monai_apps.geometry.resampling import reorient_volume, resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.measurements import Nodule, measure_candidate
from monai_apps.lung.datasets import lidc
from monai_apps.lung.datasets.cache import PreprocessingCache
from monai_apps.lung.datasets.case import Case
from monai_apps.lung.datasets.layouts import ScanDataset, load_dataset
from monai_apps.lung.datasets.subvolumes import load_subvolumes
from monai_apps.lung.model.candidates import find_candidates
from monai_apps.lung.model.detector import NoduleDetector

_PADDING_MM = 10


@dataclass(frozen=True)
class Marked:
    """One nodule in a piece of its scan. `sphere` is LUNA16's x, y, z and diameter."""

    source: str
    patient: str
    subset: int
    volume: Volume
    sphere: np.ndarray
    outlined: lidc.AnnotatedNodule
    detector: NoduleDetector

    @property
    def is_test(self) -> bool:
        """Rules and weights were chosen on LUNA16's even subsets only."""
        return self.subset % 2 == 1

    def measured(self, volume: Volume | None = None) -> Nodule | None:
        """The best candidate on it, whatever its score, in its own volume or in a changed copy."""
        volume = volume or self.volume
        image = resample_volume(volume, self.detector.spacing_mm)
        logits = image.with_array(self.detector.predict_logits(image.array))
        for one in find_candidates(logits, self.detector.candidate_threshold, "peak"):
            if np.linalg.norm(one.center_lps - self.sphere[:3]) < self.sphere[3] / 2:
                return measure_candidate(one, volume, self.detector.diameter_offset_mm)
        return None


def load_reference_data(data: Path) -> tuple[ScanDataset, dict[str, list[Case]]]:
    """Return the whole scans, and the crops and cubes, of the directory `data`."""
    dataset = load_dataset(data / "ct/luna16")
    dataset.cases += load_dataset(data / "ct/other_scanners", partly_marked=True).cases
    return dataset, {
        name: load_subvolumes(data / f"ct/nodule_{name}", dataset) for name in ("crops", "cubes")
    }


def select_held_out_members(model: NoduleDetector, cases: list[Case]) -> dict[str, NoduleDetector]:
    """Return, for each patient of `cases`, a member of the cross-fitted `model` that held them out."""
    cache, member_scans = PreprocessingCache(None, model.spacing_mm), model.training["member_scans"]
    networks = [model.network, *model.ensemble_members][-len(member_scans) :]
    members = {}
    for network, scan_hashes in zip(networks, map(set, member_scans), strict=True):
        member = replace(model, network=network, ensemble_members=[])
        trained = {case.patient for case in cases if cache.compute_fingerprint(case) in scan_hashes}
        members |= {case.patient: member for case in cases if case.patient not in trained}
    return members


def marked_nodules(data: Path) -> Iterator[Marked]:
    """Those of `ct/nodule_crops` and `ct/nodule_cubes`."""
    _, excerpts = load_reference_data(data)
    members = select_held_out_members(NoduleDetector.load(), [*excerpts["crops"], *excerpts["cubes"]])
    for source, group in excerpts.items():
        for case in group:
            volume = reorient_volume(case.scan.read())
            middle = volume.get_corners_lps().mean(axis=0)
            sphere = case.nodules[np.linalg.norm(case.nodules[:, :3] - middle, axis=1).argmin()]
            outlined = min(
                lidc.load_annotated_nodules(case.uid, case.geometry),
                key=lambda one: np.linalg.norm(one.center_lps - sphere[:3]),
            )
            volume = _extended(volume, outlined) if source == "crops" else volume
            yield Marked(source, case.patient, case.fold, volume, sphere, outlined, members[case.patient])


def rescanned(volume: Volume, spacing_mm: np.ndarray, phase: np.ndarray) -> Volume:
    """As if reconstructed in voxels of at least this size, starting `phase` old voxels along."""
    array, steps = volume.array.astype(np.float32), np.maximum(1, spacing_mm / volume.spacing_mm)
    for axis, (step, start) in enumerate(zip(steps, phase, strict=True)):
        old = np.arange(array.shape[axis])
        new = np.arange(start, len(old) - step + 1e-6, step)[:, None]
        overlap = np.clip(np.minimum(new + step, old + 1) - np.maximum(new, old), 0, None) / step
        array = np.moveaxis(np.tensordot(overlap.astype(np.float32), array, (1, axis)), 0, axis)
    origin = volume.to_lps(phase + (steps - 1) / 2)
    return Volume.from_axis_vectors(array, (volume.affine[:3, :3] * steps).T, origin)


def _extended(volume: Volume, outlined: lidc.AnnotatedNodule) -> Volume:
    """A crop ends where its nodule does. Its end slices are repeated, without the nodule, to give it room."""
    drawn = volume.with_array(np.zeros(volume.array.shape, bool))
    for reading in outlined.readings:
        rasterize_mask(drawn, reading.mask, True)
    count, ends = int(np.ceil(_PADDING_MM / volume.spacing_mm[0])), []
    for end in (0, -1):
        hole = ndimage.binary_dilation(drawn.array[end], iterations=3)
        nearest = ndimage.distance_transform_edt(hole, return_distances=False, return_indices=True)
        ends.append([volume.array[end][tuple(nearest)]] * count)
    array = np.concatenate([ends[0], volume.array, ends[1]])
    return Volume.from_axis_vectors(array, volume.affine[:3, :3].T, volume.to_lps([-count, 0, 0]))

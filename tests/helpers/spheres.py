"""Synthetic spherical nodules, and a detector that finds exactly the given spheres."""

import numpy as np

from monai_apps.lung.model.candidates import find_candidates
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.pipeline import LungPipeline


def insert_sphere(volume, center_lps, diameter_mm, hu=30):
    """Blend a sphere of attenuation `hu` with a 1.5 mm wide edge into `volume`, in place."""
    region = volume.crop_around(center_lps, diameter_mm / 2 + 2)
    distances_mm = np.linalg.norm(region.get_points_lps() - center_lps, axis=-1)
    fraction = np.clip((diameter_mm / 2 - distances_mm) / 1.5 + 0.5, 0, 1)
    region.array[:] = region.array + fraction * (hu - region.array)


def build_candidates(image, spheres):
    """Return candidates for (center_lps, diameter_mm) pairs. Touching spheres give one candidate."""
    logits = image.with_array(np.full(image.array.shape, -20, np.float32))
    for center_lps, diameter_mm in spheres:
        region = logits.crop_around(center_lps, diameter_mm / 2 + 5)
        distances_mm = np.linalg.norm(region.get_points_lps() - center_lps, axis=-1)
        region.array[:] = np.maximum(region.array, np.minimum(8 * (diameter_mm / 2 - distances_mm), 20))
    return find_candidates(logits, 0.5, "peak")


def mock_detector(monkeypatch, spheres):
    """Make every pipeline find those of the (center_lps, diameter_mm) pairs that lie inside the scan."""

    def infer(pipeline, samples):
        [sample] = samples
        return [build_candidates(sample.image, [item for item in spheres if sample.image.contains(item[0])])]

    monkeypatch.setattr(LungPipeline, "infer", infer)
    monkeypatch.setattr(NoduleDetector, "get_threshold", lambda *_: 0.6)

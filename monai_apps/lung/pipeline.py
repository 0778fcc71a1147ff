"""The inference pipeline, from a CT scan to scored candidates and measured nodules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from monai_apps.errors import InputError, ModelFileError
from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.counting import check_finding_count
from monai_apps.lung.analysis.lung_masks import LungMasks, find_lungs
from monai_apps.lung.analysis.measurements import Nodule, measure_candidate, measure_findings, measure_mask
from monai_apps.lung.analysis.segmentation import segment_at_point
from monai_apps.lung.model.candidates import Candidate, add_size_term, find_candidate_at, find_candidates
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.masses import find_masses, merge_masses
from monai_apps.lung.model.networks import NoduleNetwork
from monai_apps.lung.model.tiling import predict_logits
from monai_apps.lung.model.tta import rescore_with_tta
from monai_apps.lung.readers.scan import Scan

_POINT_CONTEXT_MM = 40.0


@dataclass(frozen=True)
class ScanSample:
    """A preprocessed scan.

    Attributes:
        scan: The source.
        volume: HU on the scan's own grid.
        image: HU at the network's spacing.
        lungs: The lung masks of `image`.
    """

    scan: Scan
    volume: Volume
    image: Volume
    lungs: LungMasks


@dataclass(frozen=True)
class NetworkInput:
    """The volumes on which the network runs.

    Attributes:
        image: HU at the network's spacing.
        lungs: If set, candidates outside the lungs are discarded.
        low_resolution: If set, HU in which masses are detected.
    """

    image: Volume
    lungs: LungMasks | None = None
    low_resolution: Volume | None = None


@dataclass(frozen=True)
class ScanPrediction:
    """A scan, its HU, all its candidates by descending score, and the measured ones above the threshold."""

    scan: Scan
    volume: Volume
    candidates: list[Candidate]
    nodules: list[Nodule]


@dataclass
class LungPipeline:
    """The lung application's `Pipeline`. The MONAI transforms call the steps of its three stages.

    Attributes:
        detector: The model.
        false_positives: False positives per scan, which select the threshold. None is the model's default.
    """

    detector: NoduleDetector
    false_positives: float | None = None
    batch_size = 1

    def preprocess(self, scan: Scan) -> list[ScanSample]:
        """Read `scan`, and return its one sample."""
        scan = replace(scan)  # a copy, so that its cached headers are freed with the sample
        return [self.create_sample(scan, scan.read())]

    def infer(self, samples: Sequence[ScanSample]) -> list[list[Candidate]]:
        """Return the candidates of each sample, by descending score."""
        inputs = (self.crop_to_lungs(sample.image, sample.lungs) for sample in samples)
        return [
            self.extract_candidates(
                item, self.detector.predict_logits(item.image.array), self.detector.frozen_network
            )
            for item in inputs
        ]

    def postprocess(self, sample: ScanSample, candidates: list[Candidate]) -> ScanPrediction:
        """Measure the candidates above the threshold."""
        nodules = self.measure_nodules(candidates, sample.volume)
        return ScanPrediction(sample.scan, sample.volume, candidates, nodules)

    def predict_volume(self, scan: Scan, volume: Volume, display_name: str = "") -> ScanPrediction:
        """Run all stages on a scan that is already read. See `create_sample` for the arguments."""
        sample = self.create_sample(scan, volume, display_name)
        return self.postprocess(sample, *self.infer([sample]))

    def create_sample(self, scan: Scan, volume: Volume, display_name: str = "") -> ScanSample:
        """Preprocess the `volume` that `scan.read` returned. `display_name` replaces the path in errors."""
        image = resample_volume(volume, self.detector.spacing_mm)
        return ScanSample(scan, volume, image, find_lungs(image, display_name or scan.path))

    def crop_to_lungs(self, image: Volume, lungs: LungMasks) -> NetworkInput:
        """Return the network's input for a resampled `image`: all of it, unless the model crops."""
        if not self.detector.crop_lungs:
            return NetworkInput(image)
        low_resolution = lungs.create_low_resolution_volume(image) if self.detector.detects_masses else None
        return NetworkInput(lungs.crop(image), lungs, low_resolution)

    def extract_candidates(
        self, inputs: NetworkInput, logits: np.ndarray, network: NoduleNetwork
    ) -> list[Candidate]:
        """Return the nodule and mass candidates, by descending score.

        Args:
            inputs: The result of `crop_to_lungs`.
            logits: The output of `network` for `inputs.image`, with the same shape.
            network: A frozen network: the detector's, or its current state during training.
        """
        if np.isnan(logits.max()):
            raise ModelFileError("The network's output is NaN. Use --precision float32, or another model.")
        detector, image, low_resolution = self.detector, inputs.image, inputs.low_resolution
        candidates = find_candidates(
            image.with_array(logits), detector.candidate_threshold, detector.score, inputs.lungs
        )
        if detector.score == "poses":
            candidates = self._rescore(candidates, image, network)
        if detector.detects_masses and inputs.lungs and low_resolution:
            mass_logits = predict_logits(low_resolution.array, network, detector.device_context)
            masses = find_masses(low_resolution.with_array(mass_logits), inputs.lungs)
            candidates = merge_masses(candidates, self._rescore(masses, low_resolution, network))
        return add_size_term(candidates, detector.size_weight)

    def measure_nodules(self, candidates: list[Candidate], volume: Volume) -> list[Nodule]:
        """Segment and measure the `candidates` above the threshold in `volume`, the scan's own grid."""
        threshold = self.detector.get_threshold(self.false_positives)
        check_finding_count(candidates, self.detector.get_threshold(), volume)
        findings = [candidate for candidate in candidates if candidate.probability > threshold]
        return measure_findings(findings, volume, self.detector.diameter_offset_mm)

    def measure_at_point(self, volume: Volume, point_lps: np.ndarray) -> Nodule:
        """Measure the nodule at a point, whatever its score. Without a candidate, `segment_at_point` does."""
        if not volume.contains(point_lps):
            raise InputError(f"The point {np.round(point_lps, 1)} is outside the scan. Choose one inside it.")
        detector = self.detector
        image = resample_volume(volume.crop_around(point_lps, _POINT_CONTEXT_MM), detector.spacing_mm)
        logits = image.with_array(detector.predict_logits(image.array))
        if candidate := find_candidate_at(logits, point_lps, detector.candidate_threshold):
            [candidate] = add_size_term(
                self._rescore([candidate], image, detector.frozen_network), detector.size_weight
            )
            return measure_candidate(candidate, volume, detector.diameter_offset_mm)
        return measure_mask(segment_at_point(volume, point_lps), volume)

    def _rescore(self, candidates: list[Candidate], image: Volume, network: NoduleNetwork) -> list[Candidate]:
        networks = [network, *self.detector.frozen_members]
        return rescore_with_tta(candidates, image, networks, self.detector.device_context)

"""A trained network with its ensemble, parameters and operating points."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from torch import nn

from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.errors import ConfigError, ModelFileError, wrap_errors
from monai_apps.io.files import PathLike
from monai_apps.lung import BUNDLE
from monai_apps.lung.model.networks import NoduleNetwork, build_network
from monai_apps.lung.model.operating_points import CONFIDENCE
from monai_apps.lung.model.schema import LungModelFile, ScoreMethod, StateDict, TrainingRecord
from monai_apps.lung.model.tiling import predict_logits
from monai_apps.runtime.devices import DeviceContext
from monai_apps.serialization.model_file import get_cpu_state_dict, load_model_file, save_model_file

_ATTRIBUTES_BY_STORED_KEY = {"masses": "detects_masses", "rate_scans": "rate_scan_count"}
_INCOMPLETE_MODEL = "does not describe a complete model"


@dataclass
class NoduleDetector:
    """The content of a model file, ready for `LungPipeline`. Its first inference freezes the weights.

    Attributes:
        network: The network that finds and segments the candidates.
        device_context: The device and precision.
        spacing_mm: The isotropic voxel spacing of the network's input.
        candidate_threshold: The voxel probability above which connected components are candidates.
        score: The scoring method; see `find_candidates` and `rescore_with_tta`.
        crop_lungs: Whether inference is restricted to the lungs.
        detects_masses: Whether the network was trained on masses at low resolution; see `find_masses`.
        ensemble_members: Networks that only score the candidates.
        thresholds: The score threshold for each number of false positives per scan.
        rates: The mean and 80% interval of the false positives per scan at each threshold, if measured.
        rate_scan_count: The number of scans on which `rates` were measured.
        false_positives: The key of the default threshold.
        diameter_offset_mm: The size calibration; see `segment_candidate`.
        size_weight: The weight of a candidate's volume in its score; see `add_size_term`.
        training: The training data and hyperparameters.
        digest: The hash of the file from which it was loaded.
    """

    network: NoduleNetwork
    device_context: DeviceContext
    spacing_mm: float
    candidate_threshold: float
    score: ScoreMethod
    crop_lungs: bool = True
    detects_masses: bool = False
    ensemble_members: list[NoduleNetwork] = field(default_factory=list)
    thresholds: dict[float, float] = field(default_factory=dict)
    rates: dict[float, list[float]] = field(default_factory=dict)
    rate_scan_count: int = 0
    false_positives: float = 1.0
    diameter_offset_mm: float = 0.0
    size_weight: float = 0.0
    training: TrainingRecord = field(default_factory=TrainingRecord)
    digest: str = ""

    @classmethod
    def load(
        cls,
        path: PathLike | None = None,
        device_context: DeviceContext | None = None,
        network: nn.Module | None = None,
    ) -> Self:
        """Read a model file.

        Args:
            path: The file. None selects the pretrained model.
            device_context: The device and precision. None selects them automatically.
            network: Receives the weights, instead of the network that the file describes.

        Raises:
            ModelFileError: If the file is invalid or does not match `network`.
        """
        path = Path(path or get_pretrained_model_path(BUNDLE))
        raw_content, device_context = load_model_file(path, BUNDLE), device_context or DeviceContext()
        content = cast(LungModelFile, raw_content)
        with wrap_errors(path, _INCOMPLETE_MODEL, "Copy it again, or check network_def.", ModelFileError):
            search_network = build_network(content["architecture"], network)
            members = [  # a custom network can only be copied
                copy.deepcopy(search_network) if member == content["architecture"] else build_network(member)
                for member in content["jury_architectures"]
            ]
            search_network.unwrapped_module.load_state_dict(content["model"])
            for member, weights in zip(members, content["jury"], strict=True):
                member.unwrapped_module.load_state_dict(weights)
            stored: dict[str, Any] = {**content["preprocessing"], **content["postprocessing"]}
            parameters = {_ATTRIBUTES_BY_STORED_KEY.get(key, key): value for key, value in stored.items()}
            parameters |= {"training": content["training"], "digest": raw_content["digest"]}
            return cls(search_network, device_context, ensemble_members=members, **parameters)

    def save(self, path: Path) -> None:
        """Write the model file."""
        content = LungModelFile(
            architecture=self.network.get_architecture(),
            model=get_cpu_state_dict(self.network.unwrapped_module),
            jury_architectures=[member.get_architecture() for member in self.ensemble_members],
            jury=[_get_compact_weights(member.unwrapped_module) for member in self.ensemble_members],
            classes=["background", "nodule"],
            preprocessing={"spacing_mm": self.spacing_mm, "crop_lungs": self.crop_lungs},
            postprocessing={
                "candidate_threshold": self.candidate_threshold,
                "score": self.score,
                "size_weight": self.size_weight,
                "masses": self.detects_masses,
                "thresholds": self.thresholds,
                "rates": self.rates,
                "rate_scans": self.rate_scan_count,
                "false_positives": self.false_positives,
                "diameter_offset_mm": self.diameter_offset_mm,
            },
            training=self.training,
        )
        save_model_file(path, BUNDLE, dict(content))

    def get_threshold(self, false_positives: float | None = None) -> float:
        """Return the score threshold for `false_positives` per scan. None selects the default."""
        rate = self.false_positives if false_positives is None else false_positives
        if rate not in self.thresholds:
            choices = ", ".join(f"{choice:g}" for choice in self.thresholds)
            raise ConfigError(
                f"The model has no threshold for {rate:g} false positives per scan. Choose from {choices}."
            )
        return self.thresholds[rate]

    def describe_rate(self, false_positives: float | None = None) -> str:
        """Return a sentence with the measured false-positive rate at the threshold for `false_positives`."""
        if (rate := false_positives or self.false_positives) not in self.rates:
            return "This model's false-positive rate is unknown: too few unseen scans have measured it."
        mean, low, high = self.rates[rate]
        return (
            f"At this threshold, {self.rate_scan_count} unseen scans had {mean:.2g} false positives per scan "
            f"({CONFIDENCE:.0%} interval {low:.2g} to {high:.2g}); single scans differ widely."
        )

    def predict_logits(self, hu: np.ndarray) -> np.ndarray:
        """Return a logit for each voxel of `hu`, which has shape (D, H, W) and the spacing `spacing_mm`."""
        return predict_logits(hu, self.frozen_network, self.device_context)

    @cached_property
    def frozen_network(self) -> NoduleNetwork:
        """A copy of `network` that is optimized for inference."""
        return self.device_context.optimize_for_inference(self.network)

    @cached_property
    def frozen_members(self) -> list[NoduleNetwork]:
        """Copies of `ensemble_members` that are optimized for inference."""
        return [self.device_context.optimize_for_inference(member) for member in self.ensemble_members]


def build_stored_network(path: Path) -> nn.Module:
    """Return the untrained `network_def` that the model file `path` describes."""
    with wrap_errors(path, _INCOMPLETE_MODEL, "Copy it again.", ModelFileError):
        return build_network(load_model_file(path, BUNDLE)["architecture"]).unwrapped_module


def _get_compact_weights(network: nn.Module) -> StateDict:
    """Return the state dictionary with convolution kernels in float16, which halves its size."""
    weights = get_cpu_state_dict(network)
    return {name: value.half() if value.ndim == 5 else value for name, value in weights.items()}

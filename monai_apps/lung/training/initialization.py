"""The model that a training starts from."""

import copy
from dataclasses import replace
from pathlib import Path

from torch import nn

from monai_apps.errors import ConfigError
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.networks import NoduleNetwork
from monai_apps.runtime.devices import DeviceContext


def initialize_detector(detector: NoduleDetector, model: Path | None) -> NoduleDetector:
    """Load a model file into an untrained detector, for fine-tuning.

    Args:
        detector: The detector that the config builds.
        model: The model file. None trains from scratch.

    Returns:
        `detector` with the file's weights, ensemble members, size calibration and training record. It has
        the file's thresholds too, unless the config changes `score`, for which they would be invalid.
    """
    if model is None:
        return detector
    initial = NoduleDetector.load(model, DeviceContext("cpu"), _copy_custom_network(detector.network))
    stored, configured = (_describe_network(item.network, item.spacing_mm) for item in (initial, detector))
    if stored != configured:
        raise ConfigError(f"{model}: is {stored}, but the config builds {configured}. Make them agree.")
    detector.network.load_state_dict(initial.network.state_dict())
    return replace(
        detector,
        ensemble_members=initial.ensemble_members,
        thresholds=initial.thresholds if initial.score == detector.score else {},
        diameter_offset_mm=initial.diameter_offset_mm,
        size_weight=initial.size_weight,
        training=initial.training,
        digest=initial.digest,
    )


def _describe_network(network: NoduleNetwork, spacing_mm: float) -> str:
    name, *details = (value for key, value in network.get_architecture().items() if key != "window")
    return f"{name} {' '.join(map(str, details))} at {spacing_mm:g} mm"


def _copy_custom_network(network: NoduleNetwork) -> nn.Module | None:
    """Return a copy of a network that a model file cannot describe, and None for any other."""
    return (
        None
        if network.get_architecture().keys() - {"name", "window"}
        else copy.deepcopy(network.unwrapped_module)
    )

"""The parts of an export that depend on the application."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from monai_apps import breast, lung
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.model.exportable import WholeImageClassifier
from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.networks import PaperUNet, get_network_config
from monai_apps.runtime.devices import DeviceContext


@dataclass(frozen=True)
class ExportSpec:
    """The specification of a model to export.

    Attributes:
        bundle: The bundle's name.
        model: The loaded model.
        is_pretrained: Whether it is the packaged model, which the packaged model card describes.
        override_files: The configs that adapt `train.yaml` to its architecture.
        network_def: A config entry that builds its network without any data.
        network: The trained instance of `network_def`.
        training_network_arguments: The changes to `network_def` in `train.json` that build this network.
        input_format: Changes to the metadata's description of the network's input.
        output_format: Changes to the metadata's description of the network's output.
        metrics: The validation metrics that training recorded.
        exported_module: The module that the TorchScript and ONNX files contain.
        exported_description: Its inputs and outputs, for the model card.
        example_input: An input for tracing it.
        dynamic_axes: The axes of that input whose size may vary.
    """

    bundle: str
    model: NoduleDetector | LesionClassifier
    is_pretrained: bool
    override_files: list[str]
    network_def: dict[str, Any]
    network: nn.Module
    training_network_arguments: dict[str, Any]
    input_format: dict[str, Any]
    output_format: dict[str, Any]
    metrics: dict[str, float]
    exported_module: nn.Module
    exported_description: str
    example_input: Tensor
    dynamic_axes: dict[int, Any]


def create_lung_export_spec(path: Path) -> ExportSpec:
    """Return the specification for the lung model file `path`."""
    detector = NoduleDetector.load(path, DeviceContext("cpu", "float32"))
    network = detector.network.eval()
    padding = 2 * network.margin
    spatial_shape = [str(network.window or f"{network.stride}*n") + (f"+{padding}" if padding else "")] * 3
    channel_description = f"HU at {detector.spacing_mm:g} mm" + ", from -1000 to 400 as -1 to 1" * bool(
        network.window
    )
    example_shape = [network.window] * 3 if network.window else [16 + padding, 24 + padding, 32 + padding]
    with torch.no_grad():
        channel_count = network.unwrapped_module(torch.zeros(1, 1, *example_shape))[0].shape[-4]
    return ExportSpec(
        lung.BUNDLE,
        detector,
        _is_pretrained(path, lung.BUNDLE),
        ["paper.yaml"] if isinstance(network, PaperUNet) else [],
        get_network_config(network),
        network.unwrapped_module,
        get_network_config(network),
        {"spatial_shape": spatial_shape, "channel_def": {"0": channel_description}},
        {"num_channels": channel_count},
        {f"validation_cpm_{source}": cpm for source, cpm in detector.training["validation_cpm"].items()},
        network,
        f"They take HU at {detector.spacing_mm:g} mm, shape (batch, 1, {', '.join(spatial_shape)}), "
        "with axes toward superior, posterior and left, and return a nodule logit for each voxel.",
        torch.zeros(2, 1, *example_shape),
        dict.fromkeys((0,) if network.window else (0, 2, 3, 4), Dim.DYNAMIC),
    )


def create_breast_export_spec(path: Path) -> ExportSpec:
    """Return the specification for the breast model file `path`. A downloaded backbone is embedded."""
    classifier = LesionClassifier.load(path, DeviceContext("cpu", "float32"))
    encoder, network, names = classifier.encoder, classifier.network.eval(), classifier.subtypes.names
    encoder.from_hub, architecture = False, network.get_architecture()
    network_def = {"_target_": f"{type(network).__module__}.{type(network).__name__}", **architecture}
    held_out = classifier.training["held_out"]
    exported_module = WholeImageClassifier(classifier).eval()
    return ExportSpec(
        breast.BUNDLE,
        classifier,
        _is_pretrained(path, breast.BUNDLE),
        ["paper.yaml"] if architecture["backbone"] else [],
        network_def,
        network,
        {
            name: architecture[name]
            for name in ("classes", "width", "classifier", "image_size")
            if name in architecture
        },
        encoder.get_input_format(),
        {"num_channels": len(names), "channel_def": {str(index): name for index, name in enumerate(names)}},
        {
            f"held_out_{name}_{region}": value
            for region in held_out
            for name, value in held_out[region].items()
        },
        exported_module,
        "They take grayscale images from 0 to 255, cropped to the ultrasound field and without annotations, "
        f"shape (batch, 1, height, width), and return a row per image: {', '.join(exported_module.columns)}.",
        torch.rand(2, 1, 120, 150, generator=torch.Generator().manual_seed(0)) * 255,
        dict.fromkeys((0, 2, 3), Dim.DYNAMIC),
    )


def _is_pretrained(path: Path, bundle: str) -> bool:
    return path.read_bytes() == get_pretrained_model_path(bundle).read_bytes()

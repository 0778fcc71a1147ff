"""Building a training's encoder, inputs, network, loss and optimizer from its settings."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_apps.breast.datasets.records import MALIGNANCY_LABELS
from monai_apps.breast.datasets.subtype_names import get_subtype_key
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.model.encoders import CropEncoder, Encoder
from monai_apps.breast.model.feature_encoder import OutlineEncoder
from monai_apps.breast.model.learned_encoder import LearnedEncoder
from monai_apps.breast.model.networks import TriAugNetwork
from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.breast.settings import BreastTrainingSettings, has_adapters, load_classifier
from monai_apps.breast.training.data import TrainingData
from monai_apps.breast.training.feature_cache import FeatureCache
from monai_apps.breast.training.inputs import DescriptorInputs, Inputs, PixelInputs
from monai_apps.breast.training.joint_loss import JointLoss
from monai_apps.breast.training.joint_network import JointNetwork
from monai_apps.breast.training.resident_images import ResidentImages
from monai_apps.breast.training.segmentation_heads import SegmentationHeadTrainer
from monai_apps.breast.training.states import StateRouter
from monai_apps.config.bundle_run import BundleRun
from monai_apps.errors import ConfigError, wrap_errors
from monai_apps.runtime.devices import DeviceContext
from monai_apps.serialization.networks import describe_network

BACKBONE_SETTINGS = ("backbone", "layers", "image_size")


def load_initial_classifier(
    bundle_run: BundleRun[BreastTrainingSettings], model: Path | None
) -> LesionClassifier | None:
    """Load the model to fine-tune, if any."""
    return load_classifier(bundle_run, model) if model else None


def build_encoder(
    bundle_run: BundleRun[BreastTrainingSettings], initial: LesionClassifier | None = None
) -> Encoder:
    """Create the trainable or frozen `backbone` for adapters, or a crop for CNNs."""
    settings = bundle_run.settings
    if not has_adapters(bundle_run.graph.config["network_def"]):
        return CropEncoder(settings.image_size)
    design = {name: getattr(settings, name) for name in BACKBONE_SETTINGS}
    if initial is None:
        create_encoder = LearnedEncoder.from_timm if settings.train_backbone else OutlineEncoder
        return create_encoder(**design, pretrained=settings.pretrained)
    if isinstance(initial.encoder, LearnedEncoder):
        return copy.deepcopy(initial.encoder)
    if settings.train_backbone:
        raise ConfigError(
            f"--train_backbone true needs an --initial_model with a trained backbone, but that of "
            f"{settings.initial_model} is frozen. Use --train_backbone false."
        )
    source = initial.encoder.get_architecture()
    for name in (name for name in BACKBONE_SETTINGS if source.get(name) != design[name]):
        fix = (
            f"Give --{name} {source[name]}."
            if name in source
            else "Add the overlay that it was trained with."
        )
        raise ConfigError(f"{settings.initial_model}: does not have the {name} {design[name]}. {fix}")
    encoder = OutlineEncoder(source.get("outliners", 0), **design, pretrained=source["pretrained"])
    encoder.can_outline = initial.encoder.can_outline
    encoder.load_state_dict(initial.encoder.state_dict(), strict=False)  # without release 0.2.0's locator
    return encoder


def prepare_inputs(
    settings: BreastTrainingSettings, data: TrainingData, encoder: Any, compute: DeviceContext
) -> Inputs:
    """Return the training inputs. For a frozen backbone, first train its segmentation heads."""
    if not isinstance(encoder, OutlineEncoder):
        return PixelInputs(data.dataset, encoder, compute)
    if isinstance(encoder, LearnedEncoder) and settings.train_backbone:
        return ResidentImages(data.dataset, encoder, compute)
    train, val = data.split.train, data.split.val
    cache = FeatureCache(encoder, settings.views, compute, settings.cache_dir)
    files = cache.encode_rows(data.dataset, np.r_[train, val, data.organs])
    training = SegmentationHeadTrainer(
        data.dataset,
        cache,
        files,
        settings.outliners,
        settings.outline_steps,
        settings.seed,
        list(encoder.outliners),
    )
    has_regions = len(data.regions) > 1
    # Without regions, fine-tuning would only spoil an outline.
    can_learn = has_regions or (len(data.select_lesions(train)) < len(train) and not encoder.can_outline)
    encoder.can_outline |= has_regions

    def train_fold_heads(folds: list[np.ndarray]) -> list[tuple[nn.ModuleList, np.ndarray]]:
        return [(training(data.exclude_rows(fold)), fold) for fold in folds]

    # Segmentation heads are costly, so patients are left out in halves.
    folds = (
        (data.site_folds or data.create_patient_folds(2)) if can_learn and settings.calibration_folds else []
    )
    encoder.outliners = training(train) if can_learn else encoder.outliners
    located = [*train_fold_heads(folds), (encoder.outliners, val if folds else np.r_[train, val])]
    inputs = DescriptorInputs(cache, files, located, settings.augmented_share)
    # Without the one site that has normal images, segmentation heads say little about how those will score.
    if any(
        data.has_normals(fold) and not data.has_normals(data.exclude_rows(fold))
        for fold in data.site_folds
        if folds
    ):
        inputs.compute_second_peaks(cache, train_fold_heads(data.create_patient_folds(2)))
    if not settings.initial_model:
        encoder.mean, encoder.std = inputs.compute_statistics(data.select_lesions(train))
    inputs.standardize_descriptors(encoder)
    return inputs


def build_triaug_network(
    bundle_run: BundleRun[BreastTrainingSettings],
    network_def: nn.Module,
    data: TrainingData,
    encoder: Encoder,
    initial: LesionClassifier | None = None,
) -> TriAugNetwork:
    """Build the branches, with the initial model's weights if there is one."""
    network = _resize_or_wrap_network(bundle_run, network_def, data, encoder)
    if initial:
        with wrap_errors(
            bundle_run.settings.initial_model,
            "has other branches",
            "Give the settings that it was trained with.",
        ):
            network.extractors.load_state_dict(initial.network.extractors.state_dict())
        for target, source in zip(network.classifiers, initial.network.classifiers, strict=True):
            _copy_class_vectors(target, data.subtypes, source, initial.subtypes)
    return network


def select_rows(settings: BreastTrainingSettings, data: TrainingData) -> np.ndarray:
    """Return the rows that batches are drawn from: only lesions, unless `train_backbone`."""
    train = data.split.train
    return np.r_[train, data.organs] if settings.train_backbone else data.select_lesions(train)


def build_training_network(
    settings: BreastTrainingSettings, data: TrainingData, encoder: Any, network: TriAugNetwork
) -> StateRouter:
    """Return the module that the trainer runs: the branches, after the encoder if `train_backbone`."""
    if settings.train_backbone:
        encoder.can_outline |= len(data.regions) > 1
        return JointNetwork(encoder, network, settings.states, settings.drop_path)
    return StateRouter(network, settings.states)


def build_training_loss(settings: BreastTrainingSettings, loss: nn.Module, data: TrainingData) -> nn.Module:
    """Return the classification `loss`, with the encoder's terms added if `train_backbone`."""
    return (
        JointLoss(loss, len(data.subtypes.names), len(data.organs) > 0) if settings.train_backbone else loss
    )


def build_optimizer(
    settings: BreastTrainingSettings,
    network: StateRouter,
    compute: DeviceContext,
    lr: float,
    weight_decay: float,
    momentum: float,
) -> torch.optim.Optimizer:
    """Return fused AdamW with layer-wise learning rates if `train_backbone`, and otherwise SGD."""
    if not isinstance(network, JointNetwork):
        return torch.optim.SGD(network.parameters(), lr, momentum, weight_decay=weight_decay)
    groups = compute.move_to_device(network).group_parameters(
        lr * settings.backbone_rate_factor, settings.layer_decay
    )
    return torch.optim.AdamW(groups, lr, (momentum, 0.99), weight_decay=weight_decay, fused=True)


@torch.no_grad()
def _copy_class_vectors(target: Any, new: Subtypes, source: Any, old: Subtypes) -> None:
    """Copy each class's vector by name. Benign and malignant get the mean of their subtypes' vectors."""
    target.log_scale.copy_(source.log_scale)
    for index, name in enumerate(map(get_subtype_key, new.names)):
        same = [row for row, other in enumerate(old.names) if get_subtype_key(other) == name]
        if rows := same or [
            row for row, kind in enumerate(old.malignant) if kind == MALIGNANCY_LABELS.get(name)
        ]:
            target.weight[index] = source.weight[rows].mean(dim=0)


def _resize_or_wrap_network(
    bundle_run: BundleRun[BreastTrainingSettings],
    network_def: nn.Module,
    data: TrainingData,
    encoder: Encoder,
) -> TriAugNetwork:
    """Return `network_def` if it is a `TriAugNetwork` of the right size, and otherwise build one from it."""
    settings, classes = bundle_run.settings, len(data.subtypes.names)
    if not isinstance(network_def, TriAugNetwork):
        return TriAugNetwork(
            classes,
            len(settings.states),
            settings.cosine_scale,
            settings.learn_scale,
            classifier=describe_network(network_def, bundle_run.get_component_arguments("network_def")),
            image_size=settings.image_size,
            build=lambda: bundle_run.instantiate_component("network_def"),
        )
    # An export's config has the sizes of the model that it holds.
    sizes: dict[str, Any] = {"classes": classes, "width": getattr(encoder, "width", 0)}
    if sizes.items() <= network_def.get_architecture().items():
        return network_def
    return TriAugNetwork(**bundle_run.get_component_arguments("network_def") | sizes)

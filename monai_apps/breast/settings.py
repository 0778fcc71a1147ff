"""The types and bounds of the breast bundle's settings. Their values and meanings are in its configs."""

import logging
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from monai_apps.breast import BUNDLE
from monai_apps.breast.metrics.tables import FILES as EVALUATION_FILES
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.model.learned_encoder import TRAINABLE_BACKBONES
from monai_apps.breast.model.subtypes import Grouping
from monai_apps.breast.ood.scorers import Scorer
from monai_apps.breast.training.states import STATES, parse_states
from monai_apps.config.bundle_run import BundleRun
from monai_apps.config.settings import (
    ModelSettings,
    Nullable,
    OneOrMore,
    OptionalPathSetting,
    PathSetting,
    TrainingSettings,
    UnitInterval,
)
from monai_apps.config.workflow import reject_legacy_settings_class
from monai_apps.errors import ConfigError
from monai_apps.runtime.devices import DeviceContext
from monai_apps.serialization.model_file import CHECKPOINT_NAME, load_model_file

logger = logging.getLogger(__name__)

__getattr__ = reject_legacy_settings_class

Tenths = Annotated[float, Field(ge=0, le=0.8, multiple_of=0.1)]
Datasets = Annotated[
    PathSetting | Annotated[list[PathSetting], Field(min_length=1)], Field(union_mode="left_to_right")
]


class BreastTrainingSettings(TrainingSettings):
    """`train.yaml`."""

    BUNDLE = BUNDLE
    OUTPUT_FILES: ClassVar = {"training": ["model.pt", "split.csv"], "cross_validation": EVALUATION_FILES}
    TRAINING_SUBDIRECTORIES: ClassVar = {"cross_validation": "fold_*"}

    dataset_dir: Datasets  # type: ignore[assignment]
    cache_dir: OptionalPathSetting
    subtypes: Annotated[Annotated[list[str], Field(min_length=2)] | None, Nullable]
    learn_unseen: bool
    not_breast_dir: OptionalPathSetting
    initial_model: OptionalPathSetting
    other_organs_dir: OptionalPathSetting
    by_site: bool
    val_share: Tenths
    test_share: Tenths
    folds: Annotated[int, Field(ge=2)]
    repeats: PositiveInt
    fold: Annotated[NonNegativeInt | None, Nullable]
    train_backbone: bool
    backbone_rate_factor: PositiveFloat
    layer_decay: Annotated[float, Field(gt=0, le=1)]
    drop_path: Annotated[float, Field(ge=0, lt=1)]
    backbone: str
    pretrained: Annotated[Literal["hub"] | PathSetting | None, Field(union_mode="left_to_right"), Nullable]
    layers: Annotated[list[NonNegativeInt], Field(min_length=1), OneOrMore]
    image_size: Annotated[int, Field(ge=32, le=1024)]
    outliners: PositiveInt
    outline_steps: PositiveInt
    views: PositiveInt
    augmented_share: UnitInterval
    states: Annotated[list[str], Field(min_length=1), OneOrMore]
    mix_alpha: PositiveFloat
    cosine_scale: PositiveFloat
    learn_scale: bool
    dropout: Annotated[float, Field(ge=0, lt=1)]
    balanced: bool
    subsphere_weight: NonNegativeFloat
    hypersphere_weight: NonNegativeFloat
    grouping: Grouping
    scorer: Scorer
    scene_check: bool
    k_share: UnitInterval
    flag_rate: Annotated[float, Field(gt=0, lt=1)]
    sensitivity: Annotated[float, Field(gt=0, le=1)]
    calibration_folds: NonNegativeInt

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        states = [state for _, state in parse_states(self.states)]
        if not set(states) <= set(STATES):
            raise ValueError(f"--states cannot be {self.states}. Choose from {', '.join(STATES)}.")
        if "reversed" in states and "mixed" not in states[: states.index("reversed")]:
            raise ValueError("--states has reversed without mixed before it. Add mixed.")
        if self.val_share + self.test_share > 0.85:
            raise ValueError("--val_share and --test_share leave too little to train on. Lower one.")
        if self.calibration_folds == 1:
            raise ValueError("--calibration_folds cannot be 1. Use 0, or 2 or more.")
        return self

    @classmethod
    def resolve_defaults(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Resolve `train_backbone`, on which the defaults of other settings depend."""
        return {"train_backbone": _resolve_train_backbone(config)}


def load_classifier(bundle_run: BundleRun, path: Path) -> LesionClassifier:
    """Load a model file whose network is the config's `network_def`."""
    is_triaug = bundle_run.graph.config["network_def"]["_target_"].endswith("TriAugNetwork")
    network = None if is_triaug else bundle_run.instantiate_component("network_def")
    return LesionClassifier.load(path, bundle_run.instantiate_component("device_context"), network)


def has_adapters(network_def: dict[str, Any]) -> bool:
    """Return whether `network_def` consists of adapters on a backbone, and not of CNNs on pixels."""
    is_triaug = network_def["_target_"].endswith("TriAugNetwork")
    return is_triaug and not (network_def.get("backbone") or network_def.get("classifier"))


def _resolve_train_backbone(config: dict[str, Any]) -> bool:
    """Convert `train_backbone` to a boolean. `auto` follows a checkpoint, and otherwise the device."""
    value = str(config["train_backbone"]).lower()
    if value not in ("auto", "true", "false"):
        raise ConfigError(f"--train_backbone cannot be {value!r}. Expected auto, true or false.")
    is_supported = has_adapters(config["network_def"]) and config["backbone"] in TRAINABLE_BACKBONES
    if value == "true" and not is_supported:
        raise ConfigError(
            f"--train_backbone true needs the default network_def and a --backbone among "
            f"{', '.join(TRAINABLE_BACKBONES)}; got {config['backbone']}."
        )
    if value != "auto" or not is_supported:
        return value == "true"
    output_directory = Path(str(config["output_dir"])).expanduser()
    for path in (output_directory / CHECKPOINT_NAME, output_directory / "fold_0" / CHECKPOINT_NAME):
        if path.is_file():
            return load_model_file(path, BUNDLE, required_key="optimizer")["recipe"]["train_backbone"]
    if str(config["initial_model"]).lower() not in ("none", "null"):
        return False
    if DeviceContext(str(config["device"])).device.type == "cuda":
        return True
    logger.info("The backbone stays frozen without a GPU. --train_backbone true trains it, in hours.")
    return False


class BreastEvaluationSettings(ModelSettings):
    """`evaluate.yaml`."""

    BUNDLE = BUNDLE
    CONFIG_NAME = "evaluate"
    OUTPUT_FILES: ClassVar = {"evaluation": EVALUATION_FILES}

    dataset_dir: Datasets  # type: ignore[assignment]
    other_organs_dir: OptionalPathSetting


class BreastInferenceSettings(ModelSettings):
    """`inference.yaml`."""

    BUNDLE = BUNDLE
    CONFIG_NAME = "inference"

    masks: bool
    report: bool
    training_data: OptionalPathSetting
    identify: bool

"""The types and bounds of the lung bundle's settings. The configs contain their defaults and descriptions."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from monai_apps.config.bundle_run import BundleRun
from monai_apps.config.settings import (
    ModelSettings,
    Nullable,
    OneOrMore,
    OptionalPathSetting,
    TrainingSettings,
    UnitInterval,
)
from monai_apps.config.workflow import reject_legacy_settings_class
from monai_apps.lung import BUNDLE
from monai_apps.lung.datasets.labels import LabelSource
from monai_apps.lung.metrics.evaluation import EVALUATION_FILES
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.lung.model.networks import FastUNet, NoduleNetwork, get_network_config
from monai_apps.lung.model.schema import ScoreMethod

__getattr__ = reject_legacy_settings_class

Folds = Annotated[Annotated[list[NonNegativeInt], OneOrMore] | None, Nullable]
Probability = Annotated[float, Field(gt=0, lt=1)]
Rate = Literal[0.125, 0.25, 0.5, 1, 2, 4, 8]  # type: ignore[valid-type]


class LungTrainingSettings(TrainingSettings):
    """The settings of `train.yaml`."""

    BUNDLE = BUNDLE
    OUTPUT_FILES: ClassVar = {
        "training": ["model.pt", "validation.csv"],
        "cross_fitting": ["model.pt", "validation.csv"],
        "cross_validation": [*EVALUATION_FILES, "table1.csv"],
    }
    TRAINING_SUBDIRECTORIES: ClassVar = {"cross_fitting": "member_*", "cross_validation": "fold_*/model_*"}

    partly_marked_dir: OptionalPathSetting
    crops_dir: OptionalPathSetting
    cubes_dir: OptionalPathSetting
    cache_dir: OptionalPathSetting
    test_folds: Folds
    val_folds: Folds
    fold: Annotated[NonNegativeInt | None, Nullable]
    ensemble: PositiveInt
    members: Annotated[int, Field(ge=2)]
    member: Annotated[NonNegativeInt | None, Nullable]
    search_widths: Annotated[tuple[PositiveInt, PositiveInt, PositiveInt] | None, Nullable]
    labels: LabelSource
    min_readers: Annotated[int, Field(ge=1, le=3)]
    spacing_mm: Annotated[float, Field(ge=0.5, le=3)]
    crop_lungs: bool
    initial_model: OptionalPathSetting
    patch_size: PositiveInt
    cell_size: PositiveInt
    nodule_centres: bool
    augment: bool
    implant_share: UnitInterval
    mass_share: UnitInterval
    nodule_share_start: UnitInterval
    nodule_share_floor: UnitInterval
    nodule_half_life: PositiveFloat
    hard_share_start: UnitInterval
    hard_share_floor: UnitInterval
    hard_half_life: PositiveFloat
    mined_scans: NonNegativeInt
    hard_threshold: Probability
    hard_cells_per_scan: PositiveInt
    small_nodule_weight: Annotated[float, Field(ge=1)]
    dice_weight: NonNegativeFloat
    peak_weight: NonNegativeFloat
    candidate_threshold: Probability
    score: ScoreMethod
    size_weight: NonNegativeFloat
    false_positives: Rate

    @property
    def detects_masses(self) -> bool:
        """Whether masses are inserted, and so detected, in low-resolution volumes."""
        return self.crop_lungs and self.mass_share * self.implant_share > 0

    @property
    def crop_size(self) -> int:
        """The side of a patch before augmentation, in voxels, with a margin for rotation."""
        return self.patch_size + 2 * (self.patch_size // 4) * self.augment

    @property
    def mined_image_counts(self) -> dict[str, int]:
        """The number of images of each type to mine per epoch. Smaller images are cheaper to mine."""
        return {"low_resolution": 3 * self.mined_scans, "cubes": 50 * self.mined_scans}

    @property
    def hard_cell_limits(self) -> dict[str, int]:
        """The maximum number of hard cells per image of each type."""
        return {
            "low_resolution": 1 + self.hard_cells_per_scan // 10,
            "cubes": 1 + self.hard_cells_per_scan // 25,
        }

    @property
    def tensorboard_directory(self) -> str:
        """The directory of the TensorBoard event files."""
        return str(self.output_dir.absolute() / "tensorboard")

    def compute_jitter(self, network: NoduleNetwork) -> int:
        """Return the maximum offset of a patch from its cell, in voxels: a quarter of the output's side."""
        return network.get_output_size(self.patch_size) // 4 * self.augment

    @model_validator(mode="after")
    def _check_member(self) -> Self:
        if self.member is not None and self.member >= (count := self.members + bool(self.search_widths)):
            raise ValueError(f"--member is {self.member}; expected an index below {count}.")
        return self

    def get_derived_components(self) -> dict[str, Any]:
        """Return the search network's definition for the member after the last."""
        if self.search_widths and self.member == self.members:
            return {"network_def": get_network_config(FastUNet(list(self.search_widths)))}
        return {}


def load_detector(bundle_run: BundleRun, path: Path) -> NoduleDetector:
    """Load a model file whose network is the config's `network_def`."""
    return NoduleDetector.load(
        path, *map(bundle_run.instantiate_component, ("device_context", "network_def"))
    )


class LungEvaluationSettings(ModelSettings):
    """The settings of `evaluate.yaml`."""

    BUNDLE = BUNDLE
    CONFIG_NAME = "evaluate"
    OUTPUT_FILES: ClassVar = {"evaluation": EVALUATION_FILES}

    cache_dir: OptionalPathSetting
    test_folds: Folds


class LungInferenceSettings(ModelSettings):
    """The settings of `inference.yaml`."""

    BUNDLE = BUNDLE
    CONFIG_NAME = "inference"

    false_positives: Annotated[Rate | None, Nullable]
    masks: bool
    dicom: bool
    report: bool
    identify: bool

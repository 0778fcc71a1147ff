"""The schema of a lung model file after migration. Stored files contain these keys, so never rename one."""

from typing import Any, Literal, TypedDict

from torch import Tensor

type ScoreMethod = Literal["poses", "peak", "mean"]
type StateDict = dict[str, Tensor]


class Preprocessing(TypedDict, total=False):
    """The preprocessing parameters. `NoduleDetector` describes them, and has defaults for absent ones."""

    spacing_mm: float
    crop_lungs: bool


class Postprocessing(TypedDict, total=False):
    """The postprocessing parameters. `NoduleDetector` describes them, and has defaults for absent ones."""

    candidate_threshold: float
    score: ScoreMethod
    size_weight: float
    masses: bool
    thresholds: dict[float, float]
    rates: dict[float, list[float]]
    rate_scans: int
    false_positives: float
    diameter_offset_mm: float


class TrainingRecord(TypedDict, total=False):
    """The provenance of a model. It identifies scans only by one-way hashes.

    Attributes:
        recipe: The hyperparameters.
        steps: The number of optimizer steps.
        scans: The number of training scans.
        nodules: The number of training nodules.
        validation_scans: The number of validation scans.
        val_folds: The validation folds.
        test_folds: The test folds.
        learnt: The hashes of the training scans, including those of an initial model.
        seen: The hashes of the training and validation scans, including those of an initial model.
        member_scans: `learnt` of each cross-fitted member.
        validation_cpm: The CPM of each source of held-out nodules.
        held_out: The results to which the thresholds were fitted; see `training.calibration`.
    """

    recipe: dict[str, Any]
    steps: int
    scans: int
    nodules: int
    validation_scans: int
    val_folds: list[int]
    test_folds: list[int]
    learnt: list[str]
    seen: list[str]
    member_scans: list[list[str]]
    validation_cpm: dict[str, float]
    held_out: dict[str, list[Any]]


class LungModelFile(TypedDict):
    """The content of a model file, without `format_version` and `bundle`.

    Attributes:
        architecture: The search network's description for `build_network`.
        model: The search network's weights.
        jury_architectures: The description of each ensemble member.
        jury: The weights of each ensemble member.
        classes: The class names.
        preprocessing: See `Preprocessing`.
        postprocessing: See `Postprocessing`.
        training: See `TrainingRecord`.
    """

    architecture: dict[str, Any]
    model: StateDict
    jury_architectures: list[dict[str, Any]]
    jury: list[StateDict]
    classes: list[str]
    preprocessing: Preprocessing
    postprocessing: Postprocessing
    training: TrainingRecord

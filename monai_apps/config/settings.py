"""The types, ranges and descriptions of the settings that both bundles have. The configs hold the defaults.

`monai.bundle` neither validates nor converts an override: `false` on the command line is a true string.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from monai_apps.errors import ConfigError


def _parse_path(value: Any) -> Any:
    if type(value) in (int, float):  # YAML reads 2027_01_09 as 20270109, and 010 as 8
        raise ValueError("Expected a path, but it was parsed as a number. Enclose it in quotes")
    return Path(value).expanduser() if type(value) is str and value else value


def _ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parse_null(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("null", "none") else value


def _contains_path_type(annotation: Any) -> bool:
    return annotation is Path or any(map(_contains_path_type, get_args(annotation)))


OneOrMore = BeforeValidator(_ensure_list)
Nullable = BeforeValidator(_parse_null)
PathSetting = Annotated[Path, BeforeValidator(_parse_path)]
OptionalPathSetting = Annotated[PathSetting | None, Nullable]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """The settings of every run.

    Attributes:
        BUNDLE: The bundle's name.
        CONFIG_NAME: The config's file name, without its extension.
        OUTPUT_FILES: The files that each run id writes into `output_dir`. They are validated before the run.
    """

    model_config = ConfigDict(allow_inf_nan=False)
    BUNDLE: ClassVar[str]
    CONFIG_NAME: ClassVar[str]
    OUTPUT_FILES: ClassVar[dict[str, list[str]]] = {}

    dataset_dir: PathSetting = Field(description="the dataset, or the inputs of inference")
    output_dir: PathSetting = Field(description="the directory for the results")
    device: str = Field(description="auto (the GPU if PyTorch can use one), cpu, cuda or cuda:N")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        description="the floating-point type of forward passes; auto is the fastest one on the device"
    )
    seed: int = Field(ge=0, description="the seed of all random numbers, 0 or more")

    @classmethod
    def parse_values(cls, values: dict[str, Any]) -> Self:
        """Convert and validate `values`, or raise `ConfigError` for the first invalid one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ")
        if details["loc"]:  # otherwise a model validator has named the settings
            name, value = str(details["loc"][0]), details["input"]
            message = f"--{name} is not set" if value is None else f"--{name} cannot be {value!r}. {message}"
            description = cls.model_fields[name].description
            message += f". It is {description}." if description else "."
        raise ConfigError(message)

    @classmethod
    def list_path_settings(cls) -> list[str]:
        """Return the names of the settings that accept paths."""
        return [name for name, field in cls.model_fields.items() if _contains_path_type(field.annotation)]

    @classmethod
    def resolve_defaults(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Return values, by config id, that must be set before the expressions in `config` are evaluated."""
        return {}

    def get_derived_components(self) -> dict[str, Any]:
        """Return component definitions, by config id, that these settings substitute in the config."""
        return {}


class ModelSettings(Settings):
    """The settings of evaluation and inference."""

    model: PathSetting = Field(description="the model file")


class TrainingSettings(Settings):
    """The settings of training.

    Attributes:
        TRAINING_SUBDIRECTORIES: For each run id that trains several models, a glob pattern of their
            output directories.
    """

    CONFIG_NAME = "train"
    TRAINING_SUBDIRECTORIES: ClassVar[dict[str, str]] = {}

    max_epochs: int = Field(ge=1, description="the number of epochs, 1 or more")
    steps_per_epoch: int = Field(ge=1, description="the number of optimizer steps per epoch, 1 or more")
    batch_size: int = Field(ge=1, description="the number of samples per step, 1 or more")
    learning_rate: float = Field(gt=0, description="the peak learning rate of the schedule, above 0")
    weight_decay: float = Field(ge=0, description="the optimizer's weight decay coefficient, 0 or more")
    val_interval: int = Field(ge=1, description="the number of epochs between validations, 1 or more")
    num_workers: Annotated[NonNegativeInt | None, Nullable] = Field(
        description="the number of data loader processes, 0 or more; null selects it from the device"
    )

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the settings that a resumed training must keep. Paths are omitted, as files store these."""
        excluded = {"device", "precision", "max_epochs", "num_workers", "repeats", "ensemble", "dataset_dir"}
        values = self.model_dump(mode="json", exclude=excluded)
        return {name: value for name, value in values.items() if not isinstance(getattr(self, name), Path)}

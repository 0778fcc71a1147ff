"""Base classes that connect a command's inputs and results to its output directory."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from monai_apps import __version__
from monai_apps.errors import ConfigError, QualityFlag, Refusal
from monai_apps.io.files import PathLike
from monai_apps.io.input_scanner import InputScanner
from monai_apps.io.input_status import InputStatusTable
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.runtime.result_cache import InputResult, ResultCache


class OutputWriter(ABC):
    """Stages and publishes the outputs of a command whose output directory is optional.

    Attributes:
        COMMAND: The command's name in the output manifest.
        output_dir: The output directory, or None to write nothing.
        output: Inside `open`, the `OutputDirectory` of `output_dir`, if that is set.
        staging_directory: Inside `open`, where to write the outputs, if `output_dir` is set.
    """

    COMMAND: ClassVar[str]

    output_dir: PathLike | None
    staging_directory: Path
    output: OutputDirectory | None = None

    @cached_property
    def scanner(self) -> InputScanner:
        """The scanner for the inputs. Enter it as a context manager for the duration of the run."""
        return InputScanner()

    @abstractmethod
    def list_outputs(self) -> tuple[list[str], dict[str, bool]]:
        """Return the names of the mandatory outputs, and whether each optional output is requested."""

    @contextmanager
    def open(self, run_once: Callable[..., Any] = operator.call, resume: bool = False) -> Iterator[None]:
        """Validate the output directory, and keep its staging directory for the duration of the block.

        Args:
            run_once: `run_on_rank_zero` in a bundle run.
            resume: See `OutputDirectory.open`.
        """
        mandatory_names, optional_names = self.list_outputs()
        requested_names = [name for name, is_requested in optional_names.items() if is_requested]
        if self.output_dir is not None:
            names = [name if Path(name).suffix else f"{name}/" for name in mandatory_names + requested_names]
            self.output = OutputDirectory(self.output_dir, self.COMMAND, names)
        elif requested_names:
            raise ConfigError(
                f"output_dir is None; expected a directory for {' and '.join(requested_names)}."
            )
        with self.output or nullcontext():
            if self.output:
                self.staging_directory = run_once(self.output.open, resume)
            yield

    def publish(self, statuses: InputStatusTable) -> None:
        """Publish the staged outputs, and then raise `InputError` if any input failed."""
        if self.output:
            self.output.publish()
        statuses.raise_if_incomplete(self.output.get_output_path(statuses.FILE_NAME) if self.output else None)


class ResultWriter[Input, Result: InputResult](OutputWriter):
    """Writes the results of independent inputs, for `run_batch` and for a bundle's `inference` run.

    `add_prediction` and `add_error` may be called from several threads, each with its own result.

    Attributes:
        RESULT_TYPE: The class of one input's result.
    """

    RESULT_TYPE: type[Result]

    @abstractmethod
    def find_inputs(self, sources: Any) -> list[Input]:
        """Return the inputs among these paths or in-memory images. `write_results` reports other files."""

    def validate_output_names(self, items: list[Input]) -> None:
        """Raise `OutputError` if the per-input outputs would overwrite a file of the user's."""

    @abstractmethod
    def get_cache_context(self) -> object:
        """Return everything besides the input that determines a result: model, precision and settings."""

    @abstractmethod
    def get_cache_key(self, item: Input) -> tuple[Sequence[object], Sequence[Path]]:
        """Return the values that identify `item`, and its files. An input without files is not cached."""

    @abstractmethod
    def add_prediction(
        self, result: Result, item: Input, prediction: Any, warnings: list[QualityFlag]
    ) -> None:
        """Add the prediction for one sample of `item` to `result`. An exception leads to `add_error`."""

    @abstractmethod
    def add_error(self, result: Result, item: Input, error: Refusal, sample: Any = None) -> None:
        """Record in `result` that `sample` failed, or that `item` could not be preprocessed."""

    @abstractmethod
    def write_results(self, results: list[Result]) -> pd.DataFrame:
        """Write and `publish` all results, and return the main table."""

    def create_result_cache(self) -> ResultCache[Result]:
        """Return the cache beside the staging directory. Call it inside `open`."""
        directory = self.output.get_result_cache_directory(self.staging_directory) if self.output else Path()
        return ResultCache(directory, self.RESULT_TYPE, (__version__, self.get_cache_context()))

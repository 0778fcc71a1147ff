"""Every workaround for the behavior of MONAI 1.6 and ignite 0.5. Each docstring states the reason."""

import ast
import inspect
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ignite.engine import Engine, Events
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS

from monai_apps.errors import format_error_message

logger = logging.getLogger(__name__)

# The ids that MONAI reads although no config entry references them.
IMPLICIT_IDS = {"_meta_", "imports", "initialize", "finalize", *DEFAULT_MLFLOW_SETTINGS["configs"]}  # type: ignore[misc]

# The prefixes of MONAI's expressions, references and macros, and of a quoted string.
_SYNTAX_PREFIXES = ("$", "@", "%", "'", '"')


def get_calling_workflow() -> ConfigWorkflow:
    """Return the innermost workflow on the call stack.

    MONAI gives a component no access to its config, without which unknown keys cannot be detected.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), ConfigWorkflow):
            return caller
        frame = frame.f_back
    raise RuntimeError("initialize_workflow must be called from a bundle's `initialize` section.")


def wrap_workflow_run(workflow: ConfigWorkflow, create_context: Callable[[], AbstractContextManager]) -> None:
    """Make `workflow.run` execute inside `create_context()`. MONAI skips `finalize` after an error."""

    def run_in_context() -> Any:
        with exit_with_error_message(), create_context():
            return ConfigWorkflow.run(workflow)

    workflow.run = run_in_context  # type: ignore[method-assign]


def create_workflow(config_files: list[str], run_id: str, overrides: dict[str, Any]) -> ConfigWorkflow:
    """Return a workflow that keeps the caller's logging configuration, without MONAI's warning about that."""
    with suppress_logger("monai.bundle.workflows"):
        return ConfigWorkflow(
            config_files, run_id=run_id, logging_file=False, workflow_type=None, **overrides
        )


@contextmanager
def suppress_logger(name: str) -> Iterator[None]:
    """Drop the records of the logger `name` during the block, whatever its level and handlers."""
    rejecting_filter = logging.Filter("no logger has this name")
    logging.getLogger(name).addFilter(rejecting_filter)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(rejecting_filter)


def suppress_error_logging(engine: Engine) -> None:
    """Make `engine` raise errors without logging tracebacks. Call it before attaching any `StatsHandler`."""

    def reraise_error(_: Engine, error: BaseException) -> None:
        raise error

    engine.logger = logging.Logger(engine.logger.name, logging.CRITICAL)
    engine.add_event_handler(Events.EXCEPTION_RAISED, reraise_error)


@contextmanager
def unwrap_transform_errors() -> Iterator[None]:
    """Raise a transform's own error. `Compose` wraps it in errors that name only the transform."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException = error
        while str(cause).startswith("applying transform") and cause.__cause__:
            cause = cause.__cause__
        raise cause from cause.__cause__


@contextmanager
def exit_with_error_message() -> Iterator[None]:
    """Under `python -m monai.bundle`, exit with a `Refusal`'s one line instead of nested tracebacks."""
    try:
        yield
    except Exception as error:
        if (message := format_error_message(error)) and _is_bundle_command():
            logger.debug("The run failed", exc_info=True)
            raise SystemExit(f"error: {message}") from error
        raise


def restore_path_arguments(parser: ConfigParser, setting_names: Collection[str]) -> None:
    """Set each of `setting_names` that the command line gives to the argument's text, or a list of texts.

    The argument parser of `python -m monai.bundle`, Fire, evaluates each value as a Python literal:
    `2027_01_09` becomes 20270109, `1.10` becomes 1.1, `a,b` a tuple, and `run#2` loses its comment.
    """
    for name, text in _iterate_options(sys.argv[1:] if _is_bundle_command() else []):
        if name in setting_names and text != "None" and not text.startswith(_SYNTAX_PREFIXES):
            is_list = text.startswith("[") and isinstance(parser[name], list)
            parser[name] = _split_list(text) if is_list else text


def _is_bundle_command() -> bool:
    return getattr(sys.modules["__main__"].__spec__, "name", "") == "monai.bundle.__main__"


def _iterate_options(arguments: list[str]) -> Iterator[tuple[str, str]]:
    for argument, next_argument in zip(arguments, [*arguments[1:], "--"], strict=False):
        name, separator, text = argument.lstrip("-").partition("=")
        if argument.startswith("-") and (separator or not next_argument.startswith("--")):
            yield name.replace("-", "_"), text if separator else next_argument


def _split_list(text: str) -> list[str | None]:
    """Return the elements of a list literal: the value of a quoted one, and the text of any other."""
    expression = ast.parse(text, mode="eval").body
    assert isinstance(expression, ast.List)
    return [
        element.value
        if isinstance(element, ast.Constant) and isinstance(element.value, str)
        else ast.get_source_segment(text, element)
        for element in expression.elts
    ]

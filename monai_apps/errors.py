"""Errors and warnings for the user. Every interface shows each of them as one line."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

logger = logging.getLogger(__name__)

# On a CPU, PyTorch and ITK report a failed allocation as a plain `RuntimeError`.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_MAX_DETAIL_LENGTH = 160


@dataclass(frozen=True)
class QualityFlag:
    """A warning about one input's result.

    Attributes:
        code: Its type, for decisions that depend on it. `note` affects none.
        message: The text for the user.
    """

    code: str
    message: str


_collected_warnings: ContextVar[list[QualityFlag] | None] = ContextVar("collected_warnings", default=None)


class Refusal(Exception):  # noqa: N818 (a public name)
    """Base class of the errors that the user can correct. The message names the source, cause and fix."""


class InputError(Refusal):
    """An input image, table, label or dataset is invalid."""


class ConfigError(Refusal):
    """A setting, argument or config file is invalid."""


class ModelFileError(Refusal):
    """A model file or checkpoint is invalid or incompatible."""


class OutputError(Refusal):
    """An output cannot be written without overwriting or losing data."""


@contextmanager
def wrap_errors(
    source: object, problem: str, fix: str, error_type: type[Refusal] = InputError
) -> Iterator[None]:
    """Convert any exception of the block into `error_type`, and log its traceback at level DEBUG.

    Args:
        source: The file or setting that the message names.
        problem: The cause. The last line of the original message is appended.
        fix: A sentence that says how to correct it.
        error_type: The exception to raise. A `Refusal` passes through unchanged.
    """
    try:
        yield
    except Refusal as error:
        if error.__cause__ is None:  # otherwise an inner block has logged it
            logger.debug("%s failed", source, exc_info=True)
        raise
    except Exception as error:
        logger.debug("%s failed", source, exc_info=True)
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise error_type(
                f"{source}: not enough memory to process it. Crop it, or free memory."
            ) from error
        message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        detail = (message.strip().splitlines() or [type(error).__name__])[-1].strip()
        raise error_type(f"{source}: {problem} ({detail[:_MAX_DETAIL_LENGTH].rstrip('.')}). {fix}") from error


def isolate_input_errors(source: object) -> AbstractContextManager[None]:
    """Convert any exception of the block into a `Refusal` that names the input `source`.

    This includes failed allocations and bugs, but not `KeyboardInterrupt`.
    """
    return wrap_errors(source, "raised an unexpected error", "If the file is valid, report this as a bug.")


def warn(message: str, code: str = "note") -> None:
    """Attach a warning to the current input's result, or log it outside `collect_warnings`.

    Args:
        message: In lower case and without a period. Reports show it, so it must name no file or patient.
        code: See `QualityFlag`.
    """
    warnings = _collected_warnings.get()
    if warnings is None:
        logger.warning("Warning: %s", message)
    elif (flag := QualityFlag(code, message)) not in warnings:
        warnings.append(flag)


@contextmanager
def collect_warnings() -> Iterator[list[QualityFlag]]:
    """Yield a list that receives a flag for each distinct call of `warn` in this thread."""
    warnings: list[QualityFlag] = []
    token = _collected_warnings.set(warnings)
    try:
        yield warnings
    finally:
        _collected_warnings.reset(token)


def get_messages(warnings: Iterable[QualityFlag]) -> list[str]:
    """Return the text of each of `warnings`."""
    return [warning.message for warning in warnings]


def format_error_message(error: BaseException | None) -> str | None:
    """Return one line for the first `Refusal` or `OSError` in `error`'s chain of causes, if there is one."""
    while error is not None:
        if isinstance(error, Refusal):
            return " ".join(str(error).splitlines())
        if isinstance(error, OSError) and error.strerror:
            return f"{error.filename or 'Writing failed'}: {error.strerror}."
        error = error.__cause__
    return None

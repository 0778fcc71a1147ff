"""Stores a MONAI network's constructor call in a model file, and repeats it without running other code."""

import logging
from pydoc import locate
from typing import Any

from torch import nn

from monai_apps.errors import ModelFileError

logger = logging.getLogger(__name__)

_MONAI_PREFIX = "monai.networks.nets."


def describe_network(network: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for `build_monai_network`, and warn if it cannot rebuild `network`.

    Args:
        network: The instance of `network_def`.
        arguments: Its constructor arguments.
    """
    name = f"{type(network).__module__}.{type(network).__name__}"
    if name.startswith(_MONAI_PREFIX) and _is_primitive(arguments):
        return {"name": name, "arguments": arguments}
    logger.warning(
        "%s cannot be stored in a model file; only its weights are. `detect`, `classify`, MONAI Label and "
        "`export` cannot load them. Use the bundle's inference and evaluation with the same network_def.",
        type(network).__name__,
    )
    return {"name": type(network).__name__}


def build_monai_network(name: str, arguments: dict[str, Any] | None = None) -> nn.Module:
    """Return an untrained network from the result of `describe_network`.

    Raises:
        ModelFileError: If `name` is not a class in `monai.networks.nets`, or an argument could be a path.
    """
    if arguments is not None and name.startswith(_MONAI_PREFIX) and _is_primitive(arguments):
        target = locate(name)
        if (
            isinstance(target, type)
            and issubclass(target, nn.Module)
            and target.__module__.startswith(_MONAI_PREFIX)
        ):
            # The model file contains all weights, so nothing is downloaded.
            return target(**{key: False if "pretrain" in key else value for key, value in arguments.items()})
    raise ModelFileError(
        f"The model's network is {name}; expected a built-in one or one of monai.networks.nets. "
        "Run the bundle's inference or evaluation with the network_def of its training."
    )


def _is_primitive(value: Any) -> bool:
    """Return whether `value` consists of numbers, None and single words, which excludes paths and URLs."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_primitive, value.values() if isinstance(value, dict) else value))
    if type(value) is str:
        return value.isidentifier() or value.replace("-", "").isalnum()
    return type(value) in (int, float, bool, type(None))

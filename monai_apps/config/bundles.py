"""Locates, copies and runs the packaged bundles."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_apps.errors import ConfigError, OutputError
from monai_apps.io.files import PathLike

_BUNDLE_NAMES = ("lung_nodule_cased", "breast_us_ood")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CONFIG_BY_RUN_ID = {"evaluation": "evaluate.yaml", "inference": "inference.yaml"}


def get_bundle_directory(name: str) -> Path:
    """Return the root of a bundle: inside the package if it is installed, or beside it in a checkout."""
    installed_directory = _PACKAGE_DIRECTORY / "bundles" / name
    return (
        installed_directory if installed_directory.is_dir() else _PACKAGE_DIRECTORY.parent / "bundles" / name
    )


def get_pretrained_model_path(name: str) -> Path:
    """Return the path of the model file that is packaged with a bundle."""
    return get_bundle_directory(name) / "models" / "model.pt"


def validate_bundle_name(name: str) -> None:
    """Raise `ConfigError` unless `name` is a packaged bundle."""
    if name not in _BUNDLE_NAMES:
        raise ConfigError(f"The bundle name is {name!r}; expected {' or '.join(_BUNDLE_NAMES)}.")


def copy(name: str, output_dir: PathLike) -> Path:
    """Copy a bundle's configs, documentation and weights, for editing.

    Args:
        name: `lung_nodule_cased` or `breast_us_ood`.
        output_dir: The parent directory of the copy.

    Returns:
        The new directory, `output_dir/NAME`.
    """
    validate_bundle_name(name)
    if (directory := Path(output_dir, name)).exists():
        raise OutputError(f"{directory}: exists already. Choose another --output-dir.")
    return shutil.copytree(get_bundle_directory(name), directory)


def run_bundle(name: str, run_id: str, override_files: Sequence[PathLike] = (), **overrides: Any) -> Any:
    """Run a packaged bundle in this process, as `python -m monai.bundle run` would.

    Args:
        name: The bundle.
        run_id: One of its run ids, such as `training`.
        override_files: Additional config files, absolute or relative to the bundle's `configs` directory.
        **overrides: Values by config id. Pass paths as `Path`: MONAI evaluates strings that start with
            `$`, `@` or `%`.

    Returns:
        The value of the run's last expression.
    """
    from monai_apps.config.monai_compat import create_workflow  # the console script starts without MONAI

    file_names = _CONFIG_BY_RUN_ID.get(run_id, "train.yaml"), *override_files
    config_files = [str(get_bundle_directory(name) / "configs" / file_name) for file_name in file_names]
    workflow = create_workflow(config_files, run_id, overrides)
    workflow.initialize()
    return workflow.run()[-1]

"""Writes an export's copy of the package and its JSON configs."""

import shutil
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

import monai_apps
from monai_apps.config.bundles import get_bundle_directory
from monai_apps.io.files import write_json
from monai_apps.zoo.specs import ExportSpec

FULL_MODEL_PATH = "models/described.pt"

# MONAI adds the bundle root to `sys.path` only after `initialize`, and gives a config no access to its own
# path. This expression reads it from the calling workflow, because `monai_compat` is not importable yet.
_EXTEND_SYS_PATH = (
    "$sys.path.insert(0, next(str(call.frame.f_locals['self'].config_root_path.resolve().parent) "
    "for call in inspect.stack(0) if 'config_root_path' in dir(call.frame.f_locals.get('self'))))"
)


def write_code_and_configs(directory: Path, spec: ExportSpec) -> None:
    """Write into `directory`. The code has both applications, so that two exports can share a process."""
    ignore_patterns = shutil.ignore_patterns("__pycache__", "bundles", "cli", "label", "zoo")
    shutil.copytree(Path(monai_apps.__file__).parent, directory / "monai_apps", ignore=ignore_patterns)
    source_directory = get_bundle_directory(spec.bundle) / "configs"
    for name in ("train", "evaluate", "inference"):
        override_files = spec.override_files if name == "train" else []
        config = ConfigParser.load_config_files(
            [source_directory / file for file in (f"{name}.yaml", *override_files)]
        )
        write_json(directory / f"configs/{name}.json", _adapt_config(config, spec))
    multi_gpu_config = ConfigParser.load_config_file(source_directory / "multi_gpu_train.yaml")
    write_json(directory / "configs/multi_gpu_train.json", multi_gpu_config)
    shutil.copy(source_directory / "logging.conf", directory / "configs")
    shutil.copy(get_bundle_directory(spec.bundle) / "LICENSE", directory)


def _adapt_config(config: dict[str, Any], spec: ExportSpec) -> dict[str, Any]:
    """Return `config` with this model's settings, and a `network_def` that needs no dataset."""
    if "train" in config:
        # A pretrained model's hyperparameters are specific to its dataset, so the defaults apply.
        hyperparameters = {} if spec.is_pretrained else spec.model.training["recipe"]
        config |= {name: value for name, value in hyperparameters.items() if name in config}
        # Fold numbers refer to the original dataset.
        config |= {name: None for name in ("test_folds", "val_folds", "fold", "member") if name in config}
        arguments = spec.training_network_arguments
        config["network_def"] = arguments if "_target_" in arguments else config["network_def"] | arguments
    else:
        config |= {"model": f"$@bundle_root + '/{FULL_MODEL_PATH}'", "network_def": spec.network_def}
    return config | {
        "dataset_dir": "data",
        "output_dir": "results",
        "imports": [*config.get("imports", []), "$import inspect", "$import sys"],
        "initialize": [_EXTEND_SYS_PATH, *config["initialize"]],
    }

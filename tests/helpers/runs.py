"""Short bundle runs, in this process or as a command line."""

import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import yaml

from monai_apps.config.bundles import get_bundle_directory, run_bundle
from monai_apps.errors import Refusal, format_error_message

REPOSITORY_ROOT = Path(__file__).parents[2]
FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/formats"
LUNG, BREAST = "lung_nodule_cased", "breast_us_ood"
TRAINED_BACKBONE = {
    "train_backbone": True,
    "backbone": "test_vit",
    "backbone_rate_factor": 1,
    "batch_size": 8,
}
SHORT_LUNG = {"test_folds": 0, "val_folds": 1, "max_epochs": 1, "steps_per_epoch": 3}


def train_lung(dataset_directory, output_directory, override_files=(), **settings):
    return _run_training(LUNG, dataset_directory, output_directory, override_files, SHORT_LUNG | settings)


def train_breast(dataset_directory, output_directory, override_files=(), **settings):
    return _run_training(BREAST, dataset_directory, output_directory, override_files, settings)


def _run_training(bundle, dataset_directory, output_directory, override_files, settings):
    settings = {"dataset_dir": dataset_directory, "output_dir": output_directory} | settings
    run_bundle(bundle, "training", ["demo.yaml", *override_files], **settings)
    return output_directory / "model.pt"


def create_bundle_command(bundle, run_id, *config_names, **settings):
    files = [str(get_bundle_directory(bundle) / "configs" / name) for name in config_names]
    options = [text for name, value in settings.items() for text in (f"--{name}", str(value))]
    return [sys.executable, "-m", "monai.bundle", "run", run_id, "--config_file", repr(files), *options]


def get_error_message(function, *args, error_type=Refusal | OSError, **kwargs):
    """Return the line that the user sees for the `error_type` that the call raises, possibly as a cause."""
    with pytest.raises(Exception) as exception_info:
        function(*args, **kwargs)
    error = exception_info.value
    while error is not None and not isinstance(error, error_type):
        error = error.__cause__
    if (message := format_error_message(error)) is None:
        raise exception_info.value
    return message


def have_equal_weights(first_path, second_path):
    first, second = (torch.load(path, weights_only=True)["model"] for path in (first_path, second_path))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_documented_example(name):
    """Return the YAML block in docs/extending.md that starts with the comment `name`."""
    text = (REPOSITORY_ROOT / "docs/extending.md").read_text()
    return re.search(rf"```yaml\n# {name}\n(.*?)```", text, re.DOTALL)[1]


def write_override_file(directory, content):
    """Write YAML text or a dictionary to a new file in `directory`, and return its path."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=directory, delete=False) as file:
        file.write(content if isinstance(content, str) else yaml.safe_dump(content))
    return Path(file.name)

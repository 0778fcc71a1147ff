import json
import subprocess
import sys

import jsonschema
import pytest
import yaml
from monai import bundle as monai_bundle

from monai_apps.config.bundles import get_bundle_directory, run_bundle
from monai_apps.errors import ConfigError
from tests.helpers.runs import BREAST, LUNG, get_error_message


@pytest.mark.parametrize(
    ("bundle", "settings", "message"),
    [
        (LUNG, {"max_epohcs": 3}, "Unknown setting --max_epohcs. Did you mean --max_epochs?"),
        (LUNG, {"network_def#widhts": [1]}, "Did you mean --network_def#widths?"),
        (LUNG, {"batch_size": 0}, "--batch_size cannot be 0"),
        (LUNG, {"augment": "maybe"}, "--augment cannot be 'maybe'"),
        (LUNG, {"labels": "outline"}, "--labels cannot be 'outline'"),
        (LUNG, {"device": "gpu"}, "Device 'gpu': not available"),
        (LUNG, {"patch_size": 30}, "--patch_size 30 does not fit"),
        (LUNG, {"dataset_dir": None}, "--dataset_dir is not set"),
        (LUNG, {}, "absent: no such directory"),
        (LUNG, {"output_dir": get_bundle_directory(LUNG) / "models"}, "contains the pretrained weights"),
        (BREAST, {"states": "reversed"}, "without mixed before it"),
        (BREAST, {"learning_rate": "nan"}, "--learning_rate cannot be 'nan'"),
        (BREAST, {}, "absent: no such file or directory"),
    ],
)
def test_initialize_workflow_rejects_invalid_setting_before_reading_data(tmp_path, bundle, settings, message):
    settings = {"dataset_dir": tmp_path / "absent", "output_dir": tmp_path / "out"} | settings
    assert message in get_error_message(run_bundle, bundle, "training", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "written"), [("false", False), ("true", True)])
def test_initialize_workflow_converts_boolean_strings(lung_dataset_dir, lung_model, tmp_path, text, written):
    scan = lung_dataset_dir / "images/phantom_00.nii.gz"
    run_bundle(LUNG, "inference", dataset_dir=scan, output_dir=tmp_path, model=lung_model, masks=text)
    assert (tmp_path / "masks").exists() == written


@pytest.mark.parametrize("bundle", [LUNG, BREAST])
def test_bundle_metadata_matches_monai_schema(real_data_dir, bundle):
    schema = json.loads((real_data_dir / "monai/meta_schema_20240725.json").read_text())
    metadata = json.loads((get_bundle_directory(bundle) / "configs/metadata.json").read_text())
    assert not list(jsonschema.validators.validator_for(schema)(schema).iter_errors(metadata))


def write_release_0_3_0_config(directory, application, settings_class):
    """Write a config that starts as those of release 0.3.0 do."""
    initialize = [{"_target_": f"monai_apps.{application}.settings.{settings_class}.check"}]
    (directory / "old.yaml").write_text(yaml.safe_dump({"initialize": initialize, "run": ["$None"]}))
    return str(directory / "old.yaml")


@pytest.mark.parametrize("application", ["lung", "breast"])
@pytest.mark.parametrize("settings_class", ["Training", "Evaluation", "Inference"])
def test_config_of_release_0_3_0_raises_error_naming_copy(tmp_path, application, settings_class):
    path = write_release_0_3_0_config(tmp_path, application, settings_class)
    assert "`monai-apps copy" in get_error_message(monai_bundle.run, config_file=path, error_type=ConfigError)


def test_bundle_command_prints_one_line_for_config_of_release_0_3_0(tmp_path):
    path = write_release_0_3_0_config(tmp_path, "lung", "Inference")
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1].startswith("error: ") and "monai-apps copy" in process.stderr


def test_initialize_workflow_rejects_override_with_moved_target():
    overrides = {"device_context#_target_": "monai_apps.removed_module.Compute"}
    message = get_error_message(run_bundle, LUNG, "inference", error_type=ConfigError, **overrides)
    assert "`monai-apps copy" in message

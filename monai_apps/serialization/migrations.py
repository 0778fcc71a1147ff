"""Converts the model files, checkpoints and output manifests of earlier releases to the current formats."""

from pathlib import PurePosixPath
from typing import Any

# Every config of releases 0.2.0 and 0.3.0 starts by naming one of these classes.
LEGACY_SETTINGS_CLASSES = ("Training", "Evaluation", "Inference")

# By bundle, hyperparameters whose default differs from the behavior of the releases that lacked them.
_IMPLICIT_HYPERPARAMETERS = {"breast_us_ood": {"train_backbone": False}}
# Format 3 stores all component definitions. Its data pipelines no longer exist; these components do.
_FORMAT_3_COMPONENTS = ("network_def#", "loss#", "optimizer#", "lr_scheduler#")
# The outputs of each command in release 0.3.0. The first one identifies the command.
_LEGACY_OUTPUT_PATTERNS = {
    "detect": ("nodules.csv", "candidates.csv", "worklist.csv", "masks/*_nodules.nii.gz", "dicom/*"),
    "classify": ("predictions.csv", "summary.csv", "neighbours.csv", "masks/*_lesion.png"),
    "compare": ("changes.csv",),
}


def migrate_model_file(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of a model file or checkpoint in place, except its `format_version`, and return it.

    A checkpoint of format 3 or earlier has no `overrides`. Format 3 gains `component_arguments` instead:
    the `repr` of each argument of the network, loss, optimizer and schedule, by config id.
    """
    for record in (content, content.get("training", {})):
        if "recipe" in record:
            record["recipe"] = _IMPLICIT_HYPERPARAMETERS.get(content["bundle"], {}) | record["recipe"]
    if content["bundle"] == "lung_nodule_cased" and "architecture" in content:
        _migrate_lung_model(content)
    if definitions := content.pop("wiring", None):
        config_ids = [config_id for config_id in definitions if config_id.startswith(_FORMAT_3_COMPONENTS)]
        content["component_arguments"] = {config_id: definitions[config_id] for config_id in config_ids}
    return content


def _migrate_lung_model(content: dict[str, Any]) -> None:
    # Formats 1 to 3 have one architecture for all networks.
    content.setdefault("jury_architectures", [content["architecture"]] * len(content.setdefault("jury", [])))
    # Formats 1 and 2 do not separate training scans from validation scans.
    if "seen" in (record := content.get("training", {})):
        record.setdefault("learnt", record["seen"])


def migrate_output_manifest(content: list[str] | dict[str, Any]) -> dict[str, Any]:
    """Return an output manifest in the current format. Release 0.3.0 wrote only a list of file names."""
    if not isinstance(content, list):
        return content
    commands = [command for command, (table, *_) in _LEGACY_OUTPUT_PATTERNS.items() if table in content]
    common_patterns = ("inputs.csv", "report.html", "report_pages/*") if len(commands) == 1 else ()
    entries: dict[str, Any] = {name: {"command": None} for name in content}
    for command in commands:
        for name in content:
            if any(map(PurePosixPath(name).full_match, _LEGACY_OUTPUT_PATTERNS[command] + common_patterns)):
                entries[name]["command"] = command
    return {"files": entries}

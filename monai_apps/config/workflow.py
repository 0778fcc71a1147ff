"""Validates a bundle's config and output directory before any work starts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc import locate
from typing import Any, NoReturn

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_apps.config import monai_compat
from monai_apps.config.bundle_run import INJECTED_IDS, BundleRun
from monai_apps.config.bundles import get_bundle_directory, get_pretrained_model_path
from monai_apps.config.graph import ConfigGraph, create_outdated_config_error
from monai_apps.config.settings import Settings, TrainingSettings
from monai_apps.errors import ConfigError
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.io.signals import exit_on_termination_signals
from monai_apps.runtime.distributed import init_process_group, run_on_rank_zero
from monai_apps.serialization.migrations import LEGACY_SETTINGS_CLASSES
from monai_apps.serialization.model_file import CHECKPOINT_NAME, load_model_file

# These may be null until a run starts, so that MONAI's tools can open an unmodified config.
_DEFERRED_SETTINGS = ("dataset_dir", "output_dir")


def initialize_workflow(settings_class: str) -> None:
    """Validate the calling workflow's config, convert its settings, and set `@settings` and `@bundle_run`.

    Call it first in the config's `initialize` section.

    Args:
        settings_class: The dotted path of a subclass of `Settings`.

    Raises:
        ConfigError: For an unknown key, an invalid value or a config of an older release.
    """
    workflow = monai_compat.get_calling_workflow()
    with monai_compat.exit_with_error_message():
        settings_type: Any = locate(settings_class)
        if settings_type is None:
            raise create_outdated_config_error(f"names {settings_class}, which does not exist")
        _set_defaults(workflow, settings_type)
        bundle_run = _create_bundle_run(workflow, settings_type)
        init_process_group(bundle_run.settings.device)
    monai_compat.wrap_workflow_run(workflow, lambda: _enter_run(workflow, bundle_run))


def reject_legacy_settings_class(name: str) -> NoReturn:
    """Serve as a settings module's `__getattr__`, which is the first thing that an old config reaches."""
    if name not in LEGACY_SETTINGS_CLASSES:
        raise AttributeError(name)
    with monai_compat.exit_with_error_message():
        raise create_outdated_config_error(f"names the settings class {name}, which no longer exists")


def create_training_output(settings: Settings, directory: Path) -> OutputDirectory:
    """Return the output directory of a `training` run that writes into `directory`."""
    names = settings.OUTPUT_FILES["training"]
    return OutputDirectory(directory, "training", names, legacy_markers=[CHECKPOINT_NAME, "model.pt"])


def _set_defaults(workflow: ConfigWorkflow, settings_type: type[Settings]) -> None:
    parser, config_directory = workflow.parser, workflow.config_root_path
    if str(parser.get("verbose")).lower() == "true":
        logging.getLogger("monai_apps").setLevel(logging.DEBUG)
    if workflow.run_id not in parser:
        raise ConfigError(
            f"The config has no run id {workflow.run_id!r}. Expected training with train.yaml, "
            "evaluation with evaluate.yaml or inference with inference.yaml."
        )
    for name in settings_type.model_fields.keys() - parser.get().keys():
        raise create_outdated_config_error(f"lacks the setting {name}")
    monai_compat.restore_path_arguments(parser, [*settings_type.list_path_settings(), "bundle_root"])
    is_in_bundle = parser["bundle_root"] or any(config_directory.glob("metadata.*"))
    parser["bundle_root"] = parser["bundle_root"] or str(config_directory.resolve().parent)
    if "model" in settings_type.model_fields and parser["model"] is None:
        model_path = Path(parser["bundle_root"], "models", "model.pt")
        is_local = is_in_bundle or model_path.exists()
        parser["model"] = model_path if is_local else get_pretrained_model_path(settings_type.BUNDLE)
    parser.update(settings_type.resolve_defaults(parser.get()) | {"settings": None, "bundle_run": None})
    parser.parse(reset=True)


def _create_bundle_run(workflow: ConfigWorkflow, settings_type: type[Settings]) -> BundleRun:
    parser, graph, config_name = workflow.parser, ConfigGraph(workflow.parser), settings_type.CONFIG_NAME
    default_graph = _load_graph(get_bundle_directory(settings_type.BUNDLE) / "configs", config_name)
    local_graph = _load_graph(workflow.config_root_path, config_name)
    known_ids = {*default_graph.entries, *local_graph.entries, *settings_type.model_fields, *INJECTED_IDS}
    graph.validate_components()
    graph.validate_entries(workflow.run_id, {*known_ids, "verbose"})
    values = {name: parser.get_parsed_content(name) for name in settings_type.model_fields}
    unset_names = [name for name in _DEFERRED_SETTINGS if values[name] is None]
    settings = settings_type.parse_values(values | dict.fromkeys(unset_names, Path()))
    model_directory = Path(parser["bundle_root"], "models").resolve()
    if isinstance(settings, TrainingSettings) and settings.output_dir.resolve() == model_directory:
        raise ConfigError(
            f"{settings.output_dir}: contains the pretrained weights. Choose another --output_dir."
        )
    bundle_run = BundleRun(settings, graph, default_graph)
    parser.update(bundle_run.get_config_values() | dict.fromkeys(unset_names))
    parser.parse(reset=True)
    return bundle_run


def _load_graph(directory: Path, config_name: str) -> ConfigGraph:
    """Return the JSON or YAML config `config_name` in `directory`, which is empty if there is none."""
    parser = ConfigParser(ConfigParser.load_config_files(sorted(directory.glob(f"{config_name}.[jy]*"))))
    parser.resolve_macro_and_relative_ids()
    return ConfigGraph(parser)


@contextmanager
def _enter_run(workflow: ConfigWorkflow, bundle_run: BundleRun) -> Iterator[None]:
    with exit_on_termination_signals(), bundle_run.cleanup:
        graph = ConfigGraph(workflow.parser)  # the caller may have set properties since `initialize`
        used_ids = graph.find_dependencies([workflow.run_id])
        for name in _DEFERRED_SETTINGS:
            if graph.entries[name] is None and name in used_ids:
                raise ConfigError(f"--{name} is not set. Pass it on the command line.")
        for run_id in bundle_run.settings.OUTPUT_FILES:
            # `run`, or a custom run id, may contain the steps of one of the bundle's run ids.
            shared_ids = graph.find_dependencies([run_id]) & used_ids
            is_alias = graph.entries.get(run_id) == graph.entries[workflow.run_id]
            if is_alias or shared_ids & {"train#trainer", "evaluator"}:
                run_on_rank_zero(_validate_output_directories, bundle_run.settings, run_id)
        yield


def _validate_output_directories(settings: Settings, run_id: str) -> None:
    training_directories = [settings.output_dir] if run_id == "training" else []
    if run_id != "training":
        OutputDirectory(settings.output_dir, run_id, settings.OUTPUT_FILES[run_id]).validate()
        if isinstance(settings, TrainingSettings):
            training_directories = sorted(settings.output_dir.glob(settings.TRAINING_SUBDIRECTORIES[run_id]))
    for directory in training_directories:
        create_training_output(settings, directory).validate()
        if (directory / CHECKPOINT_NAME).exists():  # it is resumed or rejected, never overwritten
            load_model_file(directory / CHECKPOINT_NAME, settings.BUNDLE, "optimizer")

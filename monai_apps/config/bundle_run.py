"""Gives components access to their bundle's config, for runs that train several models."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from monai.bundle import ConfigParser

from monai_apps.config.graph import ConfigGraph
from monai_apps.config.settings import Settings

# A resumed training may change these arguments.
_RESUMABLE_KEYS = {"train_handlers", "max_epochs", "t_total", "num_workers", "_requires_", "_desc_"}
# `initialize_workflow` sets these entries.
INJECTED_IDS = {"bundle_root", "bundle_run", "settings"}


@dataclass
class BundleRun[RunSettings: Settings]:
    """A config with its validated settings. Configs reference it as `@bundle_run`.

    Attributes:
        settings: The validated settings.
        graph: The config, with the user's overrides.
        default_graph: The packaged config. In an exported bundle it is empty.
        cleanup: Is closed when the run ends, even after an error.
    """

    settings: RunSettings
    graph: ConfigGraph
    default_graph: ConfigGraph
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    def with_settings(self, **changes: Any) -> Self:
        """Return a run of the same config with changed settings, such as another fold."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def execute(self, run_id: str) -> None:
        """Execute `run_id` with new instances of all components."""
        with self.cleanup:
            parser = self._create_parser()
            torch.manual_seed(self.settings.seed)
            parser.get_parsed_content(run_id)

    def instantiate_component(self, config_id: str, overrides: dict[str, Any] | None = None) -> Any:
        """Return a new instance of the component `config_id`, after setting `overrides` by config id."""
        return self._create_parser(overrides).get_parsed_content(config_id)

    def get_component_arguments(self, config_id: str) -> dict[str, Any]:
        """Return the resolved constructor arguments of the component `config_id`."""
        parser = self._create_parser()
        names = [name for name in parser[config_id] if not name.startswith("_")]
        return {name: parser.get_parsed_content(f"{config_id}#{name}") for name in names}

    def get_training_overrides(self) -> dict[str, str]:
        """Return the user's changes to the components that determine the trained weights, by config id."""
        config_ids = self.graph.find_dependencies(["train#trainer", "lr_scheduler"], _RESUMABLE_KEYS)
        config_ids -= {*type(self.settings).model_fields, *INJECTED_IDS}
        return self.graph.find_overrides(self.default_graph, config_ids, _RESUMABLE_KEYS)

    def get_config_values(self) -> dict[str, Any]:
        """Return the converted settings and the injected objects, by config id."""
        # `--tracking` concatenates `output_dir` with a string. An absolute path is never an expression.
        values = dict(self.settings) | {"output_dir": str(self.settings.output_dir.absolute())}
        return (
            values | self.settings.get_derived_components() | {"settings": self.settings, "bundle_run": self}
        )

    def _create_parser(self, overrides: dict[str, Any] | None = None) -> ConfigParser:
        parser = self.graph.create_parser()
        parser.update((overrides or {}) | self.get_config_values())
        parser.parse(reset=True)
        return parser

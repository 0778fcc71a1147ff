"""Static analysis of a bundle config: its references, its unknown keys and its overrides."""

import inspect
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from pydoc import locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser, ReferenceResolver

from monai_apps.config.monai_compat import IMPLICIT_IDS
from monai_apps.errors import ConfigError

_SECTIONS = ("train", "validate")
_PACKAGE_PREFIX = "monai_apps."
UNSET = "unset"


def create_outdated_config_error(problem: str) -> ConfigError:
    """Return the error for a config of another release. `problem` completes "The config ..."."""
    return ConfigError(
        f"The config {problem}. If it is from an older release, run `monai-apps copy NAME` and apply your "
        "changes to the new copy."
    )


class ConfigGraph:
    """A snapshot of a config before instantiation. Its nodes are the top-level and `SECTION#KEY` entries.

    Args:
        parser: Contains the config, with its overrides applied and its macros expanded.

    Attributes:
        config: A copy of the parser's content.
        entries: The nodes, by config id.
    """

    def __init__(self, parser: ConfigParser) -> None:
        self.config, self._locator = _copy_containers(parser.get()), parser.locator
        self.entries = {name: value for name, value in self.config.items() if name not in _SECTIONS}
        for section in _SECTIONS:
            self.entries |= {f"{section}#{key}": value for key, value in self.config.get(section, {}).items()}

    def create_parser(self) -> ConfigParser:
        """Return a parser that has instantiated nothing yet."""
        parser = ConfigParser(_copy_containers(self.config))
        parser.locator = self._locator  # a new locator would scan MONAI's modules again
        return parser

    def find_dependencies(self, config_ids: Iterable[str], ignored_keys: Collection[str] = ()) -> set[str]:
        """Return `config_ids` and the entries that they reference transitively, except in `ignored_keys`."""
        dependencies, pending = set(), list(config_ids)
        while pending:
            if (config_id := pending.pop()) in self.entries and config_id not in dependencies:
                dependencies.add(config_id)
                for _, node in _walk_nodes(self.entries[config_id], config_id, ignored_keys):
                    for reference in ReferenceResolver.match_refs_pattern(node) if type(node) is str else ():
                        parts = ReferenceResolver.split_id(reference)
                        pending.append("#".join(parts[:2]) if parts[0] in _SECTIONS else parts[0])
        return dependencies

    def validate_entries(self, run_id: str, known_ids: Collection[str]) -> None:
        """Raise `ConfigError` for an entry that is neither in `known_ids` nor used by any run."""
        custom_run_ids = [config_id for config_id, value in self.entries.items() if _is_run(value)]
        used_ids = self.find_dependencies([run_id, *custom_run_ids, *IMPLICIT_IDS])
        for config_id in self.entries.keys() - known_ids - used_ids:
            raise _create_unknown_key_error(config_id, known_ids)

    def validate_components(self) -> None:
        """Raise `ConfigError` for a `_target_` that this package lacks, or an argument that none accepts."""
        for config_id, node in self._walk_entries():
            if type(node) is not dict or not isinstance(node.get("_target_"), str):
                continue
            target = locate(ConfigComponent(node, locator=self._locator).resolve_module_name())
            if target is None and node["_target_"].startswith(_PACKAGE_PREFIX):
                raise create_outdated_config_error(f"names {node['_target_']}, which does not exist")
            if callable(target):
                parameters = inspect.signature(target).parameters
                if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
                    for key in node.keys() - parameters.keys() - ConfigComponent.non_arg_keys:
                        raise _create_unknown_key_error(key, parameters, f"{config_id}#")

    def find_overrides(
        self, defaults: ConfigGraph, config_ids: Iterable[str], ignored_keys: Collection[str]
    ) -> dict[str, str]:
        """Return the values that differ from `defaults` in the entries `config_ids`, as text by config id.

        The result survives refactoring of the defaults: it contains no class name of this package, and
        elements that are appended to a list have the id `+LIST` instead of their indices.
        """

        def compare_nodes(node: Any, default: Any, config_id: str) -> Iterator[tuple[str, str]]:
            if type(node) is type(default) is dict and node.get("_target_") == default.get("_target_"):
                for key in (node.keys() | default.keys()) - set(ignored_keys):
                    yield from compare_nodes(
                        node.get(key, UNSET), default.get(key, UNSET), f"{config_id}#{key}"
                    )
            elif type(node) is list and _is_component_list(default) and len(node) >= len(default):
                for index, default_element in enumerate(default):
                    yield from compare_nodes(node[index], default_element, f"{config_id}#{index}")
                yield from _describe_leaves(node[len(default) :], f"+{config_id}", ignored_keys)
            elif type(node) is not type(default) or node != default:
                yield from list(_describe_leaves(node, config_id, ignored_keys)) or [(config_id, "empty")]

        overrides: dict[str, str] = {}
        for config_id in config_ids:
            overrides.update(
                compare_nodes(self.entries[config_id], defaults.entries.get(config_id), config_id)
            )
        return dict(sorted(overrides.items()))

    def get_literal_values(self) -> dict[str, str]:
        """Return each constant in the config by id: its `repr`, or the class name of a foreign `_target_`."""
        return {
            config_id: str(node).rpartition(".")[2] if config_id.endswith("_target_") else repr(node)
            for config_id, node in self._walk_entries()
            if isinstance(node, str | int | float) and not str(node).startswith(("$", "@", _PACKAGE_PREFIX))
        }

    def _walk_entries(self) -> Iterator[tuple[str, Any]]:
        for config_id, entry in self.entries.items():
            yield from _walk_nodes(entry, config_id)


def _copy_containers(node: Any) -> Any:
    """Copy dictionaries and lists, but not their leaves, which may be in-memory images."""
    if type(node) is dict:
        return {key: _copy_containers(child) for key, child in node.items()}
    return list(map(_copy_containers, node)) if type(node) is list else node


def _walk_nodes(node: Any, config_id: str, ignored_keys: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    yield config_id, node
    children = node.items() if type(node) is dict else enumerate(node) if type(node) in (list, tuple) else ()
    for key, child in children:
        if key not in ignored_keys:
            yield from _walk_nodes(child, f"{config_id}#{key}", ignored_keys)


def _describe_leaves(node: Any, config_id: str, ignored_keys: Collection[str]) -> Iterator[tuple[str, str]]:
    for leaf_id, leaf in _walk_nodes(node, config_id, ignored_keys):
        if isinstance(leaf, str | int | float | None):
            yield leaf_id, "built-in" if str(leaf).startswith(_PACKAGE_PREFIX) else str(leaf)


def _is_component_list(node: Any) -> bool:
    return type(node) is list and all(type(element) is dict for element in node)


def _is_run(node: Any) -> bool:
    """Return whether `node` is a non-empty list of expressions, as a custom run id is."""
    return type(node) is list and bool(node) and all(type(step) is str and step[:1] == "$" for step in node)


def _create_unknown_key_error(key: str, known_keys: Iterable[str], prefix: str = "") -> ConfigError:
    matches = get_close_matches(key, list(known_keys), n=1, cutoff=0)
    hint = f"Did you mean --{prefix}{matches[0]}?" if matches else "Delete it."
    return ConfigError(f"Unknown setting --{prefix}{key}. {hint}")

"""The manifest of an output directory: the files that monai-apps wrote. All others are the user's."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from monai_apps.errors import OutputError, wrap_errors
from monai_apps.io.files import write_json
from monai_apps.serialization.migrations import migrate_output_manifest

MANIFEST_NAME = ".monai-apps.json"

_BACKUP_DIRECTORY_NAME = re.compile(r"(results_)?\d{4}-\d\d-\d\d_\d{6}_\w{4,8}")


@dataclass(frozen=True)
class ManifestEntry:
    """One output file or directory.

    Attributes:
        command: The command or run id that wrote it, or None if unknown.
        sha256: For a file that is updated in place, its hash at the end of the last run. Otherwise None.
    """

    command: str | None
    sha256: str | None = None


type Manifest = dict[str, ManifestEntry]


def read_manifest(directory: Path) -> Manifest:
    """Return the entries of `directory` by relative POSIX path. Without a manifest there are none."""
    path = directory / MANIFEST_NAME
    if not path.exists():
        return {}
    with wrap_errors(path, "is not a valid output manifest", "Delete it.", OutputError):
        entries = migrate_output_manifest(json.loads(path.read_bytes()))["files"]
        return {name: ManifestEntry(**entry) for name, entry in entries.items() if _is_contained(Path(name))}


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Replace the manifest of `directory` atomically."""
    entries = {name: asdict(manifest[name]) for name in sorted(manifest)}
    write_json(directory / MANIFEST_NAME, {"files": entries})


def list_output_paths(directory: Path) -> set[Path]:
    """Return the outputs in `directory` and the backups of earlier outputs, which are never inputs."""
    if not (directory / MANIFEST_NAME).exists():
        return set()
    candidates = [*directory.glob("previous/*"), *directory.glob("results_*")]
    backups = {path for path in candidates if _BACKUP_DIRECTORY_NAME.fullmatch(path.name)}
    return backups | {directory / name for name in read_manifest(directory)}


def _is_contained(relative_path: Path) -> bool:
    return bool(relative_path.parts) and not relative_path.anchor and ".." not in relative_path.parts

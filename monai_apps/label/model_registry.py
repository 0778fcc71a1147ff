"""The active model of each bundle."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.io.files import atomic_write, create_backup_directory


def get_trained_model_path(output_directory: Path, bundle: str) -> Path:
    """Return the path to which training promotes a model."""
    return output_directory / "models" / bundle / "model.pt"


def get_mtime_ns(path: Path) -> int:
    """Return the modification time of `path`, or 0 if it does not exist."""
    return path.stat().st_mtime_ns if path.exists() else 0


class ModelRegistry[Model]:
    """Selects and loads a bundle's active model: the one promoted by training, else the initial one.

    Args:
        bundle: The bundle name.
        load_model: Reads a model file.
        output_directory: The server's output directory.
        initial_path: The model file from the command line. Defaults to the shipped model.
        overridden_mtime_ns: The modification time of a promoted model that `initial_path` overrides.
    """

    def __init__(
        self,
        bundle: str,
        load_model: Callable[[Path], Model],
        output_directory: Path,
        initial_path: str | None = None,
        overridden_mtime_ns: int = 0,
    ) -> None:
        self.bundle, self.load_model = bundle, load_model
        self.trained_path = get_trained_model_path(output_directory, bundle)
        self.initial_path = Path(initial_path) if initial_path else get_pretrained_model_path(bundle)
        self._overridden_mtime_ns = overridden_mtime_ns
        self._loaded: tuple[tuple[Path, int], Model] | None = None
        self._load_lock, self._inference_lock = Lock(), Lock()

    @property
    def path(self) -> Path:
        """The active model's file."""
        is_promoted = get_mtime_ns(self.trained_path) not in (0, self._overridden_mtime_ns)
        return self.trained_path if is_promoted else self.initial_path

    @property
    def version(self) -> tuple[Path, int]:
        """The active file and its modification time, which change when a training promotes a model."""
        return (path := self.path), get_mtime_ns(path)

    def get_model(self) -> Model:
        """Return the active model, reloading it if `version` has changed."""
        version = self.version
        with self._load_lock:
            if self._loaded is None or self._loaded[0] != version:
                self._loaded = version, self.load_model(version[0])
            return self._loaded[1]

    @contextmanager
    def acquire_model(self) -> Iterator[Model]:
        """Yield the active model under the inference lock: concurrent inference only uses more memory."""
        with self._inference_lock:
            yield self.get_model()

    def promote_model(self, path: Path) -> None:
        """Make the model file `path` the active model, and back up the promoted model that it replaces."""
        with atomic_write(self.trained_path) as temporary_path:
            shutil.copyfile(path, temporary_path)
            if self.trained_path.exists():
                shutil.copy2(self.trained_path, create_backup_directory(self.trained_path.parent))

"""Stores each input's result on disk, so that a batch resumes and its images do not accumulate in memory."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from monai_apps.io.files import atomic_write
from monai_apps.io.input_status import InputStatusTable

_COMMIT_RECORD_NAME = "finished"
_CORRUPT_ENTRY_ERRORS = (OSError, ValueError, KeyError, TypeError)

type Fingerprint = dict[str, str]


@dataclass(kw_only=True)
class InputResult(InputStatusTable):
    """The status rows of one input. Subclasses add its rows of the other tables, as JSON-compatible values.

    Attributes:
        directory: For the large parts of the result. It is usable only if the run has an output directory.
    """

    directory: Path = Path()

    def save_json(self, name: str, value: Any) -> None:
        """Write `value` to `directory/NAME.json`. It may contain NumPy scalars, dates and dataclasses."""
        with atomic_write(self.directory / f"{name}.json") as temporary_path:
            temporary_path.write_text(json.dumps(value, default=_to_json_value))

    def load_json(self, name: str) -> Any:
        """Read a value of `save_json`. Dates become strings, and dataclasses become dictionaries."""
        return json.loads((self.directory / f"{name}.json").read_text())


@dataclass
class ResultCache[Result: InputResult]:
    """One subdirectory per input. Only the run that has locked the cache directory may use it.

    Attributes:
        directory: The cache directory.
        result_type: The class of the results.
        context: Everything besides the input that determines a result. Its `repr` is hashed.
    """

    directory: Path
    result_type: type[Result]
    context: object = None
    _accessed_directories: set[Path] = field(default_factory=set)

    def create_result(self) -> Result:
        """Return an empty result that no later run will reuse."""
        return self.result_type(directory=self.directory / uuid4().hex)

    def get_cached_result(self, key: object, files: Sequence[Path]) -> tuple[Result, Fingerprint | None]:
        """Look up the input `key`, which is read from `files`.

        Returns:
            The cached result and None, if the files and the context are unchanged. Otherwise an empty result
            and the fingerprint for `commit_result`, which is empty if the input cannot be cached.
        """
        try:
            stats = [path.stat() for path in files]
        except OSError:  # the reader reports the error
            return self.create_result(), {}
        versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        fingerprint = {"source": str(files[0].absolute()), "hash": _hash_repr(self.context, files, versions)}
        result = self.result_type(directory=self.directory / _hash_repr(key))
        self._accessed_directories.add(result.directory)
        with suppress(*_CORRUPT_ENTRY_ERRORS):
            if (record := result.load_json(_COMMIT_RECORD_NAME))["fingerprint"] == fingerprint:
                return self.result_type(**record["fields"], directory=result.directory), None
        shutil.rmtree(result.directory, ignore_errors=True)
        return result, fingerprint

    def commit_result(self, result: Result, fingerprint: Fingerprint) -> Result:
        """Cache `result` unless it has a failure. Return it as a resumed run would read it."""
        if not fingerprint or result.failures or not result.has_result:
            return result
        fields = {name: value for name, value in vars(result).items() if name != "directory"}
        result.save_json(_COMMIT_RECORD_NAME, {"fingerprint": fingerprint, "fields": fields})
        return self.result_type(**result.load_json(_COMMIT_RECORD_NAME)["fields"], directory=result.directory)

    def remove_stale_entries(self, is_published: bool) -> None:
        """Delete uncommitted entries, those of deleted inputs, and this run's if it `is_published`."""
        for directory in self.directory.glob("*"):
            if (is_published and directory in self._accessed_directories) or not _is_reusable(directory):
                shutil.rmtree(directory, ignore_errors=True)


def _is_reusable(directory: Path) -> bool:
    with suppress(*_CORRUPT_ENTRY_ERRORS):
        record = InputResult(directory=directory).load_json(_COMMIT_RECORD_NAME)
        return Path(record["fingerprint"]["source"]).exists()
    return False


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value.isoformat()


def _hash_repr(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]

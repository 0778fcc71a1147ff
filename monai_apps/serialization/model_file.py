"""Reads and writes model files and checkpoints. They contain no pickled objects, so loading runs no code."""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from monai_apps.errors import ModelFileError, wrap_errors
from monai_apps.io.files import atomic_write
from monai_apps.serialization.migrations import migrate_model_file

# Increment it when a file contains anything that earlier releases would misinterpret.
FORMAT_VERSION = 4
CHECKPOINT_NAME = "checkpoint.pt"

_EXPECTED_FILE = "Expected the model.pt that training wrote, or an export's described.pt."


def save_model_file(path: Path, bundle: str, content: dict[str, Any]) -> None:
    """Write `content` atomically, with the name of its `bundle` and the format version."""
    buffer = io.BytesIO()  # on a file, `torch.save` reports a full disk as an internal error
    torch.save({"format_version": FORMAT_VERSION, "bundle": bundle, **content}, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_model_file(path: Path, bundle: str, required_key: str = "architecture") -> dict[str, Any]:
    """Read and migrate a file that `save_model_file` wrote in any release.

    Args:
        path: The file.
        bundle: The name of the bundle to which it must belong.
        required_key: `architecture` for a model, or `optimizer` for a checkpoint.

    Returns:
        The content on the CPU, with the first 12 digits of the file's SHA-256 hash under `digest`.

    Raises:
        ModelFileError: If the file is missing, damaged, newer than this release, or of another type.
    """
    if not path.is_file():
        raise ModelFileError(f"{path}: no such model file. {_EXPECTED_FILE}")
    # The hash and the content come from one file descriptor, as a training may replace the file.
    with (
        path.open("rb") as stream,
        wrap_errors(path, "not a complete model file", "Copy it again.", ModelFileError),
    ):
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:12]
        stream.seek(0)
        try:
            content = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ModelFileError(f"{path}: contains objects that could run code. {_EXPECTED_FILE}") from None
    if not isinstance(content, dict) or not isinstance(version := content.get("format_version"), int):
        raise ModelFileError(f"{path}: not written by monai-apps. {_EXPECTED_FILE}")
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path}: format_version is {version}; expected at most {FORMAT_VERSION}. Upgrade monai-apps."
        )
    if content.get("bundle") != bundle:
        raise ModelFileError(f"{path}: belongs to {content.get('bundle')}; expected a model of {bundle}.")
    if required_key not in content:
        raise ModelFileError(
            f"{path}: has no {required_key}. model.pt is for inference; checkpoint.pt only resumes."
        )
    return migrate_model_file(content) | {"digest": digest}


def get_cpu_state_dict(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dictionary of `network` as contiguous CPU tensors."""
    return {name: value.cpu().contiguous() for name, value in network.state_dict().items()}

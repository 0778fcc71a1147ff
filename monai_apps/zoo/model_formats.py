"""Exports to TorchScript and ONNX."""

import warnings
from pathlib import Path
from zipfile import ZipFile

import onnx
import torch

from monai_apps.config.monai_compat import suppress_logger
from monai_apps.io.files import atomic_write
from monai_apps.zoo.specs import ExportSpec


def write_torchscript_and_onnx(directory: Path, spec: ExportSpec) -> None:
    """Write `model.ts` and `model.onnx`, with dynamic batch and spatial axes."""
    # Both exporters warn about constants and deprecations; the tests compare their results instead.
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        suppress_logger("torch.onnx._internal.exporter._registration"),
    ):
        torch.jit.trace(spec.exported_module, spec.example_input, check_trace=False).save(
            str(directory / "model.ts")
        )
        torch.onnx.export(
            spec.exported_module,
            (spec.example_input,),
            directory / "model.onnx",
            input_names=["image"],
            output_names=["pred"],
            dynamic_shapes=(spec.dynamic_axes,),
            external_data=False,
            verbose=False,
        )
    # Both record the stack trace behind each operation, which names the exporting user's directories.
    _remove_torchscript_stack_traces(directory / "model.ts")
    _remove_onnx_stack_traces(directory / "model.onnx")


def _remove_torchscript_stack_traces(path: Path) -> None:
    with (
        atomic_write(path) as temporary_path,
        ZipFile(path) as source,
        ZipFile(temporary_path, "w") as destination,
    ):
        for member in source.infolist():
            if not member.filename.endswith(".debug_pkl"):
                destination.writestr(member.filename, source.read(member), member.compress_type)


def _remove_onnx_stack_traces(path: Path) -> None:
    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path)

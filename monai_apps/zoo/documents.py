"""Writes an export's metadata, model card and data license."""

import json
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

from monai_apps.config.bundles import get_bundle_directory
from monai_apps.io.files import write_json
from monai_apps.zoo.configs import FULL_MODEL_PATH
from monai_apps.zoo.specs import ExportSpec

_VERSION_KEYS = {"monai": "monai_version", "torch": "pytorch_version", "numpy": "numpy_version"}
_HUB_HEADER = "---\nlicense: apache-2.0\nlibrary_name: monai\ntags: [monai, medical]\n---\n\n"
_CUSTOM_DATA_LICENSE = (
    "This model was trained on its author's own data, whose terms the author must state here.\n"
)


def write_documents(directory: Path, spec: ExportSpec) -> None:
    """Write `configs/metadata.json`, `docs/README.md`, `docs/data_license.txt` and the hub's `README.md`."""
    source_directory = get_bundle_directory(spec.bundle)
    metadata = json.loads((source_directory / "configs" / "metadata.json").read_text())
    requirements = [Requirement(line) for line in requires("monai-apps") or ()]
    versions = {item.name: version(item.name).partition("+")[0] for item in requirements if not item.marker}
    metadata |= {key: versions.pop(name) for name, key in _VERSION_KEYS.items()}
    metadata |= {"required_packages_version": versions, "eval_metrics": spec.metrics}
    metadata["network_data_format"]["inputs"]["image"] |= spec.input_format
    metadata["network_data_format"]["outputs"]["pred"] |= spec.output_format
    if spec.is_pretrained:
        card = (source_directory / "docs/README.md").read_text(encoding="utf-8")
        data_license = (source_directory / "docs/data_license.txt").read_text(encoding="utf-8")
    else:
        metadata["data_source"] = "The author's own data"
        card, data_license = _create_custom_model_card(metadata["name"], spec), _CUSTOM_DATA_LICENSE
    card += _create_usage_section(spec)
    write_json(directory / "configs" / "metadata.json", metadata)
    (directory / "docs").mkdir()
    documents = {
        "docs/README.md": card,
        "docs/data_license.txt": data_license,
        "README.md": _HUB_HEADER + card,
    }
    for name, text in documents.items():
        (directory / name).write_text(text, encoding="utf-8")


def _create_custom_model_card(title: str, spec: ExportSpec) -> str:
    counts = {name: value for name, value in spec.model.training.items() if isinstance(value, int)}
    rows = "".join(
        f"| {name.replace('_', ' ')} | {value:.6g} |\n" for name, value in (counts | spec.metrics).items()
    )
    return (
        f"# {title}\n\nFor research only; not for diagnosis. The model was trained on its author's own data. "
        f"These metrics were recorded in training, and are not from an independent test.\n\n"
        f"| | |\n|---|---|\n{rows}"
    )


def _create_usage_section(spec: ExportSpec) -> str:
    return f"""
## Using this export

In Python {sys.version_info.major}.{sys.version_info.minor}, install MONAI and the packages in
`configs/metadata.json`. Then, with `training` and `train.json` or `evaluation` and `evaluate.json` in the
same way:

```
python -m monai.bundle run inference --config_file configs/inference.json --dataset_dir DATA --output_dir OUT
```

`{FULL_MODEL_PATH}` is the full model file, which these runs use. `models/model.pt` is the state dictionary of
`network_def`, for MONAI's tools. `models/model.ts` and `models/model.onnx` need no Python code.
{spec.exported_description}
"""

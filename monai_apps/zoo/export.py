"""The `export` command."""

import logging
import shutil
from pathlib import Path

import torch
import yaml

from monai_apps import breast, lung
from monai_apps.config.bundles import get_pretrained_model_path, validate_bundle_name
from monai_apps.io.files import PathLike, hash_file
from monai_apps.io.output_directory import OutputDirectory
from monai_apps.serialization.model_file import get_cpu_state_dict
from monai_apps.zoo import configs, documents, model_formats, specs

logger = logging.getLogger(__name__)

_SPEC_FACTORIES = {lung.BUNDLE: specs.create_lung_export_spec, breast.BUNDLE: specs.create_breast_export_spec}
_LARGE_FILE_BYTES = 25_000_000


def export(name: str, output_dir: PathLike, model: PathLike | None = None, url: str | None = None) -> Path:
    """Write the directory `NAME`, a zoo bundle that needs no monai-apps, and `NAME.zip`.

    Args:
        name: `lung_nodule_cased` or `breast_us_ood`.
        output_dir: The parent directory. An earlier export there is moved to `previous/`.
        model: A model file, by default the pretrained one.
        url: The URL at which the bundle will be published, for the links in `large_files.yml`.

    Returns:
        The new directory, `output_dir/NAME`.
    """
    validate_bundle_name(name)
    output_dir = Path(output_dir)
    spec = _SPEC_FACTORIES[name](Path(model or get_pretrained_model_path(name)))
    markers = [f"{name}/{configs.FULL_MODEL_PATH}"]
    with OutputDirectory(output_dir, f"export {name}", [name, f"{name}.zip"], markers) as output:
        directory = output.open() / name
        spec.model.save(directory / configs.FULL_MODEL_PATH)
        # MONAI's tools accept only a state dictionary.
        torch.save(get_cpu_state_dict(spec.network), directory / "models" / "model.pt")
        model_formats.write_torchscript_and_onnx(directory / "models", spec)
        configs.write_code_and_configs(directory, spec)
        documents.write_documents(directory, spec)
        _write_large_file_list(directory, url or f"https://huggingface.co/OWNER/{name}/resolve/main")
        shutil.make_archive(str(directory), "zip", directory.parent, name)
        output.publish()
    return output_dir / name


def _write_large_file_list(directory: Path, url: str) -> None:
    entries = []
    for path in sorted(directory.glob("models/*")):
        if path.stat().st_size > _LARGE_FILE_BYTES:
            location = {"path": f"models/{path.name}", "url": f"{url.rstrip('/')}/models/{path.name}"}
            entries.append(location | {"hash_val": hash_file(path, "md5"), "hash_type": "md5"})
    if entries:
        (directory / "large_files.yml").write_text(yaml.safe_dump({"large_files": entries}, sort_keys=False))
        logger.info("large_files.yml expects %d files under %s; change that with --url", len(entries), url)

"""Collects the names that the user docs promise: API, command line and config ids."""

import contextlib
import inspect
import io
import pydoc
import re

import yaml

import monai_apps
from monai_apps.cli.main import main
from monai_apps.config.bundles import get_bundle_directory

_REUSABLE_PARAMETERS = {
    "lung.training.cased.RandCurriculumCropd": "keys images spatial_size foreground_share hard_share",
    "lung.training.cased.HardNegativeMiner": "crop inferer",
    "lung.training.sampler.CurriculumSampler": "shapes foreground cell_size foreground_share hard_share",
    "lung.training.sampler.CurriculumSampler.draw": "",
    "lung.training.sampler.CurriculumSampler.update_hard": "image voxels",
    "lung.training.sampler.Decay": "start half_life",
    "breast.model.subtypes.Subtypes": "counts malignant",
    "breast.model.subtypes.Subtypes.malignancy_logit": "",
    "breast.training.loss.BalancedSphereLoss": "",
    "breast.training.loss.soft_targets": "labels malignant",
}
_DOCUMENTED_IDS = (
    "training evaluation inference cross_fitting cross_validation run network_def network_def#widths "
    "network_def#clamp lr_scheduler optimizer loss train#preprocessing#transforms train#handlers "
    "preprocessing postprocessing inferer dataset evaluator crop"
)


def collect_public_names():
    """Return one line per public name."""
    return {*_iterate_python_names(), *_iterate_command_line_names(), *_iterate_config_names()}


def _iterate_python_names():
    for name in monai_apps.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(monai_apps, name)):
            for index, parameter in enumerate(inspect.signature(function).parameters.values()):
                yield f"python {name} {parameter.name}"
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"python {name} {parameter.name} at position {index}"
    for path, documented_parameters in _REUSABLE_PARAMETERS.items():
        if target := pydoc.locate(f"monai_apps.{path}"):
            yield f"python {path}"
            for name in inspect.signature(target).parameters.keys() & documented_parameters.split():
                yield f"python {path} {name}"


def _get_help_text(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())


def _iterate_command_line_names():
    for command in re.findall(r"^ {4}([a-z][\w-]*)", _get_help_text(), re.MULTILINE):
        yield f"command {command}"
        for option in re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", _get_help_text(command), re.MULTILINE):
            yield f"command {command} {option}"


def _contains_id(config, config_id):
    for key in config_id.split("#"):
        if not isinstance(config, dict) or key not in config:
            return False
        config = config[key]
    return True


def _iterate_config_names():
    for bundle in ("lung_nodule_cased", "breast_us_ood"):
        config_directory = get_bundle_directory(bundle) / "configs"
        for path in config_directory.rglob("*.yaml"):
            prefix = f"config {bundle} {path.relative_to(config_directory).as_posix()}"
            yield prefix
            if path.stem in ("train", "evaluate", "inference"):
                config = yaml.safe_load(path.read_text())
                keys = list(config)
                settings = keys[: keys.index("bundle_root")]
                component_ids = [name for name in _DOCUMENTED_IDS.split() if _contains_id(config, name)]
                yield from (f"{prefix} {name}" for name in (*settings, *component_ids))

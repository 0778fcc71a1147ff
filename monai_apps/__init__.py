"""Lung nodule detection in CT and breast lesion subtyping in ultrasound, as MONAI bundles."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from monai_apps.errors import Refusal
from monai_apps.io.dicom.gdcm_compat import preload_gdcm

if TYPE_CHECKING:
    from monai_apps.breast.api import classify, recalibrate
    from monai_apps.cli.demo import demo
    from monai_apps.config.bundles import copy
    from monai_apps.label.server import serve
    from monai_apps.lung.api import compare, detect
    from monai_apps.lung.metrics.scoring import froc
    from monai_apps.zoo.export import export

__version__ = "0.4.0"
__all__ = [
    "Refusal",
    "classify",
    "compare",
    "copy",
    "demo",
    "detect",
    "export",
    "froc",
    "recalibrate",
    "serve",
]

# Makes PyTorch allocate large tensors in transparent huge pages. Page faults otherwise take a third of the
# lung network's run time. PyTorch reads the variable at its first allocation.
if sys.platform == "linux":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

preload_gdcm()

# Imported on first use: PyTorch and MONAI take seconds to load, and `--help` and `froc` need neither.
_MODULE_BY_FUNCTION = {
    "classify": "monai_apps.breast.api",
    "recalibrate": "monai_apps.breast.api",
    "serve": "monai_apps.label.server",
    "copy": "monai_apps.config.bundles",
    "export": "monai_apps.zoo.export",
    "demo": "monai_apps.cli.demo",
    "detect": "monai_apps.lung.api",
    "compare": "monai_apps.lung.api",
    "froc": "monai_apps.lung.metrics.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_FUNCTION[name]), name)

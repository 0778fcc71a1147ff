"""Works around python-gdcm, which pydicom imports.

It takes any module or directory named `dl` or `DLFCN` on `sys.path` for Python 2's, and then fails to import.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder

_PYTHON_2_MODULES = ("dl", "DLFCN")


def preload_gdcm() -> None:
    """If such a module exists, import `gdcm` while it is hidden. The module stays importable afterwards."""
    if "gdcm" in sys.modules or not any(map(PathFinder.find_spec, _PYTHON_2_MODULES)):
        return
    hidden_modules = {name: sys.modules.pop(name) for name in _PYTHON_2_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_PYTHON_2_MODULES))  # type: ignore[arg-type]
    try:
        import_module("gdcm")
    finally:
        for name in _PYTHON_2_MODULES:
            del sys.modules[name]
        sys.modules.update(hidden_modules)
    # `python -m monai.bundle` has already failed to import pydicom, whose submodules are then half loaded.
    if "pydicom" not in sys.modules:
        for name in [name for name in sys.modules if name.startswith("pydicom.")]:
            del sys.modules[name]

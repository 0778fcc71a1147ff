"""The import rules that import-linter's contracts in pyproject.toml cannot express."""

import subprocess
import sys


def test_detect_and_classify_import_without_monai():
    code = "import sys; from monai_apps import classify, detect; sys.exit('monai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

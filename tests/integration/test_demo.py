import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_demo_learns_without_a_download_and_says_that_it_is_synthetic(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    script = Path(sys.executable).with_name("monai-apps")
    output = subprocess.run(
        [script, "demo"], cwd=tmp_path, env=offline, capture_output=True, text=True, check=True
    ).stdout
    assert "synthetic" in output and "CPM" in output and (tmp_path / "demo/demo.png").is_file()
    assert json.loads((tmp_path / "demo/lung/evaluation/froc.json").read_text())["cpm"] > 0.7

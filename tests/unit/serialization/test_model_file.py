from pathlib import Path

import pytest
import torch

from monai_apps.errors import ModelFileError
from monai_apps.serialization.model_file import FORMAT_VERSION, load_model_file, save_model_file


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"bundle": "other"}, "belongs to other"),
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade"),
        ({"format_version": None}, "not written by monai-apps"),
        ({"architecture": Path("a pickled object")}, "could run code"),
        ({"optimizer": {}}, "checkpoint.pt only resumes"),
    ],
)
def test_load_model_file_rejects_foreign_file(tmp_path, content, cause):
    torch.save({"format_version": FORMAT_VERSION, "bundle": "bundle"} | content, tmp_path / "m.pt")
    with pytest.raises(ModelFileError, match=cause):
        load_model_file(tmp_path / "m.pt", "bundle")


def test_load_model_file_rejects_truncated_file(tmp_path):
    save_model_file(tmp_path / "m.pt", "bundle", {"architecture": torch.ones(1000)})
    assert load_model_file(tmp_path / "m.pt", "bundle")["architecture"].sum() == 1000
    (tmp_path / "m.pt").write_bytes((tmp_path / "m.pt").read_bytes()[:2000])
    with pytest.raises(ModelFileError, match="not a complete model file"):
        load_model_file(tmp_path / "m.pt", "bundle")

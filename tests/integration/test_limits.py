import subprocess
import sys

import nibabel
import numpy as np
import pytest

from tests.helpers.dicom_files import create_image_dataset

CAPPED = """
import resource, sys
from pathlib import Path
from monai_apps import Refusal
from monai_apps.breast.readers.images import read_image
from monai_apps.lung.readers.formats import read_volume
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        (read_image if path.suffix == ".dcm" else read_volume)(path)
    except Refusal as refusal:
        print(refusal)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory limit")
def test_oversized_files_are_refused_from_their_headers_within_1_gb(tmp_path):
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 9000 9000 9000\nElementSpacing = 1 1 1\n"
        "ElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).header
    header["dim"][1:4], header["vox_offset"] = 9000, 352
    (tmp_path / "b.nii").write_bytes(header.binaryblock + bytes(4))
    for name, tags in (("c", {"NumberOfFrames": 10**6}), ("d", {"Rows": 60000, "Columns": 60000})):
        create_image_dataset(np.zeros((64, 64), np.uint8), **tags).save_as(
            tmp_path / f"{name}.dcm", enforce_file_format=True
        )
    lines = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert len(lines) == 4 and all("past the limit" in line for line in lines)

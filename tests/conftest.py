import gc
import os
import tarfile
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock

from monai_apps.breast.datasets import phantoms as breast_phantoms
from monai_apps.lung.datasets import phantoms as lung_phantoms
from tests.helpers.runs import train_breast, train_lung


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each file to one xdist worker, and all Label tests to one, as they share their servers."""
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("label" if item.path.parent.name == "label" else item.path.name)
        )
    gc.freeze()  # excludes the imported modules from every later collection


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Redirect the cache to a temporary directory, except for the downloaded backbones."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data_dir():
    if not (directory := os.environ.get("MONAI_APPS_DATA")):
        pytest.skip("needs real data: set MONAI_APPS_DATA (see docs/development.md)")
    return Path(directory)


@pytest.fixture(scope="session")
def create_shared_directory(tmp_path_factory):
    """Return a function that creates and populates a named directory once for all pytest-xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def create_directory(name, populate):
        with FileLock(root / f"{name}.lock"):
            if not (marker := root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                populate(root / name)
                marker.touch()
        return root / name

    return create_directory


@pytest.fixture(scope="session")
def lidc_series(real_data_dir, create_shared_directory):
    with tarfile.open(real_data_dir / "ct/lidc_dicom/LIDC-IDRI-0001.tar.xz") as archive:
        return create_shared_directory("lidc", partial(archive.extractall, filter="data")) / "LIDC-IDRI-0001"


@pytest.fixture(scope="session")
def lung_dataset_dir(create_shared_directory):
    return create_shared_directory("lung_dataset", partial(lung_phantoms.write_phantoms, count=8))


@pytest.fixture(scope="session")
def lung_model(lung_dataset_dir, create_shared_directory):
    # After this short training, background scores are near the default candidate threshold.
    settings = {"max_epochs": 4, "steps_per_epoch": 70, "candidate_threshold": 0.4}
    return create_shared_directory("lung_run", partial(train_lung, lung_dataset_dir, **settings)) / "model.pt"


@pytest.fixture(scope="session")
def breast_dataset_dir(create_shared_directory):
    return create_shared_directory("breast_dataset", partial(breast_phantoms.write_phantoms, count=70))


@pytest.fixture(scope="session")
def breast_model(breast_dataset_dir, create_shared_directory):
    return create_shared_directory("breast_run", partial(train_breast, breast_dataset_dir)) / "model.pt"

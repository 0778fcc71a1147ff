"""Shared servers: one for a directory, and one for Orthanc."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.geometry.rasterization import rasterize_sphere
from monai_apps.geometry.volume import Volume
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import write_itk
from tests.helpers.dicom_files import create_ct_slices, save_series
from tests.helpers.servers import run_label_server, run_orthanc
from tests.label.review_page import ReviewPage


@pytest.fixture(scope="package")
def studies(tmp_path_factory, lung_dataset_dir, breast_dataset_dir):
    directory = tmp_path_factory.mktemp("server") / "studies"
    shutil.copytree(lung_dataset_dir / "images", directory)
    save_series(create_ct_slices(create_chest_phantom(99)[0])[::-1], directory / "series")
    shutil.copytree(breast_dataset_dir / "images", directory / "us")
    (directory / "gone.png").symlink_to("nowhere.png")
    write_release_0_2_labels(directory)
    return directory


def write_release_0_2_labels(directory):
    """Release 0.2.0 saved labels with MONAI Label's own store. The CT is stored from the head, mirrored."""
    pytest.importorskip("monailabel", reason="needs MONAI Label: run `make label`")
    from monailabel.datastore.local import LocalDatastore

    scan, nodules = create_chest_phantom(98)
    scan = Volume.from_axis_vectors(
        scan.array[::-1, :, ::-1], scan.affine[:3, :3].T * [[-1], [1], [-1]], scan.to_lps([47, 0, 111])
    )
    label = scan.with_array(np.zeros(scan.array.shape, np.uint8))
    for nodule in nodules:
        rasterize_sphere(label, nodule, 1)
    write_itk(directory / "old_ct.nrrd", scan)
    image, mask = create_lesion_phantom("oval", 98)
    image.save(directory / "old_us.png")
    lesion = Volume(2 * np.asarray(mask, np.uint8).clip(0, 1)[None], np.eye(4)[[2, 1, 0, 3]])
    store = LocalDatastore(str(directory), ".viewer", datastore_config=".labels.json", extensions=["*.nrrd"])
    for key, volume in (("old_ct", label), ("old_us", lesion)):
        write_itk(path := directory.parent / "label.nrrd", volume)
        store.add_image(key, str(path), {})
        store.save_label(
            key, str(path), "final", {"label_info": [{"name": "other"}, {"name": "smooth (benign)"}]}
        )
    shutil.rmtree(directory / ".viewer")


@pytest.fixture(scope="package")
def directory_server(studies, lung_model, breast_model):
    origin = ["--allow-origin", "http://localhost:3000"]
    with run_label_server(studies.parent, studies, lung_model, breast_model, *origin) as client:
        yield client


@pytest.fixture
def study_directory(studies):
    """An empty subdirectory of the studies, for one test."""
    with tempfile.TemporaryDirectory(dir=studies, prefix="new") as directory:
        yield Path(directory)


@pytest.fixture(scope="package")
def pacs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pacs")


@pytest.fixture(scope="package")
def pacs(pacs_directory):
    with run_orthanc(pacs_directory) as pacs:
        yield pacs


@pytest.fixture(scope="package")
def pacs_server(pacs_directory, pacs, lung_model, breast_model):
    with run_label_server(pacs_directory, f"{pacs.base_url}/dicom-web", lung_model, breast_model) as client:
        yield client


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser):
    """Returns a function that opens a server's review page. No page may raise or contact another host."""
    pages = []
    yield lambda client: pages.append(ReviewPage(browser, client)) or pages[-1]
    for page in pages:
        page.tab.close()
        assert not page.errors

import re

import pytest

from monai_apps import detect
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from tests.helpers.dicom_files import create_ct_slices, save_series


def page_text(folder):
    page = (folder / "report.html").read_text()
    assert "Research software" in page and not re.search(r'(src|href)="(?!data:|#)', page)
    return re.sub(r"data:image/[^\"]+", "", page)


@pytest.mark.parametrize("identify", [False, True])
def test_the_lung_report_escapes_dicom_text_and_names_patients_only_if_asked(lung_model, tmp_path, identify):
    volume, truth = create_chest_phantom(99, nodules=1)
    slices = create_ct_slices(
        volume,
        PatientName="Secret^Name",
        PatientID="ID-4711",
        StudyDate="20210304",
        SeriesDescription="<b>thin</b>",
    )
    for data in slices:
        data.InstanceNumber = 200 - data.InstanceNumber
    nodules = detect(
        save_series(slices, tmp_path / "Folder-4711"),
        tmp_path / "out",
        lung_model,
        report=True,
        identify=identify,
    )
    page = page_text(tmp_path / "out")
    assert "&lt;b&gt;thin" in page and "<b>thin" not in page
    for shared in (page, (tmp_path / "out/worklist.csv").read_text()):
        assert [text in shared for text in ("Secret", "ID-4711", "Folder-4711", "2021-03-04")] == [
            identify
        ] * 4
    assert page.count('class="plane"') == 3 * len(nodules)
    shown = int(re.search(r"Finding 1: .*, slice (\d+)", page)[1])
    assert shown == nodules["slice"][0] == pytest.approx(199 - volume.to_index(truth[0, :3])[0], abs=1)

import re

from monai_apps import classify
from monai_apps.breast.datasets.phantoms import create_lesion_phantom


def test_report_lists_flagged_images_first_and_distinguishes_equal_names(breast_model, tmp_path):
    for folder, name, kind in (
        ("Patient-4711", "a<i>.png", "oval"),
        ("Patient-4712", "a<i>.png", "spiculated"),
        ("Patient-4713", "b.png", "striped"),
    ):
        (tmp_path / "in" / folder).mkdir(parents=True)
        create_lesion_phantom(kind, 1000)[0].save(tmp_path / "in" / folder / name)
    classify(tmp_path / "in", tmp_path / "out", breast_model, report=True)
    page = re.sub(r"data:image/[^\"]+", "data:", (tmp_path / "out/report.html").read_text())
    assert re.findall(r"<h2>(.*?png)", page) == ["3. b.png", "2. a&lt;i&gt;.png", "1. a&lt;i&gt;.png"]
    answers = re.findall(r'class="answer[^>]*>([^:<]*)', page)
    assert answers == ["Not a breast image", "Looks malignant", "Looks benign"]
    assert page.count("<polygon") == 2 and page.count('alt="A training image"') == 6
    assert page.count("spiculated <span") == 2 and "oval <span" not in page
    assert "Patient-" not in page and not re.search(r'(src|href)="(?!data:|#)', page)

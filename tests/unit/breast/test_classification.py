import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from monai_apps import classify, recalibrate
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.model.classifier import LesionClassifier
from tests.helpers.dicom_files import create_image_dataset, save_without_preamble
from tests.helpers.runs import get_error_message
from tests.helpers.screens import draw_calipers, draw_color_overlay, embed_in_screen

IMAGE, MASK = create_lesion_phantom("oval", 1000)


def test_classify_in_memory_matches_files_and_writes_nothing(breast_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IMAGE.save("a.png")
    pixels = np.asarray(IMAGE)
    forms = [
        IMAGE,
        pixels,
        pixels / 255,
        pixels * np.uint16(257),
        np.dstack([pixels] * 3),
        embed_in_screen(IMAGE),
    ]
    table = classify(["a.png", *forms], model=breast_model)
    assert table["image"][:3].tolist() == ["a.png", "image 2", "image 3"] and len(table) == 7
    assert np.ptp(table["ood_score"]) < 1e-4 and [path.name for path in tmp_path.iterdir()] == ["a.png"]
    assert len(classify(pixels, model=breast_model)) == 1
    assert "has shape (3, 128, 128)" in get_error_message(
        classify, np.stack([pixels] * 3), model=breast_model
    )


def test_classify_reports_flag_reason(breast_model, tmp_path):
    faint = draw_color_overlay(IMAGE, (60, 90, 68, 98), (200, 60, 60))
    table = classify(
        [IMAGE, faint, create_lesion_phantom("striped", 1000)[0]], tmp_path, breast_model, report=True
    )
    assert list(table)[10:15] == ["region", "mask", "ood_reason", "lesion", "answer"]
    assert table["is_ood"].tolist() == [False, True, True]
    assert table["ood_reason"].fillna("").tolist() == ["", "colour overlay", "not breast"]
    assert "Colour overlay: needs human review" in (tmp_path / "report.html").read_text()
    assert "colour overlay" in pd.read_csv(tmp_path / "inputs.csv")["message"][1]


def test_classify_returns_row_per_mask(breast_model, tmp_path):
    for name, image in {"a": IMAGE, "a_mask_1": MASK.rotate(0, translate=(0, 40)), "a_mask": MASK}.items():
        image.save(tmp_path / f"{name}.png")
    table = classify(tmp_path, model=breast_model)
    assert table["mask"].tolist() == ["a_mask.png", "a_mask_1.png"] and table["ood_score"].nunique() == 2


def test_classify_records_status_of_every_file(breast_model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    IMAGE.save(folder / "a.png")
    IMAGE.save(folder / "b.webp")
    save_without_preamble(create_image_dataset(np.asarray(IMAGE), Modality="US"), folder / "IM1")
    (folder / "clip.avi").write_bytes(bytes(200))
    for name in ("gone.png", "notes.txt"):
        (folder / name).symlink_to("nowhere")
    with zipfile.ZipFile(folder / "plain.zip", "w") as archive:
        archive.write(folder / "a.png", "c.png")
    assert "3 of 7 inputs failed" in get_error_message(classify, folder, tmp_path / "out", breast_model)
    listed = pd.read_csv(tmp_path / "out/inputs.csv")
    assert dict(zip(listed["input"].str.removeprefix(f"{folder}/"), listed["status"], strict=True)) == {
        **dict.fromkeys(["a.png", "IM1", "plain.zip/c.png"], "ok"),
        **dict.fromkeys(["b.webp", "clip.avi", "gone.png"], "failed"),
        "notes.txt": "skipped",
    }


def test_classify_reads_manifest_in_zip(breast_model, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.write(tmp_path / "a.png", "set/images/a.png")
        archive.writestr("set/manifest.csv", "image,box\nimages/a.png,30 30 50 40\n")
    assert classify(tmp_path / "set.zip", model=breast_model)["region"].tolist() == ["box"]


def test_classify_isolates_unexpected_error(breast_model, tmp_path, monkeypatch):
    encode = LesionClassifier.encode

    def fragile(self, preprocessed_images):
        if any(preprocessed.image.width == 100 for preprocessed in preprocessed_images):
            raise MemoryError
        return encode(self, preprocessed_images)

    monkeypatch.setattr(LesionClassifier, "encode", fragile)
    images = [IMAGE, IMAGE.resize((100, 100)), IMAGE]
    assert "image 2: not enough memory" in get_error_message(classify, images, tmp_path, breast_model)
    assert pd.read_csv(tmp_path / "predictions.csv")["image"].tolist() == ["image 1", "image 3"]


@pytest.mark.parametrize(("job", "name"), [(classify, "predictions.csv"), (recalibrate, "model.pt")])
def test_classify_preserves_user_files(breast_model, tmp_path, job, name):
    (tmp_path / name).write_text("mine")
    assert "not a recorded output" in get_error_message(job, IMAGE, tmp_path, breast_model)
    assert (tmp_path / name).read_text() == "mine"


def test_recalibrate_excludes_overlays_and_training_images(breast_dataset_dir, breast_model, tmp_path):
    trained = pd.read_csv(breast_model.with_name("split.csv")).query("split == 'train'")["image"][:20]
    images = [
        IMAGE,
        draw_color_overlay(IMAGE, (50, 50, 70, 70)),
        *(embed_in_screen(Image.open(path)) for path in trained),
    ]
    assert "19 calibration images, not 1." in get_error_message(recalibrate, images, tmp_path, breast_model)


def test_pretrained_model_ignores_screen_and_calipers(real_data_dir):
    [path] = real_data_dir.glob("us/BrEaST/*/case043.png")
    image, box = Image.open(path), Image.open(path.with_stem("case043_tumor")).convert("L").getbbox()
    forms = [
        image,
        embed_in_screen(image),
        draw_calipers(image, box),
        draw_color_overlay(image, box, "blue", 0.5),
    ]
    table = classify(forms, precision="float32")
    bare, screen, marked, _ = table["malignancy"]
    assert screen == pytest.approx(bare, abs=1e-4) and marked == pytest.approx(bare, abs=0.1)
    assert table["is_ood"].tolist() == [False, False, False, True]

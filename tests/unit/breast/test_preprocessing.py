import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.preprocessing.images import COLOR_OVERLAY, TWO_PANES, PreprocessedImage
from monai_apps.breast.readers.images import Frame, hash_image, read_image, read_single_frame
from tests.helpers.screens import (
    IMAGE_OFFSET,
    create_region_dataset,
    draw_calipers,
    draw_color_overlay,
    embed_in_screen,
)

IMAGE, MASK = (image.convert("L") for image in create_lesion_phantom("oval", 0))
OTHER = create_lesion_phantom("spiculated", 1)[0].point(lambda level: level // 2)


def preprocess_image(image, *region):
    return PreprocessedImage.from_frame(Frame.from_image(image), *region)


def side_by_side(one, other, gap):
    return Image.fromarray(np.hstack([one, np.zeros((one.height, gap), np.uint8), other]))


@pytest.mark.parametrize(("background", "furniture"), [(0, False), (0, True), (40, True), (255, False)])
def test_preprocessing_crops_screen_and_keeps_frame_hash(background, furniture):
    screen = embed_in_screen(IMAGE, background, furniture)
    result = preprocess_image(screen)
    assert (result.image, result.corner, result.quality_flags) == (IMAGE, IMAGE_OFFSET, ())
    assert result.case == hash_image(screen)


def test_preprocessing_crops_compressed_screen_identically():
    embed_in_screen(IMAGE).save(stream := io.BytesIO(), "JPEG", quality=85)
    result = preprocess_image(Image.open(stream))
    assert (result.corner, result.image.size) == (IMAGE_OFFSET, IMAGE.size)


def test_preprocessing_keeps_dark_far_field():
    fading = np.asarray(IMAGE) * np.interp(np.arange(128), [40, 80], [1, 0.015])[:, None]
    assert (
        preprocess_image(embed_in_screen(Image.fromarray(fading.astype(np.uint8)))).image.size == IMAGE.size
    )


def test_preprocessing_uses_dicom_region(tmp_path):
    beside = side_by_side(IMAGE, OTHER, 0)
    for name, boxes in {"one": [(0, 0, 128, 128)], "stale": [(100, 0, 900, 700)]}.items():
        create_region_dataset(beside, *boxes).save_as(tmp_path / name, enforce_file_format=True)
    assert PreprocessedImage.from_frame(read_single_frame(tmp_path / "one")).image == IMAGE
    assert PreprocessedImage.from_frame(read_single_frame(tmp_path / "stale")).image.size == beside.size


def test_preprocessing_flags_adjacent_but_not_nested_regions():
    halves, nested = ((0, 0, 64, 128), (64, 0, 128, 128)), ((0, 0, 128, 128), (4, 4, 50, 50))
    assert [
        PreprocessedImage.from_frame(Frame(IMAGE, panes=panes)).quality_flags for panes in (halves, nested)
    ] == [(TWO_PANES,), ()]


def test_preprocessing_crops_and_restores_mask_and_box():
    mask = embed_in_screen(MASK, has_annotations=False)
    result = preprocess_image(embed_in_screen(IMAGE), mask, mask.getbbox())
    assert (result.mask, result.box) == (MASK, MASK.getbbox())
    assert result.paste_into_frame(result.mask) == mask


def test_preprocessing_never_crops_annotated_lesion():
    assert preprocess_image(embed_in_screen(IMAGE), None, (80, 100, 120, 140)).box == (0, 30, 40, 70)


@pytest.mark.parametrize("gap", [0, 3, 60])
def test_preprocessing_flags_split_view(gap):
    assert preprocess_image(embed_in_screen(side_by_side(IMAGE, OTHER, gap))).quality_flags == (TWO_PANES,)


@pytest.mark.parametrize(
    ("image", "quality_flags"),
    [
        (draw_color_overlay(IMAGE, (60, 60, 70, 70)), (COLOR_OVERLAY,)),
        (draw_color_overlay(IMAGE, (-20, -20, 150, 110), "blue", 0.4), (COLOR_OVERLAY,)),
        (ImageOps.colorize(IMAGE, "black", "white", "peru"), ()),
        (draw_color_overlay(IMAGE, (3, 3, 19, 19), "orange"), ()),
        (draw_calipers(IMAGE, MASK.getbbox(), "yellow"), ()),
    ],
    ids=["doppler", "elastography", "tint", "logo", "calipers"],
)
def test_preprocessing_flags_only_color_overlays(image, quality_flags):
    assert preprocess_image(image).quality_flags == quality_flags


@pytest.mark.parametrize("ink", ["white", "lime"])
def test_remove_annotations_inpaints_calipers_and_text(ink):
    smooth = Image.fromarray(np.asarray(IMAGE) // 4 + 30)
    marked = draw_calipers(smooth, MASK.getbbox(), ink)
    before, after = (
        np.ptp([smooth, image], axis=0) > 25
        for image in (marked.convert("L"), preprocess_image(marked).image)
    )
    assert after.sum() < 0.05 * before.sum()


def test_remove_annotations_keeps_calcifications():
    down, across = np.indices((128, 128))
    specks = sum(200 * np.exp(-((down - 60) ** 2) / 3 - (across - x) ** 2 / 10) for x in range(40, 90, 12))
    image = Image.fromarray((np.asarray(IMAGE) / 2 + specks).clip(0, 255).astype(np.uint8))
    assert preprocess_image(image).image == image


def test_preprocessing_preserves_real_images_with_and_without_screen(real_data_dir):
    for path in sorted(real_data_dir.glob("us/BrEaST/*/case???.png"))[::16]:
        bare, result = read_image(path), PreprocessedImage.from_frame(read_single_frame(path))
        lost = np.asarray(result.paste_into_frame(Image.new("L", result.image.size, 1))) == 0
        assert (np.asarray(bare)[lost] > 5).sum() < 0.005 * lost.size and not result.quality_flags, path.name
        assert preprocess_image(embed_in_screen(bare)).tissue == result.tissue, path.name


def test_preprocessing_flags_real_doppler_and_split_views(real_data_dir):
    table = pd.read_csv(real_data_dir / "us/BUS-UCLM/labels.csv")
    table = table[table["doppler"] & (table.index % 3 == 0) | table["combined"] | (table.index % 40 == 0)]
    quality_flags = pd.Series(
        [
            PreprocessedImage.from_frame(
                read_single_frame(real_data_dir / "us/BUS-UCLM" / name)
            ).quality_flags
            for name in table["image"]
        ]
    )
    coloured, doppler = quality_flags.map(lambda result: COLOR_OVERLAY in result), table["doppler"].to_numpy()
    assert coloured[doppler].mean() > 0.7 and not coloured[~doppler].any()
    split = set(table["image"][quality_flags.map(lambda result: TWO_PANES in result).to_numpy() & ~doppler])
    assert split == {"images/STSP_015.jpg", "images/STSP_017.jpg"}

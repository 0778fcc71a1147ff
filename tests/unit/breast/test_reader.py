from functools import partial

import numpy as np
import pytest
from PIL import Image

from monai_apps import Refusal
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.datasets.records import Record
from monai_apps.breast.readers.images import read_frames, read_image
from tests.helpers.dicom_files import create_image_dataset, save_without_preamble

IMAGE = create_lesion_phantom("oval", 0)[0].crop((0, 0, 128, 100))
PIXELS = np.asarray(IMAGE)


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def inverted_palette(pixels, path):
    image = Image.fromarray(255 - pixels)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).astype(np.uint8).tobytes())
    image.save(path)


def dicom(pixels, photometric="MONOCHROME2"):
    return lambda path: create_image_dataset(pixels, photometric, Modality="US").save_as(
        path, enforce_file_format=True
    )


def forms(image):
    """Ways to save a grey image without changing it, by file name."""
    pixels = np.asarray(image)
    return {
        "a.bmp": image.save,
        "a.tif": image.save,
        "rgba.png": image.convert("RGBA").save,
        "grey_alpha.png": image.convert("LA").save,
        "cmyk.tiff": image.convert("CMYK").save,
        "palette.png": partial(inverted_palette, pixels),
        "16_bit.png": Image.fromarray(pixels.astype(np.uint16) * 257).save,
        "float.tif": Image.fromarray(pixels / np.float32(255)).save,
        "exif.png": partial(turned, image),
        "grey.dcm": dicom(pixels),
        "IM0001": dicom(pixels.astype(np.uint16) * 257),
        "monochrome1.dcm": dicom(255 - pixels, "MONOCHROME1"),
        "ybr.dcm": dicom(np.asarray(image.convert("YCbCr")), "YBR_FULL"),
    }


@pytest.mark.parametrize("name", forms(IMAGE))
def test_reader_returns_same_pixels_for_every_format(tmp_path, name):
    forms(IMAGE)[name](tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), PIXELS)


def test_reader_distinguishes_three_frames_from_rgb(tmp_path):
    dicom(np.stack([PIXELS, PIXELS // 2, PIXELS // 3]))(tmp_path / "loop.dcm")
    assert [np.asarray(frame.gray).max() for frame in read_frames(tmp_path / "loop.dcm")] == [
        PIXELS.max() // n for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("white", [255, 1023, 4095])
@pytest.mark.parametrize("inverted", [False, True])
def test_reader_scales_partial_16_bit_dicom_like_png(tmp_path, white, inverted):
    values = np.rint(PIXELS * (white / 255)).astype(np.uint16)
    dicom(white - values if inverted else values, f"MONOCHROME{2 - inverted}")(tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(tmp_path / "a.dcm"), PIXELS)


def test_reader_keeps_dark_frame_of_16_bit_loop_dark(tmp_path):
    dicom(np.stack([PIXELS * np.uint16(16), PIXELS]))(tmp_path / "loop.dcm")
    assert [frame.gray.getextrema()[1] < 20 for frame in read_frames(tmp_path / "loop.dcm")] == [False, True]


@pytest.mark.parametrize("implicit", [True, False])
def test_reader_accepts_dicom_without_preamble_or_extension(tmp_path, implicit):
    save_without_preamble(create_image_dataset(PIXELS, Modality="US"), tmp_path / "IM1", implicit)
    np.testing.assert_array_equal(read_image(tmp_path / "IM1"), PIXELS)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (Image.new("L", (64, 64), 7).save, "blank or a mask"),
        (create_lesion_phantom("oval", 0)[1].save, "blank or a mask"),
        (Image.new("1", (8000, 8000)).save, "past the limit"),
        (lambda path: (IMAGE.save(path), path.write_bytes(path.read_bytes()[:3000])), "truncated"),
    ],
)
def test_reader_rejects_unusable_images(tmp_path, write, cause):
    write(tmp_path / "a.png")
    with pytest.raises(Refusal, match=f"row 2: .*a.png.*{cause}"):
        Record(tmp_path / "a.png", "row 2", "").load()


@pytest.mark.parametrize(
    "names", [("OBXXXX1A", "OBXXXX1A_rle"), ("US1_UNCR", "US1_J2KR"), ("color-pl", "color-px")]
)
def test_reader_decodes_real_dicom_encodings_identically(real_data_dir, names):
    np.testing.assert_array_equal(*(read_image(real_data_dir / f"us/dicom/{name}.dcm") for name in names))


def test_reader_decodes_every_real_dicom_file(real_data_dir):
    for path in (real_data_dir / "us/dicom").glob("*.dcm"):
        pixels = np.asarray(next(read_frames(path)).gray)
        assert np.median(pixels) < 128 < pixels.max() and len(np.unique(pixels)) > 16, path.name

"""Each valid encoding of an ultrasound image must give the pixels and sizes of the plain file."""

import io

import jpeg_ls
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.readers.images import read_frames
from tests.helpers.dicom_files import create_image_dataset

GRAY_PIXELS = np.asarray(create_lesion_phantom("oval", 0)[0])[:100]
RGB_PIXELS = np.dstack([GRAY_PIXELS, GRAY_PIXELS // 2, GRAY_PIXELS // 3])


def read_dataset_frames(dataset, directory):
    dataset.Modality = "US"
    dataset.save_as(directory / "image.dcm", enforce_file_format=True)
    return list(read_frames(directory / "image.dcm"))


def encode_with_pillow(image_format, **options):
    stream = io.BytesIO()
    Image.fromarray(RGB_PIXELS).save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("planar_configuration", [0, 1])
@pytest.mark.parametrize(
    ("transfer_syntax", "photometric_interpretation", "codestream"),
    [
        (uid.JPEGBaseline8Bit, "YBR_FULL_422", encode_with_pillow("JPEG", quality=98, subsampling=1)),
        (uid.JPEGBaseline8Bit, "YBR_FULL", encode_with_pillow("JPEG", quality=98, subsampling=0)),
        (uid.JPEGBaseline8Bit, "RGB", encode_with_pillow("JPEG", quality=98, keep_rgb=True)),
        (uid.JPEG2000Lossless, "RGB", encode_with_pillow("JPEG2000", no_jp2=True, mct=0)),
        (uid.JPEG2000Lossless, "YBR_RCT", encode_with_pillow("JPEG2000", no_jp2=True, mct=1)),
        (uid.JPEGLSLossless, "RGB", bytes(jpeg_ls.encode_array(RGB_PIXELS, interleave_mode=2))),
        (uid.JPEGLSLossless, "RGB", bytes(jpeg_ls.encode_array(RGB_PIXELS, interleave_mode=1))),
        (
            uid.JPEGLSLossless,
            "RGB",
            bytes(jpeg_ls.encode_array(RGB_PIXELS.transpose(2, 0, 1).copy(), interleave_mode=0)),
        ),
    ],
    ids=["jpeg_422", "jpeg_444", "jpeg_rgb", "j2k_rgb", "j2k_rct", "jls_sample", "jls_line", "jls_planar"],
)
def test_read_frames_ignores_planar_configuration_of_compressed_frames(
    tmp_path, transfer_syntax, photometric_interpretation, codestream, planar_configuration
):
    dataset = create_image_dataset(
        np.stack([RGB_PIXELS] * 2), "RGB", PlanarConfiguration=planar_configuration
    )
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.PhotometricInterpretation = photometric_interpretation
    dataset.PixelData = encapsulate([codestream] * 2)
    frames = read_dataset_frames(dataset, tmp_path)
    mean_errors = [np.abs(np.asarray(frame.color, int) - RGB_PIXELS).mean() for frame in frames]
    assert mean_errors == pytest.approx([0, 0], abs=3)


def test_read_frames_decodes_uncompressed_ybr_full_422_loop(tmp_path):
    luminance = np.stack([GRAY_PIXELS, GRAY_PIXELS // 2, GRAY_PIXELS // 3])
    pixel_pairs = luminance.reshape(-1, 2)
    dataset = create_image_dataset(
        np.stack([RGB_PIXELS] * 3), "RGB", PhotometricInterpretation="YBR_FULL_422"
    )
    dataset.PixelData = np.hstack([pixel_pairs, np.full_like(pixel_pairs, 128)]).tobytes()
    np.testing.assert_array_equal([frame.gray for frame in read_dataset_frames(dataset, tmp_path)], luminance)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_read_frames_scales_tiff_pages_together(tmp_path, dtype):
    dark_page, bright_page = (Image.fromarray(GRAY_PIXELS.astype(dtype) * factor) for factor in (1, 16))
    dark_page.save(tmp_path / "loop.tif", save_all=True, append_images=[bright_page, dark_page])
    maxima = [frame.gray.getextrema()[1] for frame in read_frames(tmp_path / "loop.tif")]
    assert maxima == pytest.approx(np.array([1 / 16, 1, 1 / 16]) * GRAY_PIXELS.max(), abs=2)


def test_read_frames_scales_palette_frames_together(tmp_path):
    dataset = create_image_dataset(np.stack([GRAY_PIXELS, GRAY_PIXELS % 2]), "PALETTE COLOR")
    for color in ("Red", "Green", "Blue"):
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{color}PaletteColorLookupTableData", "OW", (np.arange(256, dtype="<u2") * 255).tobytes()
        )
    assert read_dataset_frames(dataset, tmp_path)[1].gray.getextrema() == (0, 1)


@pytest.mark.parametrize(
    ("spacing_mm", "is_plausible"),
    [
        (0.078, True),
        (0.3, True),
        (1, False),
        (0.5, False),
        (0.352778, False),
        (0.264583, False),
        (0.0078, False),
    ],
)
def test_read_frames_discards_placeholder_pixel_spacing(tmp_path, spacing_mm, is_plausible):
    [frame] = read_dataset_frames(create_image_dataset(GRAY_PIXELS, PixelSpacing=[spacing_mm] * 2), tmp_path)
    assert frame.spacing_mm == ((spacing_mm, spacing_mm) if is_plausible else None)
    assert any("PixelSpacing" in warning for warning in frame.warnings) != is_plausible


def test_read_frames_discards_placeholder_region_calibration(tmp_path):
    region = Dataset()
    region.update(
        {"RegionSpatialFormat": 1, "RegionDataType": 1, "RegionLocationMaxX1": 127, "RegionLocationMaxY1": 99}
        | {f"PhysicalUnits{axis}Direction": 3 for axis in "XY"}
        | {f"PhysicalDelta{axis}": 1.0 for axis in "XY"}
    )
    [frame] = read_dataset_frames(
        create_image_dataset(GRAY_PIXELS, SequenceOfUltrasoundRegions=[region]), tmp_path
    )
    assert frame.panes and frame.spacing_mm is None

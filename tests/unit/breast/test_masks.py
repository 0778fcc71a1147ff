import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from skimage.draw import ellipse

from monai_apps import classify
from monai_apps.breast.datasets.phantoms import create_lesion_phantom
from monai_apps.breast.model.calibration import LesionPresenceCalibrator
from monai_apps.breast.model.masks import compute_dice, convert_logits_to_mask, measure_axes
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.images import Frame
from monai_apps.breast.training.segmentation_heads import compute_segmentation_loss
from tests.formats.test_stored_models import HERE as STORED
from tests.helpers.dicom_files import create_image_dataset
from tests.helpers.runs import get_error_message
from tests.helpers.screens import embed_in_screen

IMAGE, MASK = create_lesion_phantom("oval", 1000)
CORNERS = ("MinX0", "MinY0", "MaxX1", "MaxY1")


@pytest.mark.parametrize("turn", [0, 0.5, np.pi / 4, np.pi / 2])
def test_measure_axes_is_rotation_invariant(turn):
    pixels = np.zeros((200, 200), np.uint8)
    pixels[ellipse(100, 100, 20, 60, rotation=turn)] = 255
    pixels[2:6, 2:6] = 255
    sizes = measure_axes(Image.fromarray(pixels), PreprocessedImage(IMAGE, spacing_mm=(0.1, 0.1)))
    assert list(sizes.values()) == pytest.approx([120, 40, 12, 4], rel=0.05)


def test_measure_axes_uses_anisotropic_spacing():
    pixels = np.zeros((200, 200), np.uint8)
    pixels[ellipse(100, 100, 40, 60)] = 255
    sizes = measure_axes(Image.fromarray(pixels), PreprocessedImage(IMAGE, spacing_mm=(0.1, 0.2)))
    assert (sizes["long_axis_mm"], sizes["short_axis_mm"]) == pytest.approx((16, 12), rel=0.03)


def test_logits_to_mask_selects_strongest_component_within_box():
    logits = np.full((64, 64), -9, np.float32)
    logits[8:24, 8:24], logits[40:56, 32:48] = 7, -5
    assert convert_logits_to_mask(logits, (640, 320)).getbbox() == pytest.approx((80, 40, 240, 120), abs=4)
    assert convert_logits_to_mask(logits, (640, 320), (300, 160, 639, 320)).getbbox() == pytest.approx(
        (320, 200, 480, 280), abs=4
    )


def test_presence_threshold_retains_98_percent_of_cancers_given_enough_samples():
    def fit(cancers):
        peaks = torch.cat([torch.linspace(-3, 2, 50), torch.linspace(0, 10, cancers)])
        is_cancer = torch.arange(len(peaks)) >= 50
        presence = LesionPresenceCalibrator.fit(peaks, is_cancer, peaks[None, is_cancer])
        return (presence.compute_probability(peaks) < presence.threshold).split([50, cancers])

    normals, cancers = fit(400)
    assert normals.sum() > 25 and 0 < cancers.sum() < 8
    assert not torch.cat(fit(79)).any()


def test_segmentation_loss_ignores_pixels_of_unannotated_lesion():
    logits = torch.zeros(2, 1, 8, 8, requires_grad=True)
    compute_segmentation_loss(
        logits, {"region": torch.zeros(2, 1, 8, 8), "lesion": torch.tensor([True, False])}
    ).backward()
    assert logits.grad[0].max() <= 0 < logits.grad[1].min()


def test_classify_writes_masks_in_input_geometry_with_distinct_names(breast_model, tmp_path):
    screen = embed_in_screen(IMAGE)
    for folder, name, image in (("a", "x.png", IMAGE), ("b", "X.bmp", screen)):
        (tmp_path / "in" / folder).mkdir(parents=True)
        image.save(tmp_path / "in" / folder / name)
    table = classify(tmp_path / "in", tmp_path / "out", breast_model, masks=True)
    assert table["outline"].tolist() == ["masks/x_lesion.png", "masks/X-2_lesion.png"]
    bare, shown = (Image.open(tmp_path / "out" / name) for name in table["outline"])
    assert compute_dice(bare, MASK) > 0.75 and shown.size == screen.size
    assert (
        PreprocessedImage.from_frame(Frame.from_image(screen)).paste_into_frame(bare).tobytes()
        == shown.tobytes()
    )
    assert "has not learnt to outline" in get_error_message(
        classify, IMAGE, tmp_path, STORED / "breast_2.pt", masks=True
    )


@pytest.mark.parametrize(("right", "millimetres"), [(127, 0.2), (500, np.nan)], ids=["fits", "since resized"])
def test_classify_uses_dicom_region_spacing(breast_model, tmp_path, right, millimetres):
    region = pydicom.Dataset()
    region.update(
        {f"RegionLocation{name}": value for name, value in zip(CORNERS, (0, 0, right, 127), strict=True)}
        | {"RegionSpatialFormat": 1, "RegionDataType": 1, "PhysicalDeltaX": 0.02, "PhysicalDeltaY": 0.02}
        | {"PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    )
    data = create_image_dataset(np.asarray(IMAGE), Modality="US", SequenceOfUltrasoundRegions=[region])
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    row = classify(tmp_path, model=breast_model).iloc[0]
    assert row["long_axis_mm"] == pytest.approx(millimetres * row["long_axis_px"], abs=0.1, nan_ok=True)
    assert row["long_axis_px"] == pytest.approx(np.ptp(MASK.getbbox()[::2]), rel=0.2)

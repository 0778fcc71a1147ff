"""Synthetic screen captures and burned-in annotations for ultrasound images."""

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from tests.helpers.dicom_files import create_image_dataset

IMAGE_OFFSET = (90, 70)


def embed_in_screen(image, background=0, has_annotations=True):
    screen = Image.new("L", (image.width + 200, image.height + 130), background)
    screen.paste(image, IMAGE_OFFSET)
    if has_annotations:
        draw = ImageDraw.Draw(screen)
        draw.rectangle((0, 0, screen.width, 40), fill=70)
        draw.text((8, 10), "CLINIC 4711 linear probe", fill=255, font_size=18)
        draw.multiline_text((8, 80), "gain 50\nrate 30\nmap 2", fill=230, font_size=14)
        screen.paste(Image.linear_gradient("L").resize((16, 100)), (screen.width - 40, 80))
    return screen


def create_region_dataset(screen, *boxes, data_type=1):
    regions = []
    for left, top, right, bottom in boxes:
        regions.append(region := Dataset())
        region.RegionSpatialFormat, region.RegionDataType = 1, data_type
        region.RegionLocationMinX0, region.RegionLocationMinY0 = left, top
        region.RegionLocationMaxX1, region.RegionLocationMaxY1 = right - 1, bottom - 1
    return create_image_dataset(np.asarray(screen), Modality="US", SequenceOfUltrasoundRegions=regions)


def draw_calipers(image, box, color="white"):
    annotated = image.convert("L" if color == "white" else "RGB")
    draw, (left, top, right, bottom) = ImageDraw.Draw(annotated), box
    y = (top + bottom) // 2
    for x in (left, right):
        draw.line([(x - 5, y), (x + 5, y), (x, y), (x, y - 5), (x, y + 5)], color, 2)
    for x in range(left, right, 7):
        draw.rectangle((x, y, x + 1, y + 1), color)
    draw.text((6, image.height - 20), "LT 2:00 9 mm", color, font_size=14)
    return annotated


def draw_color_overlay(image, box, color="red", opacity=1.0):
    rgb = image.convert("RGB")
    overlaid = rgb.copy()
    ImageDraw.Draw(overlaid).ellipse(box, color)
    return Image.blend(rgb, overlaid, opacity)

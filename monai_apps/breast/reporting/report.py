"""The images and values of the breast HTML report."""

from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from monai_apps.breast.datasets.loading import load_dataset
from monai_apps.breast.datasets.subtype_names import expand_abbreviation
from monai_apps.breast.model.classifier import CLASS_PREFIX, MALIGNANT, UNDIAGNOSED_ANSWERS, LesionClassifier
from monai_apps.breast.model.encoders import EncodedBatch
from monai_apps.breast.preprocessing.images import PreprocessedImage, Region
from monai_apps.breast.readers.images import read_single_frame
from monai_apps.errors import Refusal
from monai_apps.io.files import PathLike
from monai_apps.io.html_reports import create_svg_polylines, encode_data_url, write_paginated_report
from monai_apps.io.tables import read_table

_HIGHLIGHT = (255, 160, 40)
_BARS, _BAR_PIXELS = 30, 8
_IMAGE_SIDE, _SMALL_SIDE = 800, 240


class BreastReport:
    """Creates a section per image, and writes `report.html`.

    Args:
        classifier: The model.
        model: Its file, if not the shipped one. A `split.csv` beside it says where the training images are.
        training_data: Otherwise, the dataset that it was trained on, if that is at hand.
        identify: Show patients, and whole paths, which may hold their ids.

    Attributes:
        case_files: Where each training image is, by its hash, if that is known.
    """

    def __init__(
        self,
        classifier: LesionClassifier,
        model: PathLike | None,
        training_data: PathLike | None,
        identify: bool,
    ) -> None:
        self.classifier, self.identify = classifier, identify
        self.case_files: dict[str, Path] = {}
        if training_data:
            dataset = load_dataset(Path(training_data))
            self.case_files = {
                case: record.path for case, record in zip(dataset.digests, dataset.records, strict=True)
            }
        elif model and (split := Path(model).with_name("split.csv")).is_file():
            cells = read_table(split, ["case", "image"]).cells
            self.case_files = dict(zip(cells["case"], map(Path, cells["image"]), strict=True))

    def create_section(
        self,
        preprocessed: PreprocessedImage,
        outline: Image.Image,
        encoded: EncodedBatch,
        prediction: dict[str, Any],
        neighbors: list[dict[str, Any]],
    ) -> dict[str, Any]:
        """Return one image's template values, from its rows of `predictions.csv` and `neighbours.csv`."""
        region, score, subtypes = prediction["region"], prediction["ood_score"], self.classifier.subtypes
        reasons = prediction["ood_reason"].split("; ") if prediction["is_ood"] else []
        known = self.classifier.references[region].scores.numpy()
        counts, edges = np.histogram(known, _BARS, (min(known[0], score), max(known[-1], score)))
        probabilities = [
            (expand_abbreviation(name), prediction[CLASS_PREFIX + name], is_malignant)
            for name, is_malignant in zip_longest(subtypes.names, subtypes.malignant)
        ]
        has_figures = prediction["answer"] not in UNDIAGNOSED_ANSWERS
        is_drawn = has_figures and (preprocessed.mask or self.classifier.encoder.can_outline)
        item = {
            "src": _encode_thumbnail(preprocessed.image, _IMAGE_SIDE),
            "size": preprocessed.image.size,
            "contours": create_svg_polylines(np.asarray(outline) > 0, step=4) if is_drawn else [],
            "box": preprocessed.box if region == "box" else None,
            "has_figures": has_figures,
            "is_suspicious": has_figures and prediction["answer"] == MALIGNANT,
            "threshold": self.classifier.calibrations[region].threshold,
            "overlay": _encode_thumbnail(self._draw_saliency(preprocessed, region, encoded), _SMALL_SIDE)
            if has_figures
            else "",
            "reasons": reasons,
            "probabilities": sorted(probabilities, key=lambda entry: -entry[1]),
            "bars": [
                (_BAR_PIXELS * index, round(38 * count / counts.max())) for index, count in enumerate(counts)
            ],
            "position": round(np.interp(score, edges[[0, -1]], (0, _BARS * _BAR_PIXELS))),
            "stranger_than": np.mean(known < score),
            "neighbours": [
                case
                | {
                    "src": self._encode_training_image(case["case"]),
                    "subtype": expand_abbreviation(case["subtype"]),
                }
                for case in neighbors
            ],
        }
        return prediction | item

    def write(
        self,
        output_dir: Path,
        predictions: pd.DataFrame,
        section: Callable[[int], dict[str, Any]],
        **notes: Any,
    ) -> None:
        """Write the pages, with flagged images first and then by descending malignancy."""

        def add_title(row: int) -> dict[str, Any]:
            item = section(row)
            return item | {
                "row": row + 1,
                "title": item["image"] if self.identify else Path(item["image"]).name,
            }

        keys = predictions.assign(has_figures=~predictions["answer"].isin(UNDIAGNOSED_ANSWERS))
        order = keys.sort_values(["is_ood", "has_figures", "malignancy", "ood_score"], ascending=False).index
        write_paginated_report(
            output_dir,
            Path(__file__).with_suffix(".html"),
            order.tolist(),
            add_title,
            flagged=predictions["is_ood"].sum(),
            identify=self.identify,
            balanced=self.classifier.subtypes.balanced,
            subtypes=[expand_abbreviation(name) for name in self.classifier.subtypes.names],
            held_out=self.classifier.training["held_out"],
            model=self.classifier.digest,
            **notes,
        )

    def _draw_saliency(
        self, preprocessed: PreprocessedImage, region: Region, encoded: EncodedBatch
    ) -> Image.Image:
        image, heat = self.classifier.compute_saliency(preprocessed, region, encoded)
        opacity = Image.fromarray((170 * heat).byte().numpy()).resize(image.size, Image.Resampling.BICUBIC)
        return Image.composite(Image.new("RGB", image.size, _HIGHLIGHT), image.convert("RGB"), opacity)

    def _encode_training_image(self, case: str) -> str:
        """Return a training image's thumbnail, or an empty string if its file has moved or changed."""
        with suppress(KeyError, Refusal):
            if (
                preprocessed := PreprocessedImage.from_frame(read_single_frame(self.case_files[case]))
            ).case == case:
                return _encode_thumbnail(preprocessed.image, _SMALL_SIDE)
        return ""


def _encode_thumbnail(image: Image.Image, side: int) -> str:
    image = image.copy()
    image.thumbnail((side, side))
    return encode_data_url(image)

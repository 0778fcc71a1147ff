"""MONAI transforms and an inferer for ultrasound images: thin wrappers over what `classify` calls."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from monai.transforms import Transform
from PIL import Image

from monai_apps.breast.datasets.records import Record
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.readers.samples import find_records, read_samples
from monai_apps.errors import ConfigError, Refusal
from monai_apps.io.input_scanner import InputScanner
from monai_apps.io.input_status import InputStatusTable

Item = dict[str, Any]

_BLANK = torch.zeros(1, 32, 32)  # for later transforms to work on


class LoadUltrasoundd(Transform):
    """Reads `image`, a path or an image in memory, as `classify` does, into an item for each `frame`.

    Its `image` is the tissue's gray values, shape (1, H, W). Its `preprocessed` also knows the lesion's
    region. A frame that cannot be used has a `failure`.
    """

    def __call__(self, data: Item) -> list[Item]:
        """Return one dictionary per frame."""
        with InputScanner() as inputs:
            records = (
                [data["image"]]
                if isinstance(data["image"], Record)
                else find_records([data["image"]], inputs, InputStatusTable())
            )
            frames = [frame for record in records for frame in read_samples(record, inputs)]
        return [
            data
            | {
                "frame": frame,
                "preprocessed": frame.preprocessed,
                "image": torch.tensor(np.asarray(frame.preprocessed.image)[None]),
            }
            if frame.preprocessed
            else data | {"frame": frame, "failure": Refusal(*frame.messages), "image": _BLANK}
            for frame in frames
        ]


class EncodingInferer(Inferer):
    """Runs a classifier's encoder and then the network, with the image's most precise ROI type.

    It gives the logits as `pred`, beside the `encoded` image and the network's whole `output`.
    """

    keys = ("preprocessed",)

    def __init__(self, classifier: LesionClassifier) -> None:
        self.classifier = classifier

    def __call__(  # type: ignore[override]
        self, inputs: torch.Tensor, network: Any, preprocessed: PreprocessedImage
    ) -> Item:
        """Classify a batch of one image, shape (1, 1, H, W), with values from 0 to 255."""
        image = Image.fromarray(inputs[0, 0].float().round().clamp(0, 255).byte().cpu().numpy())
        if preprocessed.box and image.size != preprocessed.image.size:
            raise ConfigError(
                "A transform has resized an image, but not its lesion's mask or box. Leave it out."
            )
        classifier, preprocessed = (
            replace(self.classifier, network=network),
            replace(preprocessed, image=image),
        )
        encoded = classifier.encode([preprocessed])
        output = classifier.run_branches(encoded, classifier.select_roi_type(preprocessed))
        return {"pred": output.logits[0], "preprocessed": preprocessed, "encoded": encoded, "output": output}


class Predictiond(Transform):
    """Adds the `prediction`, a row of `predictions.csv`, and the nearest training cases as `neighbors`."""

    def __init__(self, classifier: LesionClassifier) -> None:
        self.classifier = classifier

    def __call__(self, data: Item) -> Item:
        """Return `data` with `prediction` and `neighbours` added."""
        output = replace(data["output"], logits=torch.as_tensor(data["pred"]).as_subclass(torch.Tensor)[None])
        [prediction] = self.classifier.predict(output, [data["preprocessed"]])
        return data | {
            "prediction": prediction,
            "neighbours": self.classifier.find_nearest_neighbors(output)[0],
        }

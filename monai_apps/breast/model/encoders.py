"""Encoders: the stage shared by all branches, from a preprocessed image to their input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from monai_apps.breast.preprocessing.images import PreprocessedImage, Region
from monai_apps.runtime.devices import DeviceContext

_IMAGENET_MEAN, _IMAGENET_STD = 0.449, 0.226
_CROP_MARGIN = 0.25
_PIXEL_GRID = 14

FeatureLookup = dict[str, tuple[Tensor, Tensor]]
Gradient = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class EncodedBatch:
    """The encoder's output for a batch of images.

    Attributes:
        inputs: For each ROI type. Images that lack one use the next best.
        global_features: A summary of each whole image, if the encoder makes one.
        maps: The logit that each place lies in a lesion, shape (B, side, side), if the encoder can tell.
        features: The frozen backbone's features, if they were just computed.
    """

    inputs: dict[Region, Tensor]
    global_features: Tensor | None = None
    maps: Tensor | None = None
    features: Tensor | None = None

    @classmethod
    def concatenate(cls, batches: Sequence[EncodedBatch]) -> EncodedBatch:
        """Join batches that have `global_features` and `maps`, on the CPU and without their `features`."""

        def join(tensors: Sequence[Any]) -> Tensor:
            return torch.cat(list(tensors)).cpu()

        inputs = {region: join([batch.inputs[region] for batch in batches]) for region in batches[0].inputs}
        return cls(
            inputs,
            join([batch.global_features for batch in batches]),
            join([batch.maps for batch in batches]),
        )

    def select_rows(self, rows: list[int]) -> EncodedBatch:
        """Return the outputs at the indices `rows`."""
        rest = (
            None if values is None else values[rows]
            for values in (self.global_features, self.maps, self.features)
        )
        return EncodedBatch({region: values[rows] for region, values in self.inputs.items()}, *rest)


def resize_to_tensor(images: Sequence[Image.Image], size: int) -> Tensor:
    """Resize grayscale images to a normalized batch of shape (B, 1, size, size)."""
    pixels = np.stack([np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)) for image in images])
    return normalize_intensity(torch.from_numpy(pixels)[:, None])


def normalize_intensity(gray: Tensor) -> Tensor:
    """Standardize values from 0 to 255 with ImageNet's statistics."""
    return (gray / 255 - _IMAGENET_MEAN) / _IMAGENET_STD


class Encoder(nn.Module, ABC):
    """Maps preprocessed images to the branches' input.

    Attributes:
        image_size: Images are resized to this square.
        from_hub: Whether its backbone can be fetched again, and so stays out of model files.
        can_outline: Whether its `maps` follow a lesion's edge, well enough to measure it.
        edge_logit: The level of its `maps` at a lesion's edge.
        peak_margin: The minimum difference between a map's peak and that level.
    """

    from_hub = can_outline = False
    edge_logit, peak_margin = -1.0, 3.0

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.image_size = image_size

    def compute_peaks(self, maps: Tensor) -> Tensor:
        """Reduce maps of shape (..., side, side) to the logits that indicate whether there is a lesion."""
        return maps.amax(dim=(-2, -1))

    def detect_flips(self, global_features: Tensor) -> Tensor:
        """Return which images are flipped vertically, from their global features. By default none is."""
        return torch.zeros_like(global_features[:, 0], dtype=torch.bool)

    @abstractmethod
    def get_architecture(self) -> dict[str, Any]:
        """Return the class name and constructor arguments, for a model file."""

    @abstractmethod
    def get_input_format(self) -> dict[str, Any]:
        """Describe the branches' input, for a bundle's metadata."""

    @abstractmethod
    def encode(
        self,
        preprocessed_images: Sequence[PreprocessedImage],
        compute: DeviceContext,
        feature_lookup: FeatureLookup | None = None,
    ) -> EncodedBatch:
        """Return the input for each ROI type. `feature_lookup` caches features between equal backbones."""

    @abstractmethod
    def forward(self, images: Tensor) -> EncodedBatch:
        """Encode a normalized batch of whole images. Unlike `encode`, this can be traced."""

    @abstractmethod
    def compute_saliency(
        self, preprocessed: PreprocessedImage, region: Region, encoded: EncodedBatch, gradient: Gradient
    ) -> tuple[Image.Image, Tensor]:
        """Return the branches' input image, and a coarse gradient-times-input map over it.

        `gradient(inputs, leaf)` differentiates what is to be explained.
        """


class CropEncoder(Encoder):
    """Crops to the lesion's box, for branches that are whole CNNs as in the paper."""

    def get_architecture(self) -> dict[str, Any]:
        """Return the class name and constructor arguments."""
        return {"name": "CropEncoder", "image_size": self.image_size}

    def get_input_format(self) -> dict[str, Any]:
        """Describe the input as one normalized grayscale channel."""
        shape = {"num_channels": 1, "spatial_shape": [self.image_size] * 2}
        return {"type": "image", "format": "magnitude", "channel_def": {"0": "normalised grey"}, **shape}

    def forward(self, images: Tensor) -> EncodedBatch:
        """Pass whole images through unchanged."""
        return EncodedBatch({"whole": images})

    def compute_saliency(
        self, preprocessed: PreprocessedImage, region: Region, encoded: EncodedBatch, gradient: Gradient
    ) -> tuple[Image.Image, Tensor]:
        """Return the crop and its pooled gradient-times-input map."""
        pixels = encoded.inputs[region].clone().requires_grad_()
        heat = functional.adaptive_avg_pool2d((gradient(pixels, pixels) * pixels).abs(), _PIXEL_GRID)[0, 0]
        return preprocessed.image if region == "whole" else self.crop_to_lesion(preprocessed), heat

    def encode(
        self,
        preprocessed_images: Sequence[PreprocessedImage],
        compute: DeviceContext,
        feature_lookup: FeatureLookup | None = None,
    ) -> EncodedBatch:
        """Return pixels of shape (B, 1, size, size) for each ROI type."""
        boxed = resize_to_tensor(
            [self.crop_to_lesion(preprocessed) for preprocessed in preprocessed_images], self.image_size
        )
        whole = resize_to_tensor(
            [preprocessed.image for preprocessed in preprocessed_images], self.image_size
        )
        return EncodedBatch({"mask": boxed, "box": boxed, "whole": whole})

    def crop_to_lesion(self, preprocessed: PreprocessedImage) -> Image.Image:
        """Return the lesion's box with a margin, or the whole image if there is no box."""
        if preprocessed.box is None:
            return preprocessed.image
        low, high = np.reshape(preprocessed.box, (2, 2))
        margin = _CROP_MARGIN * (high - low)
        return preprocessed.image.crop(
            (*np.maximum(low - margin, 0), *np.minimum(high + margin, preprocessed.image.size))
        )

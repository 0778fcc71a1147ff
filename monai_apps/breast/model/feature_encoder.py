"""Encoders that average a backbone's features inside and around the lesion."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from monai_apps.breast.model.backbones import HUB, REVISIONS, create_backbone
from monai_apps.breast.model.encoders import EncodedBatch, Encoder, FeatureLookup, Gradient, resize_to_tensor
from monai_apps.breast.model.segmentation_head import MAP_SCALE, SegmentationHead
from monai_apps.breast.preprocessing.images import REGIONS, Box, PreprocessedImage, Region
from monai_apps.runtime.devices import DeviceContext

_ELLIPSE_PIXELS = 112
_POOLING_LOGIT = 2.0  # pooling favors places whose logit is above this


class FeatureEncoder(Encoder):
    """Runs a backbone on the whole image. Without a mask or box, `predict_lesion_logits` gives the ROI.

    One model therefore works with and without a region, and marks far from the lesion hardly matter.

    Args:
        backbone: A timm model's name.
        layers: The blocks or stages whose features are pooled.
        image_size: Images are resized to this square.
        pretrained: See `create_backbone`.
        include_last_layer: Let the backbone's last layer describe the scene too.
    """

    trunk: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: str,
        layers: Sequence[int],
        image_size: int,
        pretrained: str | Path | None = None,
        include_last_layer: bool = False,
    ) -> None:
        super().__init__(image_size)
        self.backbone, self.layers = backbone, list(layers)
        # Pinned weights can be fetched again. Any others have to travel in the model file.
        self.from_hub = pretrained == HUB and backbone in REVISIONS
        self._build_trunk(pretrained, include_last_layer)
        self.width = 2 * self.channels
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("std", torch.ones(self.width))

    def _build_trunk(self, pretrained: str | Path | None, include_last_layer: bool) -> None:
        """Set `trunk`, its pooled `channels`, and `grid`: its cells per side."""
        size = {"img_size": self.image_size} if self.backbone.startswith("vit") else {}
        indices = [*self.layers, -1] if include_last_layer else self.layers
        self.trunk = create_backbone(
            self.backbone, pretrained, features_only=True, out_indices=indices, **size
        )
        self.trunk.eval().requires_grad_(False)
        self.channels: int = sum(self.trunk.feature_info.channels()[: len(self.layers)])
        self.grid: int = -(-self.image_size // self.trunk.feature_info.reduction()[len(self.layers) - 1])

    @abstractmethod
    def predict_lesion_logits(self, features: Tensor) -> Tensor | None:
        """Return `EncodedBatch.maps`."""

    @abstractmethod
    def compute_pooling_weights(self, maps: Tensor | None) -> Tensor:
        """Return each patch's lesion weight from 0 to 1, shape (B or 1, 1, grid, grid)."""

    def get_architecture(self) -> dict[str, Any]:
        """Return the class name and constructor arguments."""
        return {
            "name": type(self).__name__,
            "backbone": self.backbone,
            "layers": self.layers,
            "image_size": self.image_size,
            "pretrained": HUB if self.from_hub else None,
        }

    def get_input_format(self) -> dict[str, Any]:
        """Describe the input as a descriptor of `width` channels."""
        return {"num_channels": self.width}

    @torch.no_grad()
    def encode(
        self,
        preprocessed_images: Sequence[PreprocessedImage],
        compute: DeviceContext,
        feature_lookup: FeatureLookup | None = None,
    ) -> EncodedBatch:
        """Return standardized descriptors of shape (B, width) for each ROI type."""
        if feature_lookup is None:
            return self.compute_descriptors(
                *self.compute_features(preprocessed_images, compute),
                self.rasterize_rois(preprocessed_images, self.grid),
            )
        if new := {
            preprocessed.tissue: preprocessed
            for preprocessed in preprocessed_images
            if preprocessed.tissue not in feature_lookup
        }:
            feature_lookup.update(
                zip(new, zip(*self.compute_features(list(new.values()), compute), strict=True), strict=True)
            )
        features, global_features = map(
            torch.stack,
            zip(*(feature_lookup[preprocessed.tissue] for preprocessed in preprocessed_images), strict=True),
        )
        return self.compute_descriptors(
            features, global_features, self.rasterize_rois(preprocessed_images, self.grid)
        )

    def forward(self, images: Tensor) -> EncodedBatch:
        """Encode a normalized batch of whole images, without masks or boxes."""
        features, global_features = self.split_features(self.extract_features(images))
        unmarked = torch.zeros_like(features[:, :-1, :2]).mT.unflatten(2, (self.grid, self.grid))
        return self.compute_descriptors(features, global_features, unmarked)

    @torch.no_grad()
    def compute_features(
        self, preprocessed_images: Sequence[PreprocessedImage], compute: DeviceContext
    ) -> tuple[Tensor, Tensor]:
        """Run the backbone.

        Returns:
            The features of each cell and then of the image, followed by the cell's gray values, shape
            (B, patches + 1, channels + MAP_SCALE²); and the global features from the deepest layers, which
            depend least on the scanner.
        """
        images = resize_to_tensor(
            [preprocessed.image for preprocessed in preprocessed_images], self.image_size
        )
        return self.split_features(compute(images, self.extract_features).cpu())

    def compute_descriptors(self, features: Tensor, global_features: Tensor, regions: Tensor) -> EncodedBatch:
        """Segment, pool and standardize the result of `compute_features`."""
        with torch.no_grad():
            maps = self.predict_lesion_logits(features)
        descriptors = self.standardize_descriptors(self.pool_rois(features, regions, maps))
        return EncodedBatch(
            dict(zip(REGIONS, descriptors.unbind(1), strict=True)), global_features, maps, features
        )

    def rasterize_rois(self, preprocessed_images: Sequence[PreprocessedImage], side: int) -> Tensor:
        """Return each pixel's fraction inside the mask and the box's ellipse, shape (B, 2, side, side).

        A missing mask is replaced by the ellipse, and a missing box by zeros.
        """
        result = torch.zeros(len(preprocessed_images), 2, side, side)
        for index, preprocessed in enumerate(preprocessed_images):
            if preprocessed.box:
                ellipse = _rasterize_ellipse(preprocessed.box, preprocessed.image.size)
                result[index] = functional.adaptive_avg_pool2d(ellipse[None], side)
            if preprocessed.mask:
                shares = preprocessed.mask.convert("F").resize((side, side), Image.Resampling.BOX)
                result[index, 0] = torch.tensor(np.asarray(shares)) / 255
        return result

    def pool_rois(self, features: Tensor, regions: Tensor, maps: Tensor | None) -> Tensor:
        """Average features inside and around each ROI type, to shape (B, 3, 2 * channels)."""
        located = self.compute_pooling_weights(maps).expand_as(regions[:, :1])
        annotated = torch.where(regions.sum(dim=(2, 3), keepdim=True) > 0, regions, located)
        return self.pool_features(features, torch.cat([annotated, located], dim=1))

    def pool_features(self, features: Tensor, inside: Tensor) -> Tensor:
        """Average features inside and around regions of shape (B, N, grid, grid), to (B, N, 2 * channels)."""
        rim = functional.max_pool2d(inside, 3, stride=1, padding=1) - inside
        weights = torch.stack([inside, rim], dim=2).flatten(3).flatten(1, 2) + 1e-6  # empty: the whole image
        means = (weights / weights.sum(dim=2, keepdim=True)) @ features[:, :-1, : self.channels]
        return means.view(-1, inside.shape[1], 2 * self.channels)

    def standardize_descriptors(self, descriptors: Tensor) -> Tensor:
        """Center and scale by the training images' statistics."""
        return (descriptors - self.mean) / self.std

    def compute_saliency(
        self, preprocessed: PreprocessedImage, region: Region, encoded: EncodedBatch, gradient: Gradient
    ) -> tuple[Image.Image, Tensor]:
        """Return the image and each patch's gradient times its centered features."""
        assert encoded.features is not None
        features = encoded.features.clone().requires_grad_()
        pooled = self.pool_rois(features, self.rasterize_rois([preprocessed], self.grid), encoded.maps)
        slopes = gradient(self.standardize_descriptors(pooled)[:, REGIONS.index(region)], features)
        evidence = slopes * (features - features[:, :-1].mean(dim=1))
        return preprocessed.image, evidence[:, :-1].sum(dim=2).view(self.grid, self.grid).relu()

    def extract_features(self, images: Tensor) -> Tensor:
        """Run the backbone on normalized images, and return the input of `split_features`."""
        levels = [functional.layer_norm(level, level.shape[-1:]) for level in self._extract_levels(images)]
        gray = functional.adaptive_avg_pool2d(images, MAP_SCALE * self.grid)
        gray = functional.pixel_unshuffle(gray, MAP_SCALE).flatten(2).mT
        return torch.cat([*levels, functional.pad(gray, (0, 0, 0, 1)).to(levels[0].dtype)], dim=2)

    def split_features(self, extracted: Tensor) -> tuple[Tensor, Tensor]:
        """Split the result of `extract_features` into the two tensors that `compute_features` returns."""
        deepest = extracted[..., self.channels - self._get_last_level_width() : -(MAP_SCALE**2)]
        features = extracted
        if extracted.shape[2] > self.channels + MAP_SCALE**2:
            features = torch.cat([extracted[..., : self.channels], extracted[..., -(MAP_SCALE**2) :]], dim=2)
        return features, torch.cat([deepest[:, :-1].mean(dim=1), deepest[:, -1]], dim=1)

    def _get_last_level_width(self) -> int:
        return self.trunk.feature_info.channels()[len(self.layers) - 1]

    def _extract_levels(self, images: Tensor) -> list[Tensor]:
        trunk = self.trunk.to(images.device)
        if self.backbone.startswith("vit"):
            options = {"return_prefix_tokens": True, "output_fmt": "NLC", "intermediates_only": True}
            outputs = trunk.model.forward_intermediates(images, list(trunk.out_indices), **options)
            levels = [torch.cat([cells, tokens[:, :1]], dim=1) for cells, tokens in outputs]
        else:
            maps = [functional.adaptive_avg_pool2d(level, self.grid).flatten(2).mT for level in trunk(images)]
            levels = [torch.cat([cells, cells.mean(dim=1, keepdim=True)], dim=1) for cells in maps]
        return levels


class OutlineEncoder(FeatureEncoder):
    """Segments the lesion with the mean of several segmentation heads.

    Args:
        outliners: How many. Training adds them.
        can_outline: Whether they were taught by masks or boxes, and not only by which images are normal.
        design: See `FeatureEncoder`.
    """

    def __init__(self, outliners: int = 0, can_outline: bool = False, **design: Any) -> None:
        super().__init__(**design, include_last_layer=True)
        self.outliners = nn.ModuleList(SegmentationHead(self.channels).eval() for _ in range(outliners))
        self.can_outline = can_outline

    def get_architecture(self) -> dict[str, Any]:
        """Return the class name and constructor arguments."""
        return super().get_architecture() | {
            "outliners": len(self.outliners),
            "can_outline": self.can_outline,
        }

    def predict_lesion_logits(self, features: Tensor, outliners: nn.ModuleList | None = None) -> Any:
        """Return the mean logits of `outliners`, by default the encoder's own, or None without any."""
        maps = [head(self.get_patch_tokens(features))[:, 0] for head in outliners or self.outliners]
        return torch.stack(maps).mean(dim=0) if maps else None

    def get_patch_tokens(self, features: Tensor) -> Tensor:
        """Rearrange features into a segmentation head's input."""
        return features[:, :-1].unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)

    def compute_pooling_weights(self, maps: Tensor | None) -> Tensor:
        """Weight the patches by the map's most confident pixels."""
        if maps is None or not self.can_outline:
            return self.mean.new_zeros(1, 1, self.grid, self.grid)
        sure = (maps[:, None] - _POOLING_LOGIT).sigmoid()
        return functional.avg_pool2d(sure / sure.amax(dim=(2, 3), keepdim=True).clamp(min=1e-12), MAP_SCALE)


class LesionEncoder(FeatureEncoder):
    """The encoder in model files of release 0.2.0, whose linear localizer gives only a coarse position."""

    locator: Tensor

    def __init__(self, **design: Any) -> None:
        super().__init__(**design)
        self.register_buffer("locator", torch.zeros(self.channels + 1))

    def predict_lesion_logits(self, features: Tensor) -> Tensor:
        """Return the smoothed linear response, scaled relative to its maximum."""
        heat = features[:, :-1, : self.channels] @ self.locator[:-1] + self.locator[-1]
        heat = heat.view(-1, self.grid, self.grid)
        heat = (heat + functional.avg_pool2d(heat[:, None], 3, stride=1, padding=1)[:, 0]) / 2
        return 16 * (heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-3) - 0.575)

    def compute_pooling_weights(self, maps: Tensor | None) -> Tensor:
        """Weight the patches linearly in the logit."""
        assert maps is not None
        return (maps[:, None] / 4 + 0.5).clamp(0, 1)


def _rasterize_ellipse(box: Box, size: tuple[int, int]) -> Tensor:
    low, high = torch.tensor(box).view(2, 2) / torch.tensor(size)
    positions = (torch.arange(_ELLIPSE_PIXELS) + 0.5) / _ELLIPSE_PIXELS
    radius = ((high - low) / 2).clamp(min=1 / _ELLIPSE_PIXELS)
    across, down = ((positions[:, None] - (low + high) / 2) / radius).square().T
    return (down[:, None] + across <= 1).float()

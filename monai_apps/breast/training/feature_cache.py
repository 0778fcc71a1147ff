"""A frozen backbone's features for a fixed number of random views of each image, cached on disk."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.model.feature_encoder import OutlineEncoder
from monai_apps.breast.model.segmentation_head import MAP_SCALE
from monai_apps.breast.preprocessing.images import PreprocessedImage
from monai_apps.breast.training.host_augmentation import augment_image
from monai_apps.io.files import atomic_write, create_cache_directory
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.distributed import distributed_map

# Increment when augmentation, features or the segmentation heads change, to invalidate the cache.
_VERSION = 5


class CachedViews(NamedTuple):
    """The features and ROIs of an image's views: unaugmented, then `varied`, then `strong`."""

    features: Tensor
    global_features: Tensor
    regions: Tensor


class FeatureCache:
    """A content-addressed cache, shared by folds and variants.

    Args:
        encoder: Holds the backbone.
        views: How many `varied`, and how many `strong`, views of each image to keep.
        compute: Where the backbone runs.
        cache_dir: By default in the user's cache.

    Attributes:
        digest: Identifies the backbone's weights.
        folder: Holds whatever is derived from this backbone and these views.
    """

    def __init__(
        self, encoder: OutlineEncoder, views: int, compute: DeviceContext, cache_dir: Path | None
    ) -> None:
        self.encoder, self.views, self.compute = encoder, views, compute
        weights = hashlib.sha256()
        for tensor in encoder.trunk.state_dict().values():
            weights.update(tensor.cpu().numpy().tobytes())
        self.digest = weights.hexdigest()
        weights.update(repr((_VERSION, encoder.layers, encoder.image_size, views, compute.dtype)).encode())
        self.directory = create_cache_directory(cache_dir, "breast") / weights.hexdigest()[:16]

    def encode_rows(self, dataset: ImageDataset, rows: np.ndarray) -> dict[int, Path]:
        """Encode the rows that are not cached, and return each row's file."""
        distributed_map(lambda row: self._encode_row(dataset, row), rows.tolist(), "Encoding")
        # Another machine's files are missing here if the cache is not shared.
        return {row: self._encode_row(dataset, row) for row in rows.tolist()}

    def _encode_row(self, dataset: ImageDataset, row: int) -> Path:
        key = dataset.contents[row]
        path = self.directory / f"{key[:32]}.npy"
        if not path.is_file():
            preprocessed_images = list(
                self._generate_views(dataset.records[row].load(), np.random.default_rng(int(key[:16], 16)))
            )
            regions = self.encoder.rasterize_rois(preprocessed_images, MAP_SCALE * self.encoder.grid)
            views = CachedViews(
                *self.encoder.compute_features(preprocessed_images, self.compute), regions
            )._asdict()
            stored = np.empty(
                len(preprocessed_images),
                [(name, np.float16, tensor.shape[1:]) for name, tensor in views.items()],
            )
            for name, values in views.items():
                stored[name] = values.half().numpy()
            with atomic_write(path) as partial:
                np.save(partial, stored)
        return path

    def _generate_views(
        self, preprocessed: PreprocessedImage, rng: np.random.Generator
    ) -> Iterator[PreprocessedImage]:
        yield preprocessed
        for view in ("varied", "strong"):
            for _ in range(self.views):
                yield augment_image(preprocessed, view, rng)


def read_views(path: Path, chosen: slice = slice(None)) -> CachedViews:
    """Read the views at `chosen` from a cache file, in half precision."""
    stored = np.load(path, mmap_mode="r")[chosen]
    return CachedViews(*(torch.from_numpy(stored[name].copy()) for name in CachedViews._fields))


def read_global_features(path: Path) -> Tensor:
    """Read the global features of all views in a cache file."""
    return torch.from_numpy(np.load(path, mmap_mode="r")["global_features"].astype(np.float32))

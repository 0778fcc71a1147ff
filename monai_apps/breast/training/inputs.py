"""The branches' training inputs: augmented pixels, or cached descriptors."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.model.encoders import CropEncoder, EncodedBatch, resize_to_tensor
from monai_apps.breast.model.feature_encoder import OutlineEncoder
from monai_apps.breast.model.segmentation_head import MAP_SCALE
from monai_apps.breast.preprocessing.images import REGIONS, PreprocessedImage
from monai_apps.breast.training.feature_cache import CachedViews, FeatureCache, read_views
from monai_apps.breast.training.host_augmentation import View, augment_image
from monai_apps.breast.training.resident_images import ResidentImages
from monai_apps.runtime.devices import DeviceContext

_MAX_CACHED_IMAGES = 2_000  # about a gigabyte

Located = Iterable[tuple[nn.ModuleList, np.ndarray]]


class PixelInputs:
    """Newly augmented pixels, for branches that are whole CNNs."""

    digest = ""  # of a frozen backbone, which these have not

    def __init__(self, dataset: ImageDataset, encoder: CropEncoder, compute: DeviceContext) -> None:
        self.records, self.encoder, self.compute = dataset.records, encoder, compute
        self._cached_images: dict[int, PreprocessedImage] = {}

    def get_unaugmented(self, rows: np.ndarray) -> EncodedBatch:
        """Return the inputs for `rows` as at inference."""
        return self.encoder.encode([self._load_image(row) for row in rows], self.compute)

    def draw(
        self, rows: np.ndarray, view: View, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return a random view of each row, cropped to its lesion with probability 0.5, and `targets`."""
        preprocessed_images = [augment_image(self._load_image(row), view, rng) for row in rows]
        images = [
            self.encoder.crop_to_lesion(preprocessed) if rng.random() < 0.5 else preprocessed.image
            for preprocessed in preprocessed_images
        ]
        return resize_to_tensor(images, self.encoder.image_size), targets

    def _load_image(self, row: int) -> PreprocessedImage:
        preprocessed = self._cached_images.get(row) or self.records[row].load()
        if len(self._cached_images) < _MAX_CACHED_IMAGES:
            self._cached_images[row] = preprocessed
        return preprocessed


class DescriptorInputs:
    """Descriptors of the cached views, for a frozen backbone.

    Args:
        cache: Made `files`.
        files: Each row's views.
        located: Pairs of segmentation heads and the rows to segment with them. Heads that were not trained on
            those rows make the errors that the branches meet in new images.
        augmented_share: How often a draw is an augmented view, and not the plain image.

    Attributes:
        peaks: The highest logit of each row's map; NaN without segmentation heads.
        second_peaks: Likewise, if `compute_second_peaks` has been called.
    """

    def __init__(
        self, cache: FeatureCache, files: dict[int, Path], located: Located, augmented_share: float
    ) -> None:
        encoder, self.augmented_share = cache.encoder, augmented_share
        self.files, self.views, self.digest = files, cache.views, cache.digest
        self.peaks = torch.full((1 + max(files),), torch.nan)
        self.second_peaks: Tensor | None = None
        self._table = torch.zeros(len(self.peaks), 1 + 2 * self.views, len(REGIONS), 2 * encoder.channels)
        for row, views, maps in self._predict_maps(cache, located):
            self._table[row] = encoder.pool_rois(views.features, avg_pool2d(views.regions, MAP_SCALE), maps)
            self.peaks[row] = torch.nan if maps is None else encoder.compute_peaks(maps[0])

    def compute_second_peaks(self, cache: FeatureCache, located: Located) -> None:
        """Compute `second_peaks` with other segmentation heads for some rows."""
        self.second_peaks = self.peaks.clone()
        for row, _, maps in self._predict_maps(cache, located, slice(1)):
            self.second_peaks[row] = torch.nan if maps is None else cache.encoder.compute_peaks(maps[0])

    def compute_statistics(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the descriptors of `rows`."""
        seen = self._table[rows].flatten(end_dim=2)
        return seen.mean(0), seen.std(0).clamp(min=1e-4)

    @torch.no_grad()
    def standardize_descriptors(self, encoder: OutlineEncoder) -> None:
        """Apply the encoder's standardization to all descriptors."""
        self._table = encoder.standardize_descriptors(self._table)

    def get_unaugmented(self, rows: np.ndarray) -> EncodedBatch:
        """Return the inputs for `rows` as at inference."""
        return EncodedBatch(dict(zip(REGIONS, self._table[rows, 0].unbind(1), strict=True)))

    def draw(
        self, rows: np.ndarray, view: View, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return a random view of each row, pooled over a random ROI type, and `targets`."""
        first, last = {
            "plain": (0, 0),
            "varied": (0, self.views),
            "strong": (self.views + 1, 2 * self.views),
        }[view]
        views = rng.integers(first, last + 1, len(rows)) * (rng.random(len(rows)) < self.augmented_share)
        regions = rng.integers(len(REGIONS), size=len(rows))
        return self._table[tuple(map(torch.as_tensor, (rows, views, regions)))], targets

    @torch.no_grad()
    def _predict_maps(
        self, cache: FeatureCache, located: Located, chosen: slice = slice(None)
    ) -> Iterator[tuple[int, CachedViews, Tensor | None]]:
        for outliners, rows in located:
            locate = partial(
                cache.encoder.predict_lesion_logits, outliners=cache.compute.move_to_device(outliners)
            )
            for row in rows:
                views = CachedViews(*(values.float() for values in read_views(self.files[row], chosen)))
                yield row, views, cache.compute(views.features, locate).cpu() if outliners else None
            outliners.cpu()


Inputs = PixelInputs | DescriptorInputs | ResidentImages

"""Training images that stay on the device, for training the backbone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from monai_apps.breast.datasets.loading import ImageDataset
from monai_apps.breast.datasets.records import WITHOUT_LESION
from monai_apps.breast.model.encoders import EncodedBatch, normalize_intensity
from monai_apps.breast.model.learned_encoder import LearnedEncoder
from monai_apps.breast.model.segmentation_head import MAP_SCALE
from monai_apps.breast.training import device_augmentation as augmentation
from monai_apps.breast.training.host_augmentation import View
from monai_apps.breast.training.joint_loss import pack_labels
from monai_apps.engines.datasets import copy_to_device
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.resources import get_cpu_count

_OVERSAMPLING = 9 / 7  # stored pixels per input pixel, which leaves detail for zooming
_FLIP_PROBABILITY = 0.12
_ENCODING_BATCH_SIZE = 64


class ResidentImages:
    """Every image of a dataset with its lesion's region, as uint8 tensors on the device.

    Args:
        dataset: The images.
        encoder: Gives the input size and the size of the segmentation map.
        compute: The device.

    Attributes:
        images: Shape (rows, 1, stored size, stored size).
        regions: `FeatureEncoder.regions` from 0 to 255, at twice the size of the map.
    """

    digest = ""  # the checkpoint contains the backbone

    def __init__(self, dataset: ImageDataset, encoder: LearnedEncoder, compute: DeviceContext) -> None:
        self.compute, self.image_size, self.map_size = compute, encoder.image_size, MAP_SCALE * encoder.grid
        stored_size = (round(_OVERSAMPLING * self.image_size),) * 2

        def load_row(row: int) -> tuple[Tensor, Tensor, np.ndarray]:
            preprocessed = dataset.records[row].load()
            image = torch.from_numpy(
                np.array(preprocessed.image.resize(stored_size, Image.Resampling.BILINEAR))
            )
            regions = (255 * encoder.rasterize_rois([preprocessed], 2 * self.map_size)[0]).round().byte()
            return (
                image[None],
                regions,
                np.reshape(preprocessed.box or [np.nan] * 4, (2, 2)) / preprocessed.image.size,
            )

        with ThreadPoolExecutor(get_cpu_count()) as pool:
            images, regions, boxes = zip(*pool.map(load_row, range(len(dataset.records))), strict=True)
        self.images, self.regions = (torch.stack(part).to(compute.device) for part in (images, regions))
        self._boxes = np.stack(boxes)
        self._roles = np.array([record.role for record in dataset.records])

    def get_images(self, rows: np.ndarray) -> Tensor:
        """Return the rows unaugmented and normalized, shape (B, 1, image_size, image_size)."""
        images = self.images[copy_to_device(rows, self.images.device)].float()
        size = (self.image_size,) * 2
        return normalize_intensity(functional.interpolate(images, size, mode="bilinear", antialias=True))

    @torch.no_grad()
    def encode_rows(self, encoder: LearnedEncoder, rows: np.ndarray, flip: bool = False) -> EncodedBatch:
        """Encode the unaugmented rows, optionally flipped vertically, and return the result on the CPU."""
        self.compute.move_to_device(encoder).eval()
        batches = []
        for batch_rows in np.array_split(rows, -(-len(rows) // _ENCODING_BATCH_SIZE)):
            images, regions = self.get_images(batch_rows), self.get_regions(batch_rows, encoder.grid)
            images, regions = (images.flip(2), regions.flip(2)) if flip else (images, regions)
            features, global_features = encoder.split_features(self.compute(images, encoder.extract_features))
            batches.append(
                EncodedBatch.concatenate([encoder.compute_descriptors(features, global_features, regions)])
            )
        return EncodedBatch.concatenate(batches)

    def get_regions(self, rows: np.ndarray, size: int) -> Tensor:
        """Return `FeatureEncoder.regions` for the rows, shape (B, 2, size, size)."""
        return functional.adaptive_avg_pool2d(
            self.regions[copy_to_device(rows, self.images.device)] / 255, size
        )

    def draw(
        self, rows: np.ndarray, view: View, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return a random view of each row, and its `pack_labels`.

        Args:
            rows: The rows.
            view: `plain` is unaugmented, `varied` simulates other scanners, and `strong` adds RandAugment.
            targets: The rows' `soft_targets`.
            rng: The only source of randomness.
        """
        device = self.images.device
        is_flipped = is_background = np.zeros(len(rows), bool)
        if view == "plain":
            images, masks = self.get_images(rows), self.get_regions(rows, self.map_size)[:, :1]
        else:
            random = augmentation.BatchRandom(rng, len(rows), device)
            images, masks, is_background = self._augment(rows, random, strong=view == "strong")
            is_flipped = random.draw_flags(_FLIP_PROBABILITY)
            flip = random.upload(is_flipped) > 0
            images, masks = (torch.where(flip, values.flip(2), values) for values in (images, masks))
        has_lesion = ~np.isin(self._roles[rows], WITHOUT_LESION) & ~is_background
        has_region = np.isfinite(self._boxes[rows, 0, 0])
        return images, pack_labels(targets, masks, self._roles[rows], has_lesion, has_region, is_flipped)

    def _augment(
        self, rows: np.ndarray, random: augmentation.BatchRandom, strong: bool
    ) -> tuple[Tensor, Tensor, np.ndarray]:
        rng, has_region = random.rng, np.isfinite(self._boxes[rows, 0, 0])
        # Images without a region get a random box, so that cropping and calipers do not reveal the class.
        centers = rng.uniform((0.3, 0.25), (0.7, 0.6), (len(rows), 1, 2))
        random_boxes = centers + rng.uniform(0.06, 0.25, (len(rows), 1, 2)) * [[-1], [1]]
        boxes = np.where(has_region[:, None, None], self._boxes[rows], random_boxes)
        background_windows, is_background = augmentation.sample_background_windows(boxes, rng)
        is_background &= has_region
        windows = np.where(
            is_background[:, None, None], background_windows, augmentation.sample_windows(boxes, rng)
        )
        grid, affine = augmentation.create_grid(windows, self.image_size, random, strong)
        indices = copy_to_device(rows, random.device)
        images, masks = (
            functional.grid_sample(values / 255, grid, align_corners=False)
            for values in (self.images[indices], self.regions[indices, :1])
        )
        masks = functional.adaptive_avg_pool2d(masks, self.map_size)
        corners = (np.linalg.solve(affine[:, :, :2], 2 * boxes.mT - 1 - affine[:, :, 2:]).mT + 1) / 2
        boxes = np.where(is_background[:, None, None], random_boxes, np.sort(corners, axis=1))
        images = augmentation.crop_to_sector(augmentation.simulate_scanner(images, random), masks, random)
        images = augmentation.simulate_jpeg(augmentation.draw_annotations(images, boxes, random), random)
        images = augmentation.apply_randaugment(images, random) if strong else images
        return normalize_intensity(255 * images), masks, is_background

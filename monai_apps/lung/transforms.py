"""The steps of `LungPipeline` as MONAI transforms and an inferer.

`image` is a `MetaTensor` of HU with a valid affine, so MONAI's transforms can be inserted between them.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import MapTransform

from monai_apps.geometry.resampling import resample_volume
from monai_apps.geometry.volume import Volume
from monai_apps.io.input_scanner import InputScanner
from monai_apps.lung.analysis.lung_masks import find_lungs
from monai_apps.lung.datasets.annotation_checks import check_nodules_inside
from monai_apps.lung.model.tiling import predict_logits
from monai_apps.lung.pipeline import LungPipeline, NetworkInput
from monai_apps.lung.readers.discovery import find_single_scan
from monai_apps.lung.readers.formats import RAS_TO_LPS
from monai_apps.lung.readers.scan import Scan
from monai_apps.runtime.devices import DeviceContext

type Sample = Mapping[Hashable, Any]


def to_meta_tensor(volume: Volume, dtype: type = np.float32) -> MetaTensor:
    """Convert `volume` to a `MetaTensor` of shape (1, D, H, W) with a RAS affine."""
    array = torch.from_numpy(np.require(volume.array, dtype, ["C", "W"]))[None]
    return MetaTensor(array, torch.from_numpy(RAS_TO_LPS @ volume.affine))


def to_volume(image: MetaTensor) -> Volume:
    """Invert `to_meta_tensor`."""
    return Volume(image.as_tensor()[0].cpu().numpy(), RAS_TO_LPS @ image.affine.cpu().numpy())


class LoadScand(MapTransform):
    """Reads a `Scan`, path or in-memory image under one key, and adds its `scan` and its `volume`."""

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        """Return `data` with int16 HU under the key."""
        [key] = self.keys
        with InputScanner() as scanner:
            scan = data[key] if isinstance(data[key], Scan) else find_single_scan(data[key], scanner)
            volume = scan.read()
        if "case" in data:
            check_nodules_inside(data["case"], volume)
        return {**data, key: to_meta_tensor(volume, np.int16), "scan": scan, "volume": volume}


class ResampleCTd(MapTransform):
    """Resamples the HU under `keys` to isotropic voxels of `spacing_mm`; see `resample_volume`."""

    def __init__(self, keys: KeysCollection, spacing_mm: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.spacing_mm = spacing_mm

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        """Return `data` with the resampled images."""
        result = dict(data)
        for key in self.key_iterator(data):
            result[key] = to_meta_tensor(resample_volume(to_volume(data[key]), self.spacing_mm))
        return result


class PipelineStepd(MapTransform):
    """The base class of transforms that apply a step of `pipeline` to the values under `keys`."""

    def __init__(self, keys: KeysCollection, pipeline: LungPipeline) -> None:
        super().__init__(keys)
        self.pipeline = pipeline


class CropLungsd(PipelineStepd):
    """Applies `LungPipeline.crop_to_lungs` to the image under one key."""

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        """Return `data` with the cropped image, `lungs` and `low_resolution`."""
        [key] = self.keys
        image = to_volume(data[key])
        inputs = self.pipeline.crop_to_lungs(image, find_lungs(image, data.get("source", "The scan")))
        return {
            **data,
            key: to_meta_tensor(inputs.image),
            "lungs": inputs.lungs,
            "low_resolution": inputs.low_resolution,
        }


class ExtractCandidatesd(PipelineStepd):
    """Applies `LungPipeline.extract_candidates`. `keys` are those of the image and its logits."""

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        """Return `data` with `candidates`."""
        image, logits = (data[key] for key in self.keys)
        inputs = NetworkInput(to_volume(image), data.get("lungs"), data.get("low_resolution"))
        candidates = self.pipeline.extract_candidates(inputs, np.asarray(logits.cpu())[0], data["network"])
        return {**data, "candidates": candidates}


class MeasureNodulesd(PipelineStepd):
    """Applies `LungPipeline.measure_nodules`. `keys` are those of the candidates and the scan's volume."""

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        """Return `data` with `nodules`."""
        return {**data, "nodules": self.pipeline.measure_nodules(*(data[key] for key in self.keys))}


class TiledInferer(Inferer):
    """Runs a network on whole volumes in bounded memory. See `predict_logits` for the arguments."""

    def __init__(self, device_context: DeviceContext, max_voxels: int | None = None) -> None:
        self.device_context, self.max_voxels = device_context, max_voxels

    def __call__(self, inputs: torch.Tensor, network: Any, *_: Any, **__: Any) -> torch.Tensor:
        """Return logits on the CPU for the HU in `inputs`. Both have shape (B, 1, D, H, W)."""
        logits = [
            predict_logits(hu, network, self.device_context, self.max_voxels) for [hu] in inputs.cpu().numpy()
        ]
        return torch.from_numpy(np.stack(logits))[:, None]

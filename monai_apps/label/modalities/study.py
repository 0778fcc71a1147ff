"""The interface of a modality adapter."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from threading import Condition
from typing import Any, ClassVar

import numpy as np
import pydicom
from cachetools import LRUCache, cached
from PIL import Image

from monai_apps.errors import QualityFlag, collect_warnings, warn
from monai_apps.geometry.volume import Volume
from monai_apps.label.modalities.annotations import Edit, Review, SliceOptions
from monai_apps.label.model_registry import ModelRegistry

JsonObject = dict[str, Any]


def cache_by_signature(max_size: float, get_size: Callable[[Any], float] = lambda _: 1) -> Callable:
    """Cache a `Study` method by the study's signature and the positional arguments, and replay its warnings.

    Concurrent calls with one key share one computation. `get_size` measures a result in `max_size`'s unit.
    """

    def decorate(method: Callable) -> Callable:
        cache: LRUCache = LRUCache(max_size, lambda item: min(get_size(item[0]), max_size / 2))

        @cached(cache, lambda study, *args, **_: (study.signature, *args), condition=Condition())
        def compute_result(*args: Any, **kwargs: Any) -> tuple[Any, list[QualityFlag]]:
            with collect_warnings() as warnings:
                return method(*args, **kwargs), warnings

        @wraps(method)
        def get_result(*args: Any, **kwargs: Any) -> Any:
            result, warnings = compute_result(*args, **kwargs)
            for warning in warnings:
                warn(warning.message, warning.code)
            return result

        return get_result

    return decorate


@dataclass(frozen=True, eq=False)
class Study(ABC):
    """A CT scan, or an ultrasound image or cine loop. Subclasses implement everything modality-specific.

    Attributes:
        kind: The DICOM modality, `CT` or `US`.
        files: The files that contain the pixels.
        patient_id: The DICOM patient id, or an empty string.
        signature: A hash of the files' names and status, which changes when any is modified or replaced.
        lease: Files extracted from a zip exist for as long as this object is referenced.
    """

    kind: ClassVar[str]
    files: list[Path]
    patient_id: str
    signature: str
    lease: object

    @property
    def slice_count(self) -> int:
        """The number of slices of a DICOM CT series, otherwise 0."""
        return 0

    @cache_by_signature(1.5e9, lambda volume: volume.array.nbytes)
    def get_volume(self) -> Volume:
        """Return `read_volume()`, cached. Labels are stored on this grid."""
        return self.read_volume()

    @cache_by_signature(10_000)
    def get_pixel_digest(self) -> str:
        """Return a hash of the voxels and their geometry, which survives header corrections."""
        volume = self.get_volume()
        digest = hashlib.sha256(repr(volume.array.shape).encode() + volume.affine.tobytes())
        digest.update(np.ascontiguousarray(volume.array).data)
        return digest.hexdigest()

    @cache_by_signature(10_000)
    def get_file_digest(self) -> str:
        """Return a hash of the files' bytes, which is independent of their names and of the readers."""
        digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in self.files)
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def get_display_volume(self) -> Volume:
        """Return the volume whose slices the review page shows. The page's coordinates index it."""
        return self.get_volume()

    def describe_display(self) -> JsonObject:
        """Return what the review page needs to lay out the display volume."""
        volume = self.get_display_volume()
        return {"kind": self.kind, "shape": volume.array.shape, "spacing": volume.spacing_mm.tolist()}

    @abstractmethod
    def read_volume(self) -> Volume:
        """Read the pixels with the bundle's reader. Ultrasound frames are slices."""

    @abstractmethod
    def render_slice(self, options: SliceOptions) -> Image.Image:
        """Return an 8-bit image of one slice of the display volume."""

    @abstractmethod
    def compute_priority(self, model: Any) -> float:
        """Return the active learning score: higher means that a label is more informative."""

    @abstractmethod
    def create_annotation(self, models: ModelRegistry, edit: Edit) -> JsonObject:
        """Return the serialized annotation that results from a click, a stroke or a transformed mask."""

    @abstractmethod
    def read_label(self, path: Path) -> Volume:
        """Read a label file as uint8 on the grid of `get_volume()`."""

    @abstractmethod
    def rasterize_review(self, review: Review) -> tuple[Volume, JsonObject]:
        """Return the label of the accepted annotations, and its label info, including `label_info`."""

    @abstractmethod
    def summarize_label(self, label: Volume, info: Mapping[str, Any]) -> JsonObject:
        """Validate a final label, and return the label info to add, including `summary`."""

    @abstractmethod
    def restore_review(self, models: ModelRegistry, path: Path, info: Mapping[str, Any]) -> JsonObject:
        """Return a stored label as the review page's annotations."""

    @abstractmethod
    def create_seg(self, label: Volume, info: Mapping[str, Any]) -> pydicom.Dataset:
        """Return a label of a DICOM study as a SEG. An empty label gives one empty segment."""

    def supports_seg(self) -> bool:
        """Return whether `create_seg` can represent this study's labels."""
        return True

"""Dataset rows: an image file with its labels."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from monai_apps.breast.preprocessing.images import Box, PreprocessedImage
from monai_apps.breast.readers.images import (
    Frame,
    Pixels,
    decode_in_memory_frames,
    hash_image,
    read_frames,
    read_image,
    read_single_frame,
    validate_content,
)
from monai_apps.errors import InputError, Refusal

# Roles. Any other names a group of images that training never sees, such as `rare` or `cyst`.
KNOWN = "known"
MALIGNANCY_ONLY = "malignancy only"
NORMAL = "normal"
UNSEEN_NORMAL = "unseen normal"
OTHER_ORGANS = "other organs"
TRAINING_ROLES = (KNOWN, MALIGNANCY_ONLY, NORMAL)
WITHOUT_LESION = (NORMAL, UNSEEN_NORMAL, OTHER_ORGANS)

MALIGNANCY_LABELS = {"benign": False, "malignant": True}


def get_in_distribution_role(roles: Iterable[str]) -> str:
    """Return the role that OOD groups are compared with: `KNOWN` if present, else `MALIGNANCY_ONLY`."""
    return KNOWN if KNOWN in set(roles) else MALIGNANCY_ONLY


@dataclass(frozen=True)
class Record:
    """One row of a dataset: an image, or one of several lesions in it.

    Attributes:
        path: The image file.
        origin: Where it is listed, for messages.
        patient: Images of one patient never fall on two sides of a split.
        subtype: Empty if unknown.
        malignant: None if unknown.
        role: `KNOWN`, `MALIGNANCY_ONLY`, `NORMAL` (it shows no lesion), or the name of an unseen group.
        mask: A file that marks the lesion.
        box: The lesion's left, top, right and bottom, in the file's pixels.
        split: `train`, `val` or `test` if the dataset says; otherwise empty.
        site: The hospital. Each has its own patient ids.
        pixels: The image itself, if it has no file. `path` is then only a name.
    """

    path: Path
    origin: str
    patient: str
    subtype: str = ""
    malignant: bool | None = None
    role: str = KNOWN
    mask: Path | None = None
    box: Box | None = None
    split: str = ""
    site: str = ""
    pixels: Pixels | None = field(default=None, compare=False)

    @property
    def is_unseen(self) -> bool:
        """Whether the record is excluded from every training."""
        return self.role not in TRAINING_ROLES

    @property
    def given_patient(self) -> str:
        """The patient id, or an empty string if the dataset gives none."""
        return "" if self.patient == self.origin else self.patient

    def read_frames(self) -> Iterator[Frame]:
        """Read every frame."""
        return (
            read_frames(self.path) if self.pixels is None else decode_in_memory_frames(self.path, self.pixels)
        )

    def load(self) -> PreprocessedImage:
        """Read and preprocess a single-frame image with its mask."""
        with self._prefix_errors_with_origin():
            return self.preprocess_frame(read_single_frame(self.path))

    def compute_hashes(self) -> tuple[str, str]:
        """Validate the image, and return the hashes of its pixels without and with the lesion's ROI."""
        with self._prefix_errors_with_origin():
            frame = read_single_frame(self.path)
            mask, box = self._read_lesion_roi(frame)
        case = hash_image(frame.gray)
        content = repr((case, box, *frame.panes)).encode() + (mask.tobytes() if mask else b"")
        return case, hashlib.sha256(content).hexdigest()

    def preprocess_frame(self, frame: Frame) -> PreprocessedImage:
        """Validate and preprocess one of this record's frames."""
        return PreprocessedImage.from_frame(frame, *self._read_lesion_roi(frame))

    @contextmanager
    def _prefix_errors_with_origin(self) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            raise (error if self.origin == str(self.path) else Refusal(f"{self.origin}: {error}")) from None

    def _read_lesion_roi(self, frame: Frame) -> tuple[Image.Image | None, Box | None]:
        validate_content(self.path, frame.gray)
        size = frame.gray.size
        if self.mask:
            mask = read_image(self.mask)
            if mask.size != size:
                raise InputError(f"{self.mask}: measures {mask.size}, and its image {size}. Make them agree.")
            peak = max(level for level, count in enumerate(mask.histogram()) if count)
            # Any label counts, but not the faint ringing of a mask that was saved as JPEG.
            mask = mask.point(lambda level: 255 * (level > peak // 8))
            if box := mask.getbbox():
                return mask, box
        if self.box:
            left, top, right, bottom = self.box
            if not (-1 <= left <= right - 2 <= size[0] and -1 <= top <= bottom - 2 <= size[1]):
                raise InputError(
                    f"{self.path}: its box does not fit {size}. Give x, y, width, height in pixels."
                )
        return None, self.box

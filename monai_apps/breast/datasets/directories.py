"""Finding images and their mask files in directories."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path

from monai_apps.breast.datasets.records import KNOWN, MALIGNANCY_LABELS, MALIGNANCY_ONLY, NORMAL, Record
from monai_apps.breast.readers.images import EXPORT_HINT, is_image
from monai_apps.errors import InputError
from monai_apps.io.file_types import FileType
from monai_apps.io.input_scanner import InputScanner

logger = logging.getLogger(__name__)

_MASK_NAME = re.compile(r"(?P<image>.+)_(?:mask|tumor|other(?=\d))(?:[ _-]?(?P<number>\d+))?", re.IGNORECASE)
_SPLITS = ("train", "val", "test")


def find_images(path: Path, inputs: InputScanner) -> list[Record]:
    """Return a record per image or lesion under `path`. The scanner records all other files."""
    files = []
    for file, kind in inputs.find_files(path).items():
        if is_image(file, kind):
            files.append(file)
        elif kind is not FileType.DICOM:
            inputs.record_unsupported_file(
                file, kind, EXPORT_HINT, failing_types={FileType.VIDEO, FileType.IMAGE}
            )
    last_failures = [Path(inputs.to_display_path(other)) for other in islice(reversed(inputs.failed), 1)]
    if not (files or path in inputs.failed or any(other.is_relative_to(path) for other in last_failures)):
        inputs.skipped.pop(path, None)
        inputs.failed[path] = f"{path}: holds no image. Give PNG, JPEG, BMP, TIFF or DICOM files."
    return pair_with_masks(files)


def pair_with_masks(files: list[Path]) -> list[Record]:
    """Return a record per image and mask, for masks named `NAME_mask`, `NAME_mask_1` and so on."""
    stems = {(file.parent, file.stem) for file in files}
    masks, images = defaultdict(list), []
    for file in files:
        name = _MASK_NAME.fullmatch(file.stem)
        if name is None or (file.parent, name["image"]) not in stems:
            images.append(file)
        else:
            masks[file.parent, name["image"]].append((int(name["number"] or -1), file))
    records = []
    for file in images:
        whole = Record(file, str(file), str(file))
        records += [replace(whole, mask=mask) for _, mask in sorted(masks[file.parent, file.stem])] or [whole]
    return records


def find_dataset_images(root: Path) -> list[Record]:
    """As `find_images`, but raise if a file in a subdirectory is unreadable."""
    inputs = InputScanner(unzip=False)
    records = find_images(root, inputs)
    for path, message in inputs.failed.items():
        if not (records and path.parent == root and path.is_file()):
            raise InputError(message)
    for message in (*inputs.failed.values(), *inputs.skipped.values()):
        logger.warning("Not used: %s", message)
    return records


def read_class_directories(root: Path) -> list[Record]:
    """Read images at `[SPLIT/][benign|malignant/]SUBTYPE/[PATIENT/]FILE`.

    Images directly in `benign` or `malignant` have no subtype, unless no image has one: then those two are
    the classes. A directory named `normal` has images without a lesion, and `unseen` is never trained on.
    """
    records = []
    for image_record in find_dataset_images(root):
        parts = list(image_record.path.relative_to(root).parts[:-1])
        split = parts.pop(0).lower() if parts and parts[0].lower() in _SPLITS else ""
        if not parts:
            raise InputError(
                f"{image_record.path}: is in no class folder. Move it into one, or give a manifest."
            )
        malignant = MALIGNANCY_LABELS[parts.pop(0).lower()] if parts[0].lower() in MALIGNANCY_LABELS else None
        subtype = parts[0] if parts else ""
        role = (
            subtype.lower()
            if subtype.lower() in (NORMAL, "unseen")
            else KNOWN
            if subtype
            else MALIGNANCY_ONLY
        )
        patient = parts[1] if len(parts) > 1 else image_record.patient
        records.append(
            Record(
                image_record.path,
                image_record.origin,
                patient,
                subtype,
                malignant,
                role,
                image_record.mask,
                None,
                split,
            )
        )
    if any(record.patient == record.origin for record in records):
        logger.warning("%s: images outside patient folders each count as a patient of their own", root)
    return records

"""Creates DICOM objects, such as segmentations, that reference their source images."""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom.datadict import dictionary_VR
from pydicom.multival import MultiValue
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import UltrasoundImageStorage, generate_uid
from pydicom.valuerep import DA, TM, validate_value

from monai_apps import __version__
from monai_apps.io.dicom.files import read_dicom

# highdicom copies and validates much of a source's header, so it receives only these tags.
_COPIED_KEYWORDS = (
    "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID",
    "Modality", "Rows", "Columns", "NumberOfFrames", "ImagePositionPatient", "ImageOrientationPatient",
    "PixelSpacing", "SliceThickness", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence",
)  # fmt: skip
# Type 2 tags: required in a derived object even if empty. Anonymizers often delete them.
_REQUIRED_KEYWORDS = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime",
    "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID",
    "PatientAge",
    "StudyDescription",
    "Manufacturer",
    "ManufacturerModelName",
)


def read_source_headers(paths: Iterable[Path]) -> list[pydicom.Dataset]:
    """Return the headers of one series' images, sanitized so that highdicom accepts them."""
    originals = [read_dicom(path, stop_before_pixels=True) for path in paths]
    first_header = originals[0]
    common_tags = pydicom.Dataset()
    for keyword in (*_REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS):
        if (text := _sanitize_value(first_header, keyword)) or keyword in _REQUIRED_KEYWORDS:
            setattr(common_tags, keyword, text)
    if first_header.get("PatientIdentityRemoved") == "YES" and (
        method := _sanitize_value(first_header, "DeidentificationMethod")
    ):
        common_tags.PatientIdentityRemoved, common_tags.DeidentificationMethod = "YES", method
    if any(original.get("LossyImageCompression") == "01" for original in originals):
        common_tags.LossyImageCompression = "01"
    common_tags.StudyInstanceUID = first_header.get("StudyInstanceUID") or generate_fallback_uid(
        first_header, "study"
    )
    headers = []
    for original in originals:
        header = pydicom.Dataset()
        header.file_meta = original.file_meta
        for keyword in filter(original.get, _COPIED_KEYWORDS):
            header.add(original[keyword])
        header.update(common_tags)
        headers.append(header)
    return headers


def generate_fallback_uid(source: pydicom.Dataset, purpose: str) -> str:
    """Return a deterministic UID for one that the series lacks. `purpose` distinguishes several of them."""
    return generate_uid(entropy_srcs=[str(source.SeriesInstanceUID), purpose])


def create_derived_object[Derived: pydicom.Dataset](
    sources: Sequence[pydicom.Dataset], factory: Callable[[list[pydicom.Dataset]], Derived]
) -> Derived:
    """Return `factory(sources)`. Person names are set afterwards, because highdicom's warnings print them."""
    anonymized_source = deepcopy(sources[0])
    anonymized_source.PatientName = anonymized_source.ReferringPhysicianName = ""
    result = factory([anonymized_source, *sources[1:]])
    result.PatientName = sources[0].PatientName
    result.ReferringPhysicianName = sources[0].ReferringPhysicianName
    return result


def _sanitize_value(dataset: pydicom.Dataset, keyword: str) -> str:
    """Return a tag's first value in valid form, or an empty string if it cannot be repaired."""
    value, vr = dataset.get(keyword) or "", dictionary_VR(keyword)
    text = re.sub(r"[\x00-\x1f]", "", str(value[0] if isinstance(value, MultiValue) else value)).strip()
    if keyword == "PatientID":  # a PACS matches the result to the patient by it, even if it is invalid
        return text
    if keyword == "PatientSex":
        return text[0].upper() if text.upper() in ("M", "F", "O", "MALE", "FEMALE", "OTHER") else ""
    if vr == "PN":
        return "=".join("^".join(group.split("^")[:5])[:64] for group in text.split("=")[:3])
    try:
        if vr in ("DA", "TM"):
            text = re.sub("[-./]" if vr == "DA" else ":", "", text)
            (DA if vr == "DA" else TM)(text)  # `validate_value` accepts February 30
        validate_value(vr, text, pydicom.config.RAISE)
    except ValueError:
        return ""
    return text


def create_series_arguments(number: int, description: str) -> dict[str, Any]:
    """Return highdicom's keyword arguments for the only instance of a new series."""
    return {
        "series_instance_uid": hd.UID(),
        "series_number": number,
        "series_description": description,
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": "monai-apps",
        "manufacturer_model_name": "monai-apps",
        "software_versions": __version__,
        "device_serial_number": "none",
        "specific_character_set": "ISO_IR 192",
    }


def create_segmentation(
    sources: Sequence[pydicom.Dataset],
    labels: np.ndarray,
    names: Sequence[str],
    finding: Code,
    algorithm: tuple[str, str] | None,
) -> hd.seg.Segmentation:
    """Return a binary SEG with one segment and tracking UID per name.

    Args:
        sources: The source images' headers.
        labels: A label map of shape (frames, rows, columns), in source order. Value N is `names[N - 1]`.
        names: The segments' labels.
        finding: The segmented property type.
        algorithm: The name and version of the model, or None for a manual segmentation.
    """
    algorithm_identification = algorithm and hd.AlgorithmIdentificationSequence(
        algorithm[0], codes.cid7162.ArtificialIntelligence, algorithm[1]
    )
    segments = [
        hd.seg.SegmentDescription(
            number,
            name[:64],
            codes.SCT.MorphologicallyAbnormalStructure,
            finding,
            "AUTOMATIC" if algorithm else "MANUAL",
            algorithm_identification,
            tracking_uid=hd.UID(),
            tracking_id=name,
        )
        for number, name in enumerate(names, start=1)
    ]
    description = "Automatic findings (research only)" if algorithm else "Reader's label"
    series = create_series_arguments(901, description)

    def create_seg(images: list[pydicom.Dataset]) -> hd.seg.Segmentation:
        options: dict[str, Any] = {"content_label": "FINDINGS", "omit_empty_frames": bool(labels.any())}
        return hd.seg.Segmentation(images, labels, "BINARY", segments, **options, **series)

    if hd.spatial.get_image_coordinate_system(sources[0]):
        return create_derived_object(sources, create_seg)
    # Without a patient position, highdicom supports only single-frame SOP classes, and PixelSpacing would
    # require a SliceThickness, which ultrasound does not have.
    [source] = deepcopy(sources)
    source.SOPClassUID = UltrasoundImageStorage
    source.pop("PixelSpacing", None)
    seg = create_derived_object([source], create_seg)
    for element in seg.iterall():
        if element.keyword == "ReferencedSOPClassUID":
            element.value = sources[0].SOPClassUID
    seg.PatientOrientation = ""  # type 2C: required without ImageOrientationPatient
    return seg

"""Findings as DICOM: a Segmentation and a TID 1500 measurement report."""

from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_apps import __version__
from monai_apps.errors import QualityFlag, get_messages, wrap_errors
from monai_apps.geometry.rasterization import select_slices
from monai_apps.geometry.volume import Volume
from monai_apps.io.dicom.derived_objects import (
    create_derived_object,
    create_segmentation,
    create_series_arguments,
    generate_fallback_uid,
    read_source_headers,
)
from monai_apps.io.dicom.files import get_numeric_value
from monai_apps.io.files import atomic_write
from monai_apps.lung import BUNDLE
from monai_apps.lung.analysis import lung_rads
from monai_apps.lung.analysis.lung_rads import NoduleType
from monai_apps.lung.analysis.measurements import Nodule
from monai_apps.lung.readers.dicom import SliceHeader
from monai_apps.lung.readers.scan import Scan
from monai_apps.lung.readers.validation import is_complete
from monai_apps.lung.reporting.nodule_table import find_nearest_slice

NODULE = codes.SCT.Nodule

_CHEST_CT = Code("169069000", "SCT", "CT of chest")
_MEAN_DIAMETER = Code("RID50155", "RADLEX", "average diameter")
_SOLID_PART = Code("RID50154", "RADLEX", "solid component of part-solid pulmonary nodule")
_COMPOSITION = Code("RID39409", "RADLEX", "composition")
_TYPES = {
    NoduleType.SOLID: Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    NoduleType.PART_SOLID: Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    NoduleType.GROUND_GLASS: Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
    NoduleType.CALCIFIED: codes.DCM.Calcium,
}
_ASSESSMENT = Code("RID50134", "RADLEX", "Lung-RADS assessment")
_CATEGORIES = {
    name: Code(f"RID{number}", "RADLEX", f"Lung-RADS {name}")
    for number, name in enumerate(["0", "1", "2", "3", "4A", "4B"], start=50135)
}
_SIDES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
_CERTAINTY = Code("111012", "DCM", "Certainty of Finding")
_SUCCEEDED_WITHOUT_FINDINGS = Code("111241", "DCM", "All algorithms succeeded; without findings")
_INCOMPLETE_WITHOUT_FINDINGS = Code("111243", "DCM", "Not all algorithms succeeded; without findings")
_SUMMARY = Code("111017", "DCM", "CAD Processing and Findings Summary")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_HU = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
_PERCENT = Code("%", "UCUM", "Percent")


def write_dicom(
    directory: Path,
    scan: Scan,
    mask: Volume,
    nodules: Sequence[Nodule],
    model: str,
    warnings: Sequence[QualityFlag] = (),
    rate: str = "",
) -> None:
    """Write `SERIESUID_sr.dcm` and, if there are nodules, `SERIESUID_seg.dcm`.

    Args:
        directory: The output directory.
        scan: A DICOM series.
        mask: The nodules, numbered from 1, on the scan's grid.
        nodules: Their measurements.
        model: The hash of the model file.
        warnings: The scan's warnings, for the report's comments.
        rate: A sentence about the false-positive rate, for the report's comments.
    """
    algorithm = BUNDLE, f"{__version__}+{model}"
    with wrap_errors(scan.path, "lacks something that DICOM results must refer to", "Run without --dicom."):
        sources, labels = select_source_frames(scan, mask)
        names = [f"Nodule {number}" for number in range(1, len(nodules) + 1)]
        seg = create_segmentation(sources, labels, names, NODULE, algorithm) if nodules else None
        identity = hd.sr.AlgorithmIdentification(*algorithm)
        groups: list = [
            _create_measurement_group(
                seg,
                number,
                _create_segment_reference(seg, sources, labels, number),
                _create_image_reference(scan, sources, find_nearest_slice(scan, mask, nodule.center_lps)),
                nodule,
                identity,
            )
            for number, nodule in enumerate(nodules, start=1)
            if seg
        ] or [_create_no_finding_group(identity, is_complete(warnings))]
        basis = f"Categories are what size and type alone give in {lung_rads.VERSION} at a first screen."
        comments = [*(f"Warning: {text}." for text in get_messages(warnings)), *filter(None, [rate]), basis]
        category = lung_rads.categorize_scan([nodule.category for nodule in nodules], is_complete(warnings))
        results = {"sr": _create_report(sources, seg, groups, comments, category), "seg": seg}
    for kind, result in results.items():
        if result is not None:
            with atomic_write(directory / f"{scan.file_name}_{kind}.dcm") as temporary_path:
                result.save_as(temporary_path)


def select_source_frames(scan: Scan, mask: Volume) -> tuple[list[pydicom.Dataset], np.ndarray]:
    """Return the headers of `scan`, and the plane of `mask` at each frame, which may be unevenly spaced."""
    frames = scan.stack if len(scan.files) > 1 else sorted(scan.slices, key=lambda item: item.frame)
    slice_indices = mask.to_index([item.position for item in frames])[:, 0].round().astype(int)
    sources = read_source_headers(dict.fromkeys(item.path for item in frames))
    _unify_geometry(sources, mask)
    return sources, select_slices(mask, slice_indices)


def _unify_geometry(sources: list[pydicom.Dataset], grid: Volume) -> None:
    """Set every header's orientation and spacing to those of `grid`, because a SEG requires equal values."""
    first = sources[0]
    _, down, right = grid.affine[:3, :3].T
    # The nearest perpendicular unit vectors: scanners may round the cosines to a few digits.
    left, _, axes = np.linalg.svd(
        [right / grid.spacing_mm[2], down / grid.spacing_mm[1]], full_matrices=False
    )
    orientation = hd.PlaneOrientationSequence("PATIENT", (left @ axes).round(8).ravel().tolist())
    thickness = max(get_numeric_value(first, "SliceThickness"), 0) or grid.spacing_mm[0]
    measures = hd.PixelMeasuresSequence(grid.spacing_mm[1:].round(8).tolist(), round(thickness, 6))
    frame_of_reference = first.get("FrameOfReferenceUID") or generate_fallback_uid(
        first, "frame of reference"
    )
    for source in sources:
        source.FrameOfReferenceUID, source.Modality = frame_of_reference, "CT"
        if "PerFrameFunctionalGroupsSequence" in source:
            shared = pydicom.Dataset()
            shared.PlaneOrientationSequence, shared.PixelMeasuresSequence = orientation, measures
            source.SharedFunctionalGroupsSequence = [shared]
        else:
            source.update(orientation[0])
            source.update(measures[0])
            source.ImagePositionPatient = [round(float(value), 6) for value in source.ImagePositionPatient]


def _create_segment_reference(
    seg: hd.seg.Segmentation, sources: list[pydicom.Dataset], labels: np.ndarray, number: int
) -> hd.sr.ReferencedSegment:
    """Return a reference to a segment and its source images. highdicom's `from_segmentation` needs two."""
    planes = np.flatnonzero((labels == number).any(axis=(1, 2))).tolist() or list(range(len(labels)))
    image = hd.sr.SourceImageForSegmentation
    if len(sources) == 1:
        images = [image(sources[0].SOPClassUID, sources[0].SOPInstanceUID, [plane + 1 for plane in planes])]
    else:
        images = [image(sources[plane].SOPClassUID, sources[plane].SOPInstanceUID) for plane in planes]
    return hd.sr.ReferencedSegment(seg.SOPClassUID, seg.SOPInstanceUID, number, source_images=images)


def _create_image_reference(
    scan: Scan, sources: list[pydicom.Dataset], item: SliceHeader
) -> hd.sr.SourceImageForMeasurement:
    if len(sources) == 1:
        return hd.sr.SourceImageForMeasurement.from_source_image(sources[0], [item.frame + 1])
    return hd.sr.SourceImageForMeasurement.from_source_image(sources[scan.stack.index(item)])


def _create_no_finding_group(
    algorithm: hd.sr.AlgorithmIdentification, complete: bool
) -> hd.sr.MeasurementsAndQualitativeEvaluations:
    return hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), "No finding"),
        algorithm_id=algorithm,
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(
                _SUMMARY, _SUCCEEDED_WITHOUT_FINDINGS if complete else _INCOMPLETE_WITHOUT_FINDINGS
            )
        ],
    )


def _create_report(
    sources: list[pydicom.Dataset],
    seg: hd.seg.Segmentation | None,
    groups: list,
    comments: Sequence[str],
    category: str,
) -> hd.sr.Comprehensive3DSR:
    device = hd.sr.ObserverContext(
        codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(hd.UID(), "monai-apps")
    )
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=device), _CHEST_CT, groups
    )
    notes = hd.sr.ContainerContentItem(_EVALUATIONS, relationship_type="CONTAINS")
    notes.ContentSequence = hd.sr.ContentSequence(
        [hd.sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in comments]
    )
    notes.ContentSequence.append(hd.sr.CodeContentItem(_ASSESSMENT, _CATEGORIES[category], "CONTAINS"))
    content[0].ContentSequence.append(notes)
    series = create_series_arguments(902, "Lung nodule measurements (research only)")
    return create_derived_object(
        [*sources, *([seg] if seg else [])],
        lambda evidence: hd.sr.Comprehensive3DSR(
            evidence, content, is_complete=True, is_verified=False, **series
        ),
    )


def _create_measurement_group(
    seg: hd.seg.Segmentation,
    number: int,
    reference: hd.sr.ReferencedSegment,
    image: hd.sr.SourceImageForMeasurement,
    nodule: Nodule,
    algorithm: hd.sr.AlgorithmIdentification,
) -> hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    segment, row, mm = seg.get_segment_description(number), nodule.to_row(), codes.UCUM.Millimeter
    solid_component = hd.sr.Measurement(_SOLID_PART, row["solid_mm"], mm)
    return hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(segment.tracking_uid, segment.tracking_id),
        referenced_segment=reference,
        finding_type=NODULE,
        finding_sites=[hd.sr.FindingSite(codes.SCT.Lung, _SIDES[nodule.side])],
        algorithm_id=algorithm,
        measurements=[
            hd.sr.Measurement(codes.SCT.Diameter, row["diameter_mm"], mm, method=codes.DCM.VolumeOfSphere),
            hd.sr.Measurement(codes.SCT.LongAxis, row["long_axis_mm"], mm),
            hd.sr.Measurement(codes.SCT.Volume, row["volume_mm3"], codes.UCUM.CubicMillimeter),
            hd.sr.Measurement(
                codes.DCM.AttenuationCoefficient, row["mean_hu"], _HU, derivation=codes.SCT.Mean
            ),
            hd.sr.Measurement(_CERTAINTY, round(100 * nodule.probability, 2), _PERCENT),
            hd.sr.Measurement(codes.SCT.ShortAxis, row["short_axis_mm"], mm),
            hd.sr.Measurement(_MEAN_DIAMETER, row["mean_diameter_mm"], mm, referenced_images=[image]),
            *([solid_component] if nodule.type is NoduleType.PART_SOLID else []),
        ],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(_COMPOSITION, _TYPES[nodule.type]),
            hd.sr.QualitativeEvaluation(_ASSESSMENT, _CATEGORIES[nodule.category]),
        ],
    )

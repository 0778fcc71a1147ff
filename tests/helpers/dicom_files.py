"""Creates DICOM datasets and files from arrays."""

import numpy as np
from pydicom import Dataset, uid


def create_image_dataset(pixels, photometric="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid()
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 8 * pixels.itemsize)
    dataset.StudyInstanceUID, dataset.FrameOfReferenceUID = "1.2.3.1", "1.2.3.2"
    dataset.update(tags)
    return dataset


def round_decimals(values):
    return [round(float(value), 6) for value in values]


def create_ct_slices(volume, series="1.2.3.4.5", **tags):
    directions = volume.affine[:3, :3].T / volume.spacing_mm[:, None]
    return [
        create_image_dataset(
            (image + 1024).astype(np.int16),
            **{
                "Modality": "CT",
                "PatientID": "phantom",
                "SeriesInstanceUID": series,
                "InstanceNumber": index + 1,
                "ImagePositionPatient": round_decimals(volume.to_lps([index, 0, 0])),
                "ImageOrientationPatient": round_decimals([*directions[2], *directions[1]]),
                "PixelSpacing": round_decimals(volume.spacing_mm[1:]),
                "SliceThickness": round(volume.spacing_mm[0], 6),
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
            }
            | tags,
        )
        for index, image in enumerate(volume.array)
    ]


def create_functional_group(**sequences):
    group = Dataset()
    for name, tags in sequences.items():
        setattr(group, name, [Dataset()])
        group[name][0].update(tags)
    return group


def create_enhanced_ct(volume):
    """Return an axial volume as one Enhanced CT dataset, with shuffled frames."""
    order = np.random.default_rng(0).permutation(len(volume.array))
    dataset = create_image_dataset(
        volume.array[order] + 1024,
        Modality="CT",
        SeriesInstanceUID="1.2",
        SOPClassUID=uid.EnhancedCTImageStorage,
    )
    dataset.SharedFunctionalGroupsSequence = [
        create_functional_group(
            PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
            PixelMeasuresSequence={"PixelSpacing": round_decimals(volume.spacing_mm[1:])},
            PixelValueTransformationSequence={"RescaleSlope": 1, "RescaleIntercept": -1024},
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        create_functional_group(
            PlanePositionSequence={"ImagePositionPatient": round_decimals(volume.to_lps([index, 0, 0]))}
        )
        for index in order
    ]
    return dataset


def save_series(datasets, directory, name="{}.dcm"):
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(directory / name.format(index), enforce_file_format=True)
    return directory


def save_without_preamble(dataset, path, implicit=True):
    """Write `dataset` without a preamble or file meta information, as old archives do."""
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=implicit, little_endian=True)

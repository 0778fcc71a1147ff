"""A reference to a CT scan, which reads it into validated HU."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from monai_apps.geometry.volume import Volume
from monai_apps.io.files import shorten_file_stem
from monai_apps.lung.readers import dicom, formats, hounsfield, series, validation

# Anything smaller is a sub-volume, which need not contain both air and tissue.
_MIN_WHOLE_SCAN_LITERS = 1.0


@dataclass(frozen=True)
class Scan:
    """A CT scan that has been found but not yet read.

    Attributes:
        uid: The DICOM series UID, else the file's name without extensions.
        path: The file, or the directory of a DICOM series.
        patient: The DICOM patient id, if there is one.
        slices: The slices of a DICOM series.
        keep_first_duplicate: See `series.sort_slices`.
        bridge_gaps: See `series.read_series`.
        image: A SimpleITK image or a `MetaTensor`. `path` is then only its name in messages.
    """

    uid: str
    path: Path
    patient: str = ""
    slices: tuple[dicom.SliceHeader, ...] = ()
    keep_first_duplicate: bool = False
    bridge_gaps: bool = False
    image: object = field(default=None, compare=False, repr=False)

    @property
    def files(self) -> list[Path]:
        """The files from which the scan is read."""
        return sorted({item.path for item in self.slices}) or formats.list_data_files(self.path)

    @property
    def file_name(self) -> str:
        """`uid`, sanitized for use as the stem of an output file."""
        return shorten_file_stem(re.sub(r'[/\\:*?"<>|\0]', "_", self.uid).lstrip(".")[-180:])

    @cached_property
    def study(self) -> dicom.StudyInfo:
        """The patient's name, the date and the description."""
        return dicom.read_study_info(self.slices[0].path) if self.slices else dicom.StudyInfo()

    @cached_property
    def stack(self) -> list[dicom.SliceHeader]:
        """The slices of a DICOM series that make up its volume, in spatial order."""
        return series.sort_slices(self.slices, self.keep_first_duplicate)

    def read(self) -> Volume:
        """Return the scan on its own grid as int16 HU, or raise `InputError` if it is invalid."""
        volume = series.read_series(self.stack, self.bridge_gaps) if self.slices else self._read_volume()
        validation.check_geometry(self.path, volume)
        if volume.array.size * volume.voxel_mm3 >= _MIN_WHOLE_SCAN_LITERS * 1e6:
            hounsfield.check_hounsfield(self.path, volume.array)
            hounsfield.clear_constant_border(volume.array)
            validation.warn_if_thick(self.get_slice_thickness(volume))
        return volume

    def get_slice_thickness(self, volume: Volume) -> float:
        """Return the larger of the slice thickness and spacing in millimeters. `volume` is from `read`."""
        return float(max(*volume.spacing_mm, self.stack[0].thickness_mm if self.slices else 0))

    def _read_volume(self) -> Volume:
        is_in_memory = self.image is not None
        stored = (
            formats.convert_in_memory_image(self.path, self.image)
            if is_in_memory
            else formats.read_volume(self.path)
        )
        validation.check_not_identity(self.path, stored)
        volume = stored.with_array(np.empty(stored.array.shape, np.int16))
        for index, image in enumerate(stored.array):
            volume.array[index] = hounsfield.convert_to_hu(image)
        validation.check_not_interleaved(self.path, volume.array)
        return volume

"""Decodes DICOM pixel data. Every reader uses it, so that a decoder crash fails only its own input."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames, get_frame
from pydicom.pixels import as_pixel_options, pixel_array

from monai_apps.io.dicom.decoder_process import DecoderProcess
from monai_apps.runtime.resources import get_cpu_count

DECODER_PROCESS_COUNT = min(4, get_cpu_count())

# pydicom decodes RLE in Python.
_IN_PROCESS_SYNTAXES = {*uid.UncompressedTransferSyntaxes, uid.RLELossless}


class _DecoderPool:
    """Decoder processes, started on demand and reused. Each thread of `executor` waits for one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.executor = ThreadPoolExecutor(DECODER_PROCESS_COUNT, "dicom-decoder")
        self._idle_processes: deque[DecoderProcess] = deque()
        self._is_started = False

    def start_processes(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._idle_processes.extend(DecoderProcess() for _ in range(DECODER_PROCESS_COUNT))

    def decode_frame(self, transfer_syntax: uid.UID, options: dict[str, Any], frame: bytes) -> np.ndarray:
        self._is_started = True
        process = self._acquire_process()
        try:
            return process.decode_frame(transfer_syntax, frame, options)
        finally:
            self._idle_processes.append(process)

    def _acquire_process(self) -> DecoderProcess:
        try:
            while not (process := self._idle_processes.pop()).is_running:
                pass
        except IndexError:
            return DecoderProcess()
        return process


_pool = _DecoderPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # a forked loader worker must not share the pipes


def start_decoders(transfer_syntax: uid.UID) -> None:
    """Start the decoder processes if `transfer_syntax` needs them, to load while headers are read."""
    if transfer_syntax not in _IN_PROCESS_SYNTAXES:
        _pool.start_processes()


def decode_frames(dataset: Dataset, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Return an iterator of frames, each of shape (rows, columns) or (rows, columns, 3). YBR becomes RGB.

    Compressed frames are decoded in child processes, in parallel. The first ones are submitted by this call,
    before the iteration starts.

    Args:
        dataset: Contains the pixel data, and the transfer syntax in its file meta.
        indices: The frames to decode, from 0. By default all.
    """
    transfer_syntax, options = dataset.file_meta.TransferSyntaxUID, as_pixel_options(dataset)
    if transfer_syntax in _IN_PROCESS_SYNTAXES:
        # `iter_pixels` computes a wrong frame size after the first frame of YBR_FULL_422.
        return (pixel_array(dataset, index=index) for index in indices or range(options["number_of_frames"]))
    layout = {name: options.pop(name, None) for name in ("number_of_frames", "extended_offsets")}
    if indices is None:
        frames = generate_frames(dataset.PixelData, **layout)
    else:
        frames = (get_frame(dataset.PixelData, index, **layout) for index in indices)
    # The codestream defines its own layout, and PlanarConfiguration does not apply (DICOM PS3.5, 8.2.1).
    options |= {"number_of_frames": 1, "planar_configuration": 0, "pixel_keyword": "PixelData"}
    decode_frame = partial(_pool.decode_frame, transfer_syntax, options)
    return _pool.executor.map(decode_frame, frames, buffersize=2 * DECODER_PROCESS_COUNT)

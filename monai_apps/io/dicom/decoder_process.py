"""Decodes compressed DICOM frames in a child process, because native decoders abort on some damaged input.

The parent writes pickled requests to the child's standard input and reads pickled responses from its standard
output. The child exits at the end of its input, and therefore with its parent.
"""

import faulthandler
import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from pydicom.uid import UID

_FRAME_TIMEOUT_SECONDS = 120
# After these warnings libjpeg substitutes arbitrary values for the missing pixels, and reports success.
_DATA_LOSS_WARNING = re.compile(rb"Corrupt JPEG data: (premature end|bad Huffman code|found marker)[^\r\n]*")


class DecodingError(RuntimeError):
    """The decoder raised an exception, reported lost data, crashed or timed out."""


class DecoderProcess:
    """A child process that decodes one frame at a time. The constructor does not wait for it to start."""

    def __init__(self) -> None:
        environment = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
            start_new_session=True,  # otherwise Ctrl-C would be reported as a crash on the current frame
        )

    @property
    def is_running(self) -> bool:
        """Whether the process can take a request."""
        return self._process.poll() is None

    def decode_frame(self, transfer_syntax: UID, frame: bytes, options: dict[str, Any]) -> np.ndarray:
        """Return the pixels of one encoded frame.

        Args:
            transfer_syntax: The encoding.
            frame: The codestream.
            options: pydicom's pixel options, such as `rows` and `photometric_interpretation`.

        Raises:
            DecodingError: If the frame cannot be decoded.
        """
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((transfer_syntax, frame, options), self._process.stdin)
            self._process.stdin.flush()
            response = pickle.load(self._process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            self._process.kill()
            self._process.communicate()
            status = self._process.returncode
            raise DecodingError(f"the decoder crashed or timed out, with exit status {status}") from None
        if isinstance(response, str):
            raise DecodingError(response)
        return response


def _serve_requests() -> None:
    with os.fdopen(os.dup(1), "wb") as responses, tempfile.TemporaryFile(buffering=0) as decoder_log:
        for descriptor in (1, 2):  # native decoders print to both
            os.dup2(decoder_log.fileno(), descriptor)
        while True:
            transfer_syntax, frame, options = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(_FRAME_TIMEOUT_SECONDS, exit=True)  # works without the GIL
            response: np.ndarray | str
            try:
                response, _ = get_decoder(transfer_syntax).as_array(encapsulate([frame]), **options)
            except Exception as error:
                response = str(error) or type(error).__name__
            faulthandler.cancel_dump_traceback_later()
            decoder_log.seek(0)
            if warning := _DATA_LOSS_WARNING.search(decoder_log.read()):
                response = warning[0].decode()
            decoder_log.seek(0)
            decoder_log.truncate()
            pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
            responses.flush()


if __name__ == "__main__":
    with suppress(EOFError):
        _serve_requests()

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from monai_apps.errors import InputError, collect_warnings, get_messages, isolate_input_errors, warn


def test_collect_warnings_is_thread_local(caplog):
    barrier = Barrier(2, timeout=60)

    def function(text):
        with collect_warnings() as warnings:
            for _ in range(2):
                barrier.wait()
                warn(text)
        warn("afterwards")
        return get_messages(warnings)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(function, "ab")) == [["a"], ["b"]]
    assert caplog.messages == ["Warning: afterwards"] * 2


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: torch.empty(2**58), "not enough memory"),
        (lambda: np.empty(2**58), "not enough memory"),
        (lambda: 1 / 0, r"unexpected error \(division by zero\)"),
    ],
)
def test_isolate_input_errors_converts_any_error_to_input_error(function, cause):
    with pytest.raises(InputError, match=f"a.nii: .*{cause}"), isolate_input_errors("a.nii"):
        function()

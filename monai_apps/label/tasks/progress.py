"""Training progress, in a file that the training process writes and the server reads."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ignite.engine import Engine, Events

from monai_apps.errors import InputError, Refusal
from monai_apps.io.files import write_json

_WRITE_INTERVAL_SECONDS = 0.5
_STOPPED = {"replaced": False, "status": "stopped", "error": "Training was stopped.", "total_time": "?"}


class TrainingProgress:
    """The state of a bundle's latest training, and the handler that updates it.

    A running training has a `stage`; a finished one has a `status`. Slicer reads `epoch`, `total_epochs`,
    `best_metric` and `total_time`.
    """

    def __init__(self, directory: Path) -> None:
        self._path, self._lock_path = directory / "last_training.json", directory / ".training.lock"
        self._state: dict[str, Any] = {}
        self._start_time = self._write_time = 0.0

    def get_state(self) -> dict[str, Any]:
        """Return the current state. A killed training leaves a `stage`, but holds no lock."""
        if "stage" in (state := self._read_state()):
            with suppress(Timeout), FileLock(self._lock_path, timeout=0):
                if "stage" in (state := self._read_state()):
                    return {"start_ts": state["start_ts"]} | _STOPPED
        return state

    @contextmanager
    def track_training(self) -> Iterator[None]:
        """Hold the bundle's training lock, and start a new state."""
        try:
            lock = FileLock(self._lock_path).acquire(timeout=2)
        except Timeout:
            raise InputError("This model is already being trained. Wait for it, or stop it.") from None
        with lock:
            self._start_time, self._state = time.monotonic(), {"start_ts": time.strftime("%Y-%m-%d %H:%M:%S")}
            self.report_stage("Reading the labels", epoch=0, total_epochs=1)
            yield

    def report_stage(self, stage: str, **counters: int) -> None:
        """Record the current stage."""
        self._state |= {"stage": stage} | counters
        with suppress(Refusal):  # Windows cannot replace a file while the server reads it
            write_json(self._path, self._state)
        self._write_time = time.monotonic()

    def report_result(self, result: dict[str, Any]) -> None:
        """Record the result, which ends the training."""
        duration = time.strftime("%H:%M:%S", time.gmtime(time.monotonic() - self._start_time))
        del self._state["stage"]
        write_json(self._path, self._state | result | {"total_time": duration})

    def attach(self, trainer: Engine) -> None:
        """Report the iterations of `trainer`."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._report_iteration)

    def _report_iteration(self, trainer: Engine) -> None:
        state = trainer.state
        assert state.max_epochs and state.epoch_length
        step, step_count = state.iteration, state.max_epochs * state.epoch_length
        if step in (1, step_count) or time.monotonic() - self._write_time > _WRITE_INTERVAL_SECONDS:
            epochs = {"epoch": step // state.epoch_length, "total_epochs": state.max_epochs}
            stage = "Training" if step < step_count else "Calibrating"
            self.report_stage(stage, step=step, total_steps=step_count, **epochs)

    def _read_state(self) -> dict[str, Any]:
        return json.loads(self._path.read_bytes()) if self._path.exists() else {}

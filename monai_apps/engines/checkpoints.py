"""Saves checkpoints, and resumes an interrupted training."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from filelock import FileLock, Timeout
from ignite.engine import Events
from monai.handlers import LrScheduleHandler

from monai_apps.config.bundle_run import BundleRun
from monai_apps.config.graph import UNSET
from monai_apps.config.settings import TrainingSettings
from monai_apps.config.workflow import create_training_output
from monai_apps.engines.trainer import Trainer
from monai_apps.errors import OutputError, wrap_errors
from monai_apps.runtime.distributed import run_on_rank_zero
from monai_apps.serialization.model_file import CHECKPOINT_NAME, load_model_file, save_model_file

logger = logging.getLogger(__name__)

_LOCK_NAME = ".monai-apps.training.lock"
_FIX = "Choose another --output_dir."


class CheckpointHandler:
    """Saves `checkpoint.pt` after every epoch, and resumes from it. Attach it after the other handlers.

    A checkpoint resumes only with the same hyperparameters, data, weight shapes and config overrides.
    Otherwise the run raises `OutputError`.

    Args:
        bundle_run: Provides the settings and the overrides.
        data_digests: Hashes of the training data and the initial weights, by name.
        stateful: Objects with `state_dict` to save besides the network, optimizer and schedules, by name.
    """

    def __init__(
        self,
        bundle_run: BundleRun[TrainingSettings],
        data_digests: Mapping[str, str],
        stateful: Mapping[str, Any] = {},
    ) -> None:
        self.bundle_run, self.data_digests, self.stateful = bundle_run, dict(data_digests), dict(stateful)
        self.bundle, self.directory = bundle_run.settings.BUNDLE, bundle_run.settings.output_dir
        self.path = self.directory / CHECKPOINT_NAME
        self.hyperparameters = bundle_run.settings.get_hyperparameters() | self.data_digests
        self.overrides = bundle_run.get_training_overrides()

    def attach(self, engine: Trainer) -> None:
        """Register with the trainer."""
        self.schedule_handlers: list[Any] = [
            handler for handler in engine.handlers if isinstance(handler, LrScheduleHandler)
        ]
        engine.add_event_handler(Events.STARTED, self._resume_training)
        engine.add_event_handler(
            Events.EPOCH_COMPLETED, lambda: run_on_rank_zero(self._save_checkpoint, engine)
        )

    def _acquire_output_directory(self, engine: Trainer) -> bool:
        """Lock the output directory, reserve the run's files, and return whether there is a checkpoint."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            engine.cleanup.enter_context(FileLock(self.directory / _LOCK_NAME, timeout=0))
        except Timeout:
            raise OutputError(f"{self.directory}: another training is writing here. {_FIX}") from None
        for temporary_file in self.directory.glob(".partial-*.pt"):
            temporary_file.unlink()
        output = create_training_output(self.bundle_run.settings, self.directory)
        output.reserve(resume=self.path.exists())
        self.bundle_run.cleanup.callback(output.record_hashes)  # calibration may write after the trainer
        return self.path.exists()

    def _resume_training(self, engine: Trainer) -> None:
        if not run_on_rank_zero(self._acquire_output_directory, engine):
            return
        checkpoint, state = load_model_file(self.path, self.bundle, "optimizer"), engine.state
        self._validate_identity(checkpoint)
        state.epoch = min(checkpoint["epoch"], state.max_epochs)
        state.iteration = state.epoch * state.epoch_length
        with wrap_errors(self.directory, "contains a training of another network", _FIX, OutputError):
            for name, component in ({"model": engine.network} | self.stateful).items():
                component.load_state_dict(checkpoint[name])
            self._restore_optimizer(engine, checkpoint)
        logger.info("Resuming %s after epoch %d of %d", self.directory, checkpoint["epoch"], state.max_epochs)

    def _validate_identity(self, checkpoint: dict[str, Any]) -> None:
        """Compare everything that `checkpoint` records. Older formats lack some settings and `overrides`."""
        stored = checkpoint["recipe"] | checkpoint.get("component_arguments", {})
        current = self.bundle_run.graph.get_literal_values() if "component_arguments" in checkpoint else {}
        current = {name: value for name, value in current.items() if "#" in name} | self.hyperparameters
        comparisons = [(name, stored[name], value) for name, value in current.items() if name in stored]
        stored_overrides = checkpoint.get("overrides", self.overrides)
        for name in self.overrides | stored_overrides:
            comparisons.append((name, stored_overrides.get(name, UNSET), self.overrides.get(name, UNSET)))
        for name, stored_value, value in comparisons:
            if stored_value != value:
                is_digest = name in self.data_digests
                change = (
                    f"other {name.replace('_', ' ')}" if is_digest else f"{name}={stored_value}, not {value}"
                )
                raise OutputError(f"{self.directory}: contains a training with {change}. {_FIX}")

    def _restore_optimizer(self, engine: Trainer, checkpoint: dict[str, Any]) -> None:
        if engine.scaler and checkpoint.get("scaler"):
            engine.scaler.load_state_dict(checkpoint["scaler"])
        if checkpoint.get("max_epochs") == engine.state.max_epochs:
            engine.optimizer.load_state_dict(checkpoint["optimizer"])
            for handler, state in zip(self.schedule_handlers, checkpoint["schedules"], strict=True):
                handler.lr_scheduler.load_state_dict(state)
            return
        # Another `max_epochs` changes the schedule, so step the new one to the current iteration.
        parameter_groups = engine.optimizer.state_dict()["param_groups"]
        engine.optimizer.load_state_dict(checkpoint["optimizer"] | {"param_groups": parameter_groups})
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the optimizer has not stepped
            for handler in self.schedule_handlers:
                for _ in range(engine.state.epoch if handler.epoch_level else engine.state.iteration):
                    handler.lr_scheduler.step()

    def _save_checkpoint(self, engine: Trainer) -> None:
        components = {"model": engine.network, "optimizer": engine.optimizer, **self.stateful}
        content = {name: component.state_dict() for name, component in components.items()} | {
            "epoch": engine.state.epoch,
            "max_epochs": engine.state.max_epochs,
            "recipe": self.hyperparameters,
            "overrides": self.overrides,
            "schedules": [handler.lr_scheduler.state_dict() for handler in self.schedule_handlers],
            "scaler": engine.scaler and engine.scaler.state_dict(),
        }
        save_model_file(self.path, self.bundle, content)

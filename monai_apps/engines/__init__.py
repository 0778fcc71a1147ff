"""The trainer, the evaluator and their handlers. Configs reference the names that this module exports."""

from monai_apps.config.workflow import initialize_workflow
from monai_apps.engines.checkpoints import CheckpointHandler
from monai_apps.engines.datasets import StepSeededBatchDataset
from monai_apps.engines.evaluator import Evaluator
from monai_apps.engines.trainer import Trainer
from monai_apps.runtime.devices import DeviceContext

__all__ = [
    "CheckpointHandler",
    "DeviceContext",
    "Evaluator",
    "StepSeededBatchDataset",
    "Trainer",
    "initialize_workflow",
]

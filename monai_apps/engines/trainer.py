"""The training engine of both bundles."""

import gc
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Events
from ignite.handlers import ProgressBar
from ignite.metrics import Average
from monai.engines import SupervisedTrainer
from monai.handlers import TensorBoardHandler, ValidationHandler, from_engine
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from monai_apps.config.monai_compat import suppress_error_logging
from monai_apps.engines.datasets import derive_seed
from monai_apps.errors import ConfigError
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.resources import get_cpu_count

_get_loss = from_engine(["loss"], first=True)
_CAN_FORK = sys.platform == "linux"  # a spawned worker imports MONAI again in every epoch


class Trainer(SupervisedTrainer):
    """A `SupervisedTrainer` with mixed precision on any device and exact resuming.

    Batches and dropout are functions of the seed and the step. A run therefore resumes after any
    epoch with any number of workers. Under `torchrun`, gradients are averaged over the ranks.

    Args:
        dataset: `dataset[step]` is the whole batch of that step; see `StepSeededBatchDataset`.
        network: The network, trained in place.
        optimizer: Must contain every parameter that requires a gradient.
        loss_function: Receives the network's float32 output and the batch's `label`.
        inferer: The device and precision.
        max_epochs: Number of epochs.
        steps_per_epoch: Number of batches per epoch.
        seed: Seeds dropout.
        num_workers: Number of loader processes, unless `dataset.device` is a GPU. The default is up to 8
            with a GPU, and otherwise 1 on Linux and 0 elsewhere.
        train_handlers: Handlers to attach. A `ValidationHandler` also runs after the last epoch.
        **options: Arguments of `SupervisedTrainer`, such as `postprocessing` and `key_train_metric`.

    Attributes:
        cleanup: Is closed when the run ends, even after an error.
    """

    def __init__(
        self,
        dataset: Dataset,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[[Tensor, Any], Tensor],
        inferer: DeviceContext,
        max_epochs: int,
        steps_per_epoch: int,
        seed: int = 0,
        num_workers: int | None = None,
        train_handlers: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        is_cuda = inferer.device.type == "cuda"
        num_workers = _get_default_worker_count(is_cuda) if num_workers is None else num_workers
        # A dataset that builds its batches on the GPU can use neither workers nor pinned memory.
        is_on_host = getattr(dataset, "device", torch.device("cpu")).type == "cpu"
        network = inferer.move_to_device(network)
        optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        trainable_ids = {id(parameter) for parameter in network.parameters() if parameter.requires_grad}
        if missing_ids := trainable_ids - optimized_ids:
            raise ConfigError(
                f"The optimizer lacks {len(missing_ids)} of the network's {len(trainable_ids)} trainable "
                "parameters. Set its `params` to all of them, or freeze the others."
            )
        parallel_network = DistributedDataParallel(network) if idist.get_world_size() > 1 else network
        super().__init__(
            device=inferer.device,
            max_epochs=max_epochs,
            train_data_loader=self._iterate_batches(
                dataset, num_workers * is_on_host, is_cuda and is_on_host
            ),
            epoch_length=steps_per_epoch,
            network=network,
            optimizer=optimizer,
            loss_function=loss_function,
            inferer=lambda inputs, _: inferer(inputs, parallel_network),  # type: ignore[arg-type]
            amp=is_cuda and inferer.dtype == torch.float16,  # enables the gradient scaler
            non_blocking=True,
            optim_set_to_none=True,
            **options,
        )
        self.dataset, self.seed, self.cleanup = dataset, seed, ExitStack()
        self.handlers = [handler for handler in train_handlers if handler is not None]
        suppress_error_logging(self)
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._validate_loss)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._broadcast_buffers)
        Average(_get_loss).attach(self, "loss")
        if not idist.get_rank():
            ProgressBar(disable=None).attach(
                self, output_transform=lambda output: {"loss": _get_loss(output)}
            )
        for handler in self.handlers:
            self._attach_handler(handler)

    def run(self) -> None:  # type: ignore[override]
        """Train until `max_epochs`. The loader's workers stop even after an error."""
        with self.cleanup, closing(self.data_loader):  # type: ignore[type-var]
            super().run()

    def _attach_handler(self, handler: Any) -> None:
        handler.attach(self)
        for candidate in (handler, *getattr(getattr(handler, "validator", None), "handlers", ())):
            if isinstance(candidate, TensorBoardHandler):
                self.cleanup.callback(candidate.close)
        if isinstance(handler, ValidationHandler) and self.state.max_epochs % handler.interval:
            self.add_event_handler(Events.EPOCH_COMPLETED(once=self.state.max_epochs), handler)

    def _iterate_batches(self, dataset: Dataset, num_workers: int, pin_memory: bool) -> Iterator[Any]:
        options: dict[str, Any] = {"num_workers": num_workers, "pin_memory": pin_memory}
        if num_workers and _CAN_FORK:
            options["multiprocessing_context"] = "fork"
        # A loader per epoch, so that no worker prefetches across a change to the sampler.
        while True:
            epoch_length = self.state.epoch_length
            steps = range((self.state.epoch - 1) * epoch_length, self.state.epoch * epoch_length)
            loader = DataLoader(dataset, None, sampler=steps, **options)
            # A forked worker crashes if it garbage-collects its parent's CUDA tensors.
            gc.freeze()
            try:
                batches = iter(loader)
            finally:
                gc.unfreeze()
            yield from batches

    def _start_epoch(self) -> None:
        torch.manual_seed(derive_seed(self.seed, self.state.epoch, idist.get_rank()))
        self.state.metrics.clear()

    def _broadcast_buffers(self) -> None:
        """Copy rank 0's batch normalization statistics, so that all ranks validate the same network."""
        if idist.get_world_size() > 1:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def _validate_loss(self) -> None:
        # Decollation has converted the loss to a float, which is the step's only GPU synchronization.
        if not math.isfinite(_get_loss(self.state.output)):
            raise ConfigError(
                f"The loss is not finite at step {self.state.iteration}; the saved files are intact. "
                "Train with a lower --learning_rate, or with --precision float32."
            )


def _get_default_worker_count(is_cuda: bool) -> int:
    return min(get_cpu_count() - 1, 8 if is_cuda else int(_CAN_FORK))

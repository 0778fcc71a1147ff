"""The engine of both bundles' validation, evaluation and inference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Events
from ignite.handlers import ProgressBar
from monai.data import Dataset
from monai.engines import SupervisedEvaluator
from monai.engines.utils import IterationEvents
from monai.transforms import Compose
from torch import Tensor, nn
from torch.utils.data import DataLoader

from monai_apps.config.monai_compat import suppress_error_logging, unwrap_transform_errors
from monai_apps.errors import Refusal, collect_warnings, isolate_input_errors
from monai_apps.runtime.devices import DeviceContext
from monai_apps.runtime.distributed import all_gather_results, get_rank_shard
from monai_apps.runtime.threads import prefetch_map

Sample = dict[str, Any]


class Evaluator(SupervisedEvaluator):
    """A `SupervisedEvaluator` for inputs of any size, with per-input error isolation.

    An iteration processes one element of the dataset, which may preprocess into several samples.
    `state.output` is the list of those samples, each with its `warnings`, and with either `pred` and
    `network` or a `failure`. Under `torchrun`, each rank processes a shard. What handlers append to
    `state.results` during iterations is there for all ranks, in dataset order, when the epoch completes.

    Args:
        dataset: A dataset of dictionaries, or a list of dictionaries or of values for `image`.
        network: Each run uses a frozen copy of it.
        inferer: Receives `image` with a batch axis, the network, and the sample's values for any `keys` that
            it declares. It returns `pred` with a batch axis, or a dictionary to add to the sample.
        device_context: The device and precision.
        preprocessing: The transform for a `dataset` that is a list.
        postprocessing: Transforms each sample after inference.
        val_handlers: Handlers to attach. None is ignored, as a disabled component is.
        isolate_errors: Continue after an input fails, instead of raising its error.
        **options: Arguments of `SupervisedEvaluator`, such as `key_val_metric`.

    Attributes:
        inputs: The dataset's elements before preprocessing.
        result: The return value of `run_and_get_result`, for a handler to set.
        cleanup: Is closed when a run ends, even after an error.
    """

    def __init__(
        self,
        dataset: Dataset | Sequence[Any],
        network: nn.Module,
        inferer: Callable[..., Any],
        device_context: DeviceContext,
        preprocessing: Compose | None = None,
        postprocessing: Compose | None = None,
        val_handlers: Sequence[Any] = (),
        isolate_errors: bool = False,
        **options: Any,
    ) -> None:
        options.setdefault("prepare_batch", self._prepare_sample)
        super().__init__(device_context.device, [], network, inferer=inferer, decollate=False, **options)  # type: ignore[arg-type]
        self.source_network, self.device_context, self.isolate_errors = (
            network,
            device_context,
            isolate_errors,
        )
        self.preprocessing = getattr(dataset, "transform", preprocessing)
        self.postprocessing, self.cleanup = postprocessing or Compose(), ExitStack()
        self.result: Any = None
        self.set_dataset(dataset)
        suppress_error_logging(self)
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(IterationEvents.MODEL_COMPLETED, self._postprocess_output)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._gather_results)
        if len(self.inputs) > 1 and not idist.get_rank():
            ProgressBar(disable=None).attach(self)
        self.handlers = [handler for handler in val_handlers if handler is not None]
        for handler in self.handlers:
            handler.attach(self)

    def set_dataset(self, dataset: Dataset | Sequence[Any]) -> None:
        """Replace `inputs` and the data loader. `preprocessing` applies if `dataset` is a list."""
        is_dataset = isinstance(dataset, torch.utils.data.Dataset)
        elements: Any = getattr(dataset, "data", [None] * len(dataset)) if is_dataset else dataset
        self.inputs = [dict(item) if isinstance(item, Mapping) else {"image": item} for item in elements]
        for item in self.inputs:
            item.setdefault("source", getattr(item.get("image"), "path", "An input"))
        if not is_dataset or type(dataset) is Dataset:  # a subclass may cache or create its elements
            dataset = Dataset(self.inputs, self.preprocessing)
        self._dataset = dataset
        self.data_loader = _ShardLoader(
            dataset, self._load_samples, self.device_context.prefetch_thread_count
        )
        self.state.epoch_length = len(self.data_loader)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Process the dataset once. `global_epoch` is the trainer's epoch, for handlers."""
        with self.cleanup:
            super().run(global_epoch)

    def run_and_get_result(self) -> Any:
        """Call `run` and return `result`."""
        self.run()
        return self.result

    def _start_epoch(self) -> None:
        self.network = self.device_context.optimize_for_inference(self.source_network)
        self._local_results: list[list[Any]] = []

    def _load_samples(self, index: int) -> list[Sample]:
        context = {"source": self.inputs[index]["source"], "warnings": []}
        return self._apply_isolated(lambda _: self._dataset[index], self.inputs[index] | context)

    def _iteration(self, engine: Any, samples: list[Sample]) -> Any:  # type: ignore[override]
        self.state.results = []
        self._local_results.append(self.state.results)
        outputs: list[Sample] = []
        for sample in samples:
            outputs += [sample] if "failure" in sample else self._apply_isolated(self._predict_sample, sample)
        errors = [output["failure"] for output in outputs if "failure" in output and not self.isolate_errors]
        if errors or len(self._local_results) == self.state.epoch_length:
            all_gather_results(errors[0] if errors else [])  # raises any rank's error on all ranks
        self.state.batch = outputs
        return outputs

    def _predict_sample(self, sample: Sample) -> list[Sample]:
        self.state.batch = [sample]
        return super()._iteration(self, sample)  # type: ignore[return-value]

    def _prepare_sample(
        self, sample: Sample, *_: Any, **__: Any
    ) -> tuple[Tensor, Any, tuple, dict[str, Any]]:
        """Leave `image` on the host: the inferer transfers it, possibly tile by tile."""
        image = torch.as_tensor(sample["image"]).as_subclass(Tensor)[None]
        return image, sample.get("label"), (), {key: sample[key] for key in getattr(self.inferer, "keys", ())}

    def _postprocess_output(self) -> None:
        [sample], prediction = self.state.batch, self.state.output["pred"]
        values = prediction if isinstance(prediction, dict) else {"pred": prediction[0]}
        with torch.no_grad():
            output = self.postprocessing(sample | values | {"network": self.network})
        self.state.output = output if isinstance(output, list) else [output]

    def _apply_isolated(self, function: Callable[[Sample], Any], sample: Sample) -> list[Sample]:
        """Return the samples from `function(sample)` with their warnings, or `sample` with a `failure`."""
        isolation = isolate_input_errors(sample["source"]) if self.isolate_errors else nullcontext()
        try:
            with collect_warnings() as warnings, isolation, unwrap_transform_errors():
                outputs = function(sample)
        except Refusal as error:
            return [sample | {"failure": error}]
        context = {"source": sample["source"], "warnings": [*sample["warnings"], *warnings]}
        return [output | context for output in (outputs if isinstance(outputs, list) else [outputs])]

    def _gather_results(self) -> None:
        shard_size = len(get_rank_shard(self.inputs))
        self.state.results = list(chain(*all_gather_results(self._local_results[:shard_size])))


class _ShardLoader(DataLoader):
    """Yields `load_samples(index)`, which wraps `dataset[index]`, for each index of this rank's shard.

    It prefetches in threads, because worker processes would have to pickle whole volumes. An empty shard
    yields one empty batch, so that this rank still fires the events in which all ranks communicate.
    """

    def __init__(self, dataset: Any, load_samples: Callable[[int], list[Sample]], thread_count: int) -> None:
        super().__init__(dataset, batch_size=None, sampler=get_rank_shard(range(len(dataset))))
        self.load_samples, self.thread_count = load_samples, thread_count

    def __len__(self) -> int:
        return max(1, super().__len__())

    def __iter__(self) -> Iterator[list[Sample]]:  # type: ignore[override]
        return (
            prefetch_map(self.load_samples, self.sampler, self.thread_count) if self.sampler else iter([[]])
        )

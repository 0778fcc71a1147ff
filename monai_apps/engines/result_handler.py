"""The handler through which an `inference` run writes the same files as the console script."""

import os
from abc import ABC, abstractmethod
from typing import Any

from ignite.engine import Events

from monai_apps.engines.evaluator import Evaluator, Sample
from monai_apps.runtime.distributed import run_on_rank_zero
from monai_apps.runtime.writers import ResultWriter


class ResultWriterHandler(ABC):
    """Passes an evaluator's samples to a `ResultWriter`, and sets the evaluator's `result` to the main table.

    It never reuses cached results, because the code of a config's transforms may have changed.

    Args:
        writer: Finds the inputs and writes the results.
        input_type: The type of the writer's inputs. Any other `image` in the dataset is resolved to those.
    """

    def __init__(self, writer: ResultWriter, input_type: type) -> None:
        self.writer, self.input_type = writer, input_type

    @abstractmethod
    def add_sample(self, result: Any, sample: Sample) -> None:
        """Add a postprocessed or failed sample to the writer's empty `result`."""

    def create_datalist(self, sources: object) -> list[Sample]:
        """Return `{"image": input}` for each input among these paths or in-memory images."""
        with self.writer.open(run_on_rank_zero):  # validates the output directory before the search
            return [{"image": item} for item in self.writer.find_inputs(sources)]

    def attach(self, engine: Evaluator) -> None:
        """Register with the evaluator."""
        sources = [item["image"] for item in engine.inputs]
        if not all(isinstance(source, self.input_type) for source in sources):
            datalist = self.create_datalist(sources)
            # Several paths are searched together, so their results cannot be matched to the elements.
            has_paths = any(isinstance(source, str | os.PathLike) for source in sources)
            if len(sources) == len(datalist) and (len(sources) == 1 or not has_paths):
                datalist = [
                    element | item | {"source": item["image"].path}
                    for element, item in zip(engine.inputs, datalist, strict=True)
                ]
            engine.set_dataset(datalist)
        engine.add_event_handler(Events.STARTED, self._open_writer)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect_results)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._write_results)

    def _open_writer(self, engine: Evaluator) -> None:
        engine.cleanup.enter_context(self.writer.scanner)
        engine.cleanup.enter_context(self.writer.open(run_on_rank_zero))
        run_on_rank_zero(self.writer.validate_output_names, [item["image"] for item in engine.inputs])

    def _collect_results(self, engine: Evaluator) -> None:
        for sample in engine.state.output:
            self.add_sample(result := self.writer.create_result_cache().create_result(), sample)
            engine.state.results.append(result)

    def _write_results(self, engine: Evaluator) -> None:
        engine.result = run_on_rank_zero(self.writer.write_results, engine.state.results)

"""The batch runner: applies a pipeline to many inputs in parallel, with error isolation and resuming."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from typing import Any, Protocol

import pandas as pd

from monai_apps.errors import Refusal, collect_warnings, isolate_input_errors
from monai_apps.runtime.progress import track_progress
from monai_apps.runtime.result_cache import Fingerprint, InputResult, ResultCache
from monai_apps.runtime.threads import parallel_map
from monai_apps.runtime.writers import ResultWriter

logger = logging.getLogger(__name__)


class Pipeline[Input, Sample, Output, Prediction](Protocol):
    """The inference stages of an application. They must be thread-safe, and report problems by raising."""

    @property
    def batch_size(self) -> int:
        """The maximum number of samples per `infer` call. A batch never mixes inputs."""

    def preprocess(self, item: Input, /) -> Iterable[Sample]:
        """Read an input, which has a `path`, into its samples: one scan, or the frames of a cine loop."""

    def infer(self, samples: Sequence[Sample], /) -> Sequence[Output]:
        """Return the model's output for each sample."""

    def postprocess(self, sample: Sample, output: Output, /) -> Prediction:
        """Convert an output to the prediction that `ResultWriter.add_prediction` receives."""


def run_batch(pipeline: Pipeline, writer: ResultWriter, sources: Any) -> pd.DataFrame:
    """Process the inputs among `sources`, reusing the results of an interrupted run.

    Args:
        pipeline: Computes the predictions.
        writer: Finds the inputs and writes the results.
        sources: Paths or in-memory images.

    Returns:
        The writer's main table.

    Raises:
        InputError: If any input failed, after the other inputs' results are written.
    """
    with writer.scanner, writer.open(resume=True):
        writer.validate_output_names(items := writer.find_inputs(sources))
        cache = writer.create_result_cache()
        try:
            return writer.write_results(_compute_results(pipeline, writer, cache, items))
        except KeyboardInterrupt, SystemExit:
            if writer.output:
                logger.info("Interrupted. Run the same command to resume.")
            raise
        finally:
            if writer.output:
                cache.remove_stale_entries(writer.output.is_published)


@contextmanager
def record_errors(writer: ResultWriter, result: InputResult, item: Any, sample: Any = None) -> Iterator[None]:
    """Pass any exception of the block to `writer.add_error` instead of raising it."""
    try:
        with isolate_input_errors(item.path):
            yield
    except Refusal as error:
        writer.add_error(result, item, error, sample)


def _compute_results(pipeline: Pipeline, writer: ResultWriter, cache: ResultCache, items: list) -> list:
    def get_cache_entry(item: Any) -> tuple[InputResult, Fingerprint | None]:
        identifiers, files = writer.get_cache_key(item)
        if not (writer.output and files):
            return cache.create_result(), {}
        key = list(map(writer.scanner.to_display_path, identifiers))
        return cache.get_cached_result(key, list(map(writer.scanner.get_source_file, files)))

    def compute_result(index: int) -> None:
        _process_input(pipeline, writer, items[index], results[index])
        results[index] = cache.commit_result(results[index], pending[index])

    entries = list(map(get_cache_entry, items))
    results = [result for result, _ in entries]
    pending = {
        index: fingerprint for index, (_, fingerprint) in enumerate(entries) if fingerprint is not None
    }
    if cached_count := len(items) - len(pending):
        logger.info("Resuming: %d of %d inputs are complete", cached_count, len(items))
    with parallel_map(compute_result, list(pending)) as completions:
        list(track_progress(completions, "Analyzing", len(items), cached_count))
    return results


def _process_input(pipeline: Pipeline, writer: ResultWriter, item: Any, result: InputResult) -> None:
    with collect_warnings() as warnings, record_errors(writer, result, item):
        for samples in batched(pipeline.preprocess(item), pipeline.batch_size, strict=False):
            outputs: Sequence[Any] = ()
            if len(samples) > 1:
                with suppress(Exception):  # the loop below then infers each sample alone
                    outputs = pipeline.infer(samples)
            for index, sample in enumerate(samples):
                with record_errors(writer, result, item, sample):
                    output = outputs[index] if outputs else pipeline.infer([sample])[0]
                    writer.add_prediction(result, item, pipeline.postprocess(sample, output), warnings)

from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from monai_apps.errors import get_messages, warn
from monai_apps.runtime.batch import run_batch
from monai_apps.runtime.result_cache import InputResult
from monai_apps.runtime.writers import ResultWriter


class ReciprocalPipeline:
    batch_size = 2

    def preprocess(self, item):
        warn(f"read {item.path}")
        return map(float, item.path.name.split(","))

    def infer(self, samples):
        return [1 / sample for sample in samples]

    def postprocess(self, sample, output):
        return output


class RowWriter(ResultWriter):
    RESULT_TYPE, output_dir = InputResult, None

    def list_outputs(self):
        return [], {}

    def find_inputs(self, sources):
        return [SimpleNamespace(path=Path(source)) for source in sources]

    def get_cache_context(self):
        return None

    def get_cache_key(self, item):
        return [], []

    def add_prediction(self, result, item, prediction, warnings):
        result.add_ok_row(item.path, get_messages(warnings), value=prediction)

    def add_error(self, result, item, error, sample=None):
        result.add_row(item.path, "failed", str(error), value=sample)

    def write_results(self, results):
        return pd.DataFrame([row for result in results for row in result.rows])


def test_run_batch_isolates_failing_sample_from_its_batch():
    table = run_batch(ReciprocalPipeline(), RowWriter(), ["2,0,4"])
    assert table[["status", "value"]].to_numpy().tolist() == [["ok", 0.5], ["failed", 0], ["ok", 0.25]]


def test_run_batch_isolates_preprocessing_error_and_warnings_per_input():
    table = run_batch(ReciprocalPipeline(), RowWriter(), ["text", "2"])
    assert table["status"].tolist() == ["failed", "ok"]
    assert table["message"][1] == "read 2"

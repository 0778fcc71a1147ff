import pytest
import torch
from ignite.engine import Events
from ignite.metrics import MeanAbsoluteError
from monai.data import CacheDataset, Dataset
from monai.transforms import Compose, Lambdad

from monai_apps.engines import DeviceContext, Evaluator
from monai_apps.errors import InputError, warn

DATALIST = [{"image": torch.tensor([value]), "label": torch.tensor([0.0])} for value in (1.0, 2.0, 6.0)]


def create_evaluator(dataset, **options):
    """Return an evaluator of the identity network, and a list that receives its output samples."""
    device_context, samples = DeviceContext("cpu", "float32"), []
    evaluator = Evaluator(dataset, torch.nn.Identity(), device_context, device_context, **options)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: samples.extend(evaluator.state.output))
    return evaluator, samples


def reject_two(image):
    warn(f"saw {image.item():g}")
    if image == 2:
        raise InputError("two")
    return image


def test_evaluator_uses_elements_of_dataset_subclass():
    class DoublingDataset(Dataset):
        def __getitem__(self, index):
            return {"image": 2 * self.data[index]["image"]}

    evaluator, samples = create_evaluator(DoublingDataset(DATALIST))
    assert evaluator.run() is None and isinstance(evaluator.data_loader, torch.utils.data.DataLoader)
    assert [sample["pred"].item() for sample in samples] == [2, 4, 12]


def test_evaluator_reuses_cache_dataset_between_runs():
    calls = []
    transform = Lambdad("image", lambda image: calls.append(image) or image)
    evaluator, samples = create_evaluator(CacheDataset(DATALIST, transform, progress=False))
    evaluator.run(1)
    evaluator.run(2)
    assert (len(calls), len(samples)) == (3, 6)


def test_evaluator_computes_key_val_metric():
    metric = MeanAbsoluteError(lambda samples: (samples[0]["pred"], samples[0]["label"]))
    evaluator, _ = create_evaluator(DATALIST, key_val_metric={"error": metric})
    evaluator.run()
    assert evaluator.state.metrics["error"] == evaluator.state.best_metric == 3


@pytest.mark.parametrize("stage", ["preprocessing", "postprocessing"])
def test_evaluator_isolates_errors_only_on_request(stage):
    transform = {stage: Compose([Lambdad("image", reject_two)])}
    evaluator, samples = create_evaluator(DATALIST, isolate_errors=True, **transform)
    evaluator.run()
    assert ["failure" in sample for sample in samples] == [False, True, False]
    assert [flag.message for flag in samples[2]["warnings"]] == ["saw 6"]
    with pytest.raises(InputError):
        create_evaluator(DATALIST, **transform)[0].run()

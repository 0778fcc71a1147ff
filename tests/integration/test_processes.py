"""Two CPU processes under torchrun, on loopback."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

from monai_apps.config.bundles import run_bundle
from monai_apps.lung.model.detector import NoduleDetector
from tests.helpers.runs import BREAST, LUNG, SHORT_LUNG, get_error_message

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

# One launch does every job, because starting two processes takes longer than the jobs do.
SCRIPT = """
import json, sys, torch
from pathlib import Path
from ignite.distributed import get_rank
from monai_apps.engines import trainer
from monai_apps.config.bundles import run_bundle
from monai_apps.errors import format_error_message

out, jobs = Path(sys.argv[1]), json.loads(sys.argv[2])
run, seen = trainer.Trainer.run, {}

def watched(self):
    run(self)
    hard = self.dataset.batch_transform.transforms[0].sampler.hard.tolist() if name == "lung" else []
    state = {"weights": self.network.state_dict(), "batch": self.state.batch[0]["image"], "hard": hard}
    seen.setdefault(name, state)

trainer.Trainer.run = watched
for name, (bundle, run_id, overlays, settings) in jobs.items():
    try:
        run_bundle(bundle, run_id, overlays, output_dir=out / name, **settings)
    except Exception as error:
        seen[name] = format_error_message(error) or sys.exit(repr(error.__cause__))
torch.save(seen, out / f"rank_{get_rank()}.pt")
"""


@pytest.fixture(scope="module")
def jobs(lung_dataset_dir, breast_dataset_dir, lung_model, breast_model, tmp_path_factory):
    overlays, folder = ["demo.yaml", "multi_gpu_train.yaml"], tmp_path_factory.mktemp("three")
    for scan in sorted((lung_dataset_dir / "images").iterdir())[:3]:
        (folder / scan.name).symlink_to(scan)
    (folder / "broken.nii.gz").write_bytes(b"not a scan")
    exact = {"device": "cpu", "precision": "float32"}  # bfloat16 may round otherwise on fewer threads
    lung = exact | {"dataset_dir": lung_dataset_dir, "model": lung_model}
    breast = exact | {"dataset_dir": breast_dataset_dir, "model": breast_model}
    tuning = exact | {"initial_model": lung_model, "learning_rate": 1e-4, "steps_per_epoch": 2}
    return {
        "lung": (LUNG, "training", overlays, {"dataset_dir": lung_dataset_dir, **SHORT_LUNG, **tuning}),
        "breast": (
            BREAST,
            "training",
            overlays,
            exact | {"dataset_dir": breast_dataset_dir, "outline_steps": 4},
        ),
        "lung_evaluation": (LUNG, "evaluation", [], lung),
        "breast_evaluation": (BREAST, "evaluation", [], breast),
        "detect": (LUNG, "inference", [], lung | {"dataset_dir": folder, "masks": True, "report": True}),
        "classify": (BREAST, "inference", [], breast),
    }


@pytest.fixture(scope="module")
def shared(jobs, tmp_path_factory):
    out = tmp_path_factory.mktemp("two_processes")
    (out / "jobs.py").write_text(SCRIPT)
    arguments = [out / "jobs.py", out, json.dumps(jobs, default=str)]
    subprocess.run([*TORCHRUN, "--nproc-per-node=2", *arguments], check=True, timeout=400)
    return out


def ranks(shared, name):
    return [torch.load(shared / f"rank_{rank}.pt")[name] for rank in (0, 1)]


def alone(jobs, name, out):
    bundle, run_id, overlays, settings = jobs[name]
    run_bundle(bundle, run_id, overlays, output_dir=out, **settings)


def assert_same_table(one, other):
    pd.testing.assert_frame_equal(pd.read_csv(one), pd.read_csv(other), atol=2e-3)


@pytest.mark.parametrize("name", ["lung", "breast"])
def test_ranks_draw_different_batches_and_end_with_one_network(shared, name):
    first, second = ranks(shared, name)
    assert not torch.equal(first["batch"], second["batch"])
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def test_both_ranks_mine_into_one_hard_set(shared):
    first, second = ranks(shared, "lung")
    assert first["hard"] == second["hard"] != []


def test_sharded_validation_equals_one_process(shared, jobs, tmp_path):
    model = shared / "lung/model.pt"
    again = {"initial_model": model, "training": ["$@validate#evaluator.run()"]}
    run_bundle(LUNG, "training", ["demo.yaml"], output_dir=tmp_path, **jobs["lung"][3] | again)
    assert NoduleDetector.load(model).thresholds == pytest.approx(
        NoduleDetector.load(tmp_path / "model.pt").thresholds, abs=1e-3
    )
    assert_same_table(shared / "lung/validation.csv", tmp_path / "validation.csv")


def test_the_bank_and_priors_cover_every_training_image(shared, breast_model):
    ours, single = torch.load(shared / "breast/model.pt"), torch.load(breast_model)
    assert ours["classes"] == single["classes"]
    assert ours["cases"] == single["cases"]
    for region, bank in single["banks"].items():
        assert torch.equal(ours["banks"][region]["labels"], bank["labels"])
        assert ours["banks"][region]["features"].shape == bank["features"].shape


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("lung_evaluation", "candidates.csv"),
        ("breast_evaluation", "ood.csv"),
        ("classify", "predictions.csv"),
    ],
)
def test_sharded_results_equal_one_process(jobs, shared, tmp_path, name, table):
    alone(jobs, name, tmp_path)
    assert_same_table(shared / name / table, tmp_path / table)


def test_a_bad_scan_is_refused_in_every_rank_after_the_others_are_written(jobs, shared, tmp_path):
    assert all("1 of 4 inputs failed" in message for message in ranks(shared, "detect"))
    get_error_message(alone, jobs, "detect", tmp_path)
    for table in ("nodules.csv", "inputs.csv"):
        assert_same_table(shared / "detect" / table, tmp_path / table)
    assert len(list((shared / "detect/masks").iterdir())) == 3
    assert not list((shared / "detect").glob(".partial*"))

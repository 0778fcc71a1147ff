import random
import signal
import subprocess
import time

import pytest
import torch

from tests.helpers.runs import (
    BREAST,
    LUNG,
    create_bundle_command,
    have_equal_weights,
    train_breast,
    train_lung,
)

RUNS = {
    LUNG: (
        "lung_dataset_dir",
        train_lung,
        {"test_folds": 0, "val_folds": 1, "max_epochs": 6, "steps_per_epoch": 4, "val_interval": 2},
    ),
    BREAST: (
        "breast_dataset_dir",
        train_breast,
        {"max_epochs": 12, "steps_per_epoch": 5, "outline_steps": 2, "calibration_folds": 2},
    ),
}


def kill_soon_after(command, appeared, delay):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not appeared():
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("bundle", RUNS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_a_killed_training_resumes_to_the_same_weights(request, tmp_path, bundle, seed):
    fixture, train, settings = RUNS[bundle]
    data, broken, cache = request.getfixturevalue(fixture), tmp_path / "broken", tmp_path / "cache"
    command = create_bundle_command(
        bundle,
        "training",
        "train.yaml",
        "demo.yaml",
        dataset_dir=data,
        output_dir=broken,
        cache_dir=cache,
        **settings,
    )
    # After the first checkpoint, while the cache is being filled, or while a checkpoint is being written.
    folder, pattern, longest = [
        (broken, "checkpoint.pt", 0.1),
        (cache, "**/*.npy", 0.2),
        (broken, ".partial-*.pt", 0),
    ][seed % 3]
    kill_soon_after(command, lambda: any(folder.glob(pattern)), random.Random(seed).uniform(0, longest))
    checkpoint = broken / "checkpoint.pt"
    assert not checkpoint.exists() or torch.load(checkpoint)["epoch"] < settings["max_epochs"]
    train(data, broken, cache_dir=cache, **settings)
    train(data, tmp_path / "unbroken", **settings)
    for name in ("checkpoint.pt", "model.pt"):
        assert have_equal_weights(broken / name, tmp_path / "unbroken" / name)

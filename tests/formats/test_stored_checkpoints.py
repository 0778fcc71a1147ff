"""Checkpoints written by release 0.3.0 must resume unmodified, with their data hashes."""

import logging
import shutil
from pathlib import Path

import pytest
import torch

from tests.formats.checkpoint_datasets import (
    BREAST_SETTINGS,
    LUNG_SETTINGS,
    write_breast_dataset,
    write_lung_dataset,
)
from tests.helpers.runs import train_breast, train_lung


@pytest.mark.parametrize(
    ("application", "write_dataset", "train", "settings"),
    [
        ("lung", write_lung_dataset, train_lung, LUNG_SETTINGS),
        ("breast", write_breast_dataset, train_breast, BREAST_SETTINGS),
    ],
    ids=["lung", "breast"],
)
def test_training_resumes_format_3_checkpoint(tmp_path, caplog, application, write_dataset, train, settings):
    dataset_directory, output_directory = tmp_path / "dataset", tmp_path / "output"
    write_dataset(dataset_directory)
    output_directory.mkdir()
    shutil.copy(
        Path(__file__).with_name(f"{application}_checkpoint_3.pt"), output_directory / "checkpoint.pt"
    )

    with caplog.at_level(logging.INFO, "monai_apps"):
        model_path = train(dataset_directory, output_directory, max_epochs=2, **settings)

    assert "after epoch 1 of 2" in caplog.text
    assert torch.load(output_directory / "checkpoint.pt")["epoch"] == 2
    assert model_path.is_file()

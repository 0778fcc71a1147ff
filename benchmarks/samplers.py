"""Compares CASED with other samplers, and contour labels with spheres, on real held-out nodules.

    python benchmarks/samplers.py SCANS CUBES OUTPUT

SCANS and CUBES are the bundle's `dataset_dir` and `cubes_dir`. Each method is trained with three seeds, and
each seed holds out another third of the patients. OUTPUT receives a directory per run, and `table.md`.
The same command resumes.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch

from monai_apps.config.bundles import get_bundle_directory

CONFIG_DIRECTORY = get_bundle_directory("lung_nodule_cased") / "configs"
METHODS = {
    "cased": "CASED",
    "fixed_ratio": "Fixed ratio, 1:1",
    "curriculum_only": "Curriculum alone",
    "mining_only": "Mining alone",
    "uniform": "Uniform",
    "spheres": "CASED, sphere labels",
}
SEEDS = (0, 1, 2)
# The paper has no copy-paste augmentation, which would also give every sampler the same nodules.
SETTINGS = {
    "test_folds": [],
    "batch_size": 64,
    "max_epochs": 6,
    "steps_per_epoch": 125,
    "val_interval": 6,
    "mined_scans": 3,
    "implant_share": 0,
    "mass_share": 0,
}


def train_method(scans: Path, cubes: Path, output_directory: Path, method: str, seed: int) -> None:
    """Run the bundle's training on one thread."""
    overrides = [] if method == "cased" else [CONFIG_DIRECTORY / "variants" / f"{method}.yaml"]
    options = SETTINGS | {
        "config_file": [str(path) for path in (CONFIG_DIRECTORY / "train.yaml", *overrides)],
        "dataset_dir": scans,
        "cubes_dir": cubes,
        "output_dir": output_directory / f"{method}_{seed}",
        "seed": seed,
        "member": seed,
    }
    if method in ("uniform", "fixed_ratio", "curriculum_only"):
        del options["mined_scans"]  # the variant sets it to 0
    command = [sys.executable, "-m", "monai.bundle", "run", "training"]
    command += [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def format_table(output_directory: Path) -> str:
    """Return each method's CPM after the last step, as the mean and range over the seeds."""
    lines = ["| Sampling | CPM, nodules in cubes | CPM, nodules in whole scans |", "|---|---|---|"]
    for method, title in METHODS.items():
        paths = [output_directory / f"{method}_{seed}" / "model.pt" for seed in SEEDS]
        results = [torch.load(path)["training"]["validation_cpm"] for path in paths]
        columns = ([result[source] for result in results] for source in ("cubes", "scans"))
        cells = [f"{np.mean(cpms):.2f} ({min(cpms):.2f} to {max(cpms):.2f})" for cpms in columns]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    """Train the missing runs, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("scans", "cubes", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count(), help="concurrent runs")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        futures = [
            pool.submit(train_method, args.scans, args.cubes, args.output, method, seed)
            for seed, method in product(SEEDS, METHODS)
        ]
    for future in futures:
        future.result()
    (args.output / "table.md").write_text(table := format_table(args.output))
    print(table)


if __name__ == "__main__":
    main()

"""Times every job beside its peer, and prints a Markdown table.

    python benchmarks/speed.py DATA [SECTION ...]

DATA is the folder described in docs/development.md. Run it on an idle machine.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from breast import breast_cohort, classification, default_networks, paper_networks, recalibration
from lung_detection import comparison, detection, detection_commands, lung_cohort
from lung_training import luna16_size, lung_steps, preparation
from server import large_pacs, server
from timing import BREAST, LUNG, SCRIPT, Bench, Rows, command

from monai_apps.runtime.devices import DeviceContext


def start_up(_: Bench) -> Rows:
    """What to compare a command's time with."""
    yield "`monai-apps --help`", command(SCRIPT, "--help")
    yield '`python -c "import monai"`', command(sys.executable, "-c", "import monai")


def exports(bench: Bench) -> Rows:
    """Of the shipped models."""
    for bundle in (LUNG, BREAST):
        yield f"`monai-apps export {bundle}`", command(SCRIPT, "export", bundle, "-o", bench.out / "zoo")


SECTIONS = {
    section.__name__: section
    for section in (
        start_up, detection, detection_commands, comparison, lung_cohort, preparation, lung_steps,
        luna16_size, classification, recalibration, breast_cohort, default_networks, paper_networks, server,
        large_pacs, exports,
    )
}  # fmt: skip


def print_table(data: Path, compute: DeviceContext, sections: Iterable[Callable[[Bench], Rows]]) -> None:
    """Run the sections, and print each row as it comes."""
    gpu = f"{torch.cuda.get_device_name(compute.device)}, " if compute.device.type == "cuda" else ""
    print(f"{gpu}{os.cpu_count()} cores, {compute.precision}, PyTorch {torch.__version__}\n")
    print("| Work | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(data, Path(scratch), compute)
        for section in sections:
            for work, result in section(bench):
                print(f"| {work} | {result} |", flush=True)


def parser(description: str, device: str) -> argparse.ArgumentParser:
    """The options that this script shares with `gpu.py`."""
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("data", type=Path)
    options.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    options.add_argument("--device", default=device)
    options.add_argument("--precision", default="auto")
    return options


if __name__ == "__main__":
    args = parser(f"{__doc__}\nSections: {', '.join(SECTIONS)}.", "cpu").parse_args()
    chosen = [SECTIONS[name] for name in args.sections or SECTIONS]
    print_table(args.data, DeviceContext(args.device, args.precision), chosen)

"""The console script. Each command calls one function of the Python API with its parsed arguments."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

import monai_apps
from monai_apps.cli.parser import create_parser
from monai_apps.errors import format_error_message
from monai_apps.io.signals import exit_on_termination_signals

_GC_THRESHOLD = 100_000  # allocations between collections


def run_script() -> int:
    """Call `main` with less garbage collection and no module teardown, which together cost seconds."""

    def exit_without_teardown() -> None:
        if status is not None:
            sys.stdout.flush()
            os._exit(status)

    status = None
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(exit_without_teardown)  # registered first, so it runs after every library's handler
    status = main()
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    options = vars(create_parser().parse_args(arguments))
    from tqdm.contrib.logging import logging_redirect_tqdm  # `--help` has exited by now

    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    is_verbose = options.pop("verbose", False)
    logging.getLogger("monai_apps").setLevel(logging.DEBUG if is_verbose else logging.INFO)
    try:
        with exit_on_termination_signals(), logging_redirect_tqdm() if sys.stderr.isatty() else nullcontext():
            getattr(monai_apps, options.pop("function"))(**options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := format_error_message(error)) is None:
            raise
        if is_verbose:
            traceback.print_exc()
        print(f"error: {message}", file=sys.stderr)
        return 1
    if options["output_dir"]:
        print(f"Results are in {options['output_dir']}")
    return 0

"""The commands and options of the console script."""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Any

import monai_apps

_MODEL_HELP = "a model file; default: the pretrained model"
# The arguments that several commands have.
_COMMON_ARGUMENTS: dict[str, dict[str, Any]] = {
    "name": {"metavar": "NAME", "help": "lung_nodule_cased or breast_us_ood"},
    "--model": {"type": Path, "help": _MODEL_HELP},
    "--device": {"help": "auto (the default), cpu or cuda:N"},
    "--precision": {"choices": ["auto", "float32", "bfloat16", "float16"], "help": "default: auto"},
    "--false-positives": {
        "type": float,
        "metavar": "N",
        "help": "target false positives per scan: 0.125, 0.25, 0.5, 1, 2, 4 or 8",
    },
    "--report": {"action": "store_true", "help": "also write report.html"},
    "--identify": {"action": "store_true", "help": "include patient identifiers and full paths in results"},
    "--verbose": {"action": "store_true", "help": "log the traceback of every error"},
}
_MODEL_OPTIONS = ("--model", "--device", "--precision")
_REPORT_OPTIONS = ("--report", "--identify", *_MODEL_OPTIONS)


def create_parser() -> ArgumentParser:
    """Return the parser. Its `function` is a name in `monai_apps`, and omitted options are absent."""
    parser = ArgumentParser(prog="monai-apps", description=f"{monai_apps.__doc__} For research only.")
    parser.add_argument("--verbose", **_COMMON_ARGUMENTS["--verbose"])
    parser.add_argument("--version", action="version", version=monai_apps.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, *common_names: str, output_dir: str | None = "results"
    ) -> ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS)
        output_help = "the output directory" + (f"; default: {output_dir}" if output_dir else "")
        command.add_argument("-o", "--output-dir", type=Path, default=output_dir, help=output_help)
        for common_name in (*common_names, "--verbose"):
            command.add_argument(common_name, **_COMMON_ARGUMENTS[common_name])
        command.set_defaults(function=name)
        return command

    command = add_command("detect", "detect lung nodules in chest CT", "--false-positives", *_REPORT_OPTIONS)
    command.add_argument(
        "scans", nargs="+", metavar="SCAN", help="DICOM directory, zip, NIfTI, MetaImage or NRRD"
    )
    command.add_argument("--masks", action="store_true", help="also write a label volume on each scan's grid")
    command.add_argument("--dicom", action="store_true", help="also write a DICOM SEG and measurement report")

    summary = "measure the change of a patient's lung nodules between two CT scans"
    command = add_command("compare", summary, "--false-positives", *_REPORT_OPTIONS)
    command.add_argument("prior", metavar="PRIOR", help="the earlier scan: a DICOM directory, zip or volume")
    command.add_argument("current", metavar="CURRENT", help="the later scan")
    command.add_argument("--days", type=int, help="days between the scans; default: from their DICOM dates")

    command = add_command("froc", "compute the FROC curve of candidates by LUNA16's rules")
    command.add_argument(
        "candidates", metavar="CANDIDATES", help="seriesuid,coordX,coordY,coordZ,probability"
    )
    command.add_argument("--annotations", required=True, help="seriesuid,coordX,coordY,coordZ,diameter_mm")
    command.add_argument("--excluded", help="findings to ignore, with the columns of the annotations")
    command.add_argument("--scans", required=True, help="the scan ids, one per line, or detect's inputs.csv")

    summary = "classify breast lesions in ultrasound, and flag out-of-distribution images"
    command = add_command("classify", summary, *_REPORT_OPTIONS)
    command.add_argument("images", nargs="+", metavar="IMAGE", help="images, directories, or a manifest")
    command.add_argument("--masks", action="store_true", help="also write each lesion's mask as a PNG")
    command.add_argument(
        "--training-data", help="the model's dataset, to show nearest neighbors in the report"
    )

    summary = "recalibrate the breast model's out-of-distribution flag for a new site"
    command = add_command("recalibrate", summary, *_MODEL_OPTIONS)
    command.add_argument("images", nargs="+", metavar="IMAGE", help="in-distribution lesions from the site")

    summary = "review and correct both models' results in a browser or 3D Slicer, and train on them"
    command = add_command("label", summary, "--device", output_dir=None)
    command.set_defaults(function="serve")
    command.add_argument(
        "--studies", required=True, help="a directory, which receives the labels, or a DICOMweb URL"
    )
    command.add_argument("--host", help="default: 127.0.0.1; there is no authentication")
    command.add_argument("--port", type=int, help="default: 8000")
    command.add_argument("--lung-model", help=_MODEL_HELP)
    command.add_argument("--breast-model", help=_MODEL_HELP)
    command.add_argument("--allow-origin", action="append", metavar="URL", help="an additional CORS origin")

    command = add_command("export", "write a self-contained model zoo bundle and its zip", "name", "--model")
    command.add_argument("--url", help="the URL at which the bundle will be published, for large_files.yml")

    add_command("copy", "copy a bundle's configs and weights, for editing", "name", output_dir=".")
    add_command("demo", "train and run both bundles on synthetic data", output_dir="demo")
    return parser

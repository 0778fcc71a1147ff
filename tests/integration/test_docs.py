"""The manual's examples, run on phantoms with the demo's short recipes."""

import re
import shlex
from pathlib import Path

import fire
import pytest
from monai import bundle

from monai_apps.breast.datasets.phantoms import write_phantoms

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("bundles/*/docs/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', ',?[ -]')}$", path.read_text())


@pytest.mark.parametrize("code", blocks("reuse.md", "python"), ids=["sampler", "loss"])
def test_the_reuse_examples_run(code):
    names = {}
    exec(code, names)
    assert len(names["sampler"].hard) == 1 if "sampler" in names else names["loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "data", "results"),
    [
        (
            "lung.md",
            "lung_dataset_dir",
            ["OUT/froc.json", "OUT/nodules.csv", "JOINED/model.pt", "TUNED/model.pt", "FOLDS/table1.csv"],
        ),
        (
            "breast.md",
            "breast_dataset_dir",
            [
                "OUT/metrics.json",
                "OUT/predictions.csv",
                "FOLDS/metrics.json",
                "SITE/sites.csv",
                "TUNED/model.pt",
            ],
        ),
    ],
)
def test_the_documented_bundle_commands_run(request, tmp_path, monkeypatch, page, data, results):
    monkeypatch.chdir(tmp_path)
    Path("bundles").symlink_to(ROOT / "bundles")
    Path("DATA").symlink_to(request.getfixturevalue(data))
    if page == "breast.md":
        write_phantoms(Path("OTHER_DATA"), count=35, first_seed=5000)
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("python -m monai.bundle"):
            words = shlex.split(line)[3:]
            if (config := words[3]).endswith("train.yaml"):
                words += ["--max_epochs", "1", "--steps_per_epoch", "2"]
                if page == "breast.md":
                    words[3] = repr([config, config.replace("train.yaml", "demo.yaml")])
                    words += ["--outline_steps", "1", "--calibration_folds", "2"]
                else:
                    words += ["--batch_size", "2", "--mined_scans", "0"]
            fire.Fire(bundle, words)
    assert all(Path(path).is_file() for path in results)

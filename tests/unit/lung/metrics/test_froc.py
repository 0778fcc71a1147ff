import json
import subprocess
import sys

import numpy as np
import pytest

from monai_apps import Refusal, froc
from monai_apps.lung.metrics.froc import FrocCurve, match_candidates
from monai_apps.lung.model.operating_points import FP_PER_SCAN


def match_single_scan(candidates, nodules, excluded=()):
    return match_candidates(
        ["a"], *({"a": np.reshape(rows, (-1, 4)).astype(float)} for rows in (candidates, nodules, excluded))
    )


def test_match_candidates_requires_hit_strictly_inside_radius():
    matches = match_single_scan([(5, 0, 0, 0.9), (4.9, 0, 0, 0.2)], [(0, 0, 0, 10)])
    assert (matches.nodule_scores.tolist(), matches.false_scores.tolist()) == ([0.2], [0.9])


def test_match_candidates_allows_shared_hit_and_ignores_duplicates():
    matches = match_single_scan([(1, 0, 0, 0.9), (-4, 0, 0, 0.5)], [(0, 0, 0, 10), (2, 0, 0, 10)])
    assert (matches.nodule_scores.tolist(), len(matches.false_scores), matches.duplicate_count) == (
        [0.9, 0.9],
        0,
        1,
    )


def test_match_candidates_ignores_hits_on_excluded_findings():
    matches = match_single_scan([(50, 0, 0, 0.9)], [(0, 0, 0, 10)], [(52, 0, 0, 10)])
    assert (len(matches.false_scores), matches.excluded_count) == (0, 1)


def test_match_candidates_keeps_scores_above_the_101st():
    candidates = [(50, 0, 0, 0.9)] * 99 + [(0, 0, 0, 0.5)] * 2
    matches = match_single_scan(candidates, [(0, 0, 0, 10)])
    assert (len(matches.false_scores), matches.nodule_scores[0]) == (99, -np.inf)


def test_froc_curve_interpolates_tied_scores():
    curve = FrocCurve(match_single_scan([(0, 0, 0, 0.5), (50, 0, 0, 0.5)], [(0, 0, 0, 10)]))
    assert curve.compute_sensitivity().tolist() == [0.125, 0.25, 0.5, 1, 1, 1, 1]


@pytest.mark.parametrize("seed", range(20))
def test_froc_curve_equals_threshold_sweep(seed):
    rng = np.random.default_rng(seed)
    uids = list("abcd")
    candidates = {uid: np.c_[rng.uniform(0, 30, (12, 3)), rng.integers(0, 20, 12)] for uid in uids[1:]}
    matches = match_candidates(
        uids, candidates, {uid: np.c_[rng.uniform(0, 30, (3, 3)), [16] * 3] for uid in uids}, {}
    )
    weights = rng.integers(1, 4, 4).astype(float)
    nodules, false = weights[matches.nodule_scans], weights[matches.false_scans]
    sweep = [
        (
            false @ (matches.false_scores >= level) / 4,
            nodules @ (matches.nodule_scores >= level) / nodules.sum(),
        )
        for level in range(21, -1, -1)
    ]
    np.testing.assert_allclose(
        FrocCurve(matches).compute_sensitivity(weights=weights),
        np.interp(FP_PER_SCAN, *zip(*sweep, strict=True)),
    )


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "a.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,diameter_mm\n007,0,0,0,10\nother,0,0,0,10\n"
    )
    (tmp_path / "c.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,probability\n007,1,0,0,0.5\n007,40,0,0,0.9\n"
    )
    (tmp_path / "s.csv").write_text("007\n008\n")
    return tmp_path / "c.csv", tmp_path / "a.csv", tmp_path / "s.csv", tmp_path / "out"


def test_froc_counts_listed_scans_including_empty_ones(tables):
    result = froc(*tables)
    assert (result["scans"], result["nodules"], result["sensitivity"]) == (2, 1, [0, 0, 1, 1, 1, 1, 1])


def test_froc_reads_scan_ids_from_inputs_table(tables, caplog):
    rows = ["a.nii,ok,007,1,", "b.nii,ok,008,0,", "c.nii,failed,other,,cut off", "d.png,skipped,,,a picture"]
    tables[2].write_text("\n".join(["input,status,seriesuid,nodules,message", *rows]))
    result = froc(*tables)
    assert (result["scans"], result["nodules"]) == (2, 1) and "1 inputs failed" in caplog.text


def test_froc_rejects_candidates_without_listed_scan(tables):
    tables[0].write_text("seriesuid,coordX,coordY,coordZ,probability\n7,1,0,0,0.5\n")
    with pytest.raises(Refusal, match="such as '7'"):
        froc(*tables)


@pytest.mark.parametrize("title", ["Fold 3 of 10", "sep=;", "id"])
def test_froc_rejects_title_in_scan_list(tables, title):
    tables[2].write_text(f"{title}\n007\n")
    with pytest.raises(Refusal, match="looks like a title"):
        froc(*tables)


def test_froc_does_not_import_pytorch():
    code = "import sys; from monai_apps import froc; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_froc_reproduces_official_luna16_result(real_data_dir, tmp_path):
    luna = real_data_dir / "ct/luna16"
    candidates = real_data_dir / "ct/froc/deeplung_dpn26.csv.gz"
    result = froc(
        candidates,
        luna / "annotations.csv",
        luna / "seriesuids.csv",
        tmp_path,
        luna / "annotations_excluded.csv",
    )
    for name, expected in json.loads(
        (real_data_dir / "ct/froc/deeplung_dpn26_expected.json").read_text()
    ).items():
        assert result[name] == pytest.approx(expected, abs=1e-6), name
    assert result["cpm_interval"][0] < result["cpm"] < result["cpm_interval"][1]
    assert json.loads((tmp_path / "froc.json").read_text()) == result

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.special import expit

from monai_apps.geometry.volume import Volume
from monai_apps.lung.analysis.lung_masks import LungMasks
from monai_apps.lung.analysis.segmentation import compute_mask_diameter, segment_candidate
from monai_apps.lung.model.candidates import find_candidates
from monai_apps.lung.model.masses import find_masses, merge_masses
from monai_apps.lung.model.networks import FastUNet, PaperUNet
from monai_apps.lung.model.tiling import predict_logits
from monai_apps.lung.model.tta import rescore_with_tta
from monai_apps.runtime.devices import DeviceContext

EXACT = DeviceContext("cpu", "float32")
STEPS = 1.25 * np.eye(3)[::-1]


def calibrate_batch_norm(network):
    """Running statistics that keep every layer's signal alive, so that a short halo would show."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm3d):
            module.momentum = 1.0
    network(torch.randn(2, 1, *[network.margin * 2 + 16] * 3) * 300)
    return network.eval()


def test_paper_unet_maps_68_voxels_to_8():
    assert PaperUNet([2, 2, 2, 2]).eval()(torch.zeros(1, 1, 68, 68, 68)).shape == (1, 1, 8, 8, 8)


@pytest.mark.parametrize(
    ("kind", "widths", "shape", "limit"),
    [(FastUNet, [4, 4, 4], (150, 21, 130), 250_000), (PaperUNet, [3] * 4, (21, 10, 19), 420_000)],
)
def test_predict_logits_tiled_equals_single_pass(kind, widths, shape, limit):
    torch.manual_seed(0)
    network = calibrate_batch_norm(kind(widths))
    hu = np.random.default_rng(0).integers(-1000, 400, shape, np.int16)
    whole = predict_logits(hu, network, EXACT, max_voxels=10**9)
    frozen, sizes = EXACT.optimize_for_inference(network), []
    frozen.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    np.testing.assert_allclose(predict_logits(hu, frozen, EXACT, limit), whole, atol=1e-4)
    assert len(sizes) > 2 and max(sizes) <= limit and whole.std() > 0.01


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_predict_logits_matches_training_forward_pass(precision, tolerance):
    torch.manual_seed(0)
    network, device_context = calibrate_batch_norm(FastUNet([4, 4, 4])), DeviceContext("cpu", precision)
    hu = np.random.default_rng(0).integers(-1000, 400, (16, 24, 32), np.int16)
    expected = EXACT(torch.tensor(hu).float()[None, None], network)[0, 0].detach()
    np.testing.assert_allclose(
        predict_logits(hu, device_context.optimize_for_inference(network), device_context),
        expected,
        atol=tolerance,
    )
    assert expected.std() > 2 * tolerance


def test_find_candidates_matches_scipy_components():
    for seed, fraction in enumerate([0, 0.002, 0.02, 0.1]):
        above = np.random.default_rng(seed).random((19, 22, 25)) < fraction
        above[range(19), range(19), range(19)] |= seed == 1  # it joins blocks by their corners
        components, count = ndimage.label(above, np.ones((3, 3, 3)))
        found = find_candidates(Volume(np.where(above, 3.0, -9.0), np.eye(4)), 0.5, "peak")
        expected = [np.argwhere(components == number + 1).tolist() for number in range(count)]
        assert sorted(candidate.voxels.tolist() for candidate in found) == expected


def test_find_candidates_joins_diagonal_neighbors():
    logits = Volume.from_axis_vectors(np.full((6, 6, 6), -9.0), STEPS, (10, 20, 30))
    logits.array[1, 2, 3], logits.array[2, 3, 4], logits.array[5, 0, 0] = 2, 2, 1
    first, second = find_candidates(logits, 0.5, "mean")
    np.testing.assert_allclose(first.center_lps, [10 + 3.5 * 1.25, 20 + 2.5 * 1.25, 30 + 1.5 * 1.25])
    assert (first.probability, second.probability) == pytest.approx((expit(2), expit(1)))


def test_find_candidates_discards_components_outside_lungs():
    logits, near = (
        Volume.from_axis_vectors(np.full((6, 6, 6), -9.0), STEPS, (0, 0, 0)),
        np.zeros((6, 6, 6), bool),
    )
    logits.array[0, 0, :3], logits.array[5, 5, 5], near[0, 0, 0] = 1, 5, True
    [kept] = find_candidates(logits, 0.5, "peak", LungMasks(*[logits.with_array(near)] * 2))
    assert kept.mask.sum() == 3


def test_segment_candidate_has_subvoxel_accuracy_and_applies_offset():
    grid = Volume.from_axis_vectors(np.empty((30, 30, 30)), STEPS, (-18.3, -18.1, -18))
    logits = grid.with_array(8 * (1 - np.linalg.norm(grid.get_points_lps() / (8, 4, 4), axis=-1)))
    [candidate] = find_candidates(logits, 0.1, "peak")
    plain, grown = (compute_mask_diameter(segment_candidate(candidate, offset)) for offset in (0, 1))
    assert plain == pytest.approx(2 * np.cbrt(8 * 4 * 4), abs=0.2)
    assert grown == pytest.approx(plain + 1, abs=0.05)


def test_rescore_with_tta_averages_flips_and_ensemble_members():
    """This network answers to a bright voxel, and more to one with a dark voxel just before it."""
    image = Volume.from_axis_vectors(np.zeros((40, 40, 40), np.int16), STEPS, (0, 0, 0))
    image.array[2, 2, 2], image.array[30, 30, 30], image.array[30, 30, 29] = 8, 5, -4

    def network(hu):
        return hu - hu.roll(1, -1).clamp(max=0) - 3

    network.margin = network.window = 0
    logits = image.with_array(network(torch.tensor(image.array).float()).numpy())
    flip_sensitive, flip_invariant = find_candidates(logits, 0.5, "poses")
    assert (flip_sensitive.peak, flip_invariant.peak) == (6, 5)
    first, second = rescore_with_tta([flip_sensitive, flip_invariant], image, [network], EXACT)
    np.testing.assert_array_equal(first.center_lps, flip_invariant.center_lps)
    assert (first.probability, second.probability) == pytest.approx((expit(5 / 3), expit(4 / 3)))

    def predict_constant(hu):
        return 0 * hu - 2

    assert rescore_with_tta([flip_invariant], image, [network, predict_constant], EXACT)[
        0
    ].probability == pytest.approx(expit(2 / 3))


def create_sphere_logits(spacing, center, diameter):
    grid = Volume.from_axis_vectors(
        np.empty([round(120 / spacing)] * 3), spacing * np.eye(3)[::-1], (0, 0, 0)
    )
    distance = np.linalg.norm(grid.to_lps(np.moveaxis(np.indices(grid.array.shape), 0, -1)) - center, axis=-1)
    return grid.with_array(np.clip(diameter / 2 - distance, -9, 6))


@pytest.mark.parametrize(
    ("piece_mm", "sure", "expected"), [(12, True, [60, 8]), (56, True, [56, 8]), (12, False, [12, 8])]
)
def test_merge_masses_replaces_fragments_unless_one_is_complete(piece_mm, sure, expected):
    fine = create_sphere_logits(2.5, (50, 50, 50), piece_mm)
    np.maximum(fine.array, create_sphere_logits(2.5, (105, 105, 105), 8).array, out=fine.array)
    [mass] = find_candidates(create_sphere_logits(3.75, (50, 50, 50), 60), 0.5, "peak")
    mass = replace(mass, is_mass=True, probability=0.9 if sure else 0.55)
    found = merge_masses(find_candidates(fine, 0.1, "peak"), [mass])
    assert [compute_mask_diameter(segment_candidate(candidate)) for candidate in found] == pytest.approx(
        expected, abs=1.5
    )


def test_find_masses_requires_size_and_lung_overlap():
    air = create_sphere_logits(2.5, (40, 40, 40), 70)
    lungs = LungMasks(air.with_array(air.array > 0), air.with_array(air.array > -5))
    cases = [((25, 40, 40), 40), ((25, 40, 40), 15), ((40, 40, 97), 44)]
    assert [len(find_masses(create_sphere_logits(3.75, *case), lungs)) for case in cases] == [1, 0, 0]

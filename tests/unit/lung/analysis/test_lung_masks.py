import numpy as np
import pytest

from monai_apps import Refusal
from monai_apps.geometry.resampling import downsample_volume, resample_volume, sample_nearest
from monai_apps.lung.analysis.lung_masks import find_lungs
from monai_apps.lung.analysis.lung_segmentation import sample_insertion_points
from monai_apps.lung.datasets.phantoms import create_chest_phantom
from monai_apps.lung.readers.formats import read_volume


def test_find_lungs_finds_lungs_truncated_by_field_of_view():
    volume, nodules = create_chest_phantom(1)
    narrow = resample_volume(volume.crop((slice(0, 48), slice(0, 80), slice(18, 94))), 1.25)
    lungs = find_lungs(narrow, "scan")
    assert (sample_nearest(lungs.proximity, nodules[:, :3] + (0, 0, 3)) == 1).all()


def test_find_lungs_includes_remnant_of_consolidated_lung():
    volume, _ = create_chest_phantom(3, nodules=0)
    left = volume.array[:, 10:70, 58:104]
    left[left < -400] = 20
    volume.array[18:30, 30:50, 72:92] = -800
    lungs = find_lungs(resample_volume(volume, 1.25), "scan")
    assert sample_nearest(lungs.proximity, volume.to_lps([24, 40, 93])) == 1


def test_find_lungs_excludes_adjacent_bowel_gas():
    volume, _ = create_chest_phantom(3, nodules=0)
    below = np.repeat(volume.array[:1], 30, axis=0)
    joined = np.concatenate([below, volume.array])
    joined[8:20, 32:48, 22:40] = -1000
    joined[20:40, 38:42, 29:33] = -700  # a leak through the diaphragm
    lungs = find_lungs(resample_volume(volume.with_array(joined), 1.25), "scan")
    lowest = lungs.proximity.to_lps(np.argwhere(lungs.proximity.array > 0).min(axis=0))[2]
    assert lowest > volume.to_lps([14, 0, 0])[2]


def test_find_lungs_excludes_air_under_shield():
    volume, _ = create_chest_phantom(3, nodules=0)
    padded = np.pad(volume.array, ((0, 0), (24, 0), (0, 0)), constant_values=-1000)
    padded[20:28, 4:10, 36:76], padded[20:28, 10:26, 36:76] = 900, -900  # and a blanket
    padded[20:28, 4:30, 36:42] = padded[20:28, 4:30, 70:76] = 900
    lungs = find_lungs(resample_volume(volume.with_array(padded), 1.25), "scan")
    assert sample_nearest(lungs.proximity, volume.to_lps([[24, 18, 56], [24, 64, 31]])).tolist() == [-1, 1]


def test_filled_mask_labels_sides_and_closes_concavity():
    volume, _ = create_chest_phantom(3, nodules=0)
    centre = volume.to_lps([24, 40, 92])
    distance = np.linalg.norm(
        volume.to_lps(np.moveaxis(np.indices(volume.array.shape), 0, -1)) - centre, axis=-1
    )
    volume.array[distance < 13] = 30
    lungs = find_lungs(resample_volume(volume, 1.25), "scan")
    assert not sample_nearest(lungs.proximity, centre)
    assert sample_nearest(
        lungs.filled, volume.to_lps([[24, 40, 90], [24, 40, 31], [24, 6, 56]])
    ).tolist() == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "lung", "elsewhere"),
    [
        ("NLST-101287", (4, 3, 1181), [(67, -56, 972), (91, -26, 945)]),  # its cancer, and its colon
        ("C3N-00247", (-70, -140, -120), [(41, -210, 5)]),  # the skin of the neck
    ],
)
def test_find_lungs_excludes_bowel_and_skin_in_real_scans(real_data_dir, name, lung, elsewhere):
    volume = read_volume(real_data_dir / f"ct/other_scanners/images/{name}.nii.gz")
    near, around = (
        find_lungs(resample_volume(volume, 1.25), name).proximity,
        np.mgrid[-4:5:2, -4:5:2, -4:5:2].reshape(3, -1).T,
    )
    assert sample_nearest(near, lung + around).sum() > 0
    assert (sample_nearest(near, np.array(elsewhere)[:, None] + around).sum(axis=1) < 0).all()


def test_contains_finding_accepts_cavity_and_rejects_bowel():
    volume, _ = create_chest_phantom(3, nodules=0)
    points = volume.to_lps(np.moveaxis(np.indices(volume.array.shape), 0, -1))
    cavity, bowel = (
        np.linalg.norm(points - volume.to_lps(at), axis=-1) for at in ([24, 40, 31], [24, 40, 56])
    )
    volume.array[cavity < 12] = 30
    volume.array[cavity < 7] = -1000
    volume.array[10:38, 30:50, 46:67] = 30
    volume.array[bowel < 8] = -1000
    lungs = find_lungs(resample_volume(volume, 1.25), "scan")
    assert lungs.contains_finding(points[cavity < 12]) and not lungs.contains_finding(points[bowel < 12])


def test_sample_insertion_points_returns_lung_voxels():
    image = resample_volume(create_chest_phantom(0)[0], 1.25)
    hu = downsample_volume(image, 2).array
    sites = sample_insertion_points(hu, find_lungs(image, "scan").aerated.array)
    assert np.median(hu[tuple(sites[:, :3].astype(int).T)]) == pytest.approx(-850, abs=20)


def test_find_lungs_rejects_scan_without_lung():
    volume, _ = create_chest_phantom(0)
    solid = np.where(np.abs(np.arange(112) - 56) < 40, 30, -1000) + 0 * volume.array
    with pytest.raises(Refusal, match="no lungs"):
        find_lungs(resample_volume(volume.with_array(solid), 1.25), "scan")

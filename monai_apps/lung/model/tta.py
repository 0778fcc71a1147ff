"""Test-time augmentation (TTA) of candidates.

A false positive is often the maximum of many weak responses, and its logit falls under flips, shifts or
another network, whereas a nodule's does not. Augmenting only patches around candidates is cheap.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from monai_apps.geometry.volume import Volume, read_block
from monai_apps.lung.model.candidates import Candidate, convert_logit_to_score, sort_by_score
from monai_apps.lung.model.networks import NoduleNetwork
from monai_apps.runtime.devices import DeviceContext

_MAX_CANDIDATE_COUNT = 32  # the others keep their score, which bounds the cost
_PATCH_SIZE = 32
_VOXELS_PER_BATCH = {"cpu": 400_000, "other": 4_000_000}  # a CPU is fastest within its cache
_AUGMENTATIONS = {(0, 1): (2, 2, 1), (0, 2): (0, 1, -2), (1, 2): (1, 0, 1)}  # flipped axes: shift in voxels


@torch.inference_mode()
def rescore_with_tta(
    candidates: list[Candidate],
    image: Volume,
    networks: Sequence[NoduleNetwork],
    device_context: DeviceContext,
) -> list[Candidate]:
    """Rescore the 32 best candidates by their mean peak logit over augmentations and networks.

    Args:
        candidates: By descending score.
        image: The HU from which their logits were computed.
        networks: Frozen networks.
        device_context: The device and precision.

    Returns:
        All candidates, by descending score.
    """
    top_candidates, patch_size, margin = (
        candidates[:_MAX_CANDIDATE_COUNT],
        networks[0].window or _PATCH_SIZE,
        networks[0].margin,
    )
    if not top_candidates:
        return candidates
    patches, masks = [], []
    for candidate in top_candidates:
        box_start, voxels = np.array([bounds.start for bounds in candidate.box]), candidate.voxels
        # The center of mass of a curved component can lie far from all its voxels.
        center = voxels[np.linalg.norm(voxels - image.to_index(candidate.center_lps), axis=1).argmin()]
        for axes, shift in _AUGMENTATIONS.items():
            start = center + shift - patch_size // 2
            patches.append(
                np.flip(read_block(image.array, start - margin, [patch_size + 2 * margin] * 3), axes)
            )
            masks.append(
                np.flip(read_block(candidate.mask, start - box_start, [patch_size] * 3, fill=0), axes)
            )
    batch_size = max(
        1, _VOXELS_PER_BATCH.get(device_context.device.type, _VOXELS_PER_BATCH["other"]) // patches[0].size
    )
    batches = torch.from_numpy(np.stack(patches)).to(device_context.device)[:, None].split(batch_size)
    outside = ~torch.from_numpy(np.stack(masks)).to(device_context.device)[:, None]
    logits = (
        torch.cat([device_context(batch.float(), network) for batch in batches]) for network in networks
    )
    peaks = torch.cat(
        [
            output.masked_fill(outside, -np.inf).reshape(len(top_candidates), len(_AUGMENTATIONS), -1).amax(2)
            for output in logits
        ],
        1,
    )
    rescored = [
        replace(candidate, probability=convert_logit_to_score(np.mean([candidate.peak, *augmented_peaks])))
        for candidate, augmented_peaks in zip(top_candidates, peaks.tolist(), strict=True)
    ]
    return sort_by_score(rescored + candidates[_MAX_CANDIDATE_COUNT:])

"""Distributes work over the ranks that `torchrun` starts. In a single process, these are plain loops.

Except for `get_rank_shard`, the functions are collective: every rank must call them in the same order.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any

import ignite.distributed as idist
import torch.distributed as dist
from torch import cuda

from monai_apps.errors import ConfigError, Refusal
from monai_apps.runtime.progress import track_progress

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # for the slowest shard; torchrun detects a rank that has exited


def init_process_group(device: str) -> None:
    """Under `torchrun`, initialize the process group and select this rank's GPU unless `device` is `cpu`."""
    if not dist.is_available() or not dist.is_torchelastic_launched() or dist.is_initialized():
        return
    gpu_count, rank_count = 0 if device == "cpu" else cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if 0 < gpu_count < rank_count:
        raise ConfigError(f"--nproc-per-node is {rank_count}; expected at most {gpu_count}, the GPU count.")
    idist.initialize("nccl" if gpu_count else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    atexit.register(idist.finalize)


def get_rank_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's strided shard of `items`, which may be empty."""
    return items[idist.get_rank() :: idist.get_world_size()]


def all_gather_results[Result](local_results: list[Result] | Refusal) -> list[Result]:
    """Return the results of all ranks, in the order of the items that `get_rank_shard` divided.

    Args:
        local_results: One picklable result per item of this rank's shard, or an error to raise on all ranks.
    """
    shards: list[Any] = [local_results] * idist.get_world_size()
    if len(shards) > 1:
        dist.all_gather_object(shards, local_results)
    for shard in shards:
        if isinstance(shard, Refusal):
            raise shard
    return list(chain(*zip_longest(*shards)))[: sum(map(len, shards))]


def distributed_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str = ""
) -> list[Result]:
    """Return `list(map(function, items))` on every rank. Each rank computes only its shard.

    Args:
        function: Returns a picklable result. A `Refusal` on one rank is raised on all.
        items: The same sequence on every rank.
        description: If not empty, the label of a progress bar on rank 0.
    """
    shard, shows_progress = get_rank_shard(items), description and not idist.get_rank()
    local_results: list[Result] | Refusal
    try:
        local_results = list(
            map(function, track_progress(shard, description, len(shard)) if shows_progress else shard)
        )
    except Refusal as error:
        local_results = error
    return all_gather_results(local_results)


def run_on_rank_zero[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function(*args)` on rank 0, and return its result or raise its `Refusal` on every rank."""
    return distributed_map(lambda _: function(*args), [None])[0]

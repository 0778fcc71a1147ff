"""The CPU and memory limits of this process: its affinity, its control groups and its Slurm allocation."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    """Return the number of CPUs for this process. Under `torchrun`, the local ranks divide them."""
    slurm_count = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    limits = [os.process_cpu_count() or 1, *([int(slurm_count)] if slurm_count.isdecimal() else [])]
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
        limits += [quota // period for quota, period in _read_cgroup_limits("cpu", file_names)]
    return max(1, min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def get_available_memory_bytes() -> int:
    """Return how much more memory this process can allocate."""
    limits = [psutil.virtual_memory().available]
    resident_bytes = psutil.Process().memory_info().rss
    for file_name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2, v1
        limits += [limit - resident_bytes for [limit] in _read_cgroup_limits("memory", [file_name])]
    return min(limits)


def _read_cgroup_limits(controller: str, file_names: list[str]) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for each control group that sets them. "max" and -1 set no limit."""
    for directory in _list_cgroup_directories(controller):
        with suppress(OSError):
            values = [value for name in file_names for value in (directory / name).read_text().split()]
            if values and all(value.isdecimal() for value in values):
                yield list(map(int, values))


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of this process's control group and of its ancestors, whose limits apply too."""
    directories = []
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount_point = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
                group_path = Path(group_name.lstrip("/"))
                directories += [mount_point / path for path in (group_path, *group_path.parents)]
    return directories

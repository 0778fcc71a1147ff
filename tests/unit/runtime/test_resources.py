import os

import pytest
import torch

from monai_apps.runtime import resources, threads
from monai_apps.runtime.devices import DeviceContext


@pytest.fixture(autouse=True)
def host_with_64_cpus(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected_count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_get_cpu_count_respects_cgroup_quota(tmp_path, membership, cgroup_files, expected_count):
    for name, text in (cgroup_files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.get_cpu_count() == expected_count


@pytest.mark.parametrize(
    ("environment", "expected_counts"),
    [
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "8"}, [4]),
        ({"SLURM_CPUS_ON_NODE": "8"}, [8]),
        ({"SLURM_CPUS_PER_TASK": "4", "OMP_NUM_THREADS": "32"}, []),
        ({}, []),
    ],
)
def test_device_context_limits_torch_threads_to_allocation(monkeypatch, environment, expected_counts):
    os.environ.update(environment)
    requested_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", requested_counts.append)
    monkeypatch.setattr(threads, "threadpool_limits", lambda *_: None)
    DeviceContext("cpu")
    assert requested_counts == expected_counts

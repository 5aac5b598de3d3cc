"""Eight ranks on 64 cores get eight threads each, however they were started and confined."""

import os

import pytest

from stoker.core import threads

SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x4)", "SLURM_NTASKS": "32", "SLURM_NNODES": "4"}
TORCHRUN = {"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "32"}
V1 = {"cpu,cpuacct/pod/cpu.cfs_quota_us": "6400000", "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}
V1_FREE = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
CASES = {  # The environment, the machine's cores, this rank's, its control groups, GPUs, and the threads.
    "alone": ({}, 64, 64, {"cpu.max": "max 100000", **V1_FREE}, 8, 32),
    "torchrun": (TORCHRUN, 64, 64, {}, 8, 8),
    "Lightning": ({"WORLD_SIZE": "8", "LOCAL_RANK": "3", "NODE_RANK": "0"}, 64, 64, {}, 0, 8),
    "Lightning on 4 nodes": ({"WORLD_SIZE": "32", "LOCAL_RANK": "3", "NODE_RANK": "0"}, 64, 64, {}, 8, 8),
    "srun": (SRUN, 64, 64, {}, 8, 8),
    "srun with binding": (
        {**SRUN, "SLURM_CPUS_ON_NODE": "64"},
        256,
        8,
        {"pod/task/cpuset.cpus.effective": "8-15"},
        8,
        8,
    ),
    "mpirun": ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 64, 32, {}, 8, 8),
    "cgroup v1": (TORCHRUN, 256, 256, V1, 8, 8),
    "cgroup v2, set on a parent": (TORCHRUN, 256, 256, {"pod/cpu.max": "6400000 100000"}, 8, 8),
    "pinned ranks": (TORCHRUN, 64, 8, {}, 8, 8),
    "a pinned container": (TORCHRUN, 256, 64, {"cpuset.cpus.effective": "0-31,128-159"}, 8, 8),
}


@pytest.mark.parametrize("case", CASES)
def test_default_threads(case, tmp_path, monkeypatch):
    environment, machine, allowed, files, gpus, expected = CASES[case]
    for name, text in {**files, "own": "4:cpu,cpuacct:/pod/task\n3:cpuset:/pod\n0::/pod/task\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_confinement", threads._confinement.__wrapped__)
    with monkeypatch.context() as patch:
        patch.setattr(threads.glob, "glob", lambda _: range(gpus))
        patch.setattr(os, "environ", environment)
        patch.setattr(os, "cpu_count", lambda: machine)
        patch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
        found = threads.default_threads()
    assert found == expected

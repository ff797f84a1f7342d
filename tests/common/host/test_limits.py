"""Limits on cores and memory, as containers, Slurm and systemd write them."""

import os

import pytest

from pscluster.common.host import limits

GIB, NO_LIMIT = 1 << 30, 9223372036854771712
SLURM = "system.slice/slurmstepd.scope/job_7"
LAYOUTS = {
    "a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}),
    "an ancestor in version 2": (
        f"0::/{SLURM}/step_0",
        {
            f"{SLURM}/step_0/cpu.max": "max 100000",
            f"{SLURM}/step_0/memory.max": "max",
            f"{SLURM}/cpu.max": "300000 100000",
            f"{SLURM}/memory.max": GIB,
            "system.slice/cpu.max": "800000 100000",
            "system.slice/memory.max": 2 * GIB,
        },
    ),
    "an ancestor in version 1": (
        "4:memory:/slurm/job_7/step_0\n3:cpuset:/other\n2:cpu,cpuacct:/slurm/job_7\n0::/",
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/cpu.cfs_quota_us": 150000,
            "cpu/slurm/cpu.cfs_period_us": 50000,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT,
            "memory/slurm/job_7/memory.limit_in_bytes": GIB,
        },
    ),
    "a container that sees the host's paths": (
        "4:memory:/docker/1f\n2:cpuacct,cpu:/docker/1f",
        {
            "cpu/cpu.cfs_quota_us": 300000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": GIB,
        },
    ),
}


def write(root, groups, files):
    paths = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in paths.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_counts(tmp_path, layout):
    root = write(tmp_path, *LAYOUTS[layout])
    assert (limits.usable_cores(root), limits.usable_memory(root)) == (3, GIB)


def test_without_control_groups_the_whole_host_counts(tmp_path):
    assert limits.usable_cores(tmp_path) == 16
    assert limits.usable_memory(tmp_path) == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@pytest.mark.parametrize(
    ("line", "names", "cache"),
    [
        ("0::/pod/own", ("pod/memory.max", "pod/memory.current", "pod/memory.stat"), "inactive_file"),
        (
            "4:memory:/pod",
            [f"memory/pod/memory.{name}" for name in ("limit_in_bytes", "usage_in_bytes", "stat")],
            "total_inactive_file",
        ),
    ],
)
def test_cached_files_count_as_free(tmp_path, line, names, cache):
    root = write(tmp_path, line, dict(zip(names, (1000, 900, f"anon 5\n{cache} 250"), strict=True)))
    assert limits.free_memory(root) == (350, 1000)

"""The cores and the memory that this process may use.

Containers, Slurm and systemd set their limits on the process's control group or on one of its ancestors, in
the files of version 2 or of version 1. The tightest limit counts.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
_VERSION_2 = ""
"""The lines of /proc/self/cgroup name their controllers, except for that of version 2."""
_QUOTA_FILES = {_VERSION_2: ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MEMORY_FILES = {
    _VERSION_2: ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""The files of the limit and of the usage, and the prefix of the counts in memory.stat."""


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's group and of its ancestors. In a container, only some exist."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controller / part for part in (own, *own.parents))


def usable_cores(root: Path = ROOT) -> int:
    """Returns the number of cores that this process may run on, or its quota of CPU time if that is less."""
    found = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for controller, names in _QUOTA_FILES.items():
        for folder in _groups(controller, root):
            with contextlib.suppress(OSError, ValueError):  # The group is absent, or its quota is "max".
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    found.append(math.ceil(quota / period))
    return min(found)


def _memories(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the available bytes and all bytes, of the host and of each group that has a limit."""
    import psutil

    host = psutil.virtual_memory()
    yield host.available, host.total
    for controller, (limit_file, usage_file, prefix) in _MEMORY_FILES.items():
        for folder in _groups(controller, root):
            try:
                limit = int((folder / limit_file).read_text())
            except (OSError, ValueError):  # The group is absent, or its limit is "max".
                continue
            used = 0
            with contextlib.suppress(OSError):  # A sandbox may show a limit and nothing else.
                used = int((folder / usage_file).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used -= sum(int(counts.get(prefix + cache, 0)) for cache in ("inactive_file", "active_file"))
            yield max(0, limit - used), limit


def usable_memory(root: Path = ROOT) -> int:
    """Returns the bytes of the host's memory, or a control group's limit if that is less."""
    return min(whole for _, whole in _memories(root))


def free_memory(root: Path = ROOT) -> tuple[int, int]:
    """Returns the bytes that are available, and of how many: on the host, or in a group that has fewer.

    Cached files count as available, since the kernel drops them before it kills a process.
    """
    return min(_memories(root))

"""The memory and cores that this process may use. A container or a Slurm job has less than its machine."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit, the usage, and the part of the usage that is only cached files.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), core_quota() or 2**31)


def core_quota() -> int | None:
    """The cores' worth of time that a cgroup allows, rounded up. More threads than this get throttled."""
    quotas = []
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process, with the memory that counts against it and can't be reclaimed."""
    for group in _groups("memory"):
        for limit_file, usage_file, cached in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((group / file).read_text()) for file in (limit_file, usage_file))
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                yield limit, used - sum(int(statistics.get(name, 0)) for name in cached)


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors. Slurm limits an ancestor, and a container sees only the root."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, group = GROUPS / controller if controllers else GROUPS, Path(path.lstrip("/"))
                yield from (root / folder for folder in (group, *group.parents))

"""The cores, memory and file descriptors that this process may use, within any cgroup limits."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
MAX_DESCRIPTORS = 1 << 16


def usable_cores(root: Path = ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            # Rounded down: a thread beyond the quota would stall the others at every step.
            limits.append(max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return min(limits)


def free_memory_bytes(root: Path = ROOT) -> int:
    available_kb = _named_value(root / "proc/meminfo", "MemAvailable:")
    # macOS has no MemAvailable, so there half of the physical memory counts as free.
    limits = [available_kb * 1024 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            # The page cache (such as the checkpoint just read) is reclaimable, so counts as free.
            stat = group / "memory.stat"
            held = sum(_named_value(stat, name) for name in ("anon", "shmem", "total_rss"))
            limits.append(max(0, int(limit[0]) - held))
    return min(limits)


def raise_descriptor_limit() -> int:
    """Raises the soft limit on open files, which is often 256 or 1,024, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max(soft, wanted)
    with contextlib.suppress(ValueError, OSError):  # macOS allows less than its hard limit says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _named_value(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0

"""The cores and the memory that this process may really use, container limits included."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

UNCHECKED_BYTES = 1 << 24  # an allocation up to this is not worth asking the system about

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The affinity mask's cores, capped by the CPU quota of the process's cgroup and its ancestors."""
    cores = len(allowed_cpus())
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that can be taken without swapping or passing a cgroup's limit."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The kernel drops cached files before it refuses memory.
            cache = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("active_file", "inactive_file"))
            free = min(free, int(limit[0]) - int(used[0]) + cache)
    return max(free, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders that may hold a limit on this process, under cgroup v1 or v2."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

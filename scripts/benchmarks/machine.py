"""The cores that the limit and the peers are given."""

from __future__ import annotations

import math
import os
from pathlib import Path

_QUOTA_FILES = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # of cgroup v2, and the two of v1


def usable_cpus() -> list[int]:
    """The CPUs that this process may run on, but no more of them than its container's quota can keep busy."""
    cpus = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    paths = (Path("/sys/fs/cgroup", name) for name in _QUOTA_FILES)
    quota = [word for path in paths if path.exists() for word in path.read_text().split()]
    return cpus[: math.ceil(int(quota[0]) / int(quota[1]))] if quota and quota[0].isdigit() else cpus


CORES = len(usable_cpus())

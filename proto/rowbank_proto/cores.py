"""How many cores a process may really use."""

import contextlib
import os
from pathlib import Path

MOST_THREADS = 8  # By default. A call has too little work for more.


def usable_cores(root: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of the machine's cores, the process's affinity and its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores


def default_threads(shards: int = 1) -> int:
    """For each of that many shards that share these cores."""
    return min(max(usable_cores() // shards, 1), MOST_THREADS)

"""One pool of threads for every model run in the process, so that concurrent queries never oversubscribe the cores."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_pools: dict[int, ThreadPoolExecutor] = {}


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, capped by its container's CPU limit (cgroup v2 or v1)."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def shared_pool() -> ThreadPoolExecutor:
    """Work given to it must not itself wait for the pool."""
    pid = os.getpid()  # A forked child inherits the pool but none of its threads.
    if pid not in _pools:
        _pools.setdefault(pid, ThreadPoolExecutor(usable_cores(), thread_name_prefix="crag-model"))
    return _pools[pid]

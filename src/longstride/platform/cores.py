"""Reads the CPU topology, and counts the threads that this process can keep busy."""

import os
from pathlib import Path

import psutil

from longstride.platform.cgroup import find_cgroup_folders
from longstride.platform.replica import this_replica

TOPOLOGY = Path("/sys/devices/system/cpu")

# The files that together hold a quota and then its period, in cgroup v2 and v1.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def count_usable_cores() -> int:
    """Counts the physical cores in the affinity mask, up to this replica's whole cores of any CPU quota."""
    num_cores = _count_physical_cores()
    for folder in find_cgroup_folders("cpu"):
        quota = _read_quota(folder)
        if quota is not None:
            num_cores = min(num_cores, int(quota / this_replica().dp_size))
    return max(1, num_cores)


def count_allowed_cpus() -> int:
    """Counts the logical CPUs in the affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def physical_core(cpu: int) -> str:
    """Returns a key that the logical CPUs of one physical core share."""
    try:
        return (TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def numa_node(cpu: int) -> str:
    """Returns the name of a logical CPU's NUMA node, which is empty if the system does not say."""
    node = next((TOPOLOGY / f"cpu{cpu}").glob("node[0-9]*"), None)
    return node.name if node else ""


def _count_physical_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len({physical_core(cpu) for cpu in os.sched_getaffinity(0)})
    return psutil.cpu_count(logical=False) or 1


def _read_quota(folder: Path) -> float | None:
    """Returns a cgroup's CPU quota in cores, if it has one. For none, v2 writes "max" and v1 writes -1."""
    for files in _QUOTA_FILES:
        try:
            text = " ".join((folder / file).read_text() for file in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue
        return quota / period if quota > 0 else None
    return None

"""How many threads this process can keep busy."""

import os
from pathlib import Path

import psutil

from longstride.platform.cgroup import cgroup_folders

TOPOLOGY = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """The physical cores in the affinity mask, capped by the whole cores in any CPU quota."""
    quotas = [quota for folder in cgroup_folders("cpu") if (quota := _quota(folder))]
    return max(1, min([_physical_cores(), *map(int, quotas)]))


def allowed_cpus() -> int:
    """The logical CPUs in the affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    return len({siblings(cpu) for cpu in os.sched_getaffinity(0)})


def siblings(cpu: int) -> str:
    try:
        return (TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quota(folder: Path) -> float | None:
    """In cores. Version 2 writes "max" for no quota, and version 1 writes -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
        except (OSError, ValueError):
            continue
        return quota / period if quota > 0 else None
    return None

"""Finds how much host memory this process may use."""

import resource
from pathlib import Path
from typing import NamedTuple

import psutil

from longstride.errors import LongstrideError
from longstride.platform.cgroup import find_cgroup_folders
from longstride.platform.replica import this_replica


class Memory(NamedTuple):
    """Amounts of memory, in bytes."""

    free: int
    total: int


class ProcessLimit(NamedTuple):
    """A limit that ulimit has set on this process's memory."""

    command: str  # the shell command that sets it, as in "ulimit -v 4000000"
    used: int
    total: int

    @property
    def free(self) -> int:
        """The bytes that are left for weights and caches, which may be negative."""
        return self.total - self.used - _LATER_MAPPINGS_BYTES


class _Rlimit(NamedTuple):
    resource: int
    command: str
    usage_field: str  # of psutil's memory_info


_RLIMITS = (
    _Rlimit(resource.RLIMIT_AS, "ulimit -v", "vms"),
    _Rlimit(resource.RLIMIT_DATA, "ulimit -d", "data"),
)
# These limits also count what is mapped and hardly touched. Serving maps this much more after the caches are sized:
# libraries, the stacks and heaps of threads, and one deep stack on which grammars compile.
_LATER_MAPPINGS_BYTES = 768 * 2**20

# For cgroup v2 and v1: the file with the limit, and the key in memory.stat of the memory that cannot be reclaimed.
_CGROUP_USAGE_KEYS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}

# torch, C++, the dynamic loader and `threading` have no exception type for a lack of memory, only these messages.
_OUT_OF_MEMORY_MESSAGES = (
    "allocate memory",
    "out of memory",
    "bad_alloc",
    "failed to map segment",
    "cannot map zero-fill pages",
    "can't start new thread",
)


def host_memory(local_world_size: int = 1) -> Memory:
    """Returns the host's memory, or less under a container or ulimit. All replicas' ranks share what is free."""
    host = psutil.virtual_memory()
    free = host.available
    total = host.total

    for folder in find_cgroup_folders("memory"):
        cgroup = _read_cgroup_memory(folder)
        if cgroup:
            free = min(free, cgroup.free)
            total = min(total, cgroup.total)
    free //= local_world_size * this_replica().dp_size

    for limit in process_limits():
        free = min(free, max(0, limit.free))
        total = min(total, limit.total)
    return Memory(free, total)


def process_limits() -> list[ProcessLimit]:
    """Lists the limits that ulimit has set on this process's memory."""
    limits = []
    for rlimit in _RLIMITS:
        soft_limit, _ = resource.getrlimit(rlimit.resource)
        if soft_limit == resource.RLIM_INFINITY:
            continue
        used = getattr(psutil.Process().memory_info(), rlimit.usage_field, 0)
        limits.append(ProcessLimit(f"{rlimit.command} {soft_limit // 1024}", used, soft_limit))
    return limits


def check_process_limits() -> None:
    """Refuses a limit that leaves no room for any model, because some libraries abort when memory runs out."""
    for limit in process_limits():
        if limit.free <= 0:
            needed_kib = (limit.used + _LATER_MAPPINGS_BYTES) // 1024
            raise LongstrideError(
                f"too little memory under `{limit.command}`; raise it to {needed_kib} plus the model's size in KiB"
            )


def ulimit_advice() -> str:
    """Returns the first remedy for a lack of memory, which ends in "or ". It is empty if the process has no limit."""
    return "".join(f"raise the limit of `{limit.command}`, or " for limit in process_limits())


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether an error from Python, torch, the system or its dynamic loader means that memory ran out."""
    if isinstance(error, MemoryError):
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_MESSAGES)


def _read_cgroup_memory(folder: Path) -> Memory | None:
    """Returns the memory under a cgroup's limit, if it has one. The page cache counts as free."""
    for limit_file, usage_key in _CGROUP_USAGE_KEYS.items():
        try:
            limit = int((folder / limit_file).read_text())
            stat_lines = (folder / "memory.stat").read_text().splitlines()
            stats = dict(line.split() for line in stat_lines)
            used = int(stats[usage_key])
        except (OSError, ValueError, KeyError):
            continue
        return Memory(free=max(0, limit - used), total=limit)
    return None

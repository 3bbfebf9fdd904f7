"""How much memory this process may use."""

import resource
from pathlib import Path
from typing import NamedTuple

import psutil

from longstride.errors import LongstrideError
from longstride.platform.cgroup import cgroup_folders

# Each limit on one process, the shell's name for it, and the figure of psutil's that it bounds.
_PROCESS_LIMITS = ((resource.RLIMIT_AS, "ulimit -v", "vms"), (resource.RLIMIT_DATA, "ulimit -d", "data"))
# These limits also count what is mapped and hardly touched. Serving maps this much more after the caches are sized:
# libraries, the stacks and heaps of threads, and one deep stack on which grammars compile.
_MAPPED_LATER = 768 * 2**20
_OUT_OF_MEMORY = (
    "allocate memory",
    "out of memory",
    "bad_alloc",
    "failed to map segment",
    "cannot map zero-fill pages",
    "can't start new thread",
)


class Memory(NamedTuple):
    free: int
    total: int


def host_memory(ranks: int = 1) -> Memory:
    """The host's memory, or less where a container or ulimit limits it. What is free is split among its `ranks`."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for folder in cgroup_folders("memory"):
        if limited := _limited(folder):
            free, total = min(free, limited.free), min(total, limited.total)
    free //= ranks
    for limit in process_limits():
        free = min(free, max(0, limit.left - _MAPPED_LATER))
        total = min(total, limit.total)
    return Memory(free, total)


class ProcessLimit(NamedTuple):
    command: str  # the shell's, which sets it
    left: int
    total: int


def process_limits() -> list[ProcessLimit]:
    """The limits that ulimit has set on this process's memory."""
    limits = []
    for kind, command, figure in _PROCESS_LIMITS:
        total, _ = resource.getrlimit(kind)
        if total != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), figure, 0)
            limits.append(ProcessLimit(f"{command} {total // 1024}", total - used, total))
    return limits


def check_process_limits() -> None:
    """Refuses a limit that leaves no room for any model, since some libraries abort when memory runs out."""
    for limit in process_limits():
        if limit.left <= _MAPPED_LATER:
            needed = (limit.total - limit.left + _MAPPED_LATER) // 1024
            raise LongstrideError(
                f"too little memory under `{limit.command}`; raise it to {needed} plus the model's size in KiB"
            )


def ulimit_advice() -> str:
    """The first remedy for a lack of memory, which ends in "or ". It is empty if the process has no limit."""
    return "".join(f"raise the limit of `{limit.command}`, or " for limit in process_limits())


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error of Python, torch, the system or its library loader says that memory ran out."""
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def _limited(folder: Path) -> Memory | None:
    for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        try:
            limit = int((folder / limit_file).read_text())
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return Memory(max(0, limit - int(usage[used_key])), limit)  # cached files can be dropped, so they are free
        except (OSError, ValueError, KeyError):
            continue
    return None

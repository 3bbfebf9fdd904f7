"""How much memory this process may use."""

from pathlib import Path
from typing import NamedTuple

import psutil

from longstride.kernels.cgroup import cgroup_folders


class Memory(NamedTuple):
    free: int
    total: int


def host_memory() -> Memory:
    """The host's memory, or less where a container limits it."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    for folder in cgroup_folders("memory"):
        if limited := _limited(folder):
            free, total = min(free, limited.free), min(total, limited.total)
    return Memory(free, total)


def _limited(folder: Path) -> Memory | None:
    for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        try:
            limit = int((folder / limit_file).read_text())
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return Memory(max(0, limit - int(usage[used_key])), limit)  # cached files can be dropped, so they are free
        except (OSError, ValueError, KeyError):
            continue
    return None

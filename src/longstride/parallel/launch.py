"""Which rank a process is. This imports no torch, so that a command can ask before it opens a port."""

import os
from typing import NamedTuple

from longstride.errors import LongstrideError


class Place(NamedTuple):
    rank: int
    local_rank: int
    local_size: int  # the ranks on this host
    launched: bool = False  # by torchrun, and not by rank 0


def find_place(size: int) -> Place:
    """A model on one rank ignores torchrun, so that each of its processes can load one."""
    if size == 1 or not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return Place(0, 0, size)
    rank, world, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if world != size:
        raise LongstrideError(f"torchrun started {world} ranks, and --tp-size is {size}; use --tp-size {world}")
    return Place(rank, local_rank, local_size, launched=True)

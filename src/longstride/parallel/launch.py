"""Finds which rank this process is. It imports no torch, so that a command can ask before it opens a port."""

import os
from typing import NamedTuple

from longstride.errors import LongstrideError
from longstride.platform.replica import this_replica

_TORCHRUN_VARIABLES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"}


class RankPlacement(NamedTuple):
    """The position of a process among the ranks, and among those on its host."""

    rank: int
    local_rank: int
    local_world_size: int  # the number of ranks on this host
    is_under_torchrun: bool = False  # whether torchrun started the ranks; otherwise the driver starts them

    @property
    def gpu_index(self) -> int:
        """Replicas take the host's GPUs in order, and so do the ranks of each."""
        return this_replica().dp_rank * self.local_world_size + self.local_rank


def find_rank_placement(world_size: int) -> RankPlacement:
    """Reads torchrun's environment, if there is one. Otherwise this process is the driver.

    A model on one rank ignores torchrun, so that each of torchrun's processes can load a model of its own.
    """
    is_under_torchrun = _TORCHRUN_VARIABLES.issubset(os.environ)
    if world_size == 1 or not is_under_torchrun:
        return RankPlacement(rank=0, local_rank=0, local_world_size=world_size)

    num_started = int(os.environ["WORLD_SIZE"])
    if num_started != world_size:
        raise LongstrideError(
            f"torchrun started {num_started} ranks, and --tp-size is {world_size}; use --tp-size {num_started}"
        )
    return RankPlacement(
        rank=int(os.environ["RANK"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_world_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        is_under_torchrun=True,
    )

"""Tells a process which of a server's replicas it belongs to, so that it takes only that replica's share of the host.

The answer is in the environment, which a replica's TP workers inherit.
"""

import os
from typing import NamedTuple

_VARIABLE = "LONGSTRIDE_REPLICA"


class Replica(NamedTuple):
    """One of the engines of `--dp-size`."""

    dp_rank: int = 0
    dp_size: int = 1

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: f"{self.dp_rank}/{self.dp_size}"}


def this_replica() -> Replica:
    """Returns this process's replica. Without `--dp-size` that is the only one."""
    dp_rank, dp_size = os.environ.get(_VARIABLE, "0/1").split("/")
    return Replica(int(dp_rank), int(dp_size))

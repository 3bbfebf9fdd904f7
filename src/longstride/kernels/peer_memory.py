"""Buffers in GPU memory that all ranks of a group map, and through which small collectives pass.

A buffer is divided into *lanes*, and program p of a collective's kernel talks only to the other ranks' program p, in
lane p. It begins with each lane's counters, an int64 for each sender. Then each lane has two inboxes, which hold one
message from each sender. `triton.collectives.peer_rounds` has the protocol.
"""

from typing import NamedTuple

from torch import Tensor

MAX_PEERS = 16
NUM_LANES = 128
LANE_COUNTER_BYTES = 8 * MAX_PEERS
MESSAGE_BYTES = 16 * 1024  # a token's hidden state must fit


class PeerMemory(NamedTuple):
    """One rank's view of a group's buffers, which start as zeros."""

    rank: int
    addresses: tuple[int, ...]  # of each rank's buffer, in this process
    interrupt_flag: Tensor  # int32 [1] in pinned memory; once the host sets it, no kernel waits for a peer


def peer_buffer_bytes(num_ranks: int) -> int:
    return NUM_LANES * (LANE_COUNTER_BYTES + 2 * num_ranks * MESSAGE_BYTES)

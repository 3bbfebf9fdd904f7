"""Records an exchange between ranks: as a native call if they share memory, and otherwise as a call of Python."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from longstride.kernels.communicator import SHARED_BUFFER_LINE, Communicator
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.recording import ABSENT, Recording, require

MOST_PARTS = 3


def record_exchange(r: Recording, parts: Sequence[Tensor], peers: Communicator, live: Tensor) -> list[Tensor]:
    require(0 < len(parts) <= MOST_PARTS, f"one to {MOST_PARTS} tensors to exchange")
    first = parts[0]
    rows, receivers = len(first), (peers.size,) if first.dim() == 3 else ()
    require(first.itemsize == 4 and all(part.dtype == first.dtype for part in parts), "one 32-bit type to exchange")
    results = [r.result(rows, peers.size, part.shape[-1]) for part in parts]
    parcels = [
        _native.Parcel(r.tensor(part.view(torch.float32), rows, *receivers, part.shape[-1]), r.tensor(out, *out.shape))
        for part, out in zip(parts, results, strict=True)
    ]
    results = [out.view(first.dtype) for out in results]
    if peers.shared_buffer is None:
        r.call(partial(_through_peers, peers, len(parts)), live, *parts, *results)
    else:
        nbytes = len(peers.shared_buffer)
        require(0 <= peers.rank < peers.size, "a rank that is one of the ranks")
        require(nbytes >= SHARED_BUFFER_LINE * (1 + peers.size + peers.size**2), "a larger mailbox")
        mailbox = _native.Mailbox(r.dense(peers.shared_buffer, torch.uint8, nbytes), nbytes, peers.rank, peers.size)
        a, b, c, *_ = *parcels, *[_native.Parcel(ABSENT, ABSENT)] * MOST_PARTS
        r.program.exchange(a, b, c, mailbox, r.live(live, rows))
    return results


def _through_peers(peers: Communicator, count: int, live: Tensor, *tensors: Tensor) -> None:
    """`tensors` are `count` parts, then their results."""
    if rows := int(live):
        received = peers.exchange([part[:rows] for part in tensors[:count]])
        for out, part in zip(tensors[count:], received, strict=True):
            out[:rows] = part

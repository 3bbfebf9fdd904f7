"""The protocol by which the programs of one lane exchange messages through `PeerMemory`.

In round r of its lane, a program

1. writes a message into inbox r % 2 of each rank;
2. sets its counter to r on each rank, after a fence;
3. waits until all counters in its own buffer have reached r, and reads its inbox.

Counters only grow, and a program's own says which round comes next, so a graph needs no argument that changes. No
message is overwritten too early: whoever writes in round r + 2 has seen every peer in round r + 1, which a peer enters
only after reading round r. Remote memory is only ever stored to, so the link needs no atomics.

All ranks give a lane the same work, since their grids and `num_tokens` are equal. A grid has at most one program for
each SM, so that no program waits for one that cannot start.

A wait has no deadline, as a peer may be paused. The watchdog ends it through the interrupt flag, and the engine then
uses no result.
"""

import triton.language as tl

from longstride.kernels import peer_memory
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, on_nvidia

MESSAGE_BYTES = tl.constexpr(peer_memory.MESSAGE_BYTES)
_LANE_COUNTER_BYTES = tl.constexpr(peer_memory.LANE_COUNTER_BYTES)
_ALL_COUNTER_BYTES = tl.constexpr(peer_memory.NUM_LANES * peer_memory.LANE_COUNTER_BYTES)
_POLLS_PER_INTERRUPT_CHECK = tl.constexpr(256)  # that flag is on the far side of the bus
_ON_THREAD_0 = tl.constexpr("{.reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u32 $0, 0; @p ")


def lane_grid(gpu: Gpu, num_items: int) -> tuple[int]:
    return gpu.persistent_grid(min(num_items, peer_memory.NUM_LANES), programs_per_sm=1)


@device_function
def latest_round(buffers, RANK: tl.constexpr):
    """Returns the number of rounds that this lane has had. `buffers` are the addresses of a `PeerMemory`."""
    return tl.load(_counters_ptr(buffers[RANK]) + RANK, volatile=True)


@device_function
def message_ptr(buffer, round, sender, NUM_RANKS: tl.constexpr, DTYPE: tl.constexpr):
    """Returns where a sender's message of this round lies in a buffer. The next sender's is MESSAGE_BYTES further."""
    inbox = 2 * tl.program_id(0) + round % 2
    address = buffer + _ALL_COUNTER_BYTES + (inbox * NUM_RANKS + sender) * MESSAGE_BYTES
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@device_function
def publish_and_wait(buffers, interrupt_flag_ptr, round, RANK: tl.constexpr):
    """Ends the writing of this round's messages, and returns when those of all ranks can be read."""
    NUM_RANKS: tl.constexpr = len(buffers)
    tl.debug_barrier()
    _fence()
    for index in tl.static_range(1, NUM_RANKS + 1):
        _store_counter(_counters_ptr(buffers[(RANK + index) % NUM_RANKS]) + RANK, round)

    # Each warp polls all counters with one load.
    counter_ptrs = _counters_ptr(buffers[RANK]) + tl.arange(0, 32) % NUM_RANKS
    num_polls = tl.full((), 0, tl.int32)
    is_interrupted = 0
    while (tl.min((_load_counters(counter_ptrs) >= round).to(tl.int32)) | is_interrupted) == 0:
        num_polls += 1
        if num_polls % _POLLS_PER_INTERRUPT_CHECK == 0:
            is_interrupted = tl.load(interrupt_flag_ptr, volatile=True)
    tl.debug_barrier()


@device_function
def _counters_ptr(buffer):
    return (buffer + tl.program_id(0) * _LANE_COUNTER_BYTES).to(tl.pointer_type(tl.int64))


@device_function
def _fence():
    """After a barrier, it orders the whole program's accesses before thread 0's later stores, for every GPU."""
    if on_nvidia(7):
        tl.inline_asm_elementwise(_ON_THREAD_0 + "fence.acq_rel.sys;}", "=r", [], tl.int32, is_pure=False, pack=1)


@device_function
def _store_counter(ptr, value):
    if on_nvidia(7):
        STORE: tl.constexpr = _ON_THREAD_0 + "st.relaxed.sys.global.b64 [$1], $2;}"
        tl.inline_asm_elementwise(STORE, "=r,l,l", [ptr, value], tl.int32, is_pure=False, pack=1)
    else:
        tl.store(ptr, value)


@device_function
def _load_counters(ptrs):
    if on_nvidia(7):
        LOAD: tl.constexpr = "ld.acquire.sys.global.b64 $0, [$1];"
        counters = tl.inline_asm_elementwise(LOAD, "=l,l", [ptrs], tl.int64, is_pure=False, pack=1)
    else:
        counters = tl.load(ptrs, volatile=True)
    return counters

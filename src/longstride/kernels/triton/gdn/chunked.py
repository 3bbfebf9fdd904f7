"""The gated delta rule over prompt rows, a chunk at a time.

Let G be the running sum of log decays in a chunk, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before it.
The updates U (row i is what token i adds to the state, along its key) solve a triangular system:

    (I + beta * (K K^T * D, below the diagonal)) U = beta * (V - exp(G) * K S)
    reads = exp(G) * Q S + (Q K^T * D) U
    S     = exp(G[last]) * S + K^T (D[last] * U)

`_prepare` computes all that does not depend on S, for every chunk at once. `_scan` then walks each row. The norms of
Q and K are folded into the factors, so both reach the tensor cores unrounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.gdn.inputs import DeltaInputs, DeltaShape, gates, load_each, load_rates, unit_scale
from longstride.kernels.triton.gdn.state import load_state, store_state
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.metadata import count, piece
from longstride.kernels.triton.primitives import (
    device_function,
    dot,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    round_to,
    store_rounded,
    to_float32,
)
from longstride.kernels.triton.tensors import head_ptr


def scan(gpu: Gpu, x: DeltaInputs, shape: DeltaShape, state: Tensor, layout: Layout, chunk: int) -> Tensor:
    """q @ S for each prompt token: float32 [tokens, value heads, value size]."""
    tokens, like = layout.max_tokens, x.v.data
    solve, mix = (like.new_empty(tokens, shape.heads, chunk) for _ in range(2))
    factors = like.new_empty(tokens, shape.heads, 4, dtype=torch.float32)
    reads = like.new_empty(tokens, shape.heads, shape.value_size, dtype=torch.float32)
    chunks = triton.cdiv(tokens, chunk)
    gpu.launch(
        _prepare, gpu.persistent_grid(chunks * shape.heads, 8),
        x, solve, mix, factors, layout.backend_metadata.prompt_chunks, *shape, chunk, chunk.bit_length() - 1,
    )  # fmt: skip
    values = gpu.block_size(32, interpreted=triton.next_power_of_2(shape.value_size))
    gpu.launch(
        _scan, gpu.persistent_grid(chunks * shape.heads * triton.cdiv(shape.value_size, values), 2),
        x, solve, mix, factors, state, state.stride(0), reads, layout.backend_metadata.prompt_rows, *shape,
        chunk, values,
        num_stages=2 if gpu.fits_hopper_tiles else 1,
    )  # fmt: skip
    return reads


@triton.jit
def _prepare(
    x, solve, mix, factors, work,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents()
    lane = tl.arange(0, CHUNK)
    i, j = lane[:, None], lane[None, :]
    dim = tl.arange(0, KEYS)[None, :]
    for item in tl.range(tl.program_id(0), count(work) * HEADS, tl.num_programs(0), num_stages=1):
        pdl_wait()
        start, position, remaining, _slot = piece(work, item // HEADS)
        head = item % HEADS
        length = tl.minimum(remaining, CHUNK - position % CHUNK)
        q = tl.load(head_ptr(x.q, start + i, head // GROUP) + dim, (i < length) & (dim < KEY_SIZE), 0.0)
        k = tl.load(head_ptr(x.k, start + i, head // GROUP) + dim, (i < length) & (dim < KEY_SIZE), 0.0)
        a, b = load_each(x.a, start + lane, head, lane < length), load_each(x.b, start + lane, head, lane < length)
        log_decay, beta = gates(a, b, load_rates(x, head), lane < length)
        q_scale, k_scale = unit_scale(to_float32(q), 1) * KEY_SIZE**-0.5, unit_scale(to_float32(k), 1)
        running = tl.cumsum(log_decay, 0)
        last = tl.sum(tl.where(lane == length - 1, running, 0))
        decay = tl.exp(tl.where(j <= i, running[:, None] - running[None, :], -float("inf"))) * k_scale[None, :]

        place = (start + lane).to(tl.int64) * HEADS + head
        tl.store(factors + place * 4, tl.exp(running) * q_scale, lane < length)
        tl.store(factors + place * 4 + 1, tl.exp(running) * k_scale, lane < length)
        tl.store(factors + place * 4 + 2, tl.exp(last - running) * k_scale, lane < length)
        tl.store(factors + place * 4 + 3, tl.exp(last), lane < length)
        store_rounded(mix + place[:, None] * CHUNK + j, dot(q, tl.trans(k)) * decay * q_scale[:, None], i < length)
        below = tl.where(j < i, dot(k, tl.trans(k)) * decay * (beta * k_scale)[:, None], 0)
        inverse = _invert(below, i, j, LEVELS, "ieee" if k.dtype == tl.float32 else None)
        store_rounded(solve + place[:, None] * CHUNK + j, inverse * beta[None, :], i < length)
    pdl_exit()


@device_function
def _invert(below, i, j, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """(I + below)^-1, by doubling the inverted blocks on the diagonal. A power series would cancel ruinously."""
    inverse = tl.where(i == j, 1, tl.where(i ^ j == 1, -below, 0))
    for level in range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, below, 0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _scan(
    x, solve, mix, factors, states, state_stride, reads, work,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
    CHUNK: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """An item is VALUES columns of one head's state, along one row."""
    pdl_launch_dependents()
    dtype: tl.constexpr = solve.dtype.element_ty
    BLOCKS: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dim = tl.arange(0, KEYS)
    for item in range(tl.program_id(0), count(work) * HEADS * BLOCKS, tl.num_programs(0)):
        pdl_wait()
        start, position, remaining, slot = piece(work, item // (HEADS * BLOCKS))
        head = item // BLOCKS % HEADS
        first = item % BLOCKS * VALUES
        column = first + tl.arange(0, VALUES)[None, :]
        saved = states + slot.to(tl.int64) * state_stride + head * KEY_SIZE * VALUE_SIZE
        state = tl.trans(load_state(saved, first, position > 0, (KEY_SIZE, VALUE_SIZE), KEYS, VALUES))
        for cut in range(-(position % CHUNK), remaining, CHUNK):
            offset = tl.maximum(cut, 0)
            live = i < tl.minimum(cut + CHUNK, remaining) - offset
            token = start + offset + i
            place = token.to(tl.int64) * HEADS + head
            q = tl.load(head_ptr(x.q, token, head // GROUP) + dim[None, :], live & (dim[None, :] < KEY_SIZE), 0.0)
            k = tl.load(head_ptr(x.k, token, head // GROUP) + dim[None, :], live & (dim[None, :] < KEY_SIZE), 0.0)
            v = tl.load(head_ptr(x.v, token, head) + column, live & (column < VALUE_SIZE), 0.0)
            q_factor = tl.load(factors + place * 4, live, 0.0)
            k_factor = tl.load(factors + place * 4 + 1, live, 0.0)
            tail = tl.load(factors + place * 4 + 2, live, 0.0)
            decay = tl.load(factors + ((start + offset).to(tl.int64) * HEADS + head) * 4 + 3)

            before = round_to(state, dtype)
            errors = round_to(to_float32(v) - k_factor * dot(k, before), dtype)
            updates = dot(tl.load(solve + place * CHUNK + j, live, 0.0), errors)
            read = dot(tl.load(mix + place * CHUNK + j, live, 0.0), round_to(updates, dtype), q_factor * dot(q, before))
            state = dot(tl.trans(k), round_to(tail * updates, dtype), state * decay)
            tl.store(reads + place * VALUE_SIZE + column, read, live & (column < VALUE_SIZE))
        tl.debug_barrier()
        store_state(saved, first, tl.trans(state), (KEY_SIZE, VALUE_SIZE))
    pdl_exit()

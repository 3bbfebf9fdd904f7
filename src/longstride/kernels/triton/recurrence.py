"""The gated delta rule over generated rows, a token at a time, and the gated norm that ends the rule for all rows."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.interface import Norm
from longstride.kernels.layout import Layout
from longstride.kernels.triton.delta_inputs import DeltaInputs, DeltaShape, load_gates, unit_scale
from longstride.kernels.triton.launch import Card
from longstride.kernels.triton.locate import count, drafting, piece
from longstride.kernels.triton.norm import rms_scale
from longstride.kernels.triton.primitives import (
    admit_next,
    await_previous,
    device_function,
    leave,
    settled,
    silu,
    store,
    widen,
)
from longstride.kernels.triton.tensors import by_head, head_at


def recur(
    card: Card, x: DeltaInputs, shape: DeltaShape, z: Tensor, norm: Norm, state: Tensor, held: Tensor,
    scanned: Tensor, layout: Layout, chunk: int,
) -> Tensor:  # fmt: skip
    """`scanned` is the scan's result. Finishing it here spares every step a launch."""
    out = z.new_empty(layout.max_tokens, shape.heads * shape.value_size)
    values = triton.next_power_of_2(shape.value_size)
    # Where a thread holds one inexact product of a sum, fusing it into the exchange with its neighbour gives the two
    # different bits. A draft's note keeps only one thread's update, so folding it in would not repeat the step.
    fuse = shape.keys >= 128 and values >= 128 and z.element_size() == 2
    items = max(layout.max_rows, layout.max_tokens // chunk) * shape.heads
    crowded = items > card.processors and shape.keys * values <= 16384  # two programs then share a processor
    card.launch(
        _recur, card.grid(items, 16),
        x, state, state.stride(0), held, held.shape[1], scanned, (by_head(z), norm.weight, norm.eps, out),
        layout.plan.generated_rows, layout.plan.prompt_chunks, *shape, values, chunk, min(chunk, 32),
        num_warps=8 if shape.keys * values >= 16384 else 4, num_stages=1,
        enable_fp_fusion=fuse, **card.registers(16 if crowded else 8),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["most_drafts"])
def _recur(
    x, states, state_stride, held, most_drafts, scanned, result, rows, chunks,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A draft's note, in `held`, is what it did to the state: its key, its update and its decay."""
    NOTE: tl.constexpr = KEY_SIZE + VALUE_SIZE + 1
    dim = tl.arange(0, KEYS)[:, None]
    column = tl.arange(0, VALUES)[None, :]
    inside = (dim < KEY_SIZE) & (column < VALUE_SIZE)
    row_count, chunk_count = count(rows), count(chunks)
    for item in range(tl.program_id(0), row_count * HEADS, tl.num_programs(0)):
        start, position, length, slot = piece(rows, item // HEADS)
        head = item % HEADS
        saved = states + slot.to(tl.int64) * state_stride + head * KEY_SIZE * VALUE_SIZE + (dim * VALUE_SIZE + column)
        state = settled(saved, tl.where(position > 0, inside, False), 0.0)
        drafts, accepted = drafting(rows, item // HEADS)
        notes = held + (slot.to(tl.int64) * most_drafts * HEADS + head) * NOTE
        for draft in range(accepted):
            note = notes + draft * (HEADS * NOTE)
            state = tl.fma(
                settled(note + dim, dim < KEY_SIZE, 0.0),
                settled(note + KEY_SIZE + column, column < VALUE_SIZE, 0.0),
                state * settled(note + NOTE - 1),
            )
        tl.debug_barrier()  # new notes overwrite those
        await_previous()
        admit_next()
        for step in range(length):
            token = start + step
            q = widen(tl.load(head_at(x.q, token, head // GROUP) + dim, dim < KEY_SIZE, 0.0))
            k = widen(tl.load(head_at(x.k, token, head // GROUP) + dim, dim < KEY_SIZE, 0.0))
            v = widen(tl.load(head_at(x.v, token, head) + column, column < VALUE_SIZE, 0.0))
            gate = _load_gate(result, token, head, column, column < VALUE_SIZE, VALUE_SIZE)
            log_decay, beta = load_gates(x, token, head, length > 0)
            q_scale, k_scale = unit_scale(q, None) * KEY_SIZE**-0.5, unit_scale(k, None)
            decay = tl.exp(log_decay)
            update = tl.fma(-k_scale * decay, tl.sum(k * state, 0, keep_dims=True), v) * (beta * k_scale)
            state = tl.fma(k, update, state * decay)
            place = step - (length - drafts)  # among the drafts
            if place == -1:
                tl.store(saved, state, inside)
            if place >= 0:
                written = notes + place * (HEADS * NOTE)
                tl.store(written + dim, k, dim < KEY_SIZE)
                tl.store(written + KEY_SIZE + column, update, column < VALUE_SIZE)
                tl.store(written + NOTE - 1, decay)
            read = q_scale * tl.sum(q * state, 0, keep_dims=True)
            _finish(read, gate, result, token, head, column, column < VALUE_SIZE, HEADS, VALUE_SIZE)

    for item in range(tl.program_id(0), chunk_count * HEADS, tl.num_programs(0)):
        await_previous()
        start, position, remaining, _slot = piece(chunks, item // HEADS)
        head, length = item % HEADS, tl.minimum(remaining, CHUNK - position % CHUNK)
        for first in range(0, length, TOKENS):
            lane = first + tl.arange(0, TOKENS)[:, None]
            tokens, live = start + lane, (lane < length) & (column < VALUE_SIZE)
            reads = tl.load(scanned + (tokens.to(tl.int64) * HEADS + head) * VALUE_SIZE + column, live, 0.0)
            gates = _load_gate(result, tokens, head, column, live, VALUE_SIZE)
            _finish(reads, gates, result, tokens, head, column, live, HEADS, VALUE_SIZE)
    leave()


@device_function
def _load_gate(result, token, head, column, mask, SIZE: tl.constexpr):
    """silu(z) times the norm's weight."""
    z, weight, _eps, _out = result
    return silu(widen(tl.load(head_at(z, token, head) + column, mask, 0.0))) * tl.load(weight + column, column < SIZE)


@device_function
def _finish(read, gate, result, token, head, column, mask, HEADS: tl.constexpr, SIZE: tl.constexpr):
    _z, _weight, eps, out = result
    store(out + (token.to(tl.int64) * HEADS + head) * SIZE + column, read * rms_scale(read, SIZE, eps) * gate, mask)

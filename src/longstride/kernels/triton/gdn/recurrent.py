"""The gated delta rule over generated rows, and the gated norm that ends the rule for all rows.

An answer is cut into *windows* of 16 tokens, counted from its first. The stored state S is that at the start of the
last unfinished window, and each later token leaves a *note*: its key, its update and its decay. With G, D and U as in
`scan`, token i of a window takes

    U[i]    = beta * (v - exp(G[i]) * k S - sum over j < i of D[i, j] * (k . K[j]) * U[j])
    read[i] = exp(G[i]) * q S + sum over j <= i of D[i, j] * (q . K[j]) * U[j]

That depends on its position alone. So a verify row costs about as much as one token, a rejected draft leaves only a
note that is overwritten, and the state is written once a window.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.gdn.inputs import DeltaInputs, DeltaShape, gates, load_each, load_rates, unit_scale
from longstride.kernels.triton.gdn.state import load_state, store_state
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.metadata import count, drafting, piece, prompt_length
from longstride.kernels.triton.primitives import (
    device_function,
    dot,
    layout_barrier,
    load_before_wait,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
    round_to,
    silu,
    store_rounded,
    to_float32,
    while_condition,
)
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import head_ptr, heads_arg
from longstride.kernels.weights import RMSNorm

WINDOW = tl.constexpr(16)


def note_width(key_size: int, value_size: int, dtype: torch.dtype) -> int:
    """In floats: the key and the update in `dtype`, then the logarithm of the decay, padded to 16 bytes."""
    return (key_size + value_size) * dtype.itemsize // 4 + 4


def recur(
    gpu: Gpu, x: DeltaInputs, shape: DeltaShape, z: Tensor, norm: RMSNorm, state: Tensor, held: Tensor,
    scanned: Tensor, layout: Layout, chunk: int,
) -> Tensor:  # fmt: skip
    """`scanned` is the scan's result. Finishing it here spares every step a launch."""
    out = z.new_empty(layout.max_tokens, shape.heads * shape.value_size)
    values = triton.next_power_of_2(shape.value_size)
    gpu.launch(
        _recur, gpu.persistent_grid(max(layout.max_rows, layout.max_tokens // chunk) * shape.heads, 1),
        x, state, state.stride(0), held, held.view(z.dtype), scanned, (heads_arg(z), norm.weight, norm.eps, out),
        layout.backend_metadata.generated_rows, layout.backend_metadata.prompt_chunks,
        *shape, values, held.shape[1], held.shape[2] // shape.heads, chunk,
        num_warps=8 if values >= 128 else 4, num_stages=1, enable_fp_fusion=False,
        **gpu.register_limit(9 if shape.keys * values <= 16384 else 8),  # the ninth warp's are for its neighbours
    )  # fmt: skip
    return out


@triton.jit
def _recur(
    x, states, state_stride, floats, notes, scanned, result, rows, chunks,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, RING: tl.constexpr, NOTE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A slot's notes lie in a ring, which `floats` also points to.

    The state and the updates are transposed, so that each product's result is the next one's left operand.
    """
    z, weight, eps, out = result
    PER_FLOAT: tl.constexpr = 32 // notes.dtype.element_ty.primitive_bitwidth
    lane, dim, column = tl.arange(0, WINDOW), tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    items, chunk_count = count(rows) * HEADS, count(chunks)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        start, position, length, slot = piece(rows, item // HEADS)
        drafts, accepted = drafting(rows, item // HEADS)
        head, prompt = item % HEADS, prompt_length(rows, item // HEADS)
        later = tl.minimum(item + tl.num_programs(0), items - 1)
        coming = states + piece(rows, later // HEADS)[3].to(tl.int64) * state_stride
        first, rates = position - prompt, load_rates(x, head)
        window, end = (first - accepted) // WINDOW * WINDOW, first + length
        kept = (end - drafts) // WINDOW * WINDOW  # the window at whose start the state will be stored
        saved = states + slot.to(tl.int64) * state_stride + head * KEY_SIZE * VALUE_SIZE
        ring = (slot.to(tl.int64) * RING * HEADS + head) * NOTE
        state = load_state(saved, 0, prompt + window > 0, (KEY_SIZE, VALUE_SIZE), KEYS, VALUES)
        if later == item + tl.num_programs(0):
            prefetch_l2(coming + later % HEADS * KEY_SIZE * VALUE_SIZE, KEY_SIZE * VALUE_SIZE)
        while while_condition(window < end, disable_licm=True):  # a `for` would carry the state in several layouts
            index = window + lane
            old, new = index < first, (index >= first) & (index < end)
            place, token = index % RING * (HEADS * NOTE), start + index - first
            note, decays = notes + ring * PER_FLOAT + place[:, None] * PER_FLOAT, floats + ring + place + NOTE - 4
            keys, values = new[:, None] & (dim < KEY_SIZE), new[:, None] & (column < VALUE_SIZE)
            old_k = load_before_wait(note + dim, old[:, None] & (dim < KEY_SIZE), 0.0)
            updates = load_before_wait(note + KEY_SIZE + column, old[:, None] & (column < VALUE_SIZE), 0.0)
            old_decay, scale = load_before_wait(decays, old, 0.0), tl.load(weight + column, column < VALUE_SIZE)
            if window + WINDOW > first:
                pdl_wait()
                pdl_launch_dependents()
            q = tl.load(head_ptr(x.q, token[:, None], head // GROUP) + dim, keys, 0.0)
            k = tl.load(head_ptr(x.k, token[:, None], head // GROUP) + dim, keys, 0.0)
            v = tl.load(head_ptr(x.v, token[:, None], head) + column, values, 0.0)
            gate = tl.load(head_ptr(z, token[:, None], head) + column, values, 0.0)
            log_decay, beta = gates(load_each(x.a, token, head, new), load_each(x.b, token, head, new), rates, new)
            q, k, v, updates = (
                layout_barrier(q),
                layout_barrier(tl.where(keys, k, old_k)),
                layout_barrier(v),
                layout_barrier(updates),
            )
            log_decay = tl.where(new, log_decay, old_decay)

            running, k_scale = tl.cumsum(log_decay, 0), unit_scale(to_float32(k), 1)
            steps = tl.maximum(first - window, 0), tl.minimum(end - window, WINDOW)
            updates, read = _solve(round_to(state, k.dtype), q, k, v, updates, running, beta, k_scale, steps)
            read *= unit_scale(to_float32(q), 1)[:, None] * KEY_SIZE**-0.5
            at = (token[:, None].to(tl.int64) * HEADS + head) * VALUE_SIZE + column
            _finish(read, gate, scale, eps, out + at, values, VALUE_SIZE)

            tl.debug_barrier()  # new notes overwrite those of earlier windows
            if window >= kept:
                tl.store(note + dim, k, keys)
                tl.store(note + KEY_SIZE + column, tl.trans(updates), values)
                tl.store(decays, log_decay, new)
            if (window < kept) | (window + WINDOW < end):
                last = tl.sum(tl.where(lane == WINDOW - 1, running, 0))
                added = round_to(to_float32(updates) * (tl.exp(last - running) * k_scale)[None, :], k.dtype)
                state = dot(added, k, state * tl.exp(last))
                if window + WINDOW == kept:
                    store_state(saved, 0, state, (KEY_SIZE, VALUE_SIZE))
            window += WINDOW

    for item in range(tl.program_id(0), chunk_count * HEADS, tl.num_programs(0)):
        pdl_wait()
        start, position, remaining, _slot = piece(chunks, item // HEADS)
        head, offset = item % HEADS, tl.arange(0, CHUNK)[:, None]
        live = (offset < tl.minimum(remaining, CHUNK - position % CHUNK)) & (column < VALUE_SIZE)
        places = ((start + offset).to(tl.int64) * HEADS + head) * VALUE_SIZE + column
        reads, gated = (
            tl.load(scanned + places, live, 0.0),
            tl.load(head_ptr(z, start + offset, head) + column, live, 0.0),
        )
        _finish(reads, gated, tl.load(weight + column, column < VALUE_SIZE), eps, out + places, live, VALUE_SIZE)
    pdl_exit()


@device_function
def _solve(state, q, k, v, updates, running, beta, k_scale, steps):
    """A window's updates, given those before `steps`, and its reads before the query's norm."""
    dtype: tl.constexpr = state.dtype
    j, i = tl.arange(0, WINDOW)[:, None], tl.arange(0, WINDOW)[None, :]
    decay = tl.exp(tl.where(j <= i, running[None, :] - running[:, None], -float("inf"))) * k_scale[:, None]
    earlier = round_to(tl.where(j < i, dot(k, tl.trans(k)) * decay * -(beta * k_scale)[None, :], 0), dtype)
    mix = round_to(dot(k, tl.trans(q)) * decay, dtype)
    by_key, by_query = dot(state, tl.trans(k)), dot(state, tl.trans(q))
    errors = (tl.trans(to_float32(v)) - (tl.exp(running) * k_scale)[None, :] * by_key) * beta[None, :]
    read = tl.exp(running)[None, :] * by_query
    found = tl.trans(to_float32(updates))
    for step in range(steps[0], steps[1]):
        found = tl.where(i == step, dot(round_to(found, dtype), earlier, errors), found)
    rounded = round_to(found, dtype)
    return rounded, tl.trans(dot(rounded, mix, read))


@device_function
def _finish(read, gate, weight, eps, out, mask, SIZE: tl.constexpr):
    store_rounded(out, read * inverse_rms(read, SIZE, eps) * (silu(to_float32(gate)) * weight), mask)

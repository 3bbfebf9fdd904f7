"""The gated delta rule for decode rows, and the gated RMSNorm that follows the rule for all rows.

A request's decode tokens are cut into *intervals* of STATE_WRITE_INTERVAL, counted from the end of its prompt. The
stored SSM state S is that at the start of the last unfinished interval. Each later token leaves a *buffered update* in
its slot's ring buffer: its key K, its update U and its log decay. With G and D as in `chunked`, token i of an interval
computes

    U[i] = beta * (v - exp(G[i]) * k S - sum over j < i of D[i, j] * (k . K[j]) * U[j])
    O[i] = exp(G[i]) * q S + sum over j <= i of D[i, j] * (q . K[j]) * U[j]

That arithmetic depends on the token's position alone. So a verify row costs about as much as one token, a rejected
draft leaves only a buffered update that is overwritten, and the state is written once an interval.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.triton.gdn.inputs import GdnInputs, GdnShape, compute_gates, inverse_l2_norm, load_gate_input
from longstride.kernels.triton.gdn.ssm_state import load_ssm_state, store_ssm_state
from longstride.kernels.triton.launch import Gpu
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
    sigmoid,
    silu,
    store_rounded,
    to_float32,
    while_condition,
)
from longstride.kernels.triton.rms_norm import inverse_rms
from longstride.kernels.triton.tensors import HeadsArg, head_ptr, heads_arg
from longstride.kernels.triton.work_lists import (
    chunk_length,
    load_draft_counts,
    load_num_spans,
    load_prompt_length,
    load_span,
    work_lists,
)

STATE_WRITE_INTERVAL = tl.constexpr(16)
_LOG_DECAY_WORDS = tl.constexpr(4)  # one float32, padded to 16 bytes


class _GatedNormArg(NamedTuple):
    """The gate, the parameters and the output of the gated RMSNorm, as one kernel argument."""

    z: HeadsArg
    weight_ptr: Tensor
    eps: float
    out_ptr: Tensor
    SIGMOID_GATE: tl.constexpr


def buffered_update_words(head_k_dim: int, head_v_dim: int, dtype: torch.dtype) -> int:
    """Returns the float32 words of one head's buffered update: the key and update in `dtype`, then the log decay."""
    vector_bytes = (head_k_dim + head_v_dim) * dtype.itemsize
    return vector_bytes // 4 + int(_LOG_DECAY_WORDS.value)


def recurrent_gated_delta_rule(
    gpu: Gpu,
    inputs: GdnInputs,
    shape: GdnShape,
    z: Tensor,
    params: GdnParams,
    ssm_state: Tensor,
    buffered_updates: Tensor,
    prefill_out: Tensor,
    layout: Layout,
    chunk_size: int,
) -> Tensor:
    """Runs the rule over the decode rows, and returns every token's gated and normalized output.

    `prefill_out` is the result of the chunked scan. Normalizing it here spares every step a launch.
    """
    lists = work_lists(layout)
    out = z.new_empty(layout.max_tokens, shape.num_v_heads * shape.head_v_dim)
    _, ring_size, token_words = buffered_updates.shape

    block_v = triton.next_power_of_2(shape.head_v_dim)
    # Where the state leaves room for it, a ninth warp's registers stay free for the kernels before and after.
    warps_per_sm = 9 if shape.block_k * block_v <= 128 * 128 else 8
    num_items = max(layout.max_rows, layout.max_tokens // chunk_size) * shape.num_v_heads
    gpu.launch(
        gdn_recurrent_kernel,
        gpu.persistent_grid(num_items, programs_per_sm=1),
        inputs,
        ssm_state,
        ssm_state.stride(0),
        buffered_updates,
        buffered_updates.view(z.dtype),
        prefill_out,
        _GatedNormArg(heads_arg(z), params.norm.weight, params.norm.eps, out, tl.constexpr(params.sigmoid_gate)),
        lists.decode_rows,
        lists.prefill_chunks,
        **shape.kernel_constants(),
        HEAD_V_DIM=shape.head_v_dim,
        BLOCK_V=block_v,
        RING_SIZE=ring_size,
        UPDATE_WORDS=token_words // shape.num_v_heads,
        CHUNK_SIZE=chunk_size,
        num_warps=8 if block_v >= 128 else 4,
        num_stages=1,
        enable_fp_fusion=False,
        **gpu.register_limit(warps_per_sm),
    )
    return out


@triton.jit
def gdn_recurrent_kernel(
    inputs,
    ssm_state_ptr,
    ssm_state_stride,
    ring_words_ptr,
    ring_vectors_ptr,
    prefill_out_ptr,
    norm,
    decode_rows,
    prefill_chunks,
    NUM_V_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    RING_SIZE: tl.constexpr,
    UPDATE_WORDS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Runs the recurrence, where an item is one value head of one decode row. Then it normalizes the prefill chunks.

    The two ring pointers both address the buffered updates: as float32, and in the activations' type. The state and the
    updates are held transposed, so that each GEMM's result is the next one's left operand.
    """
    ELEMENTS_PER_WORD: tl.constexpr = 32 // ring_vectors_ptr.dtype.element_ty.primitive_bitwidth
    offs_t = tl.arange(0, STATE_WRITE_INTERVAL)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    offs_v = tl.arange(0, BLOCK_V)[None, :]
    num_items = load_num_spans(decode_rows) * NUM_V_HEADS
    num_chunks = load_num_spans(prefill_chunks)

    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        row_index = item // NUM_V_HEADS
        row = load_span(decode_rows, row_index)
        num_drafts, num_accepted = load_draft_counts(decode_rows, row_index)
        head = item % NUM_V_HEADS
        prompt_length = load_prompt_length(decode_rows, row_index)
        next_item = tl.minimum(item + tl.num_programs(0), num_items - 1)
        next_row = load_span(decode_rows, next_item // NUM_V_HEADS)
        next_slot_state_ptr = ssm_state_ptr + next_row.slot.to(tl.int64) * ssm_state_stride

        # The state is loaded as at `interval_start`, and left as at `stored_start`. These and the row's bounds count
        # tokens from the end of the prompt.
        row_start = row.position - prompt_length
        decay_rate = tl.load(inputs.decay_rate_ptr + head)
        dt_bias = tl.load(inputs.dt_bias_ptr + head)
        interval_start = _start_of_interval(row_start - num_accepted)
        row_end = row_start + row.num_remaining
        stored_start = _start_of_interval(row_end - num_drafts)

        state_ptr = ssm_state_ptr + row.slot.to(tl.int64) * ssm_state_stride + head * HEAD_K_DIM * HEAD_V_DIM
        ring_offset = (row.slot.to(tl.int64) * RING_SIZE * NUM_V_HEADS + head) * UPDATE_WORDS
        has_state = prompt_length + interval_start > 0
        state = load_ssm_state(state_ptr, 0, has_state, HEAD_K_DIM, HEAD_V_DIM, BLOCK_K, BLOCK_V)
        if next_item == item + tl.num_programs(0):
            next_state_ptr = next_slot_state_ptr + next_item % NUM_V_HEADS * HEAD_K_DIM * HEAD_V_DIM
            prefetch_l2(next_state_ptr, HEAD_K_DIM * HEAD_V_DIM)

        # A `for` loop would carry the state in several layouts.
        while while_condition(interval_start < row_end, disable_licm=True):
            # The interval's tokens before the row are buffered, and those in the row are new.
            index = interval_start + offs_t
            is_buffered = index < row_start
            is_new = (index >= row_start) & (index < row_end)
            offs_ring = index % RING_SIZE * (NUM_V_HEADS * UPDATE_WORDS)
            token = row.first_token + index - row_start
            vectors_ptrs = ring_vectors_ptr + ring_offset * ELEMENTS_PER_WORD + offs_ring[:, None] * ELEMENTS_PER_WORD
            log_decay_ptrs = ring_words_ptr + ring_offset + offs_ring + UPDATE_WORDS - _LOG_DECAY_WORDS
            new_k_mask = is_new[:, None] & (offs_k < HEAD_K_DIM)
            new_v_mask = is_new[:, None] & (offs_v < HEAD_V_DIM)

            # Load what earlier steps left, while the kernel before this one may still be running.
            ring_k_ptrs = vectors_ptrs + offs_k
            buffered_k = load_before_wait(ring_k_ptrs, is_buffered[:, None] & (offs_k < HEAD_K_DIM), 0.0)
            ring_update_ptrs = vectors_ptrs + HEAD_K_DIM + offs_v
            updates = load_before_wait(ring_update_ptrs, is_buffered[:, None] & (offs_v < HEAD_V_DIM), 0.0)
            buffered_log_decay = load_before_wait(log_decay_ptrs, is_buffered, 0.0)
            norm_weight = tl.load(norm.weight_ptr + offs_v, offs_v < HEAD_V_DIM)

            # Load the new tokens, and join them to the buffered ones.
            if interval_start + STATE_WRITE_INTERVAL > row_start:
                pdl_wait()
                pdl_launch_dependents()
            q = tl.load(head_ptr(inputs.q, token[:, None], head // GROUP_SIZE) + offs_k, new_k_mask, 0.0)
            k = tl.load(head_ptr(inputs.k, token[:, None], head // GROUP_SIZE) + offs_k, new_k_mask, 0.0)
            v = tl.load(head_ptr(inputs.v, token[:, None], head) + offs_v, new_v_mask, 0.0)
            z = tl.load(head_ptr(norm.z, token[:, None], head) + offs_v, new_v_mask, 0.0)
            a = load_gate_input(inputs.a, token, head, is_new)
            b = load_gate_input(inputs.b, token, head, is_new)
            log_decay, beta = compute_gates(a, b, decay_rate, dt_bias, is_new)
            q = layout_barrier(q)
            k = layout_barrier(tl.where(new_k_mask, k, buffered_k))
            v = layout_barrier(v)
            updates = layout_barrier(updates)
            log_decay = tl.where(is_new, log_decay, buffered_log_decay)

            # Compute the new tokens' updates and outputs.
            g = tl.cumsum(log_decay, 0)
            k_scale = inverse_l2_norm(k)
            new_start = tl.maximum(row_start - interval_start, 0)
            new_end = tl.minimum(row_end - interval_start, STATE_WRITE_INTERVAL)
            rounded_state = round_to(state, k.dtype)
            updates, out = _solve_interval(rounded_state, q, k, v, updates, g, beta, k_scale, new_start, new_end)
            out *= inverse_l2_norm(q)[:, None] * HEAD_K_DIM**-0.5
            offs_out = (token[:, None].to(tl.int64) * NUM_V_HEADS + head) * HEAD_V_DIM + offs_v
            _store_gated_rms_norm(norm.out_ptr + offs_out, out, z, norm_weight, norm, new_v_mask, HEAD_V_DIM)

            # Buffer the new tokens, unless the stored state will include them.
            tl.debug_barrier()  # they overwrite the buffered updates of earlier intervals
            if interval_start >= stored_start:
                tl.store(ring_k_ptrs, k, new_k_mask)
                tl.store(ring_update_ptrs, tl.trans(updates), new_v_mask)
                tl.store(log_decay_ptrs, log_decay, is_new)

            # Advance the state over the interval, if it is to be stored or the row goes on.
            if (interval_start < stored_start) | (interval_start + STATE_WRITE_INTERVAL < row_end):
                g_last = tl.sum(tl.where(offs_t == STATE_WRITE_INTERVAL - 1, g, 0))
                decayed_updates = to_float32(updates) * (tl.exp(g_last - g) * k_scale)[None, :]
                state = dot(round_to(decayed_updates, k.dtype), k, state * tl.exp(g_last))
                if interval_start + STATE_WRITE_INTERVAL == stored_start:
                    store_ssm_state(state_ptr, 0, state, HEAD_K_DIM, HEAD_V_DIM)
            interval_start += STATE_WRITE_INTERVAL

    _normalize_prefill_chunks(
        prefill_out_ptr, norm, prefill_chunks, num_chunks, offs_v, NUM_V_HEADS, HEAD_V_DIM, CHUNK_SIZE
    )
    pdl_exit()


@device_function
def _start_of_interval(index):
    return index // STATE_WRITE_INTERVAL * STATE_WRITE_INTERVAL


@device_function
def _solve_interval(state, q, k, v, buffered_updates, g, beta, k_scale, new_start, new_end):
    """Solves for the updates of an interval's new tokens, by forward substitution after the buffered ones.

    Returns all of the interval's updates, transposed, and its outputs before the query's scale. Every matrix here is
    the transpose of its namesake in `chunked`.
    """
    dtype: tl.constexpr = state.dtype
    j = tl.arange(0, STATE_WRITE_INTERVAL)[:, None]
    i = tl.arange(0, STATE_WRITE_INTERVAL)[None, :]
    decay = tl.exp(tl.where(j <= i, g[None, :] - g[:, None], -float("inf"))) * k_scale[:, None]
    minus_lower = tl.where(j < i, dot(k, tl.trans(k)) * decay * -(beta * k_scale)[None, :], 0)
    minus_lower = round_to(minus_lower, dtype)
    scores = round_to(dot(k, tl.trans(q)) * decay, dtype)

    k_state = dot(state, tl.trans(k))
    q_state = dot(state, tl.trans(q))
    errors = tl.trans(to_float32(v)) - (tl.exp(g) * k_scale)[None, :] * k_state
    errors *= beta[None, :]
    out_from_state = tl.exp(g)[None, :] * q_state

    updates = tl.trans(to_float32(buffered_updates))
    for t in range(new_start, new_end):
        updates = tl.where(i == t, dot(round_to(updates, dtype), minus_lower, errors), updates)
    rounded_updates = round_to(updates, dtype)

    out = dot(rounded_updates, scores, out_from_state)
    return rounded_updates, tl.trans(out)


@device_function
def _normalize_prefill_chunks(
    prefill_out_ptr,
    norm,
    prefill_chunks,
    num_chunks,
    offs_v,
    NUM_V_HEADS: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Applies the gated RMSNorm to the chunked scan's outputs. An item is one value head of one chunk."""
    for item in range(tl.program_id(0), num_chunks * NUM_V_HEADS, tl.num_programs(0)):
        pdl_wait()
        chunk = load_span(prefill_chunks, item // NUM_V_HEADS)
        head = item % NUM_V_HEADS
        offs_t = tl.arange(0, CHUNK_SIZE)[:, None]
        mask = (offs_t < chunk_length(chunk, CHUNK_SIZE)) & (offs_v < HEAD_V_DIM)
        token = chunk.first_token + offs_t
        offs_out = (token.to(tl.int64) * NUM_V_HEADS + head) * HEAD_V_DIM + offs_v

        out = tl.load(prefill_out_ptr + offs_out, mask, 0.0)
        z = tl.load(head_ptr(norm.z, token, head) + offs_v, mask, 0.0)
        norm_weight = tl.load(norm.weight_ptr + offs_v, offs_v < HEAD_V_DIM)
        _store_gated_rms_norm(norm.out_ptr + offs_out, out, z, norm_weight, norm, mask, HEAD_V_DIM)


@device_function
def _store_gated_rms_norm(out_ptrs, x, z, weight, norm, mask, HEAD_V_DIM: tl.constexpr):
    normalized = x * inverse_rms(x, HEAD_V_DIM, norm.eps)
    z = to_float32(z)
    gate = (sigmoid(z) if norm.SIGMOID_GATE else silu(z)) * weight
    store_rounded(out_ptrs, normalized * gate, mask)

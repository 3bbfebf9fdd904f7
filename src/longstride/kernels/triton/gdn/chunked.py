"""The gated delta rule for prefill rows, in the chunkwise form of Yang, Kautz and Hatamizadeh (2024).

Let G be the cumulative sum of log decays in a chunk, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the SSM state before
the chunk. The updates U (row i is what token i adds to the state, along its key) solve a triangular system:

    (I + beta * (K K^T * D, below the diagonal)) U = beta * (V - exp(G) * K S)
    O = exp(G) * Q S + (Q K^T * D) U
    S = exp(G[last]) * S + K^T (D[last] * U)

1. `gdn_chunk_prepare_kernel` computes all that does not depend on S, for every chunk at once: the solver T with
   U = T (V - exp(G) * K S), the scores Q K^T * D, and each token's scalar factors.
2. `gdn_chunk_scan_kernel` carries S along each row, a chunk at a time.

The L2 norms of Q and K are folded into the factors, so both reach the tensor cores unrounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.gdn.inputs import GdnInputs, GdnShape, compute_gates, inverse_l2_norm, load_gate_input
from longstride.kernels.triton.gdn.ssm_state import load_ssm_state, store_ssm_state
from longstride.kernels.triton.launch import Gpu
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
from longstride.kernels.triton.work_lists import chunk_length, load_num_spans, load_span, work_lists

# The scalar factors of one token and head.
_Q_FACTOR = tl.constexpr(0)  # exp(G), times the query's scale
_K_FACTOR = tl.constexpr(1)  # exp(G), times the key's scale
_UPDATE_FACTOR = tl.constexpr(2)  # D[last], times the key's scale
_CHUNK_DECAY = tl.constexpr(3)  # exp(G[last]), the same for all tokens of a chunk
_NUM_FACTORS = tl.constexpr(4)


def chunk_gated_delta_rule(
    gpu: Gpu, inputs: GdnInputs, shape: GdnShape, ssm_state: Tensor, layout: Layout, chunk_size: int
) -> Tensor:
    """Advances the prefill rows' states, and returns their tokens' O: float32 [tokens, value heads, head_v_dim]."""
    lists = work_lists(layout)
    v = inputs.v.data
    token_heads = (layout.max_tokens, shape.num_v_heads)
    solver = v.new_empty(*token_heads, chunk_size)
    scores = v.new_empty(*token_heads, chunk_size)
    factors = v.new_empty(*token_heads, _NUM_FACTORS.value, dtype=torch.float32)
    out = v.new_empty(*token_heads, shape.head_v_dim, dtype=torch.float32)
    if layout.is_decode_only:
        return out

    num_chunk_heads = triton.cdiv(layout.max_tokens, chunk_size) * shape.num_v_heads
    gpu.launch(
        gdn_chunk_prepare_kernel,
        gpu.persistent_grid(num_chunk_heads, programs_per_sm=8),
        inputs,
        solver,
        scores,
        factors,
        lists.prefill_chunks,
        **shape.kernel_constants(),
        CHUNK_SIZE=chunk_size,
        LOG2_CHUNK_SIZE=chunk_size.bit_length() - 1,
    )

    block_v = gpu.block_size(32, interpreted=triton.next_power_of_2(shape.head_v_dim))
    num_v_blocks = triton.cdiv(shape.head_v_dim, block_v)
    gpu.launch(
        gdn_chunk_scan_kernel,
        gpu.persistent_grid(num_chunk_heads * num_v_blocks, programs_per_sm=2),
        inputs,
        solver,
        scores,
        factors,
        ssm_state,
        ssm_state.stride(0),
        out,
        lists.prefill_rows,
        **shape.kernel_constants(),
        HEAD_V_DIM=shape.head_v_dim,
        BLOCK_V=block_v,
        CHUNK_SIZE=chunk_size,
        num_stages=2 if gpu.fits_hopper_tiles else 1,
    )
    return out


@triton.jit
def gdn_chunk_prepare_kernel(
    inputs,
    solver_ptr,
    scores_ptr,
    factors_ptr,
    prefill_chunks,
    NUM_V_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    LOG2_CHUNK_SIZE: tl.constexpr,
):
    """Computes the solver, the scores and the factors. An item is one value head of one chunk."""
    pdl_launch_dependents()
    offs_t = tl.arange(0, CHUNK_SIZE)
    i = offs_t[:, None]
    j = offs_t[None, :]
    offs_k = tl.arange(0, BLOCK_K)[None, :]

    for item in tl.range(
        tl.program_id(0), load_num_spans(prefill_chunks) * NUM_V_HEADS, tl.num_programs(0), num_stages=1
    ):
        pdl_wait()
        chunk = load_span(prefill_chunks, item // NUM_V_HEADS)
        head = item % NUM_V_HEADS
        length = chunk_length(chunk, CHUNK_SIZE)

        q_ptrs = head_ptr(inputs.q, chunk.first_token + i, head // GROUP_SIZE) + offs_k
        qk_mask = (i < length) & (offs_k < HEAD_K_DIM)
        q = tl.load(q_ptrs, qk_mask, 0.0)
        k = tl.load(head_ptr(inputs.k, chunk.first_token + i, head // GROUP_SIZE) + offs_k, qk_mask, 0.0)
        token = chunk.first_token + offs_t
        is_token = offs_t < length
        a = load_gate_input(inputs.a, token, head, is_token)
        b = load_gate_input(inputs.b, token, head, is_token)
        decay_rate = tl.load(inputs.decay_rate_ptr + head)
        dt_bias = tl.load(inputs.dt_bias_ptr + head)

        log_decay, beta = compute_gates(a, b, decay_rate, dt_bias, is_token)
        q_scale = inverse_l2_norm(q) * HEAD_K_DIM**-0.5
        k_scale = inverse_l2_norm(k)
        g = tl.cumsum(log_decay, 0)
        g_last = tl.sum(tl.where(offs_t == length - 1, g, 0))
        decay = tl.exp(tl.where(j <= i, g[:, None] - g[None, :], -float("inf"))) * k_scale[None, :]

        token_head = token.to(tl.int64) * NUM_V_HEADS + head
        factors_ptrs = factors_ptr + token_head * _NUM_FACTORS
        tl.store(factors_ptrs + _Q_FACTOR, tl.exp(g) * q_scale, is_token)
        tl.store(factors_ptrs + _K_FACTOR, tl.exp(g) * k_scale, is_token)
        tl.store(factors_ptrs + _UPDATE_FACTOR, tl.exp(g_last - g) * k_scale, is_token)
        tl.store(factors_ptrs + _CHUNK_DECAY, tl.exp(g_last), is_token)

        matrix_rows = token_head[:, None] * CHUNK_SIZE
        scores_ptrs = scores_ptr + matrix_rows + j
        scores = dot(q, tl.trans(k)) * decay * q_scale[:, None]
        store_rounded(scores_ptrs, scores, i < length)

        lower = tl.where(j < i, dot(k, tl.trans(k)) * decay * (beta * k_scale)[:, None], 0)
        inverse = _invert_unit_lower(lower, i, j, LOG2_CHUNK_SIZE, "ieee" if k.dtype == tl.float32 else None)
        store_rounded(solver_ptr + matrix_rows + j, inverse * beta[None, :], i < length)
    pdl_exit()


@device_function
def _invert_unit_lower(lower, i, j, LOG2_SIZE: tl.constexpr, PRECISION: tl.constexpr):
    """Returns (I + lower)^-1 for a strictly lower triangular matrix, whose rows are `i` and columns `j`.

    It starts from the inverses of the 2 by 2 blocks on the diagonal, and doubles their size in each round. A power
    series would lose its accuracy to cancellation.
    """
    inverse = tl.where(i == j, 1, tl.where(i ^ j == 1, -lower, 0))
    for level in range(1, LOG2_SIZE):
        corner_blocks = tl.where((i ^ j) >> level == 1, lower, 0)
        product = tl.dot(inverse, corner_blocks, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def gdn_chunk_scan_kernel(
    inputs,
    solver_ptr,
    scores_ptr,
    factors_ptr,
    ssm_state_ptr,
    ssm_state_stride,
    out_ptr,
    prefill_rows,
    NUM_V_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_K_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HEAD_V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
):
    """Scans the chunks of a row in order. An item is BLOCK_V value dimensions of one head's state, for one row."""
    dtype: tl.constexpr = solver_ptr.dtype.element_ty
    NUM_V_BLOCKS: tl.constexpr = (HEAD_V_DIM + BLOCK_V - 1) // BLOCK_V
    pdl_launch_dependents()
    i = tl.arange(0, CHUNK_SIZE)[:, None]
    j = tl.arange(0, CHUNK_SIZE)[None, :]
    offs_k = tl.arange(0, BLOCK_K)

    for item in range(tl.program_id(0), load_num_spans(prefill_rows) * NUM_V_HEADS * NUM_V_BLOCKS, tl.num_programs(0)):
        pdl_wait()
        row = load_span(prefill_rows, item // (NUM_V_HEADS * NUM_V_BLOCKS))
        head = item // NUM_V_BLOCKS % NUM_V_HEADS
        start_v = item % NUM_V_BLOCKS * BLOCK_V
        offs_v = start_v + tl.arange(0, BLOCK_V)[None, :]
        state_ptr = ssm_state_ptr + row.slot.to(tl.int64) * ssm_state_stride + head * HEAD_K_DIM * HEAD_V_DIM
        has_state = row.position > 0
        state = tl.trans(load_ssm_state(state_ptr, start_v, has_state, HEAD_K_DIM, HEAD_V_DIM, BLOCK_K, BLOCK_V))

        # Chunks begin at multiples of CHUNK_SIZE, so the first may begin before the row does.
        for chunk_start in range(-(row.position % CHUNK_SIZE), row.num_remaining, CHUNK_SIZE):
            offset_in_row = tl.maximum(chunk_start, 0)
            length = tl.minimum(chunk_start + CHUNK_SIZE, row.num_remaining) - offset_in_row
            is_token = i < length
            first_token = row.first_token + offset_in_row
            token = first_token + i
            token_head = token.to(tl.int64) * NUM_V_HEADS + head

            q_ptrs = head_ptr(inputs.q, token, head // GROUP_SIZE) + offs_k[None, :]
            qk_mask = is_token & (offs_k[None, :] < HEAD_K_DIM)
            q = tl.load(q_ptrs, qk_mask, 0.0)
            k = tl.load(head_ptr(inputs.k, token, head // GROUP_SIZE) + offs_k[None, :], qk_mask, 0.0)
            v_ptrs = head_ptr(inputs.v, token, head) + offs_v
            v_mask = is_token & (offs_v < HEAD_V_DIM)
            v = tl.load(v_ptrs, v_mask, 0.0)

            factors_ptrs = factors_ptr + token_head * _NUM_FACTORS
            q_factor = tl.load(factors_ptrs + _Q_FACTOR, is_token, 0.0)
            k_factor = tl.load(factors_ptrs + _K_FACTOR, is_token, 0.0)
            update_factor = tl.load(factors_ptrs + _UPDATE_FACTOR, is_token, 0.0)
            first_token_head = first_token.to(tl.int64) * NUM_V_HEADS + head
            chunk_decay = tl.load(factors_ptr + first_token_head * _NUM_FACTORS + _CHUNK_DECAY)

            rounded_state = round_to(state, dtype)
            errors = round_to(to_float32(v) - k_factor * dot(k, rounded_state), dtype)
            solver = tl.load(solver_ptr + token_head * CHUNK_SIZE + j, is_token, 0.0)
            updates = dot(solver, errors)
            scores = tl.load(scores_ptr + token_head * CHUNK_SIZE + j, is_token, 0.0)
            out = dot(scores, round_to(updates, dtype), q_factor * dot(q, rounded_state))
            state = dot(tl.trans(k), round_to(update_factor * updates, dtype), state * chunk_decay)
            tl.store(out_ptr + token_head * HEAD_V_DIM + offs_v, out, v_mask)

        tl.debug_barrier()  # every thread has read the old state
        store_ssm_state(state_ptr, start_v, tl.trans(state), HEAD_K_DIM, HEAD_V_DIM)
    pdl_exit()

"""Mamba-2's scan for prefill rows, in the chunked form of Dao and Gu ("Transformers are SSMs", 2024).

Let G be the cumulative sum of log decays in a chunk, D[i, j] = exp(G[i] - G[j]) * step[j] for j <= i, and S the SSM
state before the chunk. Then

    O = exp(G) * C S + (C B^T * D) X
    S = exp(G[last]) * S + B^T (D[last] * X)

1. `mamba2_chunk_prepare_kernel` computes the steps and G, for every chunk at once.
2. `mamba2_chunk_scan_kernel` carries S along each row in registers, so no chunk's state passes through memory.
"""

import torch
import triton
import triton.language as tl

from longstride.kernels.layout import Layout
from longstride.kernels.triton.gdn.ssm_state import load_ssm_state, store_ssm_state
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.mamba2.inputs import ScanArg, divide, head_state_ptr, load_steps, store_gated_output
from longstride.kernels.triton.primitives import (
    device_function,
    dot,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    round_to,
    to_float32,
)
from longstride.kernels.triton.tensors import head_ptr
from longstride.kernels.triton.work_lists import chunk_length, load_num_spans, load_span, work_lists

_HEADS_PER_PREPARE_ITEM = 16
_SCAN_BLOCK_P = 32
_SCAN_NUM_WARPS = 4
_SCAN_NUM_STAGES = 2


def chunked_scan(gpu: Gpu, scan: ScanArg, layout: Layout, chunk_size: int) -> None:
    """Advances the prefill rows' states, and writes their tokens' outputs."""
    lists = work_lists(layout)
    _, num_heads, head_dim = scan.x.data.shape
    num_chunks = triton.cdiv(layout.max_tokens, chunk_size)
    steps = scan.out_ptr.new_empty(num_heads, num_chunks * chunk_size)
    log_decays = torch.empty_like(steps)

    num_head_blocks = triton.cdiv(num_heads, _HEADS_PER_PREPARE_ITEM)
    gpu.launch(
        mamba2_chunk_prepare_kernel,
        gpu.persistent_grid(num_chunks * num_head_blocks, programs_per_sm=8),
        scan,
        steps,
        log_decays,
        steps.stride(0),
        lists.prefill_chunks,
        BLOCK_H=_HEADS_PER_PREPARE_ITEM,
        CHUNK_SIZE=chunk_size,
    )

    block_p = gpu.block_size(_SCAN_BLOCK_P, interpreted=triton.next_power_of_2(head_dim))
    num_items = layout.max_rows * num_heads * triton.cdiv(head_dim, block_p)
    gpu.launch(
        mamba2_chunk_scan_kernel,
        gpu.persistent_grid(num_items, programs_per_sm=2),
        scan,
        steps,
        log_decays,
        steps.stride(0),
        lists.prefill_rows,
        BLOCK_P=block_p,
        CHUNK_SIZE=chunk_size,
        num_warps=_SCAN_NUM_WARPS,
        num_stages=_SCAN_NUM_STAGES if gpu.fits_hopper_tiles else 1,
    )


@triton.jit
def mamba2_chunk_prepare_kernel(
    scan, steps_ptr, log_decays_ptr, head_stride, prefill_chunks, BLOCK_H: tl.constexpr, CHUNK_SIZE: tl.constexpr
):
    """Writes each token's step and G, as [heads, tokens]. An item is BLOCK_H heads of one chunk."""
    NUM_BLOCKS: tl.constexpr = (scan.NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    pdl_launch_dependents()
    offs_t = tl.arange(0, CHUNK_SIZE)[None, :]

    for item in range(tl.program_id(0), load_num_spans(prefill_chunks) * NUM_BLOCKS, tl.num_programs(0)):
        pdl_wait()
        chunk_index, block = divide(item, NUM_BLOCKS)
        chunk = load_span(prefill_chunks, chunk_index)
        head = tl.arange(0, BLOCK_H)[:, None] + block * BLOCK_H
        is_head = head < scan.NUM_HEADS
        mask = is_head & (offs_t < chunk_length(chunk, CHUNK_SIZE))
        token = chunk.first_token + offs_t

        steps = load_steps(scan, token, head, tl.load(scan.dt_bias_ptr + head, is_head, 0.0), mask)
        log_decays = tl.cumsum(steps * -tl.load(scan.decay_rate_ptr + head, is_head, 0.0), 1)
        tl.store(steps_ptr + head * head_stride + token, steps, mask)
        tl.store(log_decays_ptr + head * head_stride + token, log_decays, mask)
    pdl_exit()


@triton.jit
def mamba2_chunk_scan_kernel(
    scan, steps_ptr, log_decays_ptr, head_stride, prefill_rows, BLOCK_P: tl.constexpr, CHUNK_SIZE: tl.constexpr
):
    """Scans the chunks of a row in order. An item is BLOCK_P dimensions of one head, for one row."""
    NUM_BLOCKS: tl.constexpr = (scan.HEAD_DIM + BLOCK_P - 1) // BLOCK_P
    ITEMS_PER_ROW: tl.constexpr = scan.NUM_HEADS * NUM_BLOCKS
    pdl_launch_dependents()

    for item in range(tl.program_id(0), load_num_spans(prefill_rows) * ITEMS_PER_ROW, tl.num_programs(0)):
        pdl_wait()
        row_index, item_in_row = divide(item, ITEMS_PER_ROW)
        head, block = divide(item_in_row, NUM_BLOCKS)
        row = load_span(prefill_rows, row_index)
        start_p = block * BLOCK_P
        skip = tl.load(scan.skip_ptr + head)
        state_ptr = head_state_ptr(scan, row.slot, head)
        has_state = row.position > 0
        state = load_ssm_state(state_ptr, start_p, has_state, scan.STATE_SIZE, scan.HEAD_DIM, scan.BLOCK_N, BLOCK_P)
        state = tl.trans(state)

        # Chunks begin at multiples of CHUNK_SIZE, so the first may begin before the row does.
        for chunk_start in range(-(row.position % CHUNK_SIZE), row.num_remaining, CHUNK_SIZE):
            offset_in_row = tl.maximum(chunk_start, 0)
            first_token = row.first_token + offset_in_row
            factors_offset = head * head_stride + first_token
            state = _scan_chunk(
                scan,
                state,
                steps_ptr + factors_offset,
                log_decays_ptr + factors_offset,
                skip,
                first_token,
                tl.minimum(chunk_start + CHUNK_SIZE, row.num_remaining) - offset_in_row,
                head,
                start_p,
                CHUNK_SIZE,
            )

        tl.debug_barrier()  # every thread has read the old state
        store_ssm_state(state_ptr, start_p, tl.trans(state), scan.STATE_SIZE, scan.HEAD_DIM)
    pdl_exit()


@device_function
def _scan_chunk(
    scan, state, steps_ptr, log_decays_ptr, skip, first_token, length, head, start_p, CHUNK_SIZE: tl.constexpr
):
    """Writes one chunk's outputs, and returns the [BLOCK_N, BLOCK_P] state after it."""
    dtype: tl.constexpr = scan.x.data.dtype.element_ty
    i = tl.arange(0, CHUNK_SIZE)[:, None]
    j = tl.arange(0, CHUNK_SIZE)[None, :]
    offs_n = tl.arange(0, scan.BLOCK_N)[None, :]
    offs_p = start_p + tl.arange(0, state.shape[1])[None, :]
    token = first_token + i
    group = head // scan.HEADS_PER_GROUP

    mask_n = (i < length) & (offs_n < scan.STATE_SIZE)
    mask_p = (i < length) & (offs_p < scan.HEAD_DIM)
    b = tl.load(head_ptr(scan.b, token, group) + offs_n, mask_n, 0.0)
    c = tl.load(head_ptr(scan.c, token, group) + offs_n, mask_n, 0.0)
    x = tl.load(head_ptr(scan.x, token, head) + offs_p, mask_p, 0.0)
    z = tl.load(head_ptr(scan.z, token, head) + offs_p, mask_p, 0.0)

    # Each is loaded as a column and as a row, which costs less than to transpose it.
    g_i = tl.load(log_decays_ptr + i, i < length, 0.0)
    g_j = tl.load(log_decays_ptr + j, j < length, 0.0)
    step_i = tl.load(steps_ptr + i, i < length, 0.0)
    step_j = tl.load(steps_ptr + j, j < length, 0.0)
    g_last = tl.load(log_decays_ptr + length - 1)

    decays = tl.where(j <= i, tl.exp(g_i - g_j) * step_j, 0)
    scores = round_to(dot(c, tl.trans(b)) * decays, dtype)
    result = dot(scores, x, tl.exp(g_i) * dot(c, round_to(state, dtype)))
    store_gated_output(scan, result, x, z, skip, token, head, offs_p, mask_p)

    values = round_to(to_float32(x) * (tl.exp(g_last - g_i) * step_i), dtype)
    return dot(tl.trans(b), values, state * tl.exp(g_last))

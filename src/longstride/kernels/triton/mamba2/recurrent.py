"""Mamba-2's scan for decode rows.

It keeps its state as `gdn.recurrent` does: the stored state S is that at the start of the last unfinished *interval* of
decode tokens, and each later token leaves a *buffered update* in its slot's ring buffer, here its B, its X and its
step. With G and D as in `chunked`, token i of an interval computes

    O[i] = exp(G[i]) * C[i] S + sum over j <= i of D[i, j] * (C[i] . B[j]) * X[j]

That arithmetic depends on the token's position alone. So a verify row costs as much as one token, no draft token has a
state of its own, and a step reads the state once and seldom writes it.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.gdn.recurrent import STATE_WRITE_INTERVAL
from longstride.kernels.triton.gdn.ssm_state import load_ssm_state, store_ssm_state
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.mamba2.inputs import ScanArg, divide, head_state_ptr, load_steps, store_gated_output
from longstride.kernels.triton.primitives import (
    dot,
    layout_barrier,
    load_before_wait,
    pdl_exit,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
    round_to,
    to_float32,
    while_condition,
)
from longstride.kernels.triton.tensors import head_ptr
from longstride.kernels.triton.work_lists import (
    load_draft_counts,
    load_num_spans,
    load_prompt_length,
    load_span,
    work_lists,
)

_SMALL_STATE_SIZE = 64 * 128  # numbers in a head's state; up to this many take half of four warps' registers
_SMALL_STATES_PER_SM = 3


def recurrent_scan(gpu: Gpu, scan: ScanArg, buffered_updates: Tensor, layout: Layout) -> None:
    """Advances the decode rows' states or buffers their updates, and writes their tokens' outputs."""
    _, num_heads, head_dim = scan.x.data.shape
    _, ring_size, token_words = buffered_updates.shape
    block_p = triton.next_power_of_2(head_dim)
    is_small = block_p * scan.BLOCK_N.value <= _SMALL_STATE_SIZE
    num_warps = 4 if is_small else 8
    programs_per_sm = _SMALL_STATES_PER_SM if is_small else 1
    gpu.launch(
        mamba2_recurrent_kernel,
        gpu.persistent_grid(layout.max_rows * num_heads, programs_per_sm),
        scan,
        buffered_updates,
        buffered_updates.view(scan.x.data.dtype),
        work_lists(layout).decode_rows,
        BLOCK_P=block_p,
        RING_SIZE=ring_size,
        UPDATE_WORDS=token_words // num_heads,
        num_warps=num_warps,
        num_stages=1,
        enable_fp_fusion=False,
        **gpu.register_limit(num_warps * programs_per_sm),
    )


@triton.jit
def mamba2_recurrent_kernel(
    scan,
    ring_words_ptr,
    ring_vectors_ptr,
    decode_rows,
    BLOCK_P: tl.constexpr,
    RING_SIZE: tl.constexpr,
    UPDATE_WORDS: tl.constexpr,
):
    """Runs the recurrence, where an item is one head of one row. The state and the results are held transposed.

    The two ring pointers both address the buffered updates: as float32, and in the activations' type.
    """
    dtype: tl.constexpr = ring_vectors_ptr.dtype.element_ty
    ELEMENTS_PER_WORD: tl.constexpr = 32 // dtype.primitive_bitwidth
    offs_t = tl.arange(0, STATE_WRITE_INTERVAL)
    offs_n = tl.arange(0, scan.BLOCK_N)[None, :]
    offs_p = tl.arange(0, BLOCK_P)[None, :]
    mask_n = offs_n < scan.STATE_SIZE
    mask_p = offs_p < scan.HEAD_DIM
    num_items = load_num_spans(decode_rows) * scan.NUM_HEADS

    for item in tl.range(tl.program_id(0), num_items, tl.num_programs(0), disable_licm=True):
        row_index, head = divide(item, scan.NUM_HEADS)
        group = head // scan.HEADS_PER_GROUP
        row = load_span(decode_rows, row_index)
        num_drafts, num_accepted = load_draft_counts(decode_rows, row_index)
        prompt_length = load_prompt_length(decode_rows, row_index)
        next_item = item + tl.num_programs(0)
        next_row_index, next_head = divide(tl.minimum(next_item, num_items - 1), scan.NUM_HEADS)
        next_row = load_span(decode_rows, next_row_index)
        decay_rate = tl.load(scan.decay_rate_ptr + head)
        dt_bias = tl.load(scan.dt_bias_ptr + head)
        skip = tl.load(scan.skip_ptr + head)

        # These count tokens from the end of the prompt. The state is loaded as at `start`, and left as at `stored_at`.
        row_start = row.position - prompt_length
        row_end = row_start + row.num_remaining
        start = (row_start - num_accepted) // STATE_WRITE_INTERVAL * STATE_WRITE_INTERVAL
        stored_at = (row_end - num_drafts) // STATE_WRITE_INTERVAL * STATE_WRITE_INTERVAL

        state_ptr = head_state_ptr(scan, row.slot, head)
        has_state = prompt_length + start > 0
        state = load_ssm_state(state_ptr, 0, has_state, scan.STATE_SIZE, scan.HEAD_DIM, scan.BLOCK_N, BLOCK_P)
        if next_item < num_items:
            prefetch_l2(head_state_ptr(scan, next_row.slot, next_head), scan.STATE_SIZE * scan.HEAD_DIM)
        ring_start = (row.slot.to(tl.int64) * RING_SIZE * scan.NUM_HEADS + head) * UPDATE_WORDS

        # A `for` loop would carry the state in several layouts.
        while while_condition(start < row_end, disable_licm=True):
            end = start + STATE_WRITE_INTERVAL
            index = start + offs_t
            is_buffered = index < row_start
            is_new = (index >= row_start) & (index < row_end)
            token = row.first_token + index - row_start

            # Load what earlier steps left, while the kernel before this one may still be running.
            offs_ring = index % RING_SIZE * (scan.NUM_HEADS * UPDATE_WORDS)
            vectors_ptrs = ring_vectors_ptr + ring_start * ELEMENTS_PER_WORD + offs_ring[:, None] * ELEMENTS_PER_WORD
            ring_b_ptrs = vectors_ptrs + offs_n
            ring_x_ptrs = vectors_ptrs + scan.STATE_SIZE + offs_p
            ring_step_ptrs = ring_words_ptr + ring_start + offs_ring + (UPDATE_WORDS - 1)
            buffered_b = load_before_wait(ring_b_ptrs, is_buffered[:, None] & mask_n, 0.0)
            buffered_x = load_before_wait(ring_x_ptrs, is_buffered[:, None] & mask_p, 0.0)
            buffered_steps = load_before_wait(ring_step_ptrs, is_buffered, 0.0)

            # Load the new tokens, and join them to the buffered ones.
            pdl_wait()
            pdl_launch_dependents()
            new_mask_n = is_new[:, None] & mask_n
            new_mask_p = is_new[:, None] & mask_p
            b = tl.load(head_ptr(scan.b, token[:, None], group) + offs_n, new_mask_n, 0.0)
            c = tl.load(head_ptr(scan.c, token[:, None], group) + offs_n, new_mask_n, 0.0)
            x = tl.load(head_ptr(scan.x, token[:, None], head) + offs_p, new_mask_p, 0.0)
            z = tl.load(head_ptr(scan.z, token[:, None], head) + offs_p, new_mask_p, 0.0)
            steps = tl.where(is_new, load_steps(scan, token, head, dt_bias, is_new), buffered_steps)
            b = layout_barrier(tl.where(new_mask_n, b, buffered_b))
            x = layout_barrier(tl.where(new_mask_p, x, buffered_x))
            c = layout_barrier(c)

            # Compute the outputs. Row j and column i of `decays` hold D[i, j].
            g = tl.cumsum(steps * -decay_rate, 0)
            is_causal = offs_t[:, None] <= offs_t[None, :]
            decays = tl.where(is_causal, tl.exp(g[None, :] - g[:, None]) * steps[:, None], 0)
            scores = round_to(dot(b, tl.trans(c)) * decays, dtype)
            from_state = tl.exp(g)[None, :] * dot(round_to(state, dtype), tl.trans(c))
            result = tl.trans(dot(tl.trans(x), scores, from_state))
            store_gated_output(scan, result, x, z, skip, token[:, None], head, offs_p, new_mask_p)

            # Buffer the new tokens, unless the stored state will include them.
            tl.debug_barrier()  # they overwrite the buffered updates of earlier intervals
            if start >= stored_at:
                tl.store(ring_b_ptrs, b, new_mask_n)
                tl.store(ring_x_ptrs, x, new_mask_p)
                tl.store(ring_step_ptrs, steps, is_new)

            # Advance the state over the interval, if it is to be stored or the row goes on.
            if (start < stored_at) | (end < row_end):
                g_last = tl.sum(tl.where(offs_t == STATE_WRITE_INTERVAL - 1, g, 0))
                values = round_to(to_float32(x) * (tl.exp(g_last - g) * steps)[:, None], dtype)
                state = dot(tl.trans(values), b, state * tl.exp(g_last))
                if end == stored_at:
                    store_ssm_state(state_ptr, 0, state, scan.STATE_SIZE, scan.HEAD_DIM)
            start = end
    pdl_exit()

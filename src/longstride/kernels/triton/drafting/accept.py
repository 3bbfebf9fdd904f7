"""Accepts a step's draft tokens on the device, and starts later rows from where that left each request.

This takes the place of vLLM's rejection sampler: a draft token is accepted if it equals the target's own sample.

A request's *anchor* is the token sampled after its last accepted one. `accept_drafts_kernel` records it in
`Sequences.anchors`. `prepare_draft_rows_kernel` reads it there for the draft step, and `prepare_verify_rows_kernel`
for the target's next step, so the host waits for none of them.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.kernels.layout import UNKNOWN_ACCEPTED, Layout
from longstride.kernels.ops.drafting import DraftSourceColumn
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.row_fields import (
    ROW_LENGTH,
    ROW_NUM_ACCEPTED,
    ROW_NUM_DRAFTS,
    ROW_NUM_OUTPUTS,
    ROW_POSITION,
    ROW_PROMPT_LENGTH,
    ROW_SLOT,
)
from longstride.kernels.triton.sampling.records import SAMPLE_TOKEN

# A slot's record in `Sequences.anchors`.
_ANCHOR_POSITION = tl.constexpr(0)
_ANCHOR_INDEX = tl.constexpr(1)  # the index in the step of the token before the anchor
_ANCHOR_WORDS = tl.constexpr(2)

_UNKNOWN_ACCEPTED = tl.constexpr(UNKNOWN_ACCEPTED)
_NUM_MODEL_DRAFTS = tl.constexpr(DraftSourceColumn.NUM_MODEL_DRAFTS.value)
_FIRST_SAMPLE = tl.constexpr(DraftSourceColumn.FIRST_SAMPLE.value)
_SAMPLE_STRIDE = tl.constexpr(DraftSourceColumn.SAMPLE_STRIDE.value)
_LOOKAHEAD = tl.constexpr(DraftSourceColumn.LOOKAHEAD.value)

_ACCEPT_BLOCK_T = 256  # more than a row's drafts
_PREPARE_BLOCK_ROWS = 32


def prepare_verify_rows(gpu: Gpu, draft_sources: Tensor, samples: Tensor, layout: Layout) -> None:
    """Moves the rows that await their anchors, and writes all rows' draft tokens."""
    sequences = layout.sequences
    gpu.launch(
        prepare_verify_rows_kernel,
        (layout.max_rows,),
        draft_sources,
        draft_sources.stride(0),
        samples,
        samples.stride(0),
        layout.rows,
        layout.max_rows,
        sequences.tokens,
        sequences.max_model_len,
        sequences.anchors,
        BLOCK_T=MAX_VERIFY_WIDTH,
        num_warps=1,
    )


@triton.jit(do_not_specialize=["sources_stride", "max_rows", "max_model_len"])
def prepare_verify_rows_kernel(
    sources_ptr,
    sources_stride,
    samples_ptr,
    samples_stride,
    rows_ptr,
    max_rows,
    tokens_ptr,
    max_model_len,
    anchors_ptr,
    BLOCK_T: tl.constexpr,
):
    """Completes one row. A padding row has no draft tokens and awaits nothing, so it writes nothing."""
    pdl_begin()
    offs_t = tl.arange(0, BLOCK_T)
    row_ptr = rows_ptr + tl.program_id(0)
    slot = tl.load(row_ptr + ROW_SLOT * max_rows)
    position = tl.load(row_ptr + ROW_POSITION * max_rows)
    length = tl.load(row_ptr + ROW_LENGTH * max_rows)
    num_drafts = tl.load(row_ptr + ROW_NUM_DRAFTS * max_rows)
    awaits_anchor = tl.load(row_ptr + ROW_NUM_ACCEPTED * max_rows) == _UNKNOWN_ACCEPTED

    anchor_position = tl.load(anchors_ptr + slot * _ANCHOR_WORDS + _ANCHOR_POSITION, awaits_anchor, 0)
    shift = tl.where(awaits_anchor, anchor_position - position, 0)
    tl.debug_barrier()  # every thread has read the row before one changes it
    tl.store(row_ptr + ROW_POSITION * max_rows, anchor_position, awaits_anchor)
    tl.store(row_ptr + ROW_NUM_ACCEPTED * max_rows, shift, awaits_anchor)

    if num_drafts > 0:
        source_ptr = sources_ptr + tl.program_id(0) * sources_stride
        lookahead_ptrs = source_ptr + _LOOKAHEAD + offs_t
        token_ptrs = tokens_ptr + slot.to(tl.int64) * max_model_len + position + length - num_drafts - 1 + offs_t
        is_new = offs_t <= shift
        is_wrong = tl.load(token_ptrs, is_new, 0) != tl.load(lookahead_ptrs, is_new, 0)
        has_gone_wrong = tl.max(is_wrong.to(tl.int32)) > 0

        is_draft = offs_t < num_drafts
        is_from_model = is_draft & has_gone_wrong & (offs_t < tl.load(source_ptr + _NUM_MODEL_DRAFTS))
        sample_indices = tl.load(source_ptr + _FIRST_SAMPLE) + offs_t * tl.load(source_ptr + _SAMPLE_STRIDE)
        model_ids = tl.load(samples_ptr + sample_indices * samples_stride + SAMPLE_TOKEN, is_from_model, 0)
        draft_ids = tl.where(is_from_model, model_ids, tl.load(lookahead_ptrs + shift + 1, is_draft, -1))
        tl.store(token_ptrs + shift + 1, draft_ids, is_draft & (draft_ids >= 0))


def accept_drafts(gpu: Gpu, samples: Tensor, max_accepted: Tensor, layout: Layout) -> None:
    """Finds and records each row's anchor, and writes `layout.next_token_ids`."""
    sequences = layout.sequences
    gpu.launch(
        accept_drafts_kernel,
        gpu.persistent_grid(layout.max_rows, programs_per_sm=4),
        samples,
        samples.stride(0),
        max_accepted,
        layout.rows,
        layout.max_rows,
        layout.num_rows,
        layout.query_start_loc,
        layout.next_token_ids,
        sequences.tokens,
        sequences.max_model_len,
        sequences.anchors,
        BLOCK_ROWS=max(64, triton.next_power_of_2(sequences.max_rows)),
        BLOCK_T=_ACCEPT_BLOCK_T,
    )


@triton.jit(do_not_specialize=["max_rows", "max_model_len"])
def accept_drafts_kernel(
    samples_ptr,
    samples_stride,
    max_accepted_ptr,
    rows_ptr,
    max_rows,
    num_rows_ptr,
    query_start_loc_ptr,
    next_token_ids_ptr,
    tokens_ptr,
    max_model_len,
    anchors_ptr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Accepts drafts up to the first that differs from the token sampled for its position. An item is a row."""
    pdl_begin()
    offs_row = tl.arange(0, BLOCK_ROWS)
    offs_t = tl.arange(0, BLOCK_T)
    sampled_ptr = samples_ptr + SAMPLE_TOKEN

    for row in range(tl.program_id(0), tl.load(num_rows_ptr), tl.num_programs(0)):
        row_ptr = rows_ptr + row
        slot = tl.load(row_ptr + ROW_SLOT * max_rows)
        position = tl.load(row_ptr + ROW_POSITION * max_rows)
        length = tl.load(row_ptr + ROW_LENGTH * max_rows)
        prompt_length = tl.load(row_ptr + ROW_PROMPT_LENGTH * max_rows)
        num_outputs = tl.load(row_ptr + ROW_NUM_OUTPUTS * max_rows)
        num_drafts = tl.load(row_ptr + ROW_NUM_DRAFTS * max_rows)
        first_token = tl.load(query_start_loc_ptr + row)
        slot_tokens_ptr = tokens_ptr + slot.to(tl.int64) * max_model_len
        end_position = position + length
        has_anchor = (num_outputs > 0) & (end_position >= prompt_length)

        # `first_output` sampled for the first draft's position. Without drafts it is the row's last output.
        outputs_per_row = tl.load(rows_ptr + ROW_NUM_OUTPUTS * max_rows + offs_row, offs_row <= row, 0)
        first_output = tl.sum(outputs_per_row) - 1 - num_drafts
        sampled_ptrs = sampled_ptr + (first_output + offs_t) * samples_stride
        is_draft = offs_t < num_drafts
        sampled_ids = tl.load(sampled_ptrs, has_anchor & is_draft, 0)
        is_past_drafts = offs_t >= tl.minimum(num_drafts, tl.load(max_accepted_ptr + row))
        draft_ids = tl.load(slot_tokens_ptr + end_position - num_drafts + offs_t, is_draft, 0)
        num_accepted = tl.min(tl.where(is_past_drafts | (sampled_ids != draft_ids), offs_t, BLOCK_T))

        anchor_position = tl.where(has_anchor, end_position - num_drafts + num_accepted, -1)
        anchor_id = tl.load(sampled_ptr + (first_output + num_accepted) * samples_stride, has_anchor, 0)
        for start in range(0, length, BLOCK_T):
            is_token = start + offs_t < length
            next_position = position + 1 + start + offs_t
            is_anchor = next_position == anchor_position
            next_ids = tl.where(is_anchor, anchor_id, tl.load(slot_tokens_ptr + next_position, is_token, 0))
            tl.store(next_token_ids_ptr + first_token + start + offs_t, next_ids, is_token)

        tl.store(slot_tokens_ptr + anchor_position, anchor_id, has_anchor)
        anchor_ptr = anchors_ptr + slot * _ANCHOR_WORDS
        tl.store(anchor_ptr + _ANCHOR_POSITION, anchor_position, has_anchor)
        tl.store(anchor_ptr + _ANCHOR_INDEX, first_token + anchor_position - 1 - position, has_anchor)


def prepare_draft_rows(
    gpu: Gpu, source_rows: Tensor, layout: Layout, offset: int, length: int, num_outputs: int, fill_token: int
) -> None:
    """Writes `layout.rows`: for each source row, a row of `length` tokens that starts `offset` after its anchor."""
    sequences = layout.sequences
    gpu.launch(
        prepare_draft_rows_kernel,
        (triton.cdiv(layout.max_rows, _PREPARE_BLOCK_ROWS),),
        source_rows,
        source_rows.shape[1],
        layout.rows,
        layout.max_rows,
        layout.anchor_indices,
        offset,
        length,
        num_outputs,
        fill_token,
        sequences.tokens,
        sequences.max_model_len,
        sequences.anchors,
        BLOCK_ROWS=_PREPARE_BLOCK_ROWS,
    )


@triton.jit(
    do_not_specialize=["max_source_rows", "max_rows", "offset", "length", "num_outputs", "fill_token", "max_model_len"]
)
def prepare_draft_rows_kernel(
    source_rows_ptr,
    max_source_rows,
    rows_ptr,
    max_rows,
    anchor_indices_ptr,
    offset,
    length,
    num_outputs,
    fill_token,
    tokens_ptr,
    max_model_len,
    anchors_ptr,
    BLOCK_ROWS: tl.constexpr,
):
    """Writes a block of rows. Those past the source's become padding."""
    pdl_begin()
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slot = tl.load(source_rows_ptr + ROW_SLOT * max_source_rows + row, row < max_source_rows, -1)
    is_row = slot >= 0
    anchor_ptrs = anchors_ptr + slot * _ANCHOR_WORDS
    position = tl.load(anchor_ptrs + _ANCHOR_POSITION, is_row, 0) + offset
    prompt_length = tl.load(source_rows_ptr + ROW_PROMPT_LENGTH * max_source_rows + row, is_row, 0)

    slot_ptrs = rows_ptr + ROW_SLOT * max_rows + row
    mask = row < max_rows
    tl.store(slot_ptrs, slot, mask)
    tl.store(rows_ptr + ROW_POSITION * max_rows + row, tl.where(is_row, position, 0), mask)
    tl.store(rows_ptr + ROW_LENGTH * max_rows + row, tl.where(is_row, length, 0), mask)
    tl.store(rows_ptr + ROW_PROMPT_LENGTH * max_rows + row, tl.where(is_row, prompt_length, 0), mask)
    tl.store(rows_ptr + ROW_NUM_OUTPUTS * max_rows + row, tl.where(is_row, num_outputs, 0), mask)
    tl.store(rows_ptr + ROW_NUM_DRAFTS * max_rows + row, 0, mask)
    tl.store(rows_ptr + ROW_NUM_ACCEPTED * max_rows + row, 0, mask)
    tl.store(anchor_indices_ptr + row, tl.load(anchor_ptrs + _ANCHOR_INDEX, is_row, 0), mask)

    fill_end = tl.where(fill_token < 0, 0, length)
    for t in range(1, fill_end):
        tl.store(tokens_ptr + slot.to(tl.int64) * max_model_len + position + t, fill_token, is_row)

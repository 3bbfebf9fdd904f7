"""Derives a step's metadata from its rows, on the device: the buffers of the `Layout`, and the work lists.

A program fills a block of one work list. It counts the spans that each row gives the list, and a prefix sum over those
counts tells it the row of each of its own spans. The programs of the `tokens` and `outputs` lists, whose spans are
single tokens, also fill the layout's per-token and per-output buffers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from longstride.kernels.layout import Layout
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import cdiv, device_function, pdl_begin, pdl_wait
from longstride.kernels.triton.row_fields import (
    ROW_LENGTH,
    ROW_NUM_ACCEPTED,
    ROW_NUM_DRAFTS,
    ROW_NUM_OUTPUTS,
    ROW_POSITION,
    ROW_PROMPT_LENGTH,
    ROW_SLOT,
)
from longstride.kernels.triton.work_lists import (
    DECODE_BLOCK_SIZE,
    HEADER_MAX_POSITION,
    HEADER_NUM_SPANS,
    NUM_SPAN_FIELDS,
    RECORD_WORDS,
    TOKEN_BLOCK_SIZE,
    SpanRecord,
    WorkLists,
    span_record_ptr,
    work_lists,
)

_NUM_LISTS = len(WorkLists._fields)
_PADDED_NUM_LISTS = triton.next_power_of_2(_NUM_LISTS)

_TOKENS = tl.constexpr(WorkLists._fields.index("tokens"))
_OUTPUTS = tl.constexpr(WorkLists._fields.index("outputs"))
_TOKEN_BLOCKS = tl.constexpr(WorkLists._fields.index("token_blocks"))
_PREFILL_ROWS = tl.constexpr(WorkLists._fields.index("prefill_rows"))
_PREFILL_CHUNKS = tl.constexpr(WorkLists._fields.index("prefill_chunks"))
_DECODE_ROWS = tl.constexpr(WorkLists._fields.index("decode_rows"))
_DECODE_TOKENS = tl.constexpr(WorkLists._fields.index("decode_tokens"))
_DECODE_BLOCKS = tl.constexpr(WorkLists._fields.index("decode_blocks"))


class TritonMetadataOps(TritonBase):
    """Implements the op that begins every step."""

    def prepare_metadata(self, layout: Layout) -> None:
        if self.platform:
            self.platform.api.set_device(self.device)  # Triton launches on the calling thread's device
        if layout.backend_metadata is None:
            layout.backend_metadata = _allocate_work_lists(layout)

        _fill_metadata(self.gpu, layout, self.gdn_chunk_size)
        self.gpu.launch(metadata_barrier_kernel, (1,))


def _allocate_work_lists(layout: Layout) -> WorkLists:
    """Allocates the lists one after another, so that the kernel reaches them all from the first."""
    shape = (_PADDED_NUM_LISTS, 1 + layout.max_tokens, RECORD_WORDS.value)
    storage = torch.zeros(shape, dtype=torch.int32, device=layout.rows.device)
    return WorkLists(*storage[:_NUM_LISTS])


def _fill_metadata(gpu: Gpu, layout: Layout, chunk_size: int) -> None:
    sequences = layout.sequences
    block_rows = max(64, triton.next_power_of_2(sequences.max_rows))
    block_spans = gpu.block_size(max(2, 2048 // block_rows), interpreted=128)
    block_lists = gpu.block_size(1, interpreted=_PADDED_NUM_LISTS)
    grid = (triton.cdiv(layout.max_tokens, block_spans), triton.cdiv(_NUM_LISTS, block_lists))
    gpu.launch(
        prepare_metadata_kernel,
        grid,
        layout.rows,
        work_lists(layout)[0],
        layout.max_rows,
        layout.max_tokens,
        layout.max_outputs,
        layout.num_rows,
        layout.num_tokens,
        layout.num_outputs,
        layout.query_start_loc,
        layout.logits_indices,
        layout.token_row,
        layout.positions,
        layout.input_ids,
        layout.slot_mapping,
        sequences.tokens,
        sequences.max_model_len,
        sequences.page_table,
        sequences.page_table.stride(0),
        sequences.dcp_rank,
        DCP_SIZE=sequences.dcp_size,
        PAGE_SIZE=sequences.page_size,
        CHUNK_SIZE=chunk_size,
        BLOCK_LISTS=block_lists,
        BLOCK_SPANS=block_spans,
        BLOCK_ROWS=block_rows,
    )


@triton.jit
def metadata_barrier_kernel():
    """Holds back the rest of the step until the metadata is written, by never letting its dependents launch early."""
    pdl_wait()


@triton.jit(
    do_not_specialize=["max_rows", "max_tokens", "max_outputs", "max_model_len", "page_table_stride", "dcp_rank"]
)
def prepare_metadata_kernel(
    rows_ptr,
    work_lists_ptr,
    max_rows,
    max_tokens,
    max_outputs,
    num_rows_ptr,
    num_tokens_ptr,
    num_outputs_ptr,
    query_start_loc_ptr,
    logits_indices_ptr,
    token_row_ptr,
    positions_ptr,
    input_ids_ptr,
    slot_mapping_ptr,
    tokens_ptr,
    max_model_len,
    page_table_ptr,
    page_table_stride,
    dcp_rank,
    DCP_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_LISTS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Fills a block of spans in a block of lists. Tiles are [lists, spans, rows], and hold every row."""
    pdl_begin()
    list_id = tl.program_id(1) * BLOCK_LISTS + tl.arange(0, BLOCK_LISTS)[:, None, None]
    index = tl.program_id(0) * BLOCK_SPANS + tl.arange(0, BLOCK_SPANS)[None, :, None]
    offs_row = tl.arange(0, BLOCK_ROWS)[None, None, :]

    # Count the spans that each row gives the list.
    rows = _load_rows(rows_ptr, max_rows, offs_row, offs_row < max_rows)
    first_cuts, cut_strides = _cut_row(list_id, rows, CHUNK_SIZE)
    spans_per_row = tl.where(first_cuts < rows.length, cdiv(rows.length - first_cuts, cut_strides), 0)
    num_spans = _sum_over_rows(spans_per_row)

    # Find each span's row, and the span's place in it.
    is_span = index < num_spans
    is_earlier_row = tl.cumsum(spans_per_row, 2) <= index
    row_index = _sum_over_rows(is_earlier_row.to(tl.int32))
    row = _load_rows(rows_ptr, max_rows, row_index, is_span)
    first_cut, cut_stride = _cut_row(list_id, row, CHUNK_SIZE)
    index_in_row = index - _sum_over_rows(tl.where(is_earlier_row, spans_per_row, 0))
    offset_in_row = tl.maximum(first_cut + index_in_row * cut_stride, 0)
    first_token = _sum_over_rows(tl.where(is_earlier_row, rows.length, 0)) + offset_in_row
    position = row.position + offset_in_row

    # Write the spans' records.
    work_list = work_lists_ptr + list_id * (1 + max_tokens) * RECORD_WORDS
    record_ptr = span_record_ptr(work_list, index)
    is_earlier_prefill = is_earlier_row & (rows.position < rows.prompt_length)
    decode_index = first_token - _sum_over_rows(tl.where(is_earlier_prefill, rows.length, 0))
    num_drafts = tl.load(rows_ptr + ROW_NUM_DRAFTS * max_rows + row_index, is_span)
    num_accepted = tl.load(rows_ptr + ROW_NUM_ACCEPTED * max_rows + row_index, is_span)
    record = SpanRecord(
        first_token=first_token,
        position=position,
        num_remaining=row.length - offset_in_row,
        slot=row.slot,
        offset_in_row=offset_in_row,
        prompt_length=row.prompt_length,
        decode_index=decode_index,
        num_drafts=num_drafts,
        num_accepted=num_accepted,
    )
    for word in tl.static_range(NUM_SPAN_FIELDS):
        tl.store(record_ptr + word, record[word], is_span)

    # Each list's first program writes its header, and the first list's also writes the step's totals.
    if tl.program_id(0) == 0:
        tl.store(work_list + HEADER_NUM_SPANS, num_spans)
        max_position_ptr = work_list + HEADER_MAX_POSITION
        last_positions = tl.where(spans_per_row > 0, rows.position + rows.length - 1, 0)
        tl.store(max_position_ptr, tl.max(last_positions, 2, keep_dims=True))
        if tl.program_id(1) == 0:
            tl.store(num_rows_ptr, tl.sum((rows.slot >= 0).to(tl.int32)))
            tl.store(num_tokens_ptr, tl.sum(rows.length))
            tl.store(num_outputs_ptr, tl.sum(rows.num_outputs))
            tl.store(query_start_loc_ptr + offs_row, tl.cumsum(rows.length, 2) - rows.length, offs_row < max_rows)

    # In the `outputs` list, span i is output i.
    index = tl.broadcast_to(index, is_span.shape)
    tl.store(
        logits_indices_ptr + index,
        tl.where(is_span, first_token, -1),
        (list_id == _OUTPUTS) & (index < max_outputs),
    )

    # In the `tokens` list, span i is token i. A rank caches every DCP_SIZE-th position.
    token_mask = (list_id == _TOKENS) & (index < max_tokens)
    local_position = position // DCP_SIZE
    is_cached_here = is_span & (position % DCP_SIZE == dcp_rank)
    slot_pages_ptr = page_table_ptr + row.slot.to(tl.int64) * page_table_stride
    page = tl.load(slot_pages_ptr + local_position // PAGE_SIZE, token_mask & is_cached_here)
    tl.store(
        input_ids_ptr + index,
        tl.load(tokens_ptr + row.slot.to(tl.int64) * max_model_len + position, token_mask & is_span, 0),
        token_mask,
    )
    tl.store(token_row_ptr + index, tl.where(is_span, row_index, -1), token_mask)
    tl.store(positions_ptr + index, tl.where(is_span, position, 0), token_mask)
    tl.store(
        slot_mapping_ptr + index,
        tl.where(is_cached_here, page * PAGE_SIZE + local_position % PAGE_SIZE, -1),
        token_mask,
    )


class _RowTile(NamedTuple):
    """The fields of `Row` that decide how rows are cut, each as a tile."""

    slot: tl.tensor
    position: tl.tensor
    length: tl.tensor
    prompt_length: tl.tensor
    num_outputs: tl.tensor


@device_function
def _load_rows(rows_ptr, max_rows, row_index, mask):
    """Loads the rows at the given indices. Those that are masked off read as padding."""
    row_ptr = rows_ptr + row_index
    return _RowTile(
        slot=tl.load(row_ptr + ROW_SLOT * max_rows, mask, -1),
        position=tl.load(row_ptr + ROW_POSITION * max_rows, mask, 0),
        length=tl.load(row_ptr + ROW_LENGTH * max_rows, mask, 0),
        prompt_length=tl.load(row_ptr + ROW_PROMPT_LENGTH * max_rows, mask, 0),
        num_outputs=tl.load(row_ptr + ROW_NUM_OUTPUTS * max_rows, mask, 0),
    )


@device_function
def _cut_row(list_id, row, CHUNK_SIZE: tl.constexpr):
    """Returns the offset of a list's first cut in a row, and the distance from each cut to the next.

    A list that skips the row has its first cut at the row's end. Chunks are cut at fixed positions, so their first cut
    may lie before the row's start.
    """
    first_cut = tl.where(
        list_id == _OUTPUTS,
        row.length - row.num_outputs,
        tl.where(list_id == _PREFILL_CHUNKS, -(row.position % CHUNK_SIZE), 0),
    )

    is_prefill_list = (list_id == _PREFILL_ROWS) | (list_id == _PREFILL_CHUNKS)
    is_decode_list = (list_id == _DECODE_ROWS) | (list_id == _DECODE_TOKENS) | (list_id == _DECODE_BLOCKS)
    is_skipped = tl.where(row.position < row.prompt_length, is_decode_list, is_prefill_list)

    takes_token_blocks = list_id == _TOKEN_BLOCKS
    stride = tl.where(list_id == _PREFILL_CHUNKS, CHUNK_SIZE, 1)
    stride = tl.where(takes_token_blocks, TOKEN_BLOCK_SIZE, stride)
    stride = tl.where(list_id == _DECODE_BLOCKS, DECODE_BLOCK_SIZE, stride)
    takes_whole_rows = (list_id == _PREFILL_ROWS) | (list_id == _DECODE_ROWS)

    first_cut = tl.where(is_skipped, row.length, first_cut)
    stride = tl.where(takes_whole_rows, row.length + 1, stride)
    return first_cut, stride


@device_function
def _sum_over_rows(x):
    return tl.sum(x, 2, keep_dims=True)

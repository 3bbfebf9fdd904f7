"""Derives a step's layout, and the lists of work that the other kernels share out.

Each list cuts some of the rows into pieces. Its first record holds its length, and each later one a piece. No
kernel starts before the lists and all earlier steps are finished, so it may read them, and a slot's state, at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, load_before_wait, pdl_begin, pdl_wait

STRETCH = tl.constexpr(16)
BUNDLE = tl.constexpr(4)
_RECORD = tl.constexpr(12)
_LISTS = 8  # room for those of a plan, rounded up to a power of two


class Plan(NamedTuple):
    tokens: Tensor
    outputs: Tensor
    stretches: Tensor  # every row, STRETCH tokens at a time
    prompt_rows: Tensor
    prompt_chunks: Tensor  # they end at multiples of the scan chunk
    generated_rows: Tensor
    generated_tokens: Tensor
    generated_bundles: Tensor  # BUNDLE tokens at a time


_TOKENS, _OUTPUTS, _STRETCHES, _PROMPT_ROWS, _PROMPT_CHUNKS, _GENERATED_ROWS, _GENERATED_TOKENS, _GENERATED_BUNDLES = (
    tl.constexpr(index) for index in range(len(Plan._fields))
)


@device_function
def count(work):
    return load_before_wait(work)


@device_function
def last_position(work):
    """The highest position in the rows that the list covers."""
    return load_before_wait(work + 1)


@device_function
def piece(work, index):
    """Its first token's index in the step and position, the tokens from there to its row's end, and its slot."""
    record = work + (index + 1) * _RECORD
    return (
        load_before_wait(record),
        load_before_wait(record + 1),
        load_before_wait(record + 2),
        load_before_wait(record + 3),
    )


@device_function
def offset_in_row(work, index):
    return load_before_wait(work + (index + 1) * _RECORD + 4)


@device_function
def prompt_length(work, index):
    return load_before_wait(work + (index + 1) * _RECORD + 5)


@device_function
def generated_before(work, index):
    """In a generated row, its first token's index among the step's generated tokens."""
    return load_before_wait(work + (index + 1) * _RECORD + 6)


@device_function
def drafting(work, index):
    """Its row's `drafts` and `accepted`."""
    record = work + (index + 1) * _RECORD
    return load_before_wait(record + 7), load_before_wait(record + 8)


def locate(gpu: Gpu, layout: Layout, chunk: int) -> None:
    sequences, rows = layout.sequences, max(64, triton.next_power_of_2(layout.sequences.slots))
    block, lists = gpu.block_size(max(2, 2048 // rows), interpreted=128), gpu.block_size(1, interpreted=_LISTS)
    if layout.backend_metadata is None:
        shape = (_LISTS, 1 + layout.max_tokens, _RECORD.value)
        layout.backend_metadata = Plan(
            *torch.zeros(shape, dtype=torch.int32, device=layout.rows.device)[: len(Plan._fields)]
        )
    gpu.launch(
        _locate, (triton.cdiv(layout.max_tokens, block), triton.cdiv(len(Plan._fields), lists)),
        layout.rows, layout.backend_metadata[0], layout.max_rows, layout.max_tokens, layout.max_outputs,
        layout.num_rows, layout.num_tokens, layout.num_outputs, layout.query_start_loc, layout.logits_indices,
        layout.token_row, layout.positions, layout.input_ids, layout.slot_mapping,
        sequences.tokens, sequences.max_model_len, sequences.page_table, sequences.page_table.stride(0),
        sequences.dcp_rank, sequences.dcp_size, sequences.page_size, chunk, rows, block, lists,
    )  # fmt: skip
    gpu.launch(_hold_back, (1,))


@triton.jit
def _hold_back():
    pdl_wait()


@triton.jit(do_not_specialize=["max_rows", "max_tokens", "max_outputs", "context", "pages_stride", "shard"])
def _locate(
    rows, lists, max_rows, max_tokens, max_outputs,
    live_rows, num_tokens, num_outputs, query_start_loc, logits_indices,
    token_row, token_positions, token_id, slot_mapping,
    tokens, context, pages, pages_stride, shard, SHARDS: tl.constexpr,
    PAGE: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LISTS: tl.constexpr,
):  # fmt: skip
    """The axes are lists, pieces and rows."""
    pdl_begin()
    kind = tl.program_id(1) * LISTS + tl.arange(0, LISTS)[:, None, None]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :, None]
    every = tl.arange(0, ROWS)[None, None, :]
    slots, positions, lengths, prompts, outputs = _load_rows(rows, max_rows, every, every < max_rows)
    first, step = _cut(kind, positions, lengths, prompts, outputs, CHUNK)
    pieces = tl.where(first < lengths, (lengths - first + step - 1) // step, 0)
    total = _sum_rows(pieces)

    live = index < total
    earlier = tl.cumsum(pieces, 2) <= index  # the row ends before the piece
    row = _sum_rows(earlier.to(tl.int32))
    slot, position, length, prompt, output = _load_rows(rows, max_rows, row, live)
    offset, stride = _cut(kind, position, length, prompt, output, CHUNK)
    offset = tl.maximum(offset + (index - _sum_rows(tl.where(earlier, pieces, 0))) * stride, 0)
    token = _sum_rows(tl.where(earlier, lengths, 0)) + offset
    position += offset

    work = lists + kind * (1 + max_tokens) * _RECORD
    record = work + (index + 1) * _RECORD
    generated = token - _sum_rows(tl.where(earlier & (positions < prompts), lengths, 0))
    drafts, accepted = tl.load(rows + 5 * max_rows + row, live), tl.load(rows + 6 * max_rows + row, live)
    fields = (token, position, length - offset, slot, offset, prompt, generated, drafts, accepted)
    for field in tl.static_range(9):
        tl.store(record + field, fields[field], live)
    if tl.program_id(0) == 0:
        tl.store(work, total)
        tl.store(work + 1, tl.max(tl.where(pieces > 0, positions + lengths - 1, 0), 2, keep_dims=True))
        if tl.program_id(1) == 0:
            tl.store(live_rows, tl.sum((slots >= 0).to(tl.int32)))
            tl.store(num_tokens, tl.sum(lengths))
            tl.store(num_outputs, tl.sum(outputs))
            tl.store(query_start_loc + every, tl.cumsum(lengths, 2) - lengths, every < max_rows)

    index = tl.broadcast_to(index, live.shape)
    tl.store(logits_indices + index, tl.where(live, token, -1), (kind == _OUTPUTS) & (index < max_outputs))
    mask = (kind == _TOKENS) & (index < max_tokens)
    place, held = position // SHARDS, live & (position % SHARDS == shard)
    page = tl.load(pages + slot.to(tl.int64) * pages_stride + place // PAGE, mask & held)
    tl.store(token_id + index, tl.load(tokens + slot.to(tl.int64) * context + position, mask & live, 0), mask)
    tl.store(token_row + index, tl.where(live, row, -1), mask)
    tl.store(token_positions + index, tl.where(live, position, 0), mask)
    tl.store(slot_mapping + index, tl.where(held, page * PAGE + place % PAGE, -1), mask)


@device_function
def _sum_rows(x):
    return tl.sum(x, 2, keep_dims=True)


@device_function
def _load_rows(rows, max_rows, row, mask):
    """The first five fields of `Row`."""
    rows += row
    return (
        tl.load(rows, mask, -1),
        tl.load(rows + max_rows, mask, 0),
        tl.load(rows + 2 * max_rows, mask, 0),
        tl.load(rows + 3 * max_rows, mask, 0),
        tl.load(rows + 4 * max_rows, mask, 0),
    )


@device_function
def _cut(kind, position, length, prompt, outputs, CHUNK: tl.constexpr):
    """Where a list's first cut in a row lies (at its end if the list skips it), and the distance to the next."""
    first = tl.where(kind == _OUTPUTS, length - outputs, tl.where(kind == _PROMPT_CHUNKS, -(position % CHUNK), 0))
    of_prompts = (kind == _PROMPT_ROWS) | (kind == _PROMPT_CHUNKS)
    of_answers = (kind == _GENERATED_ROWS) | (kind == _GENERATED_TOKENS) | (kind == _GENERATED_BUNDLES)
    skipped = tl.where(position < prompt, of_answers, of_prompts)
    step = tl.where(kind == _STRETCHES, STRETCH, tl.where(kind == _PROMPT_CHUNKS, CHUNK, 1))
    step = tl.where(kind == _GENERATED_BUNDLES, BUNDLE, step)
    whole = (kind == _PROMPT_ROWS) | (kind == _GENERATED_ROWS)
    return tl.where(skipped, length, first), tl.where(whole, length + 1, step)


class TritonMetadataOps(TritonBase):
    def prepare_metadata(self, layout: Layout) -> None:
        if self.platform:
            self.platform.api.set_device(self.device)  # Triton launches on the calling thread's device
        locate(self.gpu, layout, self.gdn_chunk_size)

"""Settles a step's drafts, and stages the rows of a draft step from where that left each request."""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin

_BLOCK = 256


def accept(gpu: Gpu, samples: Tensor, layout: Layout) -> None:
    sequences = layout.sequences
    gpu.launch(
        _accept, gpu.persistent_grid(layout.max_rows, 4),
        samples, samples.stride(0), layout.rows, layout.max_rows, layout.num_rows, layout.query_start_loc,
        layout.next_token_ids,
        sequences.tokens, sequences.max_model_len, sequences.anchors,
        max(64, triton.next_power_of_2(sequences.slots)), _BLOCK,
    )  # fmt: skip


def follow(gpu: Gpu, rows: Tensor, layout: Layout, shift: int, length: int, outputs: int, fill: int) -> None:
    sequences = layout.sequences
    gpu.launch(
        _follow, (triton.cdiv(layout.max_rows, 32),),
        rows, rows.shape[1], layout.rows, layout.max_rows, layout.anchor_indices, shift, length, outputs, fill,
        sequences.tokens, sequences.max_model_len, sequences.anchors, 32,
    )  # fmt: skip


@triton.jit(do_not_specialize=["max_rows", "context"])
def _accept(
    samples, sample_stride, rows, max_rows, live_rows, query_start_loc, next_token_ids, tokens, context, anchors,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    every, lane = tl.arange(0, ROWS), tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), tl.load(live_rows), tl.num_programs(0)):
        fields = rows + row
        slot, position, length = tl.load(fields), tl.load(fields + max_rows), tl.load(fields + 2 * max_rows)
        prompt, outputs = tl.load(fields + 3 * max_rows), tl.load(fields + 4 * max_rows)
        drafts, start = tl.load(fields + 5 * max_rows), tl.load(query_start_loc + row)
        own, end = tokens + slot.to(tl.int64) * context, position + length
        settles = (outputs > 0) & (end >= prompt)
        # The choice for the first draft's position, which is the last choice if there is no draft.
        first = tl.sum(tl.load(rows + 4 * max_rows + every, every <= row, 0)) - 1 - drafts
        chosen = tl.load(samples + (first + lane) * sample_stride, settles & (lane < drafts), 0)
        wrong = (lane >= drafts) | (chosen != tl.load(own + end - drafts + lane, lane < drafts, 0))
        accepted = tl.min(tl.where(wrong, lane, BLOCK))
        anchor = tl.where(settles, end - drafts + accepted, -1)
        token = tl.load(samples + (first + accepted) * sample_stride, settles, 0)
        for offset in range(0, length, BLOCK):
            inside, place = offset + lane < length, position + 1 + offset + lane
            following = tl.where(place == anchor, token, tl.load(own + place, inside, 0))
            tl.store(next_token_ids + start + offset + lane, following, inside)
        tl.store(own + anchor, token, settles)
        tl.store(anchors + 2 * slot, anchor, settles)
        tl.store(anchors + 2 * slot + 1, start + anchor - 1 - position, settles)


@triton.jit(do_not_specialize=["count", "max_rows", "shift", "length", "outputs", "fill", "context"])
def _follow(
    source, count, rows, max_rows, anchor_indices, shift, length, outputs, fill, tokens, context, anchors,
    ROWS: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(source + row, row < count, -1)
    live = slot >= 0
    position = tl.load(anchors + 2 * slot, live, 0) + shift
    prompt = tl.load(source + 3 * count + row, live, 0)
    fields = (position, length, prompt, outputs, 0, 0)
    tl.store(rows + row, slot, row < max_rows)
    for field in tl.static_range(6):
        tl.store(rows + (field + 1) * max_rows + row, tl.where(live, fields[field], 0), row < max_rows)
    tl.store(anchor_indices + row, tl.load(anchors + 2 * slot + 1, live, 0), row < max_rows)
    for offset in range(1, tl.where(fill < 0, 0, length)):
        tl.store(tokens + slot.to(tl.int64) * context + position + offset, fill, live)

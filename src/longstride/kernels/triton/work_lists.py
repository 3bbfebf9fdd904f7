"""The work lists from which persistent kernels read a step's geometry, and the device functions that read them.

A work list cuts some of the step's rows into *spans* of consecutive tokens. It is an int32 matrix with one record a
line: a header, and then a `SpanRecord` for each span. `prepare_metadata_kernel` fills all the lists.

No later kernel starts before the lists and all earlier steps are finished. So a kernel may read the lists, and a
slot's state, before its `pdl_wait`.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.primitives import device_function, load_before_wait

TOKEN_BLOCK_SIZE = tl.constexpr(16)
DECODE_BLOCK_SIZE = tl.constexpr(4)


class WorkLists(NamedTuple):
    """One tier's work lists. Each is named for what a span of it holds."""

    tokens: Tensor  # one token, of any row
    outputs: Tensor  # one token that needs logits
    token_blocks: Tensor  # up to TOKEN_BLOCK_SIZE tokens, of any row
    prefill_rows: Tensor
    prefill_chunks: Tensor  # the tokens up to the next position that is a multiple of the chunk size
    decode_rows: Tensor
    decode_tokens: Tensor
    decode_blocks: Tensor  # up to DECODE_BLOCK_SIZE tokens


class SpanRecord(NamedTuple):
    """The words of a span's record, in the order in which they are stored."""

    first_token: tl.tensor  # its index in the step
    position: tl.tensor  # of the first token
    num_remaining: tl.tensor  # the tokens from the first one to the end of the row
    slot: tl.tensor
    offset_in_row: tl.tensor  # of the first token
    prompt_length: tl.tensor
    decode_index: tl.tensor  # in a decode row, the first token's index among the step's decode tokens
    num_drafts: tl.tensor  # of the row
    num_accepted: tl.tensor  # of the row


class Span(NamedTuple):
    """The fields of a `SpanRecord` that nearly every kernel needs. Each of the others has a function to load it."""

    first_token: tl.tensor
    position: tl.tensor
    num_remaining: tl.tensor
    slot: tl.tensor


NUM_SPAN_FIELDS = tl.constexpr(len(SpanRecord._fields))
RECORD_WORDS = tl.constexpr(12)  # the fields, padded to a multiple of 16 bytes

HEADER_NUM_SPANS = tl.constexpr(0)
HEADER_MAX_POSITION = tl.constexpr(1)

_FIRST_TOKEN = tl.constexpr(SpanRecord._fields.index("first_token"))
_POSITION = tl.constexpr(SpanRecord._fields.index("position"))
_NUM_REMAINING = tl.constexpr(SpanRecord._fields.index("num_remaining"))
_SLOT = tl.constexpr(SpanRecord._fields.index("slot"))
_OFFSET_IN_ROW = tl.constexpr(SpanRecord._fields.index("offset_in_row"))
_PROMPT_LENGTH = tl.constexpr(SpanRecord._fields.index("prompt_length"))
_DECODE_INDEX = tl.constexpr(SpanRecord._fields.index("decode_index"))
_NUM_DRAFTS = tl.constexpr(SpanRecord._fields.index("num_drafts"))
_NUM_ACCEPTED = tl.constexpr(SpanRecord._fields.index("num_accepted"))


def work_lists(layout: Layout) -> WorkLists:
    """Returns the lists that `prepare_metadata` has attached to a layout."""
    lists: WorkLists = layout.backend_metadata
    return lists


@device_function
def span_record_ptr(work_list, index):
    return work_list + (index + 1) * RECORD_WORDS


@device_function
def load_num_spans(work_list):
    return load_before_wait(work_list + HEADER_NUM_SPANS)


@device_function
def load_max_position(work_list):
    """Loads the highest position in the rows that the list covers."""
    return load_before_wait(work_list + HEADER_MAX_POSITION)


@device_function
def load_span(work_list, index):
    record_ptr = span_record_ptr(work_list, index)
    return Span(
        first_token=load_before_wait(record_ptr + _FIRST_TOKEN),
        position=load_before_wait(record_ptr + _POSITION),
        num_remaining=load_before_wait(record_ptr + _NUM_REMAINING),
        slot=load_before_wait(record_ptr + _SLOT),
    )


@device_function
def load_offset_in_row(work_list, index):
    return load_before_wait(span_record_ptr(work_list, index) + _OFFSET_IN_ROW)


@device_function
def load_prompt_length(work_list, index):
    return load_before_wait(span_record_ptr(work_list, index) + _PROMPT_LENGTH)


@device_function
def load_decode_index(work_list, index):
    return load_before_wait(span_record_ptr(work_list, index) + _DECODE_INDEX)


@device_function
def load_draft_counts(work_list, index):
    """Loads the row's `num_drafts` and `num_accepted`."""
    record_ptr = span_record_ptr(work_list, index)
    num_drafts = load_before_wait(record_ptr + _NUM_DRAFTS)
    num_accepted = load_before_wait(record_ptr + _NUM_ACCEPTED)
    return num_drafts, num_accepted


@device_function
def chunk_length(chunk, CHUNK_SIZE: tl.constexpr):
    """Returns the number of tokens in a span of `prefill_chunks`."""
    return tl.minimum(chunk.num_remaining, CHUNK_SIZE - chunk.position % CHUNK_SIZE)

"""The sampler in two halves, for ranks that each hold a shard of the logits.

A rank pads its shard with -inf and runs the whole sampler's first kernel on that, so its scores and noise have the same
bits. `find_winners_kernel` takes the best of the segments, and `merge_winners_kernel` the best of the ranks.
"""

import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.ops.sharded_sampling import WINNER_WIDTH
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.sampling.records import SAMPLE_NON_FINITE, SAMPLE_TOKEN, SAMPLE_WORDS, append_token
from longstride.kernels.triton.sampling.scores import summarize_segments
from longstride.kernels.triton.sampling.segments import NEG_INF, POS_INF, load_logits, max_and_lowest_id
from longstride.kernels.triton.tensors import empty_aligned, ensure_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_span, work_lists

_BLOCK_VOCAB = 4096
_WINNER_WIDTH = tl.constexpr(WINNER_WIDTH)
_WINNER_SCORE = tl.constexpr(0)
_WINNER_TOKEN = tl.constexpr(1)
_WINNER_LOGIT = tl.constexpr(2)


def pad_logits(gpu: Gpu, shard: Tensor, vocab_start: int, vocab_size: int, num_rows: Tensor) -> Tensor:
    max_outputs, shard_size = shard.shape
    logits = empty_aligned(max_outputs, vocab_size, shard.dtype, shard.device)
    num_blocks = triton.cdiv(vocab_size, _BLOCK_VOCAB)
    (num_programs,) = gpu.persistent_grid(max_outputs, programs_per_sm=8, second_axis=num_blocks)
    gpu.launch(
        pad_logits_kernel,
        (num_programs, num_blocks),
        shard,
        shard.stride(0),
        num_rows,
        logits,
        logits.stride(0),
        vocab_start,
        shard_size,
        vocab_size,
        BLOCK_VOCAB=_BLOCK_VOCAB,
    )
    return logits


def find_winners(gpu: Gpu, logits: Tensor, sampling_records: Tensor, layout: Layout) -> Tensor:
    logits = ensure_aligned(logits)
    summaries = summarize_segments(gpu, logits, sampling_records, layout)
    max_outputs, num_segments = summaries.max_noisy_score.shape
    winners = logits.new_empty(max_outputs, WINNER_WIDTH)
    gpu.launch(
        find_winners_kernel,
        gpu.persistent_grid(max_outputs, programs_per_sm=2),
        logits,
        logits.stride(0),
        summaries,
        winners,
        work_lists(layout).outputs,
        logits.shape[1],
        num_segments,
        BLOCK_SEGMENTS=max(256, triton.next_power_of_2(num_segments)),
    )
    return winners


def merge_winners(gpu: Gpu, winners: Tensor, samples: Tensor, layout: Layout) -> None:
    max_outputs, num_ranks, _ = winners.shape
    gpu.launch(
        merge_winners_kernel,
        gpu.persistent_grid(max_outputs, programs_per_sm=2),
        winners,
        winners.stride(0),
        winners.stride(1),
        samples,
        layout.sequences.tokens,
        layout.sequences.max_model_len,
        work_lists(layout).outputs,
        num_ranks,
        BLOCK_RANKS=max(32, triton.next_power_of_2(num_ranks)),
        num_warps=1,
    )


@triton.jit
def pad_logits_kernel(
    shard_ptr,
    shard_stride,
    num_outputs_ptr,
    logits_ptr,
    logits_stride,
    vocab_start,
    shard_size,
    vocab_size,
    BLOCK_VOCAB: tl.constexpr,
):
    """Writes one block of the vocabulary. An item is an output."""
    pdl_begin()
    token_ids = tl.program_id(1) * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    columns = token_ids - vocab_start
    is_in_shard = (columns >= 0) & (columns < shard_size)

    for item in range(tl.program_id(0), tl.load(num_outputs_ptr), tl.num_programs(0)):
        output = tl.cast(item, tl.int64)
        logits = tl.load(shard_ptr + output * shard_stride + columns, is_in_shard, NEG_INF)
        tl.store(logits_ptr + output * logits_stride + token_ids, logits, token_ids < vocab_size)


@triton.jit
def find_winners_kernel(
    logits_ptr, logits_stride, summaries, winners_ptr, outputs, vocab_size, num_segments, BLOCK_SEGMENTS: tl.constexpr
):
    """Takes the best token of the summaries. An item is an output, and a tile holds all of its segments."""
    pdl_begin()
    segment = tl.arange(0, BLOCK_SEGMENTS)
    is_segment = segment < num_segments

    for item in range(tl.program_id(0), load_num_spans(outputs), tl.num_programs(0)):
        output = tl.cast(item, tl.int64)
        offs_summary = output * num_segments + segment
        noisy_scores = tl.load(summaries.max_noisy_score + offs_summary, is_segment, NEG_INF)
        token_ids = tl.load(summaries.argmax_token + offs_summary, is_segment, vocab_size)
        max_score, token_id = max_and_lowest_id(noisy_scores, token_ids)
        token_id = tl.minimum(token_id, vocab_size - 1)  # even unusable logits give a valid id

        winner_ptr = winners_ptr + output * _WINNER_WIDTH
        tl.store(winner_ptr + _WINNER_SCORE, max_score)
        tl.store(winner_ptr + _WINNER_TOKEN, token_id.to(tl.float32))
        tl.store(winner_ptr + _WINNER_LOGIT, load_logits(logits_ptr + output * logits_stride, token_id, vocab_size))


@triton.jit(do_not_specialize=["output_stride", "rank_stride", "max_model_len", "num_ranks"])
def merge_winners_kernel(
    winners_ptr,
    output_stride,
    rank_stride,
    samples_ptr,
    tokens_ptr,
    max_model_len,
    outputs,
    num_ranks,
    BLOCK_RANKS: tl.constexpr,
):
    """Takes the best of the ranks' winners, and writes the sample. An item is an output."""
    pdl_begin()
    rank = tl.minimum(tl.arange(0, BLOCK_RANKS), num_ranks - 1)  # repeating the last rank changes no maximum

    for item in range(tl.program_id(0), load_num_spans(outputs), tl.num_programs(0)):
        output = tl.cast(item, tl.int64)
        winner_ptrs = winners_ptr + output * output_stride + rank * rank_stride
        token_ids = tl.load(winner_ptrs + _WINNER_TOKEN).to(tl.int32)
        max_score, token_id = max_and_lowest_id(tl.load(winner_ptrs + _WINNER_SCORE), token_ids)

        # A rank whose every score is -inf names token 0, for which it may have only the padding.
        logit = tl.max(tl.where(token_ids == token_id, tl.load(winner_ptrs + _WINNER_LOGIT), NEG_INF))
        is_non_finite = (max_score == POS_INF) | (tl.abs(logit) == POS_INF)
        sample_ptr = samples_ptr + output * SAMPLE_WORDS
        tl.store(sample_ptr + SAMPLE_TOKEN, token_id)
        tl.store(sample_ptr + SAMPLE_NON_FINITE, is_non_finite.to(tl.int32))
        append_token(tokens_ptr, max_model_len, load_span(outputs, item), token_id)

"""The sampler's first kernel, which is spread over the whole GPU.

A program takes a block of the vocabulary. It applies the penalties, the temperature and the Gumbel noise, and writes a
summary of each segment, from which the second kernel can sample without reading the whole vocabulary again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin
from longstride.kernels.triton.sampling.noise import gumbel_noise
from longstride.kernels.triton.sampling.records import has_filter, has_processed_logprobs, load_param
from longstride.kernels.triton.sampling.segments import (
    NEG_INF,
    SEGMENT_SIZE,
    SegmentSummaries,
    load_logits,
    max_and_lowest_id,
)
from longstride.kernels.triton.work_lists import load_num_spans, load_prompt_length, load_span, work_lists

_IN_PROMPT_FLAG = tl.constexpr(1 << 30)  # in a token's count: it occurs where only the repetition penalty looks
_BLOCK_HISTORY = tl.constexpr(1024)  # the tokens of a slot that are counted at a time


def summarize_segments(gpu: Gpu, logits: Tensor, sampling_records: Tensor, layout: Layout) -> SegmentSummaries:
    """Scores every output's logits, and returns the summaries of their segments."""
    max_outputs, vocab_size = logits.shape
    block_segments = gpu.block_size(16, interpreted=64)
    num_blocks = triton.cdiv(vocab_size, block_segments * SEGMENT_SIZE.value)
    num_segments = num_blocks * block_segments

    max_score, max_noisy_score, argmax_token, max_logit, sum_exp = logits.new_empty(5, max_outputs, num_segments)
    summaries = SegmentSummaries(
        scores=logits.new_empty(max_outputs, num_segments, SEGMENT_SIZE.value),
        max_score=max_score,
        max_noisy_score=max_noisy_score,
        argmax_token=argmax_token.view(torch.int32),
        max_logit=max_logit,
        sum_exp=sum_exp,
    )

    (num_programs,) = gpu.persistent_grid(max_outputs, programs_per_sm=16, second_axis=num_blocks)
    gpu.launch(
        sampling_scores_kernel,
        (num_programs, num_blocks),
        logits,
        logits.stride(0),
        sampling_records,
        layout.sequences.tokens,
        layout.sequences.max_model_len,
        work_lists(layout).outputs,
        summaries,
        vocab_size,
        num_segments,
        BLOCK_SEGMENTS=block_segments,
    )
    return summaries


@triton.jit(do_not_specialize=["max_model_len"])
def sampling_scores_kernel(
    logits_ptr,
    logits_stride,
    params_ptr,
    tokens_ptr,
    max_model_len,
    outputs,
    summaries,
    vocab_size,
    num_segments,
    BLOCK_SEGMENTS: tl.constexpr,
):
    """Summarises a block of segments. An item is an output."""
    pdl_begin()
    segment = tl.program_id(1) * BLOCK_SEGMENTS + tl.arange(0, BLOCK_SEGMENTS)
    token_ids = segment[:, None] * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)[None, :]

    for item in tl.range(tl.program_id(0), load_num_spans(outputs), tl.num_programs(0), num_stages=1):
        span = load_span(outputs, item)
        slot = span.slot
        output = tl.cast(item, tl.int64)
        offs_summary = output * num_segments + segment
        scores_ptr = summaries.scores + output * num_segments * SEGMENT_SIZE
        logits = load_logits(logits_ptr + output * logits_stride, token_ids, vocab_size)
        prompt_length = load_prompt_length(outputs, item)
        wants_raw_logprobs = load_param(params_ptr, slot, "logprobs") >= 0
        wants_raw_logprobs &= load_param(params_ptr, slot, "processed_logprobs") == 0
        next_position = span.position + 1

        # In the prompt nothing is sampled, and the highest logit is what shows whether the logits are finite.
        if wants_raw_logprobs | (next_position < prompt_length):
            _store_softmax_summary(summaries, offs_summary, logits)

        if next_position >= prompt_length:
            scores = _apply_penalties(
                logits, token_ids, scores_ptr, params_ptr, slot, tokens_ptr, max_model_len, prompt_length, next_position
            )
            noisy_scores = scores
            temperature = load_param(params_ptr, slot, "temperature")
            if temperature > 0:
                scores = tl.div_rn(scores, temperature)
                noisy_scores = scores + gumbel_noise(params_ptr, slot, next_position, token_ids)

            is_processed = has_processed_logprobs(params_ptr, slot)
            if is_processed:
                _store_softmax_summary(summaries, offs_summary, scores)
            if is_processed | has_filter(params_ptr, slot):
                tl.store(scores_ptr + token_ids, scores)
                tl.store(summaries.max_score + offs_summary, tl.max(scores, 1))
            max_noisy_score, argmax_token = max_and_lowest_id(noisy_scores, token_ids, axis=1)
            tl.store(summaries.max_noisy_score + offs_summary, max_noisy_score)
            tl.store(summaries.argmax_token + offs_summary, argmax_token)


@device_function
def _store_softmax_summary(summaries, offs_summary, logits):
    max_logit = tl.max(logits, 1)
    tl.store(summaries.max_logit + offs_summary, max_logit)
    exp_logits = tl.where(logits > NEG_INF, tl.exp(logits - max_logit[:, None]), 0)
    tl.store(summaries.sum_exp + offs_summary, tl.sum(exp_logits, 1))


@device_function
def _apply_penalties(
    logits, token_ids, scratch_ptr, params_ptr, slot, tokens_ptr, max_model_len, prompt_length, next_position
):
    """Returns the logits after the repetition, presence and frequency penalties, as `Kernels.sample` defines them."""
    repetition_penalty = load_param(params_ptr, slot, "repetition_penalty")
    presence_penalty = load_param(params_ptr, slot, "presence_penalty")
    frequency_penalty = load_param(params_ptr, slot, "frequency_penalty")
    has_repetition_penalty = repetition_penalty != 1

    if has_repetition_penalty | (presence_penalty != 0) | (frequency_penalty != 0):
        history_ptr = tokens_ptr + slot.to(tl.int64) * max_model_len
        window = load_param(params_ptr, slot, "penalty_window")
        count_start = tl.where(window > 0, tl.maximum(next_position - window, 0), prompt_length)
        flag_start = tl.where((window == 0) & has_repetition_penalty, 0, count_start)
        flagged_counts = _count_tokens(scratch_ptr, token_ids, history_ptr, flag_start, count_start, next_position)

        occurs = flagged_counts > 0
        penalized = tl.where(logits > 0, tl.div_rn(logits, repetition_penalty), logits * repetition_penalty)
        logits = tl.where(occurs, penalized, logits)
        counts = flagged_counts % _IN_PROMPT_FLAG
        logits -= tl.where(counts > 0, frequency_penalty * counts + presence_penalty, 0)
        logits = tl.where(logits == logits, logits, NEG_INF)
    return logits


@device_function
def _count_tokens(scratch_ptr, token_ids, history_ptr, flag_start, count_start, end):
    """Counts each token id's occurrences from `count_start` to `end`, and flags those from `flag_start` up to there.

    No other program touches these ids' scratch, and the integer updates commute, so the result is deterministic.
    """
    counts_ptr = scratch_ptr.to(tl.pointer_type(tl.int32))
    tl.store(counts_ptr + token_ids, 0)
    tl.debug_barrier()

    for start in range(flag_start, end, _BLOCK_HISTORY):
        position = start + tl.arange(0, _BLOCK_HISTORY)
        history = tl.load(history_ptr + position, position < end, -1)
        is_in_block = (history >= 0) & (history // token_ids.numel == tl.program_id(1))
        tl.atomic_or(counts_ptr + history, _IN_PROMPT_FLAG, is_in_block & (position < count_start), "relaxed", "cta")
        tl.atomic_add(counts_ptr + history, 1, is_in_block & (position >= count_start), "relaxed", "cta")
    tl.debug_barrier()

    flagged_counts = tl.load(counts_ptr + token_ids, volatile=True)
    tl.debug_barrier()  # the scores then overwrite the scratch
    return flagged_counts

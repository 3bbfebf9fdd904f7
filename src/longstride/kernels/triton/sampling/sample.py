"""The sampler, which uses the Gumbel-max trick: the token with the highest sum of score and noise is the sample.

1. `sampling_scores_kernel` scores the vocabulary, and summarises each segment of it.
2. `sample_kernel` gives each output one program. That takes the best token of the summaries, applies top-k, top-p and
   min-p (`filters`), and writes the sample record with its log-probabilities (`logprobs`).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.sampling.filters import find_kept_scores, sample_filtered
from longstride.kernels.triton.sampling.logprobs import store_logprobs
from longstride.kernels.triton.sampling.records import (
    SAMPLE_NON_FINITE,
    SAMPLE_TOKEN,
    SAMPLE_WORDS,
    append_token,
    has_filter,
    has_processed_logprobs,
    load_param,
)
from longstride.kernels.triton.sampling.scores import summarize_segments
from longstride.kernels.triton.sampling.segments import NEG_INF, POS_INF, SEGMENT_SIZE, load_logits, max_and_lowest_id
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_prompt_length, load_span, work_lists


def sample(gpu: Gpu, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
    """Writes each output's sample record, and appends the token after a row's last to its slot."""
    logits = ensure_aligned(logits)
    summaries = summarize_segments(gpu, logits, sampling_records, layout)
    max_outputs, num_segments = summaries.max_score.shape
    candidate_segments = logits.new_empty(max_outputs, num_segments, dtype=torch.int32)
    gpu.launch(
        sample_kernel,
        gpu.persistent_grid(max_outputs, programs_per_sm=2),
        logits,
        logits.stride(0),
        summaries,
        candidate_segments,
        sampling_records,
        samples,
        layout.sequences.tokens,
        layout.sequences.max_model_len,
        work_lists(layout).outputs,
        logits.shape[1],
        num_segments,
        BLOCK_SEGMENTS=max(256, triton.next_power_of_2(num_segments)),
        num_warps=8,
        num_stages=1,
    )


@triton.jit(do_not_specialize=["max_model_len"])
def sample_kernel(
    logits_ptr,
    logits_stride,
    summaries,
    candidate_segments_ptr,
    params_ptr,
    samples_ptr,
    tokens_ptr,
    max_model_len,
    outputs,
    vocab_size,
    num_segments,
    BLOCK_SEGMENTS: tl.constexpr,
):
    """Samples tokens. An item is an output, and a tile holds all of its segments."""
    pdl_begin()
    segment = tl.arange(0, BLOCK_SEGMENTS)
    is_segment = segment < num_segments

    for item in range(tl.program_id(0), load_num_spans(outputs), tl.num_programs(0)):
        span = load_span(outputs, item)
        slot = span.slot
        output = tl.cast(item, tl.int64)
        first_segment = output * num_segments
        next_token_ptr = tokens_ptr + slot.to(tl.int64) * max_model_len + span.position + 1
        next_position = span.position + 1
        scores_ptr = summaries.scores + first_segment * SEGMENT_SIZE
        scratch_ptr = candidate_segments_ptr + first_segment
        is_in_prompt = next_position < load_prompt_length(outputs, item)

        if is_in_prompt:
            token_id = tl.load(next_token_ptr)
            max_value = tl.max(tl.load(summaries.max_logit + first_segment + segment, is_segment, NEG_INF))
        else:
            noisy_scores = tl.load(summaries.max_noisy_score + first_segment + segment, is_segment, NEG_INF)
            token_ids = tl.load(summaries.argmax_token + first_segment + segment, is_segment, vocab_size)
            max_value, token_id = max_and_lowest_id(noisy_scores, token_ids)
            if has_filter(params_ptr, slot):
                max_scores = tl.load(summaries.max_score + first_segment + segment, is_segment, NEG_INF)
                token_id = sample_filtered(
                    token_id, scores_ptr, max_scores, scratch_ptr, params_ptr, slot, next_position
                )
            token_id = tl.minimum(token_id, vocab_size - 1)  # even unusable logits give a valid id
            if next_position < load_param(params_ptr, slot, "forced_length"):
                token_id = tl.load(next_token_ptr)
            append_token(tokens_ptr, max_model_len, span, token_id)

        sample_ptr = samples_ptr + output * SAMPLE_WORDS
        tl.store(sample_ptr + SAMPLE_TOKEN, token_id)
        output_logits_ptr = logits_ptr + output * logits_stride
        token_logit = load_logits(output_logits_ptr, token_id, vocab_size)
        non_finite_ptr = sample_ptr + SAMPLE_NON_FINITE
        is_non_finite = (max_value == POS_INF) | (tl.abs(token_logit) == POS_INF)
        tl.store(non_finite_ptr, is_non_finite.to(tl.int32))

        num_top_logprobs = load_param(params_ptr, slot, "logprobs")
        if num_top_logprobs >= 0:
            max_logits = tl.load(summaries.max_logit + first_segment + segment, is_segment, NEG_INF)
            sum_exps = tl.load(summaries.sum_exp + first_segment + segment, is_segment, 0.0)
            sum_exp = tl.sum(sum_exps * tl.exp(max_logits - tl.max(max_logits)))
            threshold = tl.full((), NEG_INF, tl.float32)
            reported_ptr = output_logits_ptr
            if has_processed_logprobs(params_ptr, slot) & ~is_in_prompt:
                reported_ptr = scores_ptr
                if has_filter(params_ptr, slot):
                    threshold, sum_exp = find_kept_scores(scores_ptr, max_logits, scratch_ptr, params_ptr, slot)
            store_logprobs(
                sample_ptr, token_id, num_top_logprobs, reported_ptr, vocab_size, max_logits, threshold, sum_exp
            )

"""Top-k, top-p and min-p for one output, without sorting.

The k-th best segment bounds the k-th best score. So top-k bisects among the segments' maxima, and then among the scores
of about k candidate segments. Top-p needs no threshold, and works by rejection: if the sampled token lies outside the
nucleus, so does every score up to its own, and the rest compete again with the same noise.
"""

from typing import NamedTuple

import triton.language as tl

from longstride.kernels.triton.primitives import device_function
from longstride.kernels.triton.sampling.noise import gumbel_noise
from longstride.kernels.triton.sampling.records import load_param
from longstride.kernels.triton.sampling.segments import NEG_INF, SEGMENT_SIZE, max_and_lowest_id

_BLOCK_CANDIDATES = tl.constexpr(32)  # the segments that are read at a time


class _Candidates(NamedTuple):
    """The segments that may hold a token which the filters keep."""

    scores_ptr: tl.tensor  # of the whole vocabulary
    segments_ptr: tl.tensor  # the candidates' indices, rising
    num_segments: tl.tensor


@device_function
def sample_filtered(token_id, scores_ptr, max_scores, scratch_ptr, params_ptr, slot, position):
    """Returns the token sampled from those that the filters keep, given `token_id`, the one sampled from all.

    `max_scores` holds each segment's highest score, and `scratch_ptr` has room for an index of each segment.
    """
    top_p = load_param(params_ptr, slot, "top_p")
    max_score = tl.max(max_scores)
    candidates, top_k_threshold = _apply_top_k(scores_ptr, max_scores, max_score, scratch_ptr, params_ptr, slot)

    min_p_threshold = max_score + tl.log(load_param(params_ptr, slot, "min_p"))
    threshold = tl.maximum(top_k_threshold, min_p_threshold)
    score = tl.load(scores_ptr + token_id)
    is_rejected = score < threshold
    is_searching = max_score > NEG_INF
    while is_searching:
        if is_rejected:
            token_id = _resample(candidates, threshold, token_id, params_ptr, slot, position)
            score = tl.load(scores_ptr + token_id)

        # The best score is always in the nucleus.
        is_rejected = (top_p < 1) & (score < max_score)
        if is_rejected:
            kept_probability, better_probability = _sum_probabilities(candidates, max_score, top_k_threshold, score)
            is_rejected = better_probability >= top_p * kept_probability
        threshold = _from_ordinal(_to_ordinal(score) + 1)
        is_searching = is_rejected
    return token_id


@device_function
def find_kept_scores(scores_ptr, max_scores, scratch_ptr, params_ptr, slot):
    """Returns a threshold that exactly the scores reach which the filters keep, and their unnormalized probability."""
    top_p = load_param(params_ptr, slot, "top_p")
    max_score = tl.max(max_scores)
    tl.debug_barrier()  # `sample_filtered` may still be reading the list of candidates
    candidates, top_k_threshold = _apply_top_k(scores_ptr, max_scores, max_score, scratch_ptr, params_ptr, slot)
    threshold = tl.maximum(top_k_threshold, max_score + tl.log(load_param(params_ptr, slot, "min_p")))

    # Bisect for the lowest score that is in the nucleus.
    if top_p < 1:
        lower = _to_ordinal(threshold)
        upper = _to_ordinal(max_score)
        while lower < upper:
            middle = (lower + upper) >> 1
            kept, better = _sum_probabilities(candidates, max_score, top_k_threshold, _from_ordinal(middle))
            is_rejected = better >= top_p * kept
            lower = tl.where(is_rejected, middle + 1, lower)
            upper = tl.where(is_rejected, upper, middle)
        threshold = _from_ordinal(lower)

    probability, _ = _sum_probabilities(candidates, max_score, threshold, max_score)
    return threshold, probability


@device_function
def _apply_top_k(scores_ptr, max_scores, max_score, scratch_ptr, params_ptr, slot):
    """Bounds the k-th best score by the k-th best segment, and then finds it among the segments that reach that."""
    top_k = load_param(params_ptr, slot, "top_k")
    threshold = tl.full((), NEG_INF, tl.float32)
    if (top_k > 0) & (top_k <= tl.sum((max_scores > NEG_INF).to(tl.int32))):
        lowest_max = tl.min(tl.where(max_scores > NEG_INF, max_scores, max_score))
        threshold = _find_top_k_threshold(max_scores, top_k, lowest_max, max_score)
    candidates = _list_candidates(scores_ptr, max_scores, threshold, scratch_ptr)
    if top_k > 0:
        threshold = _find_top_k_threshold(candidates, top_k, threshold, max_score)
    return candidates, threshold


@device_function
def _list_candidates(scores_ptr, max_scores, threshold, scratch_ptr):
    """Lists the segments that hold a finite score which reaches the threshold."""
    is_candidate = ((max_scores > NEG_INF) & (max_scores >= threshold)).to(tl.int32)
    list_ptrs = scratch_ptr + tl.cumsum(is_candidate, 0) - 1
    tl.store(list_ptrs, tl.arange(0, max_scores.shape[0]), is_candidate > 0)
    tl.debug_barrier()  # other threads read the list
    return _Candidates(scores_ptr=scores_ptr, segments_ptr=scratch_ptr, num_segments=tl.sum(is_candidate))


@device_function
def _load_candidates(candidates, start):
    """Loads the scores and token ids of a block of candidate segments."""
    index = start + tl.arange(0, _BLOCK_CANDIDATES)[:, None]
    segment = tl.load(candidates.segments_ptr + index, index < candidates.num_segments, 0)
    token_ids = segment * SEGMENT_SIZE + tl.arange(0, SEGMENT_SIZE)[None, :]
    scores = tl.load(candidates.scores_ptr + token_ids, index < candidates.num_segments, NEG_INF)
    return scores, token_ids


@device_function
def _to_ordinal(x):
    """Returns an int64 that orders floats as they compare. Neighbouring floats get consecutive integers."""
    bits = x.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@device_function
def _from_ordinal(ordinal):
    magnitude = tl.abs(ordinal).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -magnitude, magnitude)


@device_function
def _find_top_k_threshold(values, k, low, high):
    """Bisects for a threshold that exactly the k best values and their ties reach.

    `values` is a tensor or `_Candidates`. At least k of them reach `low`, and none exceeds `high`.
    """
    lower = _to_ordinal(low)
    upper = _to_ordinal(high)
    while lower < upper:
        middle = (lower + upper + 1) >> 1
        num_reaching = _count_reaching(values, _from_ordinal(middle))
        lower = tl.where(num_reaching >= k, middle, lower)
        # If exactly k reach the middle, both bounds move to it and the search ends.
        upper = tl.where(num_reaching > k, upper, tl.where(num_reaching == k, middle, middle - 1))
    return _from_ordinal(lower)


@device_function
def _count_reaching(values, threshold):
    """Counts the values that reach a threshold, in a tensor or in the scores of `_Candidates`."""
    if isinstance(values, tl.tensor):
        counts = (values >= threshold).to(tl.int32)
    else:
        counts = tl.full((_BLOCK_CANDIDATES, SEGMENT_SIZE), 0, tl.int32)
        for start in range(0, values.num_segments, _BLOCK_CANDIDATES):
            scores, _ = _load_candidates(values, start)
            counts += (scores >= threshold).to(tl.int32)
    return tl.sum(counts)


@device_function
def _sum_probabilities(candidates, max_score, top_k_threshold, score):
    """Returns the unnormalized probability of the scores that top-k keeps, and that of those above `score`."""
    kept = tl.full((_BLOCK_CANDIDATES, SEGMENT_SIZE), 0, tl.float32)
    better = kept
    for start in tl.range(0, candidates.num_segments, _BLOCK_CANDIDATES, num_stages=3):
        scores, _ = _load_candidates(candidates, start)
        probabilities = tl.exp(scores - max_score)
        kept += tl.where(scores >= top_k_threshold, probabilities, 0)
        better += tl.where(scores > score, probabilities, 0)
    return tl.sum(kept), tl.sum(better)


@device_function
def _resample(candidates, threshold, token_id, params_ptr, slot, position):
    """Samples among the scores that reach the threshold. If none does, it returns `token_id`."""
    running_max = tl.full((), NEG_INF, tl.float32)
    for start in range(0, candidates.num_segments, _BLOCK_CANDIDATES):
        scores, token_ids = _load_candidates(candidates, start)
        is_kept = scores >= threshold
        noisy_scores = tl.where(is_kept, scores + gumbel_noise(params_ptr, slot, position, token_ids), NEG_INF)
        block_max, block_argmax = max_and_lowest_id(noisy_scores, token_ids)
        token_id = tl.where(block_max > running_max, block_argmax, token_id)
        running_max = tl.maximum(running_max, block_max)
    return token_id

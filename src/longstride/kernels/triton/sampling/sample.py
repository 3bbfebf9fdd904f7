"""The sampler's second kernel: one program an output chooses its token from the summaries of `scores`.

Nothing is sorted. The k-th best segment bounds the k-th best score, so top-k reads about k segments. Top-p needs no
threshold: if the winner lies outside the nucleus, so does every score up to its own, and the rest compete again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.config.limits import MAX_TOP_LOGPROBS
from longstride.kernels.layout import Layout
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS, sample_word
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin
from longstride.kernels.triton.sampling.scores import (
    INFINITE,
    NEVER,
    SEGMENT,
    best_of,
    is_filtered,
    load_logits,
    noise,
    score,
    setting,
)
from longstride.kernels.triton.tensors import ensure_aligned
from longstride.kernels.triton.work_lists import load_num_spans, load_prompt_length, load_span

_WORDS, _TOP = tl.constexpr(SAMPLE_RECORD_WORDS), tl.constexpr(MAX_TOP_LOGPROBS)
_NON_FINITE = tl.constexpr(sample_word("non_finite"))
_TILE = tl.constexpr(32)  # segments read at a time


def sample(gpu: Gpu, logits: Tensor, settings: Tensor, samples: Tensor, layout: Layout) -> None:
    logits = ensure_aligned(logits)
    summary = score(gpu, logits, settings, layout)
    outputs, segments = summary.best_score.shape
    shortlists = logits.new_empty(outputs, segments, dtype=torch.int32)
    gpu.launch(
        _choose, gpu.persistent_grid(outputs, 2),
        logits, logits.stride(0), summary, shortlists, settings, samples,
        layout.sequences.tokens, layout.sequences.max_model_len, layout.backend_metadata.outputs,
        logits.shape[1], segments, max(256, triton.next_power_of_2(segments)), num_warps=8, num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["context"])
def _choose(
    logits, stride, summary, shortlists, settings, samples, tokens, context, work, vocabulary, segments,
    SEGMENTS: tl.constexpr,
):  # fmt: skip
    pdl_begin()
    segment = tl.arange(0, SEGMENTS)
    real = segment < segments
    for output in range(tl.program_id(0), load_num_spans(work), tl.num_programs(0)):
        _token, position, remaining, slot = load_span(work, output)
        row = tl.cast(output, tl.int64)
        first = row * segments
        following = tokens + slot.to(tl.int64) * context + position + 1
        if position + 1 < load_prompt_length(work, output):
            token = tl.load(following)
            highest = tl.max(tl.load(summary.best_logit + first + segment, real, NEVER))
        else:
            noisy = tl.load(summary.best_noisy + first + segment, real, NEVER)
            highest, token = best_of(noisy, tl.load(summary.best_token + first + segment, real, vocabulary), None)
            if is_filtered(settings, slot):
                peaks = tl.load(summary.best_score + first + segment, real, NEVER)
                scores = summary.scores + first * SEGMENT
                token = _filter(token, scores, peaks, shortlists + first, settings, slot, position + 1)
            token = tl.minimum(token, vocabulary - 1)
            tl.store(following, token, (remaining == 1) & (position + 1 < context))
        record = samples + row * _WORDS
        tl.store(record, token)
        chosen = load_logits(logits + row * stride, token, vocabulary)
        tl.store(record + _NON_FINITE, ((highest == INFINITE) | (tl.abs(chosen) == INFINITE)).to(tl.int32))

        wanted = setting(settings, slot, "logprobs")
        if wanted >= 0:
            peaks = tl.load(summary.best_logit + first + segment, real, NEVER)
            masses = tl.load(summary.logit_mass + first + segment, real, 0.0)
            _report(record, token, wanted, logits + row * stride, vocabulary, peaks, masses)


@device_function
def _filter(token, scores, peaks, shortlist, settings, slot, position):
    """The winner among the tokens that the filters keep, given `token`, the winner among all."""
    top_k, top_p = setting(settings, slot, "top_k"), setting(settings, slot, "top_p")
    best = tl.max(peaks)
    floor = tl.full((), NEVER, tl.float32)
    if (top_k > 0) & (top_k <= tl.sum((peaks > NEVER).to(tl.int32))):
        floor = _threshold(peaks, top_k, tl.min(tl.where(peaks > NEVER, peaks, best)), best)
    listed = ((peaks > NEVER) & (peaks >= floor)).to(tl.int32)
    tl.store(shortlist + tl.cumsum(listed, 0) - 1, tl.arange(0, peaks.shape[0]), listed > 0)
    tl.debug_barrier()
    candidates = (scores, shortlist, tl.sum(listed))
    if top_k > 0:
        floor = _threshold(candidates, top_k, floor, best)

    least = tl.maximum(floor, best + tl.log(setting(settings, slot, "min_p")))
    value = tl.load(scores + token)
    rejected = value < least
    searching = best > NEVER
    while searching:
        if rejected:
            token = _draw(candidates, least, token, settings, slot, position)
            value = tl.load(scores + token)
        rejected = (top_p < 1) & (value < best)
        if rejected:
            kept, better = _masses(candidates, best, floor, value)
            rejected = better >= top_p * kept
        least = _from_rank(_rank(value) + 1)
        searching = rejected
    return token


@device_function
def _load(candidates, first):
    """The scores and ids of a tile of the listed segments."""
    scores, shortlist, listed = candidates
    index = first + tl.arange(0, _TILE)[:, None]
    token = tl.load(shortlist + index, index < listed, 0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    return tl.load(scores + token, index < listed, NEVER), token


@device_function
def _rank(x):
    """An integer that orders floats as they compare, with no gaps."""
    bits = x.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@device_function
def _from_rank(rank):
    size = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@device_function
def _threshold(values, k, low, high):
    """A bound that exactly the k best values and their ties reach, by bisection. At least k reach `low`."""
    lower, upper = _rank(low), _rank(high)
    while lower < upper:
        middle = (lower + upper + 1) >> 1
        reached = _count(values, _from_rank(middle))
        lower = tl.where(reached >= k, middle, lower)
        upper = tl.where(reached > k, upper, tl.where(reached == k, middle, middle - 1))
    return _from_rank(lower)


@device_function
def _count(values, bound):
    """How many reach the bound, of a tensor or of the candidates."""
    if isinstance(values, tl.tensor):
        reached = (values >= bound).to(tl.int32)
    else:
        reached = tl.full((_TILE, SEGMENT), 0, tl.int32)
        for first in range(0, values[2], _TILE):
            reached += (_load(values, first)[0] >= bound).to(tl.int32)
    return tl.sum(reached)


@device_function
def _masses(candidates, best, floor, value):
    """The probability, up to a factor, of scores that reach `floor` and of those above `value`."""
    kept = tl.full((_TILE, SEGMENT), 0, tl.float32)
    better = kept
    for first in tl.range(0, candidates[2], _TILE, num_stages=3):
        scores, _token = _load(candidates, first)
        mass = tl.exp(scores - best)
        kept += tl.where(scores >= floor, mass, 0)
        better += tl.where(scores > value, mass, 0)
    return tl.sum(kept), tl.sum(better)


@device_function
def _draw(candidates, least, token, settings, slot, position):
    """The winner among scores that reach `least`."""
    best = tl.full((), NEVER, tl.float32)
    for first in range(0, candidates[2], _TILE):
        scores, ids = _load(candidates, first)
        noisy = tl.where(scores >= least, scores + noise(settings, slot, position, ids), NEVER)
        value, winner = best_of(noisy, ids, None)
        token = tl.where(value > best, winner, token)
        best = tl.maximum(best, value)
    return token


@device_function
def _report(record, token, wanted, logits, vocabulary, peaks, masses):
    """Writes the token's log-probability, and takes the likeliest tokens one by one from the best segment left."""
    floats = record.to(tl.pointer_type(tl.float32))
    peak = tl.max(peaks)
    log_sum = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    tl.store(floats + 1, tl.load(logits + token) - peak - log_sum)
    segment = tl.arange(0, peaks.shape[0])
    holders = segment * SEGMENT - 1  # with `peaks`: no token up to this one is left at a segment's peak
    for place in range(wanted):
        value, holder = best_of(peaks, holders, None)
        ids = (holder + 1) // SEGMENT * SEGMENT + tl.arange(0, SEGMENT)
        values = load_logits(logits, ids, vocabulary)
        found = tl.min(tl.where((values == value) & (ids > holder), ids, vocabulary - 1))
        tl.store(record + 2 + place, found)
        tl.store(floats + 2 + _TOP + place, value - peak - log_sum)
        left = (values < value) | ((values == value) & (ids > found))
        next_peak, next_id = best_of(tl.where(left, values, NEVER), ids, None)
        here = holders == holder
        peaks, holders = tl.where(here, next_peak, peaks), tl.where(here, next_id - 1, holders)

"""The sampler's first kernel: penalties, temperature and noise, and a summary of each segment of the vocabulary."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.layout import Layout
from longstride.kernels.sampling import SAMPLING_RECORD, SAMPLING_RECORD_WORDS
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin
from longstride.kernels.triton.work_lists import load_num_spans, load_prompt_length, load_span

SEGMENT = tl.constexpr(128)
NEVER = tl.constexpr(-float("inf"))
INFINITE = tl.constexpr(float("inf"))

_SETTINGS_WORDS = tl.constexpr(SAMPLING_RECORD_WORDS)
_IN_PROMPT = tl.constexpr(1 << 30)


class Scores(NamedTuple):
    """`scores` is [outputs, segments, SEGMENT], written only where a filter is on. The rest is [outputs, segments]."""

    scores: Tensor
    best_score: Tensor
    best_noisy: Tensor  # the best score plus noise
    best_token: Tensor  # which token has it
    best_logit: Tensor
    logit_mass: Tensor  # the sum of exp(logit - best_logit)


def score(gpu: Gpu, logits: Tensor, settings: Tensor, layout: Layout) -> Scores:
    outputs, vocabulary = logits.shape
    block = gpu.block_size(16, interpreted=64)
    segments = triton.cdiv(vocabulary, block * SEGMENT.value) * block
    best_score, best_noisy, best_token, best_logit, mass = logits.new_empty(5, outputs, segments)
    scores = logits.new_empty(outputs, segments, SEGMENT.value)
    result = Scores(scores, best_score, best_noisy, best_token.view(torch.int32), best_logit, mass)
    (programs,) = gpu.persistent_grid(outputs, 16, second_axis=segments // block)
    gpu.launch(
        _score, (programs, segments // block),
        logits, logits.stride(0), settings, layout.sequences.tokens, layout.sequences.max_model_len,
        layout.backend_metadata.outputs,
        result, vocabulary, segments, block,
    )  # fmt: skip
    return result


@triton.constexpr_function
def _field(name):
    """The word at which a setting lies, and its type."""
    return list(SAMPLING_RECORD.names or ()).index(name), getattr(tl, SAMPLING_RECORD[name].name)


@device_function
def setting(settings, slot, NAME: tl.constexpr):
    return tl.load(settings + slot * _SETTINGS_WORDS + _field(NAME)[0]).to(_field(NAME)[1], bitcast=True)


@device_function
def is_filtered(settings, slot):
    cuts = (setting(settings, slot, "top_k") > 0) | (setting(settings, slot, "top_p") < 1)
    return (cuts | (setting(settings, slot, "min_p") > 0)) & (setting(settings, slot, "temperature") > 0)


@device_function
def noise(settings, slot, position, token):
    """`sampling.gumbel_noise`."""
    low, high = setting(settings, slot, "seed_low"), setting(settings, slot, "seed_high")
    place = position.to(tl.uint32)
    first = _mix(_mix(_mix(place + 0x9E3779B9) ^ low) + high)
    second = _mix(_mix(first ^ high) + place) ^ low
    bits = _mix(_mix(token.to(tl.uint32) + first) ^ second)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@device_function
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@device_function
def load_logits(logits, token, vocabulary):
    """Tokens past the end are read as minus infinity. NaN is read as infinity, so that it wins and is noticed."""
    values = tl.load(logits + token, token < vocabulary, NEVER)
    return tl.where(values == values, values, INFINITE)


@device_function
def best_of(values, ids, axis: tl.constexpr):
    """The highest value, and the lowest id that has it."""
    best = tl.max(values, axis)
    tied = values == (best if axis is None else tl.expand_dims(best, axis))
    return best, tl.min(tl.where(tied, ids, 2**31 - 1), axis)


@triton.jit(do_not_specialize=["context"])
def _score(logits, stride, settings, tokens, context, work, out, vocabulary, segments, BLOCK: tl.constexpr):
    pdl_begin()
    segment = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    for output in tl.range(tl.program_id(0), load_num_spans(work), tl.num_programs(0), num_stages=1):
        _token, position, _remaining, slot = load_span(work, output)
        row = tl.cast(output, tl.int64)
        summary, scores = row * segments + segment, out.scores + row * segments * SEGMENT
        values = load_logits(logits + row * stride, token, vocabulary)
        prompt = load_prompt_length(work, output)
        if (setting(settings, slot, "logprobs") >= 0) | (position + 1 < prompt):
            peak = tl.max(values, 1)
            tl.store(out.best_logit + summary, peak)
            tl.store(out.logit_mass + summary, tl.sum(tl.where(values > NEVER, tl.exp(values - peak[:, None]), 0), 1))

        if position + 1 >= prompt:
            repetition = setting(settings, slot, "repetition_penalty")
            presence = setting(settings, slot, "presence_penalty")
            frequency = setting(settings, slot, "frequency_penalty")
            if (repetition != 1) | (presence != 0) | (frequency != 0):
                history = tokens + slot.to(tl.int64) * context
                window = setting(settings, slot, "penalty_window")
                first_counted = tl.where(window > 0, tl.maximum(position + 1 - window, 0), prompt)
                first_seen = tl.where((window == 0) & (repetition != 1), 0, first_counted)
                seen = _occurrences(scores, token, history, first_seen, first_counted, position + 1)
                values = tl.where(
                    seen > 0, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition), values
                )
                times = seen % _IN_PROMPT
                values -= tl.where(times > 0, frequency * times + presence, 0)
                values = tl.where(values == values, values, NEVER)

            noisy, temperature = values, setting(settings, slot, "temperature")
            if temperature > 0:
                values = tl.div_rn(values, temperature)
                noisy = values + noise(settings, slot, position + 1, token)
            if is_filtered(settings, slot):
                tl.store(scores + token, values)
                tl.store(out.best_score + summary, tl.max(values, 1))
            best, winner = best_of(noisy, token, 1)
            tl.store(out.best_noisy + summary, best)
            tl.store(out.best_token + summary, winner)


@device_function
def _occurrences(scratch, token, history, start, first_counted, end):
    """How often each token occurs from `first_counted` on, plus _IN_PROMPT if it occurs between `start` and there.

    No other program touches these tokens' scratch, and the integer updates commute.
    """
    tally = scratch.to(tl.pointer_type(tl.int32))
    tl.store(tally + token, 0)
    tl.debug_barrier()
    for first in range(start, end, 1024):
        place = first + tl.arange(0, 1024)
        seen = tl.load(history + place, place < end, -1)
        ours = (seen >= 0) & (seen // token.numel == tl.program_id(1))
        tl.atomic_or(tally + seen, _IN_PROMPT, ours & (place < first_counted), "relaxed", "cta")
        tl.atomic_add(tally + seen, 1, ours & (place >= first_counted), "relaxed", "cta")
    tl.debug_barrier()
    counts = tl.load(tally + token, volatile=True)
    tl.debug_barrier()
    return counts

"""The vocabulary as the sampler's kernels see it: cut into *segments* of consecutive token ids, each with a summary.

A *score* is a logit after the penalties and the temperature.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.primitives import device_function

SEGMENT_SIZE = tl.constexpr(128)
NEG_INF = tl.constexpr(-float("inf"))
POS_INF = tl.constexpr(float("inf"))


class SegmentSummaries(NamedTuple):
    """What the first kernel leaves for the second, as one kernel argument. Each is [outputs, segments] unless noted."""

    scores: Tensor  # [outputs, segments, SEGMENT_SIZE]; only where a filter is on, or for processed logprobs
    max_score: Tensor  # likewise
    max_noisy_score: Tensor  # the highest sum of score and noise
    argmax_token: Tensor  # the token that has it
    max_logit: Tensor  # only for log-probabilities (of the scores, if those are processed), and in the prompt
    sum_exp: Tensor  # the sum of exp(logit - max_logit); likewise


@device_function
def load_logits(logits_ptr, token_ids, vocab_size):
    """Loads logits. Ids past the vocabulary read as -inf, and NaN reads as +inf, so that it wins and is noticed."""
    logits = tl.load(logits_ptr + token_ids, token_ids < vocab_size, NEG_INF)
    return tl.where(logits == logits, logits, POS_INF)


@device_function
def max_and_lowest_id(values, ids, axis: tl.constexpr = None):
    """Returns the highest value, and the lowest id that has it."""
    max_value = tl.max(values, axis)
    is_max = values == (max_value if axis is None else tl.expand_dims(max_value, axis))
    lowest_id = tl.min(tl.where(is_max, ids, 2**31 - 1), axis)
    return max_value, lowest_id

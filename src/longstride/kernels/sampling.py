"""The records that the sampler reads and writes on the device, and its noise. `Kernels.sample` states the rule.

On the device, records are the rows of an int32 matrix, with floats stored as their bits.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.config.limits import MAX_TOP_LOGPROBS

WORD_BYTES = 4

# One slot's sampling parameters.
SAMPLING_RECORD = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy; otherwise at least 1e-5
        ("top_p", np.float32),  # 1 is off
        ("min_p", np.float32),  # 0 is off
        ("repetition_penalty", np.float32),  # 1 is off
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),  # 0 is off; otherwise below vocab_size
        ("logprobs", np.int32),  # -1: none; 0: the sampled token's; n: also those of the n likeliest tokens
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("penalty_window", np.int32),  # how many of the latest tokens the penalties count; 0 is no window
        ("forced_length", np.int32),  # the slot has its tokens up to here already, and they are scored; 0 is off
        ("processed_logprobs", np.int32),  # 1: logprobs are those of the distribution that is sampled from
    ]
)

# What was sampled for one output. The fields that the sampling parameters do not ask for are undefined.
SAMPLE_RECORD = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
        ("non_finite", np.int32),  # 1 if the logits are unusable, which leaves the other fields meaningless
    ]
)

SAMPLING_RECORD_WORDS = SAMPLING_RECORD.itemsize // WORD_BYTES
SAMPLE_RECORD_WORDS = SAMPLE_RECORD.itemsize // WORD_BYTES

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # keeps position 0 away from the hash's fixed point at 0


def greedy_sampling_record(num_logprobs: int) -> NDArray[np.int32]:
    """Returns a SAMPLING_RECORD that chooses the likeliest token, and lists the `num_logprobs` likeliest."""
    record = np.zeros(1, SAMPLING_RECORD)
    record["top_p"] = 1
    record["repetition_penalty"] = 1
    record["logprobs"] = num_logprobs
    return record.view(np.int32)


def sample_field_offset(name: str) -> int:
    """Returns the offset, in words, at which a field of SAMPLE_RECORD begins."""
    assert SAMPLE_RECORD.fields
    byte_offset = SAMPLE_RECORD.fields[name][1]
    return byte_offset // WORD_BYTES


def sample_field(samples: Tensor, name: str) -> Tensor:
    """Returns a view of one field's columns in the SAMPLE_RECORDs on the device, with the field's own type."""
    field_type = SAMPLE_RECORD[name]
    start = sample_field_offset(name)
    num_words = field_type.itemsize // WORD_BYTES
    columns = samples[:, start : start + num_words]
    if field_type.base == np.float32:
        return columns.view(torch.float32)
    return columns


def gumbel_noise(seed_low: int, seed_high: int, position: int, vocab_size: int) -> NDArray[np.float32]:
    """Returns every token id's noise at the position being sampled. All back ends draw the same integers."""
    # Arrays wrap around on overflow, where NumPy's scalars would warn.
    low = np.array([seed_low], dtype=np.uint32)
    high = np.array([seed_high], dtype=np.uint32)
    counter = np.array([position], dtype=np.uint32)

    first_key = _hash(counter + _GOLDEN_RATIO)
    first_key = _hash(first_key ^ low)
    first_key = _hash(first_key + high)
    second_key = _hash(first_key ^ high)
    second_key = _hash(second_key + counter) ^ low

    token_ids = np.arange(vocab_size, dtype=np.uint32)
    bits = _hash(_hash(token_ids + first_key) ^ second_key)

    # The top 23 bits give a uniform number that is strictly between 0 and 1.
    mantissa = (bits >> 9).astype(np.float32)
    uniform = (mantissa + np.float32(0.5)) * np.float32(2.0**-23)
    noise: NDArray[np.float32] = -np.log(-np.log(uniform))
    return noise


def _hash(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Applies MurmurHash3's finalizer, a bijection in which every input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x ^= x >> np.uint32(16)
    return x

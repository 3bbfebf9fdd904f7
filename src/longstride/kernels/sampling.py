"""What the sampler reads and writes on the device. `Kernels.sample` has the rule."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.config.limits import MAX_TOP_LOGPROBS

# One record a slot. On the device the records are the rows of an int32 matrix, with floats stored as their bits.
SAMPLING_RECORD = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy; otherwise at least 1e-5
        ("top_p", np.float32),  # 1 is off
        ("min_p", np.float32),  # 0 is off
        ("repetition_penalty", np.float32),  # 1 is off
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),  # 0 is off; otherwise below the vocabulary's size
        ("logprobs", np.int32),  # -1: none; 0: the token's own; n: also the n likeliest tokens'
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("penalty_window", np.int32),  # the latest tokens that the penalties count; 0: no window
    ]
)

# One record an output, stored in the same way. What the settings do not ask for is undefined.
SAMPLE_RECORD = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
        ("non_finite", np.int32),  # 1 if the logits are unusable, which leaves the rest meaningless
    ]
)

SAMPLING_RECORD_WORDS = SAMPLING_RECORD.itemsize // 4
SAMPLE_RECORD_WORDS = SAMPLE_RECORD.itemsize // 4


def greedy_settings(logprobs: int) -> NDArray[np.int32]:
    """A record that chooses the likeliest token, and lists that many."""
    record = np.zeros(1, SAMPLING_RECORD)
    record["top_p"], record["repetition_penalty"], record["logprobs"] = 1, 1, logprobs
    return record.view(np.int32)


def sample_word(name: str) -> int:
    """The word of a record at which a field begins."""
    assert SAMPLE_RECORD.fields
    return SAMPLE_RECORD.fields[name][1] // 4


def sample_field(samples: Tensor, name: str) -> Tensor:
    """One field's columns in the records on the device, with its own type."""
    kind = SAMPLE_RECORD[name]
    first = sample_word(name)
    columns = samples[:, first : first + kind.itemsize // 4]
    return columns.view(torch.float32) if kind.base == np.float32 else columns


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A bijection of 32-bit words in which every input bit flips half of the output (MurmurHash3's constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x ^= x >> np.uint32(16)
    return x


def gumbel_noise(seed_low: int, seed_high: int, position: int, vocabulary: int) -> NDArray[np.float32]:
    """The noise of every token id at the position being chosen. All back ends draw the same integers."""
    low, high, place = np.array([[seed_low], [seed_high], [position]], dtype=np.uint32)
    first = _mix(_mix(_mix(place + np.uint32(0x9E3779B9)) ^ low) + high)
    second = _mix(_mix(first ^ high) + place) ^ low
    bits = _mix(_mix(np.arange(vocabulary, dtype=np.uint32) + first) ^ second)
    uniform = ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    noise: NDArray[np.float32] = -np.log(-np.log(uniform))
    return noise

"""Encodes a request's sampling settings for the device."""

import numpy as np
from numpy.typing import NDArray

from longstride.engine.protocol import SamplingSpec
from longstride.kernels.sampling import SAMPLING_RECORD
from longstride.speculation.drafters.base import DRAFT_TEMPERATURE_SCALE

NO_LOGPROBS = -1


def sampling_record(sampling: SamplingSpec, forced_length: int = 0) -> NDArray[np.int32]:
    """Returns the words of one `SAMPLING_RECORD`."""
    asked = [count for count in (sampling.logprobs, sampling.prompt_logprobs) if count is not None]
    seed_high, seed_low = divmod(sampling.seed, 2**32)
    values = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_k": sampling.top_k,
        "logprobs": max(asked, default=NO_LOGPROBS),
        "seed_low": seed_low,
        "seed_high": seed_high,
        "penalty_window": sampling.penalty_window,
        "forced_length": forced_length,
        "processed_logprobs": sampling.processed_logprobs,
    }
    assert SAMPLING_RECORD.names
    fields = tuple(values[name] for name in SAMPLING_RECORD.names)
    return np.array([fields], SAMPLING_RECORD).view(np.int32)


def draft_sampling_record(target_record: NDArray[np.int32]) -> NDArray[np.int32]:
    """Returns the record with which a draft model samples. It keeps the seed, and so the target's noise."""
    words = target_record.copy()
    record = words.view(SAMPLING_RECORD)
    record["logprobs"] = 0  # a draft token's probability is the draft model's confidence in it
    record["processed_logprobs"] = 0
    record["forced_length"] = 0
    record["temperature"] *= DRAFT_TEMPERATURE_SCALE
    return words

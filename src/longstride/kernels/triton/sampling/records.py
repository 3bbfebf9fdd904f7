"""The sampler's records as kernels see them. `longstride.kernels.sampling` defines their fields."""

import triton
import triton.language as tl

from longstride.kernels.sampling import SAMPLE_RECORD_WORDS, SAMPLING_RECORD, SAMPLING_RECORD_WORDS, sample_field_offset
from longstride.kernels.triton.primitives import device_function

# The size of an output's sample record, and the word at which each field begins.
SAMPLE_WORDS = tl.constexpr(SAMPLE_RECORD_WORDS)
SAMPLE_TOKEN = tl.constexpr(sample_field_offset("token"))
SAMPLE_LOGPROB = tl.constexpr(sample_field_offset("logprob"))
SAMPLE_TOP_TOKENS = tl.constexpr(sample_field_offset("top_tokens"))
SAMPLE_TOP_LOGPROBS = tl.constexpr(sample_field_offset("top_logprobs"))
SAMPLE_NON_FINITE = tl.constexpr(sample_field_offset("non_finite"))

# As a constexpr, the record's type is part of a kernel's cache key, so a change to it compiles the kernels again.
_SAMPLING_RECORD = tl.constexpr(SAMPLING_RECORD)
_SAMPLING_WORDS = tl.constexpr(SAMPLING_RECORD_WORDS)


@triton.constexpr_function
def _field_word(record_type, name):
    _, byte_offset = record_type.fields[name]
    return byte_offset // 4


@triton.constexpr_function
def _field_dtype(record_type, name):
    return getattr(tl, record_type[name].name)


@device_function
def load_param(params_ptr, slot, NAME: tl.constexpr):
    """Loads a field of a slot's sampling record, in the field's own type."""
    word = tl.load(params_ptr + slot * _SAMPLING_WORDS + _field_word(_SAMPLING_RECORD, NAME))
    return word.to(_field_dtype(_SAMPLING_RECORD, NAME), bitcast=True)


@device_function
def has_processed_logprobs(params_ptr, slot):
    return (load_param(params_ptr, slot, "logprobs") >= 0) & (load_param(params_ptr, slot, "processed_logprobs") > 0)


@device_function
def has_filter(params_ptr, slot):
    """Returns whether top-k, top-p or min-p applies to a slot. None does under greedy sampling."""
    has_top_k = load_param(params_ptr, slot, "top_k") > 0
    has_top_k_or_top_p = has_top_k | (load_param(params_ptr, slot, "top_p") < 1)
    has_any = has_top_k_or_top_p | (load_param(params_ptr, slot, "min_p") > 0)
    return has_any & (load_param(params_ptr, slot, "temperature") > 0)


@device_function
def append_token(tokens_ptr, max_model_len, span, token_id):
    """Adds an output's token to its slot's tokens, unless a draft follows it or the context is full."""
    next_position = span.position + 1
    ends_row = span.num_remaining == 1
    next_token_ptr = tokens_ptr + span.slot.to(tl.int64) * max_model_len + next_position
    tl.store(next_token_ptr, token_id, ends_row & (next_position < max_model_len))

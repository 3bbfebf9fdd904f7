"""What a checkpoint says about sampling and stopping."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from longstride.checkpoint.settings import Settings
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError, RequestError

# The settings that generation_config.json may give, each with the value that switches it off.
NEUTRAL_SAMPLING: dict[str, int | float | None] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repeat_last_n": None,
}


class SamplingDefaults(NamedTuple):
    """The values for requests that give none."""

    sampling: dict[str, int | float | None]
    eos_token_ids: frozenset[int]


def read_sampling_defaults(config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> SamplingDefaults:
    stated = {}
    for name in NEUTRAL_SAMPLING:
        if generation_config.get(name) is not None:
            stated[name] = generation_config[name]
    if generation_config.get("do_sample") is False:
        stated["temperature"] = 0
    eos_token_ids = _eos_token_ids(config) + _eos_token_ids(generation_config)

    try:
        SamplingParams(**stated, stop_token_ids=eos_token_ids)
    except RequestError as error:
        raise LongstrideError(f"the model's defaults are wrong: {error}; mend generation_config.json") from None
    return SamplingDefaults(NEUTRAL_SAMPLING | stated, frozenset(eos_token_ids))


def read_suppressed_tokens(config: Settings, generation_config: Mapping[str, Any]) -> list[int]:
    """Returns the tokens that are never sampled. Gemma 4 12B would otherwise put its image delimiter into text."""
    settings = Settings(generation_config, "generation_config.json")
    if not settings.get("suppress_tokens"):
        return []
    return sorted(set(settings.get_indices("suppress_tokens", below=config.get_size("vocab_size"))))


def _eos_token_ids(config: Mapping[str, Any]) -> list[Any]:
    value = config.get("eos_token_id")
    if value is None:
        return []
    return value if isinstance(value, list) else [value]

"""Translates the values of options from the spellings of SGLang, vLLM and llama.cpp into ours.

A value that means nothing in any of them passes through unchanged, for validation to refuse.
"""

import logging
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, get_args

from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import JsonObject, OptionInfo, TokenCount, to_flag
from longstride.config.json_options import parse_json_object
from longstride.config.scheduler import SchedulingPolicyName
from longstride.config.speculative import DraftQuantization
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

# For these options, auto and -1 ask for the default.
_AUTOMATIC_OPTIONS = (
    "context_length",
    "max_total_tokens",
    "chunked_prefill_size",
    "threads",
    "max_running_requests",
    "random_seed",
)
# As in vLLM, lower-case suffixes are decimal and may follow a fraction, and upper-case ones are binary.
_TOKEN_COUNT = re.compile(r"(?P<number>\d+|\d+\.\d+(?=[km]))(?P<suffix>[kKmM]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_MEDIA_COUNTS = re.compile(r"\w+=\d+(,\w+=\d+)*")  # vLLM's earlier form, such as image=2,video=0
_SYNONYMS = {
    "device": {"none": "cpu"},
    "dtype": {
        "half": "float16",
        "fp16": "float16",
        "bf16": "bfloat16",
        "float": "float32",
        "fp32": "float32",
    },
    "kv_cache_dtype": {"fp8": "fp8_e4m3", "bfloat16": "bf16"},
    "load_format": {
        "safetensors": "auto",
        "fastsafetensors": "auto",
        "instanttensor": "auto",
        "runai_streamer": "auto",
        "hf": "auto",
        "gguf": "auto",
    },
    "sampling_defaults": {"auto": "model", "vllm": "openai"},
}
# These values of --quantization name a checkpoint's format, or the kernels that read it.
_CHECKPOINT_QUANTIZATION = re.compile(
    r"(auto[-_])?(gptq|awq|round)\w*|marlin|moe_wna16|compressed[-_]tensors|w8a8_\w+|fbgemm_fp8|mxfp4"
    r"|modelopt\w*|inc|gguf",
    re.IGNORECASE,
)

_UNSUPPORTED_ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE", "DRAFT_MODEL")
# The keys of vLLM's --speculative-config, and the options that they set.
_SPECULATIVE_KEYS = {
    "method": "speculative_algorithm",
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "enable_adaptive_verification": "speculative_verify",
}
# These keys tune how vLLM drafts, which here follows from the target model, the request and measured costs.
_IGNORED_SPECULATIVE_KEYS = re.compile(
    r"draft_\w+|prompt_lookup_\w+|disable_\w+|\w+_backend|num_speculative_tokens_per_batch_size"
    r"|enforce_eager|max_model_len|quantization|kv_cache_dtype|rejection_sample_method|use_local_argmax_reduction"
)


def translate_values(
    given: Mapping[str, Any], options: Mapping[str, OptionInfo], errors: ErrorCollector
) -> dict[str, Any]:
    """Returns the given options in our spelling, with --speculative-config replaced by the options that it sets.

    An option that cannot be translated is reported to `errors` and left out.
    """
    values = {}
    for name, value in given.items():
        with errors.collect():
            values[name] = _translate_value(options[name], value)

    speculative_config = values.pop("speculative_config", None) or {}
    with errors.collect():
        _apply_speculative_config(speculative_config, values, options)
    with errors.collect():
        _resolve_eagle(values)
    return values


def _translate_value(option: OptionInfo, value: Any) -> Any:
    if _asks_for_default(option.name, value):
        return None
    if option.name == "limit_mm_per_prompt" and isinstance(value, str) and _MEDIA_COUNTS.fullmatch(value):
        return {medium: int(count) for medium, count in re.findall(r"(\w+)=(\d+)", value)}
    if option.value_type is JsonObject and value is not None:
        return parse_json_object(to_flag(option.name), value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        return value

    if option.value_type is TokenCount:
        return _parse_token_count(value)
    if option.name == "speculative_algorithm":
        return _translate_algorithm(value)
    if option.name == "quantization" and _CHECKPOINT_QUANTIZATION.fullmatch(value):
        log.warning("--quantization %s is ignored: the checkpoint says how its weights are stored", value)
        return None
    if option.name == "scheduling_policy" and value not in get_args(SchedulingPolicyName):  # SGLang has many more
        log.warning("--scheduling-policy %s is ignored: the policies here are fair, priority and fcfs", value)
        return option.default
    if option.name == "speculative_draft_model_quantization" and value not in get_args(DraftQuantization):
        log.warning("%s %s is ignored: a checkpoint says how its weights are stored", to_flag(option.name), value)
        return option.default

    synonyms = _SYNONYMS.get(option.name, {})
    return synonyms.get(value, value)


def _asks_for_default(name: str, value: object) -> bool:
    if name == "context_length" and value == "0":  # llama-server's -c 0
        return True
    return name in _AUTOMATIC_OPTIONS and str(value).lower() in ("auto", "-1")


def _parse_token_count(text: str) -> int | str:
    match = _TOKEN_COUNT.fullmatch(text)
    if not match:
        return text
    return int(Decimal(match["number"]) * _MULTIPLIERS[match["suffix"]])


def _translate_algorithm(name: str) -> str:
    name = name.upper()
    if name == "AUTO":
        return "auto"
    if name.endswith("MTP"):  # vLLM has one for each model family, such as qwen3_next_mtp
        return "NEXTN"
    return name


def _apply_speculative_config(
    config: Mapping[str, Any], values: dict[str, Any], options: Mapping[str, OptionInfo]
) -> None:
    """Writes into `values` the options that a --speculative-config sets."""
    _check_speculative_keys(config)

    for key, name in _SPECULATIVE_KEYS.items():
        if config.get(key) is None:
            continue
        value = _translate_value(options[name], config[key])
        if name == "speculative_verify":
            value = "adaptive" if value else "fixed"

        default = options[name].default
        if values.get(name, default) not in (value, default):
            raise LongstrideError(f"--speculative-config contradicts {to_flag(name)}; give only one of them")
        values[name] = value


def _check_speculative_keys(config: Mapping[str, Any]) -> None:
    other_keys = sorted(config.keys() - _SPECULATIVE_KEYS.keys())
    unknown_keys = [key for key in other_keys if not _IGNORED_SPECULATIVE_KEYS.fullmatch(key)]
    if unknown_keys:
        raise LongstrideError(
            f"--speculative-config has {', '.join(unknown_keys)}, which is not supported; "
            f"use {', '.join(_SPECULATIVE_KEYS)}"
        )

    for key in other_keys:
        log.warning("%s in --speculative-config is ignored: drafting follows the target model and measured costs", key)


def _resolve_eagle(values: dict[str, Any]) -> None:
    """SGLang drafts with a model's own MTP layer under the name EAGLE. A real EAGLE drafter is refused."""
    algorithm = values.get("speculative_algorithm")
    has_draft_model = values.get("speculative_draft_model_path") is not None

    if algorithm == "EAGLE" and not has_draft_model:
        values["speculative_algorithm"] = "NEXTN"
    elif algorithm in _UNSUPPORTED_ALGORITHMS:
        del values["speculative_algorithm"]
        raise LongstrideError(
            "only DFlash and DSpark draft models and a model's own MTP layer are implemented; "
            f"for --speculative-algorithm use DFLASH, DSPARK or NEXTN, not {algorithm!r}"
        )

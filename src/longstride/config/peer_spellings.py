"""How SGLang, vLLM and llama.cpp spell the values of options."""

import json
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

TOKEN_COUNTS = ("context_length", "max_total_tokens", "chunked_prefill_size")

_AUTOMATIC = (*TOKEN_COUNTS, "threads", "max_running_requests", "random_seed")  # given auto or -1
_MULTIPLES = {"": 1, "k": 1000, "K": 2**10, "m": 1000**2, "M": 2**20}
_SYNONYMS = {
    "device": {"none": "cpu"},
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"},
    "kv_cache_dtype": {"fp8": "fp8_e4m3", "bfloat16": "bf16"},
    "load_format": dict.fromkeys(
        ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "hf", "gguf"), "auto"
    ),
    "sampling_defaults": {"auto": "model", "vllm": "openai"},
}
# These name a stored format or the kernels that read it.
_STORED = re.compile(
    r"(auto[-_])?(gptq|awq|round)\w*|marlin|moe_wna16|compressed[-_]tensors|w8a8_\w+|fbgemm_fp8|mxfp4"
    r"|modelopt\w*|inc|gguf",
    re.IGNORECASE,
)

_SPECULATION = {
    "method": "speculative_algorithm",
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "enable_adaptive_verification": "speculative_verify",
}
# These tune how vLLM drafts, which here follows from the target, the request and measured costs.
_SPECULATION_TUNING = re.compile(
    r"draft_\w+|prompt_lookup_\w+|disable_\w+|\w+_backend|num_speculative_tokens_per_batch_size"
    r"|enforce_eager|max_model_len|quantization|kv_cache_dtype|rejection_sample_method|use_local_argmax_reduction"
)


def own_value(name: str, value: Any) -> Any:
    """An option's value as it is spelt here. One that means nothing is left for the caller to refuse."""
    if name in _AUTOMATIC and str(value).lower() in ("auto", "-1"):
        return None
    if name == "context_length" and value == "0":
        return None
    if not isinstance(value, str):
        return value
    if name in TOKEN_COUNTS and (count := re.fullmatch(r"(\d+|\d+\.\d+(?=[km]))([kKmM]?)", value)):
        return int(Decimal(count[1]) * _MULTIPLES[count[2]])
    if name == "quantization" and _STORED.fullmatch(value):
        log.warning("--quantization %s is ignored: the checkpoint says how its weights are stored", value)
        return None
    if name == "speculative_algorithm":
        upper = value.upper()
        return "auto" if upper == "AUTO" else "NEXTN" if upper.endswith("MTP") else upper
    return _SYNONYMS.get(name, {}).get(value, value)


def json_object(flag: str, given: object) -> dict[str, Any]:
    """A JSON option, given as text or as a mapping."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise LongstrideError(f"{flag} is not JSON ({error}); quote it as one argument") from None
    if not isinstance(value, Mapping):
        raise LongstrideError(f"""{flag} must be a JSON object, such as '{{"key": 1}}'""")
    return dict(value)


def json_value(text: str) -> Any:
    """One value of a JSON option, where a string needs no quotes."""
    try:
        return json.loads(re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", text))  # JSON has no .5
    except ValueError:
        return text


def speculation_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a --speculative-config sets."""
    others = sorted(config.keys() - _SPECULATION.keys())
    unknown = ", ".join(key for key in others if not _SPECULATION_TUNING.fullmatch(key))
    if unknown:
        raise LongstrideError(
            f"--speculative-config has {unknown}, which is not supported; use {', '.join(_SPECULATION)}"
        )
    for key in others:
        log.warning("%s in --speculative-config is ignored: drafting follows the target and measured costs", key)
    options = {name: own_value(name, config[key]) for key, name in _SPECULATION.items() if config.get(key) is not None}
    if "speculative_verify" in options:
        options["speculative_verify"] = "adaptive" if options["speculative_verify"] else "fixed"
    return options

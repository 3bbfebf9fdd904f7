"""How vLLM spells the speculation options."""

import json
from typing import Any

from longstride.errors import LongstrideError

_OPTIONS = {
    "method": "speculative_algorithm",
    "model": "speculative_draft_model_path",
    "num_speculative_tokens": "speculative_num_steps",
    "enable_adaptive_verification": "speculative_verify",
}
# These tune how vLLM drafts, which here follows from the request and from measured costs.
_IGNORED = {"draft_sample_method", "num_speculative_tokens_per_batch_size", "prompt_lookup_max", "prompt_lookup_min"}


def algorithm_name(given: object) -> str:
    name = str(given).upper()
    return "auto" if name == "AUTO" else "NEXTN" if name.endswith("MTP") else name


def read_speculative_config(given: object) -> dict[str, Any]:
    """The options that a --speculative-config sets."""
    if given is None:
        return {}
    try:
        config = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise LongstrideError(f"--speculative-config is not JSON ({error}); quote it as one argument") from None
    if not isinstance(config, dict):
        raise LongstrideError('--speculative-config must be a JSON object, such as {"method": "mtp"}')
    for key in config.keys() - _OPTIONS.keys() - _IGNORED:
        raise LongstrideError(f"--speculative-config has {key}, which is not supported; use {', '.join(_OPTIONS)}")
    options = {_OPTIONS[key]: value for key, value in config.items() if key in _OPTIONS and value is not None}
    if "speculative_algorithm" in options:
        options["speculative_algorithm"] = algorithm_name(options["speculative_algorithm"])
    if "speculative_verify" in options:
        options["speculative_verify"] = "adaptive" if options["speculative_verify"] else "fixed"
    return options

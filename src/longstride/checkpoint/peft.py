"""Reads the settings of a LoRA adapter that PEFT saved, and refuses those that would not be applied."""

import math
import re
from typing import Any

from longstride.checkpoint.sources.base import FileSource
from longstride.errors import LongstrideError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MERGE_ADVICE = "merge the adapter into its base model, and serve that"

_APPLIED_SETTINGS = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
# These label the adapter, concern only its training, or say which tensors it has, and every tensor is checked.
_INERT_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "fan_in_fan_out"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("bias", "ensure_weight_tying", "exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),
}
# PiSSA, OLoRA and the rest also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULT_RANK = 8  # these two are PEFT's
_DEFAULT_ALPHA = 8


class PeftConfig:
    """An adapter's adapter_config.json. An unknown setting is accepted only if it is switched off."""

    def __init__(self, source: FileSource) -> None:
        for file in (CONFIG_FILE, WEIGHTS_FILE):
            if source.locate(file) is None:
                raise LongstrideError(
                    f"{source.name} has no {file}; give a folder that PEFT's save_pretrained wrote, with safetensors"
                )
        self.source = source
        self.values = source.read_json(CONFIG_FILE)
        self._refuse_unsupported()

        self._ranks = self._read_patterns("rank_pattern", "r", _DEFAULT_RANK)
        self._alphas = self._read_patterns("alpha_pattern", "lora_alpha", _DEFAULT_ALPHA)
        if not all(type(rank) is int and rank > 0 for rank in self._ranks.values()):
            raise self._error("has a rank in r or rank_pattern that is not a positive integer")

    @property
    def max_rank(self) -> int:
        return int(max(self._ranks.values()))

    def rank_of(self, module: str) -> int:
        """`module` is a name in transformers' model, as it was when the adapter was trained."""
        return int(_find_value(self._ranks, module))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        divisor = math.sqrt(rank) if self.values.get("use_rslora") else rank
        return _find_value(self._alphas, module) / divisor

    def _refuse_unsupported(self) -> None:
        peft_type = self.values.get("peft_type")
        if peft_type != "LORA":
            raise self._error(f"has peft_type {peft_type!r}, and only LORA is supported", MERGE_ADVICE)

        initialization = self.values.get("init_lora_weights", True)
        if initialization not in _PLAIN_INITIALIZATIONS:
            problem = f"has init_lora_weights {initialization!r}, which may have changed the base model"
            raise self._error(problem, "save it with PEFT's path_initial_model_for_weight_conversion")

        for name, value in self.values.items():
            is_known = name in _APPLIED_SETTINGS or name in _INERT_SETTINGS
            if value and not is_known:
                raise self._error(f"sets {name!r}, which is not supported", MERGE_ADVICE)

    def _read_patterns(self, patterns_key: str, default_key: str, default: int) -> dict[re.Pattern[str], float]:
        """Returns a setting's values by the module names that they apply to. The last matches every name."""
        overrides = self.values.get(patterns_key) or {}
        if not isinstance(overrides, dict):
            raise self._error(f"has a {patterns_key} that is not a JSON object")

        values: dict[re.Pattern[str], Any] = {}
        for pattern, value in overrides.items():
            try:
                values[re.compile(rf"(?:.*\.)?(?:{pattern})")] = value
            except re.error:
                raise self._error(f"has {pattern!r} in {patterns_key}, which is not a regular expression") from None
        values[re.compile(".*")] = self.values.get(default_key, default)

        if not all(type(value) in (int, float) and abs(value) < 2**31 for value in values.values()):
            raise self._error(f"has a value in {default_key} or {patterns_key} that is not a finite number")
        return values

    def _error(self, problem: str, advice: str = "save the adapter again") -> LongstrideError:
        return LongstrideError(f"the {CONFIG_FILE} of {self.source.name} {problem}; {advice}")


def _find_value(values: dict[re.Pattern[str], float], module: str) -> float:
    return next(value for pattern, value in values.items() if pattern.fullmatch(module))

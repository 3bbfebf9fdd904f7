"""A model's files, with the changes that the options make to them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longstride.checkpoint.source import ModelSource, Role
from longstride.config.error_collector import ErrorCollector
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError, RequestError
from longstride.platform.memory import check_process_limits
from longstride.startup.sampling_defaults import NEUTRAL_SAMPLING

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SAMPLING_KEYS = (*NEUTRAL_SAMPLING, "do_sample")
_TOP_LEVEL_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")

Json = dict[str, Any]


class ModelFiles(ModelSource):
    """Applies --tokenizer-path, --hf-overrides, --sampling-defaults and --override-generation-config."""

    def __init__(self, name: str, options: EngineOptions, commits: dict[str, str] | None = None) -> None:
        check_process_limits()
        super().__init__(name, options.revision, options.download_dir, commits)
        self._options = options
        self._tokenizer_source: ModelSource | None = None
        if options.tokenizer_path not in (None, name):
            self._tokenizer_source = self.open_companion(str(options.tokenizer_path), Role.TOKENIZER)
            self._tokenizer_source.require("tokenizer.json")
        check_generation_overrides(options.override_generation_config or {})

    def find(self, file: str, download: bool = True) -> Path | None:
        if self._tokenizer_source and file in _TOKENIZER_FILES:
            return self._tokenizer_source.find(file, download)
        return super().find(file, download)

    def read(self, file: str) -> bytes:
        if self._tokenizer_source and file in _TOKENIZER_FILES:
            return self._tokenizer_source.read(file)
        return super().read(file)

    def read_json(self, file: str) -> Json:
        values = super().read_json(file)
        if file == "config.json" and self._options.json_model_override_args:
            return _override_config(values, self._options.json_model_override_args)
        if file == "generation_config.json":
            return _override_generation_config(values, self._options)
        return values


def check_generation_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuses every unknown key and wrong value of --override-generation-config."""
    known = (*_SAMPLING_KEYS, "eos_token_id", "suppress_tokens")
    errors = ErrorCollector()
    for key, value in overrides.items():
        if key not in known:
            errors.add(f"--override-generation-config has {key}, which is not supported; use {', '.join(known)}")
        elif key in NEUTRAL_SAMPLING:
            try:
                SamplingParams(**{key: value})
            except RequestError as error:
                errors.add(f"{error}; mend its flag, or --override-generation-config")
    errors.raise_if_any()


def _override_generation_config(values: Json, options: EngineOptions) -> Json:
    overrides = dict(options.override_generation_config or {})
    if options.sampling_defaults == "openai":
        values = {key: value for key, value in values.items() if key not in _SAMPLING_KEYS}
    if "temperature" in overrides:
        values.pop("do_sample", None)  # false would force a temperature of 0
    return values | overrides


def _override_config(config: Json, overrides: Mapping[str, Any]) -> Json:
    """An override at the top also reaches `text_config`, whose own value would otherwise hide it."""
    top_overrides = dict(overrides)
    text_overrides = top_overrides.pop("text_config", None) or {}
    if not isinstance(text_overrides, dict):
        raise LongstrideError("text_config in --hf-overrides must be a JSON object")

    text_config = config.get("text_config")
    if not isinstance(text_config, dict):
        return _override_level(config, top_overrides | text_overrides)

    changed = dict(config)
    inherited = {}
    for key, value in top_overrides.items():
        is_rope = key.startswith("rope_")
        if is_rope or key in text_config:
            inherited[key] = value
        if not is_rope:
            changed[key] = value
    changed["text_config"] = _override_level(text_config, inherited | text_overrides)
    return changed


def _override_level(config: Json, overrides: Json) -> Json:
    """RoPE's settings have an old spelling and a new one. They are joined, so that an override of either counts."""
    rope = _rope_parameters(config)
    rope_overrides = _rope_parameters(overrides)
    changed = config | overrides
    if rope_overrides:
        changed["rope_parameters"] = rope | rope_overrides
        changed["rope_scaling"] = None
    return changed


def _rope_parameters(config: Json) -> Json:
    """Returns RoPE's settings in the new spelling."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise LongstrideError(f"RoPE's settings must be a JSON object, not {nested!r}; mend --hf-overrides")

    parameters = {key: config[key] for key in _TOP_LEVEL_ROPE_KEYS if key in config}
    if not nested and "rope_scaling" in config:
        parameters["rope_type"] = "default"
    for key, value in nested.items():
        name = "rope_type" if key == "type" else key
        parameters[name] = value
    return parameters

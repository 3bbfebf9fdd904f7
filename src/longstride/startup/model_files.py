"""A model's files as the options amend them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.refusals import Refusals
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError, RequestError
from longstride.platform.memory import check_process_limits
from longstride.startup.sampling_defaults import NEUTRAL_SAMPLING

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SAMPLING_KEYS = (*NEUTRAL_SAMPLING, "do_sample")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


class ModelFiles(ModelSource):
    def __init__(self, name: str, options: EngineOptions, commits: dict[str, str] | None = None) -> None:
        check_process_limits()
        super().__init__(name, options.revision, options.download_dir, commits)
        self._options, self._tokenizer = options, None
        if options.tokenizer_path not in (None, name):
            self._tokenizer = self.companion(str(options.tokenizer_path))
            self._tokenizer.require("tokenizer.json")
        check_generation_overrides(options.override_generation_config or {})

    def find(self, file: str, download: bool = True) -> Path | None:
        if self._tokenizer and file in _TOKENIZER_FILES:
            return self._tokenizer.find(file, download)
        return super().find(file, download)

    def read(self, file: str) -> bytes:
        return self._tokenizer.read(file) if self._tokenizer and file in _TOKENIZER_FILES else super().read(file)

    def json(self, file: str) -> dict[str, Any]:
        values, options = super().json(file), self._options
        if file == "config.json" and options.json_model_override_args:
            return _amended_config(values, options.json_model_override_args)
        if file == "generation_config.json":
            if options.sampling_defaults == "openai":
                values = {key: value for key, value in values.items() if key not in _SAMPLING_KEYS}
            if "temperature" in (changes := dict(options.override_generation_config or {})):
                values.pop("do_sample", None)
            return values | changes
        return values


def check_generation_overrides(changes: Mapping[str, Any]) -> None:
    """Refuses every unknown key and wrong value of --override-generation-config."""
    known = (*_SAMPLING_KEYS, "eos_token_id")
    refusals = Refusals()
    for key, value in changes.items():
        if key not in known:
            refusals.add(f"--override-generation-config has {key}, which is not supported; use {', '.join(known)}")
        elif key in NEUTRAL_SAMPLING:
            try:
                SamplingParams(**{key: value})
            except RequestError as error:
                refusals.add(f"{error}; mend its flag, or --override-generation-config")
    refusals.raise_if_any()


def _amended_config(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change at the top also reaches the text part, whose own value would otherwise hide it."""
    outer = {key: value for key, value in changes.items() if key != "text_config"}
    inner = changes.get("text_config") or {}
    if not isinstance(inner, dict):
        raise LongstrideError("text_config in --hf-overrides must be a JSON object")
    if not isinstance(text := config.get("text_config"), dict):
        return _amended(config, outer | inner)
    reaching = {key: value for key, value in outer.items() if key in text or key.startswith("rope_")}
    kept = {key: value for key, value in outer.items() if not key.startswith("rope_")}
    return config | kept | {"text_config": _amended(text, reaching | inner)}


def _amended(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings have an old spelling and a new one. They are joined, so that a change in either takes effect."""
    rope = _rope(config) | _rope(changes)
    return config | changes | ({"rope_parameters": rope, "rope_scaling": None} if _rope(changes) else {})


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise LongstrideError(f"RoPE's settings must be a JSON object, not {nested!r}; mend --hf-overrides")
    rope = {key: config[key] for key in _ROPE_KEYS if key in config}
    if not nested and "rope_scaling" in config:
        rope["rope_type"] = "default"
    return rope | {"rope_type" if key == "type" else key: value for key, value in nested.items()}

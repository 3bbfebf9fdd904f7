"""Chat templates for the models whose makers build prompts in code, and so publish none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError

_FOLDER = Path(__file__).with_name("templates")
_V4_ENCODER = "encoding/encoding_dsv4.py"
_V4_PROFILE_KEY = "dsv4_reasoning_effort_profile"  # SGLang's, for checkpoints that come without the encoder


@dataclass(frozen=True)
class BuiltIn:
    text: str
    constants: Mapping[str, Any]  # variables that no request can change
    part_separator: str  # between the text parts of one message


def built_in_template(source: ModelSource) -> BuiltIn | None:
    config = source.json("config.json")
    if _is_model(config, "DeepseekV41ForCausalLM", "deepseek_v41"):
        return _deepseek("deepseek_v41", {})
    if _is_model(config, "DeepseekV4ForCausalLM", "deepseek_v4"):
        return _deepseek("deepseek_v4", {"effort_profile": _v4_effort_profile(source, config)})
    return None


def _is_model(config: Mapping[str, Any], architecture: str, model_type: str) -> bool:
    return config.get("architectures") == [architecture] or config.get("model_type") == model_type


def _deepseek(version: str, constants: Mapping[str, Any]) -> BuiltIn:
    texts = [(_FOLDER / f"{name}.jinja").read_text(encoding="utf-8") for name in (version, "deepseek")]
    return BuiltIn("".join(texts), constants, part_separator="\n\n")


def _v4_effort_profile(source: ModelSource, config: Mapping[str, Any]) -> str:
    """Tells V4's first releases ("preview") from the later ones ("official"). The encoder is read, and never run."""
    stated = config.get(_V4_PROFILE_KEY)
    if stated in ("preview", "official"):
        return str(stated)
    if stated is not None:
        raise LongstrideError(f"{_V4_PROFILE_KEY} is {stated!r} in the model's config; use preview or official")
    encoder = source.read(_V4_ENCODER) if source.find(_V4_ENCODER) else b""
    return "official" if re.search(rb"^REASONING_EFFORT_PROMPTS\b", encoder, re.MULTILINE) else "preview"

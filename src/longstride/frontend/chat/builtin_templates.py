"""Chat templates for the models whose makers build prompts in code, and so publish no template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError

_TEMPLATE_FOLDER = Path(__file__).with_name("templates")

_V4_ENCODER_FILE = "encoding/encoding_dsv4.py"
_V4_OFFICIAL_ENCODER = re.compile(rb"^REASONING_EFFORT_PROMPTS\b", re.MULTILINE)
_V4_PROFILE_KEY = "dsv4_reasoning_effort_profile"  # SGLang's, for checkpoints that come without the encoder


@dataclass(frozen=True)
class BuiltinTemplate:
    text: str
    constants: Mapping[str, Any]  # variables that no request can change
    part_separator: str  # between the text parts of one message


def find_builtin_template(source: ModelSource) -> BuiltinTemplate | None:
    config = source.read_json("config.json")
    if _is_model(config, architecture="DeepseekV41ForCausalLM", model_type="deepseek_v41"):
        return _deepseek_template("deepseek_v41.jinja", constants={})
    if _is_model(config, architecture="DeepseekV4ForCausalLM", model_type="deepseek_v4"):
        effort_profile = _v4_effort_profile(source, config)
        return _deepseek_template("deepseek_v4.jinja", constants={"effort_profile": effort_profile})
    return None


def _is_model(config: Mapping[str, Any], *, architecture: str, model_type: str) -> bool:
    return config.get("architectures") == [architecture] or config.get("model_type") == model_type


def _deepseek_template(version_file: str, constants: Mapping[str, Any]) -> BuiltinTemplate:
    version_text = (_TEMPLATE_FOLDER / version_file).read_text(encoding="utf-8")
    shared_text = (_TEMPLATE_FOLDER / "deepseek.jinja").read_text(encoding="utf-8")
    return BuiltinTemplate(version_text + shared_text, constants, part_separator="\n\n")


def _v4_effort_profile(source: ModelSource, config: Mapping[str, Any]) -> str:
    """Tells V4's first releases ("preview") from the later ones ("official"). The encoder is read, and never run."""
    stated = config.get(_V4_PROFILE_KEY)
    if stated in ("preview", "official"):
        return str(stated)
    if stated is not None:
        raise LongstrideError(f"{_V4_PROFILE_KEY} is {stated!r} in the model's config; use preview or official")

    if source.find(_V4_ENCODER_FILE) and _V4_OFFICIAL_ENCODER.search(source.read(_V4_ENCODER_FILE)):
        return "official"
    return "preview"

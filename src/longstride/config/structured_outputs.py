"""vLLM's way to give a constraint on an output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_REGEX_METACHARACTERS = r"\.+*?()|[]{}^$"
_REGEX_ESCAPES = {ord(character): f"\\{character}" for character in _REGEX_METACHARACTERS}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Holds one constraint, for `SamplingParams.structured_outputs`."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None


def choice_regex(choices: Sequence[str]) -> str:
    """Returns a regex that matches each of these strings, and nothing else."""
    return "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices)

"""Splits one word of a command line into a flag's name, JSON path and value."""

import re
from collections.abc import Container
from typing import NamedTuple

from longstride.config.compat.flags import SPELLINGS, find_foreign_flag
from longstride.errors import LongstrideError

_FLAG_WORD = re.compile(r"--?[A-Za-z]\S*(=|$)")
_OPTIMIZATION_LEVEL = re.compile(r"^-O(\d)$")  # vLLM's -O3, the one flag with nothing before its value
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


class FlagWord(NamedTuple):
    """Holds the parts of a word such as `--hf-overrides.rope_scaling.factor=4`."""

    typed_name: str  # before it was translated
    name: str
    json_path: tuple[str, ...]  # the keys after its dots
    value: str | None  # the text after its equals sign

    def switch_value(self) -> bool:
        """Returns whether a switch with this value is on."""
        if self.value is None or self.value.lower() in _TRUE:
            return True
        if self.value.lower() in _FALSE:
            return False
        raise LongstrideError(f"{self.name} is a switch; give it no value, or true or false")


def looks_like_flag(word: str) -> bool:
    """Tells a flag from a value that begins with a dash, such as `-1` or the prompt `- a list`."""
    return _FLAG_WORD.match(word) is not None


def parse_flag_word(word: str, own_flags: Container[str]) -> FlagWord:
    """Splits a word, and translates its name by the table's spellings unless the command has a flag of that name."""
    word = _OPTIMIZATION_LEVEL.sub(r"-O=\1", word)
    dotted_name, equals, attached = word.partition("=")
    value = attached if equals else None
    typed_name, *json_path = dotted_name.split(".")
    typed_name = typed_name.replace("_", "-")

    # Some of llama-server's names contain a dot, such as --fim-qwen-1.5b-default.
    if json_path and typed_name not in own_flags and find_foreign_flag(dotted_name):
        return FlagWord(typed_name=dotted_name, name=dotted_name, json_path=(), value=value)

    name = typed_name
    while name not in own_flags and name in SPELLINGS:
        dotted_name, _, fixed_value = SPELLINGS[name].partition("=")
        name, *outer_keys = dotted_name.split(".")
        json_path = outer_keys + json_path

        # A switch may stand for a flag with a value, as --cpu-moe does for --cpu-moe-layers=999.
        is_on = value is None or value.lower() in _TRUE
        if fixed_value and is_on:
            value = fixed_value
    return FlagWord(typed_name=typed_name, name=name, json_path=tuple(json_path), value=value)

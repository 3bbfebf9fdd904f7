"""Reads flags.toml, the table of the flags that SGLang, vLLM and llama.cpp have and that are not options here."""

import re
import tomllib
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from longstride.config.json_options import parse_json_object
from longstride.errors import LongstrideError

_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0*$")


class Arity(Enum):
    """How many values a flag takes. Each member's value is the key that lists such flags in the table."""

    SWITCH = "switches"
    ONE = "values"
    MANY = "lists"


class ForeignFlag(NamedTuple):
    """Another server's flag that has no counterpart here. It is either ignored with a notice, or unsupported."""

    name: str
    arity: Arity
    reason: str
    # An unsupported flag may have only these values, which ask for what happens anyway. None for an ignored flag.
    harmless_values: Sequence[str] | None
    # An ignored flag is still an error with one of these values, or with JSON that has other keys than these.
    refused_values: Sequence[str]
    ignored_keys: Sequence[str] | None

    @property
    def is_ignored(self) -> bool:
        return self.harmless_values is None

    def check(self, value: object) -> str | None:
        """Raises if the flag cannot have this value. Otherwise it returns the notice to log, if there is one.

        A switch's value is whether it is on. A value may be a secret, so an error repeats only a wrong choice.
        """
        if self.harmless_values is None:
            self._check_ignorable(value)
            return f"{self.name} is ignored: {self.reason}"

        if value is None or value is False:
            return None
        as_in_table = _ZERO_FRACTION.sub(r"\1", str(value))  # 1 for 1.00
        if as_in_table in self.harmless_values:
            return None

        if self.harmless_values and self.arity is not Arity.SWITCH:
            raise self._unsupported(f"{self.name} {value}", advice=f"use {self.harmless_values[0]}")
        raise self._unsupported(self.name)

    def _check_ignorable(self, value: object) -> None:
        if value in self.refused_values:
            raise self._unsupported(f"{self.name} {value}")
        if self.ignored_keys is None or value is None:
            return

        given_keys = parse_json_object(self.name, value).keys()
        other_keys = sorted(given_keys - self.ignored_keys)
        if other_keys:
            raise self._unsupported(f"{', '.join(other_keys)} in {self.name}")

    def _unsupported(self, subject: str, advice: str = "leave it out") -> LongstrideError:
        return LongstrideError(f"{subject} is not supported: {self.reason}; {advice}")


def negate_flag(name: str) -> str:
    """Adds or removes the `no-` with which vLLM turns any switch off."""
    if name.startswith("--no-"):
        return "--" + name.removeprefix("--no-")
    return "--no-" + name[2:]


def find_foreign_flag(name: str) -> ForeignFlag | None:
    """Returns the table's entry for a flag, or for the switch that the flag turns off."""
    if name in FOREIGN_FLAGS:
        return FOREIGN_FLAGS[name]

    negated = FOREIGN_FLAGS.get(negate_flag(name))
    if negated and negated.arity is Arity.SWITCH:
        return negated
    return None


def _read_translations(section: dict[str, str]) -> dict[str, str]:
    return {theirs: f"--{ours}" for theirs, ours in section.items()}


def _read_groups(groups: list[dict[str, Any]]) -> dict[str, ForeignFlag]:
    flags = {}
    for group in groups:
        for arity in Arity:
            for name in group.get(arity.value, "").split():
                flags[f"--{name}"] = ForeignFlag(
                    name=f"--{name}",
                    arity=arity,
                    reason=group["reason"],
                    harmless_values=group.get("only"),
                    refused_values=group.get("refused", ()),
                    ignored_keys=group.get("keys"),
                )
    return flags


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

# Another name of a flag, such as -c, and what it stands for: `--flag`, `--flag.key` or `--flag=value`.
SPELLINGS = _read_translations(_TABLE["spellings"])
# A foreign flag with one of its values, such as "--reasoning off", and what the pair stands for.
VALUE_SPELLINGS = _read_translations(_TABLE["value_spellings"])
# A spelling, and the default that it brings with it.
IMPLIED_DEFAULTS = _read_translations(_TABLE["implied"])
FOREIGN_FLAGS = _read_groups(_TABLE["groups"])

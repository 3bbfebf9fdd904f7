"""Accepts or refuses the flags of SGLang, vLLM and llama.cpp that are not options here, as peer_flags.toml says."""

import logging
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from longstride.config.peer_spellings import json_object
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")


class PeerFlag(NamedTuple):
    """One flag of the table, whose header explains the fields."""

    name: str
    kind: str  # "switches", "values" or "lists"
    reason: str
    only: Sequence[str] | None
    refused: Sequence[str]
    keys: Sequence[str] | None

    def settle(self, value: object) -> None:
        """A switch's value is whether it is on. A value may be a secret, so only a wrong choice is repeated."""
        if self.only is None:
            self._ignore(value)
        elif value is None or value is False or _plain(value) in self.only:
            return
        elif self.only and self.kind != "switches":
            raise LongstrideError(f"{self.name} {value} is not supported: {self.reason}; use {self.only[0]}")
        else:
            raise LongstrideError(f"{self.name} is not supported: {self.reason}; leave it out")

    def _ignore(self, value: object) -> None:
        if value in self.refused:
            raise LongstrideError(f"{self.name} {value} is not supported: {self.reason}; leave it out")
        if self.keys is not None and value is not None:
            others = ", ".join(sorted(json_object(self.name, value).keys() - set(self.keys)))
            if others:
                raise LongstrideError(f"{others} in {self.name} is not supported: {self.reason}; leave it out")
        log.warning("%s is ignored: %s", self.name, self.reason)


def _plain(value: object) -> str:
    """A value as the table writes it: 1 for 1.00."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", str(value))


def _flag_table(name: str) -> dict[str, str]:
    return {given: f"--{meant}" for given, meant in _TABLE[name].items()}


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

SPELLINGS = _flag_table("spellings")
VALUE_SPELLINGS = _flag_table("value_spellings")
IMPLIED = _flag_table("implied")
PEER_FLAGS = {
    f"--{name}": PeerFlag(
        f"--{name}", kind, group["reason"], group.get("only"), group.get("refused", ()), group.get("keys")
    )
    for group in _TABLE["groups"]
    for kind in ("switches", "values", "lists")
    for name in group.get(kind, "").split()
}


def opposite(flag: str) -> str:
    """vLLM turns any switch off with `no-`."""
    return "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]


def find_peer_flag(name: str) -> PeerFlag | None:
    """The table's entry for a flag, or for the switch that it turns off."""
    if name in PEER_FLAGS:
        return PEER_FLAGS[name]
    negated = PEER_FLAGS.get(opposite(name))
    return negated if negated and negated.kind == "switches" else None

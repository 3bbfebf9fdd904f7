"""The values that one source, the line or a --config file, gives to a command's own flags."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from longstride.config.peer_spellings import json_object, json_value
from longstride.config.refusals import Refusals


@dataclass(frozen=True)
class JsonKey:
    """One key of a JSON flag, as in vLLM's `--flag.key.inner value`."""

    flag: str
    path: Sequence[str]
    text: str


@dataclass
class FlagValues:
    """Flags go by their first names."""

    switches: dict[str, bool] = field(default_factory=dict)
    words: dict[str, list[str]] = field(default_factory=dict)
    json_keys: list[JsonKey] = field(default_factory=list)

    def override(self, later: "FlagValues") -> None:
        """A later source replaces a flag's whole value, or only the JSON keys that it names."""
        self.switches |= later.switches
        self.words |= later.words
        self.json_keys = [key for key in self.json_keys if key.flag not in later.words] + later.json_keys

    def resolve(self, defaults: "FlagValues", refusals: Refusals) -> None:
        """Fills in what no source gave, and writes the JSON keys into their flags' words."""
        self.switches = defaults.switches | self.switches
        self.words = defaults.words | self.words
        for key in self.json_keys:
            with refusals.collect():
                self._write(key, replace=True)
        for key in defaults.json_keys:
            with refusals.collect():
                self._write(key, replace=False)

    def arguments(self) -> Iterator[str]:
        """The flags as Typer reads them."""
        yield from (name for name, is_on in self.switches.items() if is_on)
        for name, words in self.words.items():
            yield from (f"{name}={word}" for word in words)

    def _write(self, key: JsonKey, replace: bool) -> None:
        [text] = self.words.get(key.flag, ["{}"])
        whole = json_object(key.flag, text)
        set_json_key(whole, key, replace)
        self.words[key.flag] = [json.dumps(whole)]


def set_json_key(whole: dict[str, Any], key: JsonKey, replace: bool = True) -> None:
    *parents, last = (name.replace("-", "_") for name in key.path)
    for name in parents:
        if not isinstance(whole.get(name), dict):
            whole[name] = {}
        whole = whole[name]
    if replace or last not in whole:
        whole[last] = json_value(key.text)

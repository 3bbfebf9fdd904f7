"""Holds and merges the values that the command line and --config files give to a command's own flags."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from longstride.config.error_collector import ErrorCollector
from longstride.config.json_options import parse_json_object, parse_json_or_text


class JsonKey(NamedTuple):
    """Sets one key of a JSON flag, as vLLM's `--flag.key.inner value` does."""

    flag: str
    path: Sequence[str]
    text: str

    def write_into(self, json_object: dict[str, Any], *, overwrite: bool) -> None:
        *outer_keys, last_key = [key.replace("-", "_") for key in self.path]
        parent = json_object
        for key in outer_keys:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]

        if overwrite or last_key not in parent:
            parent[last_key] = parse_json_or_text(self.text)


@dataclass
class FlagValues:
    """Holds the values from one source, by each flag's canonical name."""

    switches: dict[str, bool] = field(default_factory=dict)
    words: dict[str, list[str]] = field(default_factory=dict)
    json_keys: list[JsonKey] = field(default_factory=list)

    def override(self, later: Self) -> None:
        """Lets a later source replace a flag's whole value, or only the JSON keys that it names."""
        self.switches |= later.switches
        self.words |= later.words

        kept_keys = [key for key in self.json_keys if key.flag not in later.words]
        self.json_keys = kept_keys + later.json_keys

    def to_argv(self, defaults: Self, errors: ErrorCollector) -> list[str]:
        """Returns one word for each switch that is on, and one `--flag=value` for each value.

        `defaults` supplies the flags and JSON keys that are not set here.
        """
        switches = defaults.switches | self.switches
        words = defaults.words | self.words
        for key in self.json_keys:
            with errors.collect():
                words[key.flag] = [_write_json_key(words, key, overwrite=True)]
        for key in defaults.json_keys:
            with errors.collect():
                words[key.flag] = [_write_json_key(words, key, overwrite=False)]

        argv = [name for name, is_on in switches.items() if is_on]
        for name, values in words.items():
            argv += [f"{name}={value}" for value in values]
        return argv


def _write_json_key(words: dict[str, list[str]], key: JsonKey, *, overwrite: bool) -> str:
    """Returns the text of the key's flag, with the key written into it."""
    [text] = words.get(key.flag, ["{}"])
    json_object = parse_json_object(key.flag, text)
    key.write_into(json_object, overwrite=overwrite)
    return json.dumps(json_object)

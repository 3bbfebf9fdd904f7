"""Reads a launch line as SGLang, vLLM and llama.cpp spell it, and rewrites it into the form that Typer parses."""

import difflib
import json
import re
from collections import deque
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from longstride.engine.peer_flags import PEER_FLAGS, SPELLINGS, opposite
from longstride.engine.peer_spellings import json_object
from longstride.errors import LongstrideError

_MODEL_FLAGS = ("--model-path", "--model")
_CONFIG_FLAG = "--config"


class ModelCommand(TyperCommand):
    """A command whose first argument is a model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = _Line(self.get_params(ctx), args)
        saved = _Line(self.get_params(ctx), list(_config_words(line.config)) if line.config else [])
        flags = []
        for name, values in (saved.values | line.values).items():
            flags += [name] * values if isinstance(values, bool) else [f"{name}={value}" for value in values]
        model = line.model if line.complete else line.model or saved.model
        return super().parse_args(ctx, [*flags, "--", *model, *line.arguments])


class _Line:
    """A line's words, sorted. Other servers' flags are accepted or refused on the way."""

    def __init__(self, parameters: Sequence[Any], args: Sequence[str]) -> None:
        self.values: dict[str, Any] = {}  # by each option's first name: its words, or whether a switch is on
        self.model: list[str] = []
        self.arguments: list[str] = []
        self.config: Path | None = None
        self._options = {name: each for each in parameters for name in each.opts if name.startswith("-")}
        self._wanted = sum(not each.opts[0].startswith("-") for each in parameters)
        self._wanted -= any(_split(word)[0] in _MODEL_FLAGS for word in args)
        words = deque(args)
        while words and (word := words.popleft()) != "--":
            if re.match(r"--?[A-Za-z]\S*(=|$)", word):
                self._flag(*_split(word, self._options), words)
            else:
                self.arguments.append(word)
        self.arguments += words

    @property
    def complete(self) -> bool:
        return len(self.arguments) >= self._wanted

    def _flag(self, name: str, path: list[str], attached: str | None, words: deque[str]) -> None:
        own, negated = self._options.get(name), self._options.get(opposite(name))
        peer = PEER_FLAGS.get(name) or PEER_FLAGS.get(opposite(name))
        if name in _MODEL_FLAGS:
            self.model = self._take(name, attached, words)
        elif name == _CONFIG_FLAG:
            self.config = Path(*self._take(name, attached, words)).expanduser()
        elif (switch := own or negated) and switch.is_flag:
            self.values[switch.opts[0]] = _is_on(name, attached) == bool(own)
        elif own and path and own.metavar == "JSON":
            [earlier] = self.values.get(own.opts[0], ["{}"])
            whole = _with_key(json_object(name, earlier), path, *self._take(name, attached, words))
            self.values[own.opts[0]] = [json.dumps(whole)]
        elif own and not path:
            earlier_values = self.values.get(own.opts[0], []) if own.multiple else []
            self.values[own.opts[0]] = earlier_values + self._take(name, attached, words, several=own.multiple)
        elif peer and peer.kind == "switches":
            peer._replace(name=name).settle(_is_on(name, attached) == (name == peer.name))
        elif peer and name == peer.name:
            bare = peer.kind == "lists" and attached is None and not _has_value(words)
            peer.settle("" if bare else " ".join(self._take(name, attached, words, several=peer.kind == "lists")))
        else:
            name, known = ".".join([name, *path]), [*self._options, *_MODEL_FLAGS, _CONFIG_FLAG, *PEER_FLAGS]
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise LongstrideError(f"unknown flag {name}; the nearest is {nearest}")

    def _take(self, name: str, attached: str | None, words: deque[str], several: bool = False) -> list[str]:
        if attached is None and not _has_value(words):
            raise LongstrideError(f"{name} needs a value")
        values = [words.popleft() if attached is None else attached]
        # While the command lacks an argument, only numbers can be told from it.
        while several and _has_value(words) and (self.complete or words[0].isdecimal()):
            values.append(words.popleft())
        return values


def _split(word: str, own: Container[str] = ()) -> tuple[str, list[str], str | None]:
    """A flag's name, the path after its dots, and the value after its equals sign."""
    dotted, equals, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
    name, *path = dotted.split(".")
    name = name.replace("_", "-")
    meant, _, implied = (name if name in own else SPELLINGS.get(name, name)).partition("=")
    name, *prefix = meant.split(".")
    return name, prefix + path, value if equals else implied or None


def _has_value(words: deque[str]) -> bool:
    return bool(words) and not _split(words[0])[0].startswith("--")


def _is_on(name: str, attached: str | None) -> bool:
    if (attached or "true").lower() not in ("true", "false"):
        raise LongstrideError(f"{name} is a switch; give it no value")
    return (attached or "true").lower() == "true"


def _with_key(whole: dict[str, Any], path: Sequence[str], text: str) -> dict[str, Any]:
    """vLLM sets one key of a JSON flag with `--flag.key value`, where a string needs no quotes."""
    key = path[0].replace("-", "_")
    if path[1:]:
        return whole | {key: _with_key(whole[key] if isinstance(whole.get(key), dict) else {}, path[1:], text)}
    with suppress(ValueError):
        return whole | {key: json.loads(re.sub(r"^(-?)\.(?=\d+$)", r"\g<1>0.", text))}  # JSON has no .5
    return whole | {key: text}


def _config_words(file: Path) -> Iterator[str]:
    """A YAML file of `flag: value` lines, as a launch line."""
    import yaml

    try:
        settings = yaml.safe_load(file.read_bytes()) or {}
    except OSError as error:
        raise LongstrideError(f"cannot read {file} ({error.strerror}); check {_CONFIG_FLAG}") from None
    except yaml.YAMLError as error:
        raise LongstrideError(f"{file} is not YAML ({' '.join(str(error).split())}); mend it") from None
    if not isinstance(settings, dict):
        raise LongstrideError(f"{file} must give one flag a line, such as `max-model-len: 8192`")
    for name, setting in settings.items():
        for value in setting if isinstance(setting, list) else [] if setting is None else [setting]:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            yield f"--{str(name).lstrip('-')}={text}"

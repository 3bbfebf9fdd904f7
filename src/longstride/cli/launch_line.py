"""Reads a launch line as SGLang, vLLM and llama.cpp spell it, and rewrites it into the form that Typer parses."""

import difflib
import re
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import typer
from typer.core import TyperCommand

from longstride.cli.api_keys import SECRET_FLAGS
from longstride.cli.flag_values import FlagValues, JsonKey, set_json_key
from longstride.config.peer_flags import (
    IMPLIED,
    PEER_FLAGS,
    SPELLINGS,
    VALUE_SPELLINGS,
    PeerFlag,
    find_peer_flag,
    opposite,
)
from longstride.config.refusals import Refusals
from longstride.errors import LongstrideError

_MODEL_FLAGS = ("--model-path", "--model")
_CONFIG_FLAG = "--config"
# An unset shell variable must not pass for a choice. An empty --host would listen on every address.
_NEVER_BLANK = (*_MODEL_FLAGS, _CONFIG_FLAG, "--api-key", "--api-key-file", "--host", "--served-model-name")
_FLAG_WORD = re.compile(r"--?[A-Za-z]\S*(=|$)")
_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")


class ModelCommand(TyperCommand):
    """A command whose first argument is a model. The line's refusals wait in `ctx.obj` for those of its values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters = self.get_params(ctx)
        refusals = ctx.obj = Refusals()
        defaults = _Line(parameters, refusals)
        line = _Line(parameters, refusals, defaults)
        line.read(args)

        values = FlagValues()
        saved_model = None
        for file in line.config_files:
            saved = _Line(parameters, refusals, defaults)
            with refusals.collect():
                saved.read_file(file)
            values.override(saved.values)
            saved_model = saved.model or saved_model
        values.override(line.values)
        values.resolve(defaults.values, refusals)
        _drop_mistyped(values, parameters, ctx)

        arguments = line.command_arguments(saved_model)
        try:
            return super().parse_args(ctx, [*values.arguments(), "--", *arguments])
        except typer.TyperException as error:
            refusals.add(f"{error.format_message()} (see --help)")
        refusals.raise_if_any()
        return []


def _drop_mistyped(values: FlagValues, parameters: Sequence[Any], ctx: Any) -> None:
    """Refuses each value of the wrong type or range. Typer would stop at the first."""
    for parameter in parameters:
        words = values.words.get(parameter.opts[0])
        if not words:
            continue
        try:
            parameter.handle_parse_result(ctx, {parameter.name: words if parameter.multiple else words[0]}, [])
        except typer.BadParameter as error:
            ctx.obj.add(f"{error.format_message()} (see --help)")
            del values.words[parameter.opts[0]]


@dataclass(frozen=True)
class _Flag:
    """A flag's word, in parts."""

    typed: str  # its name as it was given
    name: str  # as it is spelt here
    path: tuple[str, ...]  # after its dots
    value: str | None  # after its equals sign


@dataclass(frozen=True)
class _Argument:
    text: str
    follows: str | None  # the flag before it


class _Line:
    """The words of the line or of one file, sorted. Other servers' flags are accepted or refused on the way."""

    def __init__(self, parameters: Sequence[Any], refusals: Refusals, defaults: "_Line | None" = None) -> None:
        self.values = FlagValues()
        self.model: str | None = None
        self.config_files: list[str] = []
        self._arguments: list[_Argument] = []
        self._refusals = refusals
        self._defaults = defaults  # gets the flags that this line's imply
        self._options = {name: each for each in parameters for name in each.opts if name.startswith("-")}
        self._argument_names = [each.metavar for each in parameters if not each.opts[0].startswith("-")]
        self._wanted = len(self._argument_names)
        self._words: deque[str] = deque()

    def read(self, args: Sequence[str]) -> None:
        if any(self._split(word).name in _MODEL_FLAGS for word in args):
            self._wanted -= 1
        self._words = deque(args)
        previous = None
        while self._words and self._words[0] != "--":
            word = self._words.popleft()
            if not _FLAG_WORD.match(word):
                self._arguments.append(_Argument(word, previous))
                previous = None
                continue
            flag = self._split(word)
            with self._refusals.collect():
                self._read_flag(flag)
            previous = flag.name if self._is_known(flag.name) else None
        self._arguments += [_Argument(word, None) for word in list(self._words)[1:]]

    def read_file(self, file: str) -> None:
        from longstride.cli.config_file import read_config

        seen: set[tuple[str, ...]] = set()
        for entry in read_config(file, self._refusals):
            with self._refusals.collect(entry.location):
                flag = self._split(entry.flag)
                if flag.name == _CONFIG_FLAG:
                    raise LongstrideError(f"a file cannot name another; give {_CONFIG_FLAG} twice on the line")
                if not self._is_known(flag.name) or "=" in entry.flag:
                    raise self._unknown(flag)
                setting = (self._first_name(flag.name), *flag.path)
                if setting in seen:
                    raise LongstrideError(f"{flag.typed} repeats an earlier line's flag; keep one")
                seen.add(setting)
                if len(entry.values) > 1 and not self._takes_several(flag.name):
                    raise LongstrideError(f"{flag.typed} takes one value, not a list")
                for value in entry.values:
                    self._read_flag(self._split(f"{entry.flag}={value}"))

    def command_arguments(self, saved_model: str | None) -> list[str]:
        """The model and the other arguments. A stray word may be part of a key, so no message repeats one."""
        arguments = list(self._arguments)
        if self.model is not None:
            arguments.insert(0, _Argument(self.model, None))
        elif saved_model and not self._is_complete:
            arguments.insert(0, _Argument(saved_model, None))
        elif saved_model and arguments[0].follows in SECRET_FLAGS:
            self._refusals.add(f"a word after {arguments[0].follows} may be a key or the model; give the model first")

        names = self._argument_names
        if len(arguments) > len(names):
            flags = [argument.follows for argument in arguments if argument.follows]
            place = f" after {flags[-1]}" if flags else ""
            self._refusals.add(
                f"there is a stray word{place}; give {' and '.join(names)} first, and quote a value that has spaces"
            )
        elif len(arguments) < len(names) and not self._refusals:  # a refused flag or file may hold it
            self._refusals.add(f"{names[len(arguments)]} is missing (see --help)")
        elif arguments and re.match(r"\s*--", arguments[0].text):
            self._refusals.add("a flag and its value are quoted as one word; give two words, or join them with =")
        texts = [argument.text for argument in arguments[: len(names)]]
        return texts + [""] * (len(names) - len(texts))

    @property
    def _is_complete(self) -> bool:
        return len(self._arguments) >= self._wanted

    def _read_flag(self, flag: _Flag) -> None:
        option = self._option(flag.name)
        peer = find_peer_flag(flag.name)
        if flag.name in _MODEL_FLAGS:
            [self.model] = self._take(flag)
        elif flag.name == _CONFIG_FLAG:
            self.config_files += self._take(flag)
        elif option and (not flag.path or option.metavar == "JSON"):
            self._read_option(flag, option)
        elif peer and not option:
            self._read_peer_flag(flag, peer)
        else:
            while self._has_further_value():
                self._words.popleft()
            raise self._unknown(flag)
        if self._defaults and flag.typed in IMPLIED and flag.typed not in self._options:
            is_switch = bool(option and option.is_flag)
            if not is_switch or _is_on(flag):
                self._defaults.read([IMPLIED[flag.typed]])

    def _read_option(self, flag: _Flag, option: Any) -> None:
        name = option.opts[0]
        if option.is_flag:
            self.values.switches[name] = _is_on(flag) == (flag.name in option.opts)
        elif flag.path:
            self.values.json_keys.append(JsonKey(name, flag.path, *self._take(flag)))
        elif option.multiple:
            self.values.words[name] = self.values.words.get(name, []) + self._take(flag, several=True)
        else:
            self.values.words[name] = self._take(flag)

    def _read_peer_flag(self, flag: _Flag, peer: PeerFlag) -> None:
        if peer.kind == "switches":
            named = peer._replace(name=flag.name) if peer.only is None else peer  # a notice names it as it was given
            named.settle(_is_on(flag) == (flag.name == peer.name))
            return
        if peer.kind == "lists" and flag.value is None and not self._has_value():
            peer.settle("")
            return
        value = " ".join(self._take(flag, several=peer.kind == "lists"))
        meant = VALUE_SPELLINGS.get(f"{flag.name} {value}")
        if meant and self._is_known(self._split(meant).name):
            self._read_flag(self._split(meant))
        elif flag.path:
            whole: dict[str, Any] = {}
            set_json_key(whole, JsonKey(flag.name, flag.path, value))
            peer.settle(whole)
        else:
            peer.settle(value)

    def _take(self, flag: _Flag, several: bool = False) -> list[str]:
        if flag.value is None and not self._has_value():
            if flag.name in SECRET_FLAGS and self._words and not self._is_known(self._split(self._words[0]).name):
                self._words.popleft()  # a key that looks like a flag
                raise LongstrideError(f"{flag.name} needs a value; join one that begins with -- to it by =")
            raise LongstrideError(f"{flag.name} needs a value")
        values = [self._words.popleft() if flag.value is None else flag.value]
        # While the command lacks an argument, only numbers can be told from it.
        while several and self._has_further_value() and (self._is_complete or self._words[0].isdecimal()):
            values.append(self._words.popleft())
        if flag.name in _NEVER_BLANK and not all(value.strip() for value in values):
            raise LongstrideError(f"{flag.name} is empty, perhaps from an unset variable; give a value or leave it out")
        return values

    def _has_value(self) -> bool:
        return bool(self._words) and not self._split(self._words[0]).name.startswith("--")

    def _has_further_value(self) -> bool:
        """A mistyped short flag must not join a list, where it and its value would become keys."""
        return self._has_value() and not _FLAG_WORD.match(self._words[0])

    def _option(self, name: str) -> Any:
        """The command's own option of that name, or the switch that the name turns off."""
        negated = self._options.get(opposite(name))
        return self._options.get(name) or (negated if negated and negated.is_flag else None)

    def _is_known(self, name: str) -> bool:
        return name in (*_MODEL_FLAGS, _CONFIG_FLAG) or bool(self._option(name) or find_peer_flag(name))

    def _takes_several(self, name: str) -> bool:
        option = self._option(name)
        return bool(option.multiple) if option else name not in _MODEL_FLAGS

    def _first_name(self, name: str) -> str:
        if name in _MODEL_FLAGS:
            return _MODEL_FLAGS[0]
        option = self._option(name)
        return str(option.opts[0]) if option else name

    def _unknown(self, flag: _Flag) -> LongstrideError:
        """The error shows no more of the word than can be a name, since a key may be glued to it."""
        shown = re.split(r"[^\w.-]", ".".join([flag.name, *flag.path]))[0]
        for secret in SECRET_FLAGS:
            if shown.startswith(secret) and len(shown) > len(secret) + 1:
                shown = secret + "..."
        known = [*self._options, *_MODEL_FLAGS, _CONFIG_FLAG, *PEER_FLAGS, *SPELLINGS]
        [nearest] = difflib.get_close_matches(shown, known, n=1, cutoff=0)
        if nearest == shown:
            return LongstrideError(f"{shown} is not a flag of this command, or its value is not set apart from it")
        return LongstrideError(f"unknown flag {shown}; the nearest is {nearest}")

    def _split(self, word: str) -> _Flag:
        return _split(word, self._options)


def _split(word: str, own: Container[str]) -> _Flag:
    dotted, equals, attached = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
    typed, *path = dotted.split(".")
    typed = typed.replace("_", "-")
    if typed not in own and find_peer_flag(dotted) and path:  # llama-server has names such as --fim-qwen-1.5b-default
        return _Flag(dotted, dotted, (), attached if equals else None)
    name = typed
    value = attached if equals else None
    while name not in own and name in SPELLINGS:
        meant, _, implied = SPELLINGS[name].partition("=")
        name, *prefix = meant.split(".")
        path = prefix + path
        if implied and (value is None or value.lower() in _ON):
            value = implied
    return _Flag(typed, name, tuple(path), value)


def _is_on(flag: _Flag) -> bool:
    value = "true" if flag.value is None else flag.value.lower()
    if value not in (*_ON, *_OFF):
        raise LongstrideError(f"{flag.name} is a switch; give it no value, or true or false")
    return value in _ON

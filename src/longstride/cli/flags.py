"""Gives a command the engine's flags, and reads launch lines as SGLang and vLLM spell them."""

import dataclasses
import difflib
import functools
import inspect
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from longstride.engine.options import EngineOptions, flag
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

_MODEL_FLAGS = ("--model-path", "--model")
_SHORT_FLAGS = {"-sc": "--speculative-config"}

# Flags that choose among another server's internals: whether each takes a value, and why it does nothing here.
_PEER_FLAGS = {
    "--attention-backend": (True, "each device has one attention kernel"),
    "--enable-metrics": (False, "this version exports no metrics"),
    "--trust-remote-code": (False, "no code from a checkpoint is ever run"),
    "--speculative-draft-window-size": (True, "a drafter's window is the one in its config"),
    "--speculative-dspark-sps-table-path": (True, "the costs of steps are learnt while serving"),
    "--speculative-dspark-confidence-sts-path": (True, "confidences are calibrated while serving"),
    "--enable-linear-replayssm-spec": (False, "verifying never stores a state for each draft"),
    "--use-replayssm": (False, "verifying never stores a state for each draft"),
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `options` parameter with one flag for each field of EngineOptions."""
    fields = dataclasses.fields(EngineOptions)

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        options = EngineOptions(**{field.name: values.pop(field.name) for field in fields})
        command(options=options, **values)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = [*own, *map(_parameter, fields)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def without_speculation(options: EngineOptions) -> EngineOptions:
    """For a command that times plain steps."""
    unset: dict[str, Any] = {
        field.name: field.default for field in dataclasses.fields(options) if field.name.startswith("speculative_")
    }
    usual = dataclasses.replace(options, **unset)
    plain = dataclasses.replace(usual, speculative_algorithm="NONE")
    if options not in (usual, plain):
        log.warning("the speculation flags are ignored: this times plain steps; `bench serve` measures speculation")
    return plain


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    choices = field.metadata["choices"]
    option = typer.Option(
        *map(flag, (field.name, *field.metadata["aliases"])),
        help=field.metadata["help"] + (f" One of {', '.join(choices)}." if choices else ""),
    )
    kind = list[int] | None if field.type == Sequence[int] | None else field.type
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, option]
    )


class ModelCommand(TyperCommand):
    """A command whose first argument is a model. It rewrites its line into the form that Typer parses."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name: option for option in self.get_params(ctx) for name in option.opts if name.startswith("-")}
        words, line = deque(args), list[str]()
        while words and words[0] != "--":
            word = words.popleft()
            name, equals, value = word.partition("=")
            if not word.startswith("--") and name not in _SHORT_FLAGS:
                line.append(word)
                continue
            name = _SHORT_FLAGS.get(name, name).replace("_", "-")
            if equals:
                words.appendleft(value)
            if name in _MODEL_FLAGS:
                line.insert(0, _value(name, words))
            elif name in _PEER_FLAGS:
                takes_value, reason = _PEER_FLAGS[name]
                if takes_value or equals:
                    _value(name, words)
                log.warning("%s is ignored: %s", name, reason)
            elif name not in options:
                nearest = difflib.get_close_matches(name, [*options, *_MODEL_FLAGS, *_PEER_FLAGS], n=1, cutoff=0)[0]
                raise LongstrideError(f"unknown flag {name}; the nearest is {nearest}")
            elif getattr(options[name], "is_flag", False) and not equals:
                line.append(name)
            else:
                line.append(f"{name}={_value(name, words)}")
                while options[name].multiple and words and words[0].isdecimal():
                    line.append(f"{name}={words.popleft()}")
        return super().parse_args(ctx, [*line, *words])


def _value(name: str, words: deque[str]) -> str:
    if not words or words[0].startswith("--"):
        raise LongstrideError(f"{name} needs a value")
    return words.popleft()

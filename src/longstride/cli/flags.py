"""Gives a command the engine's flags."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from longstride.engine.options import EngineOptions, JsonOption, flag
from longstride.engine.peer_spellings import TOKEN_COUNTS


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


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    choices = field.metadata["choices"]
    text = "TOKENS" if field.name in TOKEN_COUNTS else "JSON" if field.type == JsonOption else None
    option = typer.Option(
        *map(flag, (field.name, *field.metadata["aliases"])),
        help=field.metadata["help"] + (f" One of {', '.join(choices)}." if choices else ""),
        metavar=text,
    )
    kind = str | None if text else list[int] | None if field.type == Sequence[int] | None else field.type
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[kind, option]
    )

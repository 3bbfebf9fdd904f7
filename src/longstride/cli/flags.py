"""Gives a command the engine's flags, and makes its options once the whole line has been checked."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from longstride.config.options import EngineOptions, JsonOption, flag
from longstride.config.peer_spellings import TOKEN_COUNTS, json_object
from longstride.config.refusals import Refusals

Command = Callable[..., None]


def with_engine_flags(command: Command, **builders: Callable[..., object]) -> Command:
    """Replaces a command's `options` parameter with one flag for each field of EngineOptions.

    Each builder makes one more parameter of the command, and its own keywords become flags.
    """
    fields = dataclasses.fields(EngineOptions)

    @functools.wraps(command)
    def wrapper(click_context: typer.Context, **values: Any) -> None:
        refusals: Refusals = click_context.obj  # those of the line's words, from ModelCommand
        _set_hub_variables(**_arguments(_set_hub_variables, values))
        for name, build in builders.items():
            with refusals.collect():
                values[name] = build(**_arguments(build, values))
        with refusals.collect():
            values["options"] = EngineOptions(**{field.name: values[field.name] for field in fields})
        _check_names_and_defaults(values, refusals)
        refusals.raise_if_any()
        command(**_arguments(command, values))

    parameters = [inspect.Parameter("click_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    parameters += [each for each in _parameters(command) if each.name not in ("options", *builders)]
    for build in (*builders.values(), _set_hub_variables):
        parameters += [each for each in _parameters(build) if each.kind == each.KEYWORD_ONLY]
    parameters += map(_parameter, fields)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _check_names_and_defaults(values: Mapping[str, Any], refusals: Refusals) -> None:
    """Makes now the checks that loading would make later. Their imports are slow, so each waits for its flag."""
    for name in ("reasoning_parser", "tool_call_parser"):
        if values[name]:
            from longstride.frontend.parsers.output_format import OutputFormat

            with refusals.collect():
                OutputFormat.choose("", EngineOptions(**{name: values[name]}))
    if values["override_generation_config"]:
        from longstride.startup.model_files import check_generation_overrides

        with refusals.collect():
            changes = json_object("--override-generation-config", values["override_generation_config"])
            check_generation_overrides(changes)


def _set_hub_variables(
    *,
    hf_token: Annotated[str | None, typer.Option(help="The hub's token. Default: HF_TOKEN.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Use only the hub models that are cached.")] = False,
) -> None:
    """The hub's client reads these variables, here and in the other ranks."""
    if hf_token:
        os.environ["HF_TOKEN"] = hf_token
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _arguments(function: Callable[..., object], values: Mapping[str, Any]) -> dict[str, Any]:
    return {parameter.name: values[parameter.name] for parameter in _parameters(function)}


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

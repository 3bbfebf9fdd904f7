"""Lets a command take a whole group of flags as one parameter, such as `options: EngineOptions`.

Typer makes a flag of each parameter in a function's signature, so a command is given a new signature in which each
such parameter is replaced by its group's flags.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple, Self

import typer

from longstride.config.error_collector import ErrorCollector

Command = Callable[..., None]


class FlagGroup(NamedTuple):
    """Some flags, and the function that makes one object of their values."""

    flags: Sequence[Parameter]
    build: Callable[[Mapping[str, Any]], object]  # is given all of the command's parsed values, by parameter name

    @classmethod
    def from_function(cls, function: Callable[..., object]) -> Self:
        """Makes flags of a function's keyword-only parameters. Any others receive the command's arguments."""
        parameters = _parameters(function)
        flags = [parameter for parameter in parameters if parameter.kind is Parameter.KEYWORD_ONLY]
        return cls(flags, build=functools.partial(_call, function))


def with_flag_groups(**groups: FlagGroup) -> Callable[[Command], Command]:
    """Fills the named parameters of a `ModelCommand` from flag groups. It runs only if no flag has an error."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(ctx: typer.Context, **values: Any) -> None:
            errors: ErrorCollector = ctx.obj
            built = {}
            for name, group in groups.items():
                with errors.collect():
                    built[name] = group.build(values)
            errors.raise_if_any()
            _call(command, values | built)

        parameters = _expand_parameters(command, groups)
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _expand_parameters(command: Command, groups: Mapping[str, FlagGroup]) -> list[Parameter]:
    parameters = [Parameter("ctx", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    for parameter in _parameters(command):
        if parameter.name in groups:
            parameters += groups[parameter.name].flags
        else:
            parameters.append(parameter)
    return parameters


def _parameters(function: Callable[..., object]) -> list[Parameter]:
    return list(signature(function).parameters.values())


def _call(function: Callable[..., object], values: Mapping[str, Any]) -> object:
    """Calls a function with those of the values that it has parameters for."""
    arguments = {parameter.name: values[parameter.name] for parameter in _parameters(function)}
    return function(**arguments)

"""Connects Typer to the translator in compat/, for the commands that take a model."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from longstride.cli.compat.command_spec import CONFIG_FLAG, CommandSpec, OwnFlag
from longstride.cli.compat.reader import ConfigEntry
from longstride.cli.compat.translate import translate_argv
from longstride.config.compat.flags import Arity
from longstride.config.error_collector import ErrorCollector

log = logging.getLogger("longstride")

JSON_METAVAR = "JSON"  # marks the flags that accept `--flag.key value`


class ModelCommand(TyperCommand):
    """Accepts other servers' flags and --config files, and groups its --help by topic.

    Parsing does not raise the errors that it finds. It leaves them in `ctx.obj`, an `ErrorCollector`, to which
    `with_flag_groups` adds the errors in the flags' values before it raises them all.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters = self.get_params(ctx)
        translation = translate_argv(args, describe_command(parameters), _load_config, _path_exists)
        for notice in translation.notices:
            log.warning("%s", notice)

        errors = ErrorCollector()
        errors.add(*translation.errors)
        ctx.obj = errors

        flags = _drop_mistyped_flags(ctx, parameters, translation.flags, errors)
        try:
            return super().parse_args(ctx, translation._replace(flags=flags).argv)
        except typer.TyperException as error:
            errors.add(_usage_message(error))
        errors.raise_if_any()
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer prints `rich_help_panel` headings only in its boxed help, which cuts long flags short."""
        records_by_heading = defaultdict(list)
        for parameter in self.get_params(ctx):
            default_heading = "Arguments" if _is_positional(parameter) else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or default_heading
            records_by_heading[heading].append(parameter.get_help_record(ctx))
        records_by_heading["Options"].append((f"{CONFIG_FLAG} <file>", "Read flags from a YAML file."))

        for heading, records in records_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def describe_command(parameters: Sequence[Any]) -> CommandSpec:
    """Describes Typer's parameters in the translator's terms."""
    flags = []
    positional_names = []
    for parameter in parameters:
        if _is_positional(parameter):
            positional_names.append(parameter.metavar)
        else:
            flags.append(OwnFlag(parameter.opts, _arity(parameter), is_json=parameter.metavar == JSON_METAVAR))
    return CommandSpec(flags, positional_names)


def _is_positional(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _arity(parameter: Any) -> Arity:
    if parameter.is_flag:
        return Arity.SWITCH
    return Arity.MANY if parameter.multiple else Arity.ONE


def _load_config(path: str, errors: ErrorCollector) -> list[ConfigEntry]:
    # Most command lines have no --config, and need not wait for PyYAML.
    from longstride.cli.config_file import read_config_file

    return read_config_file(path, errors)


def _path_exists(path: str) -> bool:
    # Unlike Path.exists, this raises no error, which would show a word that may be a key.
    return os.path.exists(os.path.expanduser(path))


def _drop_mistyped_flags(ctx: Any, parameters: Sequence[Any], flags: list[str], errors: ErrorCollector) -> list[str]:
    """Reports and removes every flag whose value has the wrong type or range. Typer would stop at the first."""
    for parameter in parameters:
        prefix = f"{parameter.opts[0]}="
        values = [word.removeprefix(prefix) for word in flags if word.startswith(prefix)]
        if not values:
            continue

        parsed = {parameter.name: values if parameter.multiple else values[0]}
        try:
            parameter.handle_parse_result(ctx, parsed, [])
        except typer.BadParameter as error:
            errors.add(_usage_message(error))
            flags = [word for word in flags if not word.startswith(prefix)]
    return flags


def _usage_message(error: typer.TyperException) -> str:
    return f"{error.format_message()} (see --help)"

"""Translates a command line, as a pure function from argv to argv."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from longstride.cli.compat.command_spec import CommandSpec
from longstride.cli.compat.flag_values import FlagValues
from longstride.cli.compat.positionals import PathExists, resolve_positionals
from longstride.cli.compat.reader import ConfigEntry, SourceReader
from longstride.config.error_collector import ErrorCollector

# Returns the entries of the named --config file, and reports what is wrong with it to the collector.
LoadConfig = Callable[[str, ErrorCollector], Sequence[ConfigEntry]]


class Translation(NamedTuple):
    """A command line in our own spelling, with what the user must be told about the original."""

    flags: list[str]  # each is `--switch` or `--flag=value`, under its canonical name
    positionals: list[str]
    notices: list[str]  # about ignored flags
    errors: list[str]

    @property
    def argv(self) -> list[str]:
        return [*self.flags, "--", *self.positionals]


def translate_argv(
    argv: Sequence[str], command: CommandSpec, load_config: LoadConfig, path_exists: PathExists
) -> Translation:
    """Rewrites the words after a command's name. It continues past an error, so that all of them are found.

    The command line overrides its --config files, a later file overrides an earlier one, and all of them override the
    defaults that some spellings imply.
    """
    errors = ErrorCollector()
    line = SourceReader(command, errors)
    line.read_argv(argv)

    files = []
    model_from_file = None
    for path in line.config_files:
        file = SourceReader(command, errors)
        file.read_config_entries(load_config(path, errors))
        files.append(file)
        model_from_file = file.model or model_from_file

    values = FlagValues()
    implied_defaults = []
    notices = []
    for source in (*files, line):
        values.override(source.values)
        implied_defaults += source.implied_defaults
        notices += source.notices

    defaults = SourceReader(command, errors)
    defaults.read_argv(implied_defaults)
    flags = values.to_argv(defaults.values, errors)

    positionals = resolve_positionals(
        line.positionals,
        command.positional_names,
        errors,
        path_exists,
        model_from_flag=line.model,
        model_from_file=model_from_file,
    )
    return Translation(flags, positionals, notices, errors.messages)

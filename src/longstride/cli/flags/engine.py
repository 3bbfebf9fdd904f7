"""The flags of every command that loads a model: one for each engine option, and those of the hub."""

import os
from collections.abc import Mapping
from inspect import Parameter
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from longstride.cli.flags.groups import FlagGroup
from longstride.cli.model_command import JSON_METAVAR
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import JsonObject, OptionInfo, TokenCount, list_options
from longstride.config.json_options import parse_json_object
from longstride.config.options import TOPICS, EngineOptions, flag_type

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A hub name, a folder, a GGUF file or owner/name:Q4_K_M. It may also be given as --model.",
    ),
]
ChatTemplate = Annotated[
    str | None,
    Option(
        help="A Jinja file or text, in place of the model's chat template.",
        rich_help_panel="Chat",
    ),
]
_HfToken = Annotated[
    str | None,
    Option(help="The Hugging Face token. Default: HF_TOKEN.", rich_help_panel="Model"),
]
_Offline = Annotated[
    bool,
    Option("--offline", help="Use only the hub models that are already cached.", rich_help_panel="Model"),
]


def _declare_flags() -> list[Parameter]:
    flags = []
    for topic, options_type in TOPICS.items():
        for option in list_options(options_type):
            flags.append(_declare_flag(option, topic))
    return [*flags, *_HUB_FLAGS.flags]


def _declare_flag(option: OptionInfo, topic: str) -> Parameter:
    value_type = option.value_type
    help_text = option.help
    metavar = None

    if value_type is TokenCount:
        metavar = "TOKENS"
    elif value_type is JsonObject:
        metavar = JSON_METAVAR
    elif get_origin(value_type) is Literal:
        help_text += f" One of {', '.join(get_args(value_type))}."

    declaration = Option(*option.flags, help=help_text, metavar=metavar, rich_help_panel=topic)
    annotation = Annotated[flag_type(option), declaration]  # type: ignore[valid-type]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def _set_hub_variables(*, hf_token: _HfToken = None, offline: _Offline = False) -> None:
    """The hub's client reads these variables, in this process and in those that it starts."""
    if hf_token:
        os.environ["HF_TOKEN"] = hf_token
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"


def _build_options(values: Mapping[str, Any]) -> EngineOptions:
    # This comes first, since the checks below may import the hub's client, which reads HF_HUB_OFFLINE only then.
    _HUB_FLAGS.build(values)

    errors = ErrorCollector()
    given = {option.name: values[option.name] for option in list_options(EngineOptions)}
    with errors.collect():
        options = EngineOptions(**given)

    # Loading would make these checks too, but one at a time. Their imports are slow, so each waits for its flag.
    for name in ("reasoning_parser", "tool_call_parser"):
        if given[name]:
            with errors.collect():
                _check_parser_name(name, given[name])
    if given["override_generation_config"]:
        with errors.collect():
            _check_generation_overrides(given["override_generation_config"])

    errors.raise_if_any()
    return options


def _check_parser_name(option_name: str, parser_name: Any) -> None:
    from longstride.frontend.parsers.output_format import OutputFormat

    options = EngineOptions(**{option_name: parser_name})
    OutputFormat.choose(template="", options=options)


def _check_generation_overrides(text: str) -> None:
    from longstride.startup.model_files import check_generation_overrides

    check_generation_overrides(parse_json_object("--override-generation-config", text))


_HUB_FLAGS = FlagGroup.from_function(_set_hub_variables)
ENGINE_FLAGS = FlagGroup(_declare_flags(), build=_build_options)

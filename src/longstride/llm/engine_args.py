"""The arguments of `LLM` as one object, and as flags of a script's own parser. Both have vLLM's shape."""

import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any, Self, get_args, get_origin

from longstride.config.fields import OptionInfo, list_options
from longstride.config.options import TOPICS, EngineOptions, flag_type
from longstride.errors import LongstrideError


class EngineArgs(Namespace):
    """Holds a model and keywords of `LLM` as its attributes. They are checked when the model is loaded."""

    def __init__(self, model: str | os.PathLike[str], **engine_flags: Any) -> None:
        super().__init__(model=model, **engine_flags)

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Adds --model and the engine flags. One that is not given sets no attribute."""
        parser.add_argument("--model", "--model-path", default=SUPPRESS, help="A hub name, a folder or a GGUF file.")
        for topic, options_type in TOPICS.items():
            group = parser.add_argument_group(topic)
            for option in list_options(options_type):
                help_text = option.help.replace("%", "%%")
                group.add_argument(*option.flags, default=SUPPRESS, help=help_text, **_describe_values(option))
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """Takes the model and the engine flags from what a parser has read, and leaves the script's own flags."""
        if "model" not in args:
            raise LongstrideError("no model was named; give --model")
        names = {name for option in list_options(EngineOptions) for name in (option.name, *option.aliases)}
        return cls(args.model, **{name: value for name, value in vars(args).items() if name in names})


AsyncEngineArgs = EngineArgs


def _describe_values(option: OptionInfo) -> dict[str, Any]:
    value_type = flag_type(option)
    if value_type is bool:
        return {"action": BooleanOptionalAction}
    if get_origin(value_type) is list:
        return {"type": get_args(value_type)[0], "nargs": "+"}
    return {"type": value_type}

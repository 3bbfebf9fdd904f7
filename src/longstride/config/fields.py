"""How an option is declared: its type, its default, its help text and its other names."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from longstride.config.validation import Rule, strip_optional

T = TypeVar("T")

PositiveInt = Annotated[int, Rule("a positive integer", gt=0)]
NonNegativeInt = Annotated[int, Rule("0 or a positive integer", ge=0)]
Fraction = Annotated[float, Rule("above 0 and at most 1", gt=0, le=1)]
PositiveInts = Annotated[
    Sequence[int],
    Rule("a list of positive integers", validate_as=list[PositiveInt], strict=False),
]
# These two may also be given as text: a token count as 32k, and a JSON object as JSON.
TokenCount = Annotated[int, Rule("a positive integer", gt=0)]
JsonObject = Annotated[dict[str, Any], Rule("a JSON object", shows_value=False)]


class OptionInfo(NamedTuple):
    """Describes one option to the validator and to the command line."""

    name: str
    value_type: Any  # without the `| None` of an option that may be unset
    default: Any
    help: str
    aliases: tuple[str, ...]

    @property
    def flags(self) -> list[str]:
        """Its flag, and then the flags of its aliases."""
        return [to_flag(name) for name in (self.name, *self.aliases)]


def option(default: T, help: str, *, aliases: tuple[str, ...] = ()) -> T:
    """Declares a field of an options dataclass. Each name is both a flag and a keyword of `LLM`."""
    return dataclasses.field(default=default, metadata={"help": help, "aliases": aliases})


def list_options(options_type: type[Any]) -> list[OptionInfo]:
    options = []
    for field in dataclasses.fields(options_type):
        info = OptionInfo(
            name=field.name,
            value_type=strip_optional(field.type),
            default=field.default,
            help=field.metadata["help"],
            aliases=field.metadata["aliases"],
        )
        options.append(info)
    return options


def to_flag(name: str) -> str:
    """Returns the flag of an option or keyword, such as `--tp-size` for `tp_size`."""
    return "--" + name.replace("_", "-")

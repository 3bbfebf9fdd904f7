"""The sampling flags of `generate` and `chat`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from longstride.cli.flags.groups import FlagGroup
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import to_flag

if TYPE_CHECKING:
    from longstride.config.sampling_params import SamplingParams

MaxTokens = Annotated[int | None, Option(help="The most tokens in a completion.")]
Temperature = Annotated[float | None, Option(help="The sampling temperature; 0 is greedy. Default: the model's.")]
TopK = Annotated[int | None, Option(help="Sample among this many of the likeliest tokens. Default: the model's.")]
TopP = Annotated[float | None, Option(help="Sample within this much probability mass. Default: the model's.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


def sampling_flags(*, default_max_tokens: int | None) -> FlagGroup:
    """Returns a group that builds a `SamplingParams`."""

    def build(
        *,
        max_tokens: MaxTokens = default_max_tokens,
        temperature: Temperature = None,
        top_k: TopK = None,
        top_p: TopP = None,
        seed: Seed = None,
    ) -> "SamplingParams":
        return _build_params(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )

    return FlagGroup.from_function(build)


def _build_params(**keywords: Any) -> "SamplingParams":
    """Reports every wrong value by its flag. `SamplingParams` would report only the first, by its field."""
    # This imports pydantic, which `longstride --help` must not wait for.
    from longstride.config.sampling_params import SAMPLING_VALIDATOR, SamplingParams

    errors = ErrorCollector()
    for name, value in keywords.items():
        with errors.collect():
            SAMPLING_VALIDATOR.validate(name, value, label=to_flag(name))
    errors.raise_if_any()
    return SamplingParams(**keywords)

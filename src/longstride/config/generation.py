"""The options that give requests their defaults, and say how chats are written and parsed."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import JsonObject, NonNegativeInt, option


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Says how a request samples where its own `SamplingParams` are silent."""

    sampling_defaults: Literal["model", "openai"] = option(
        "model",
        "Whether sampling defaults to the model's generation_config.json or to OpenAI's values.",
        aliases=("generation_config",),
    )
    override_generation_config: JsonObject | None = option(
        None,
        "Overrides for the sampling defaults.",
        aliases=("preferred_sampling_params",),
    )
    random_seed: NonNegativeInt | None = option(
        None,
        "Seeds the requests that have no seed, in order of arrival. Default: fresh seeds.",
    )


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Says how a chat becomes a prompt, and how its output is parsed. The front end checks the parsers' names."""

    default_chat_template_kwargs: JsonObject | None = option(
        None,
        "Defaults for the chat template's variables, which a request may override.",
    )
    reasoning_parser: str | None = option(
        None,
        "The parser of reasoning in outputs. Default: chosen from the chat template.",
    )
    tool_call_parser: str | None = option(
        None,
        "The parser of tool calls in outputs. Default: chosen from the chat template.",
    )

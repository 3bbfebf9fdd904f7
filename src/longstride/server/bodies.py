"""The bodies of OpenAI's requests. Types are checked here, ranges by SamplingParams, and messages by the template."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from longstride.engine.params import SamplingParams


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object" + (", sent as application/json" * isinstance(data, bytes)))
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """What completions and chats have in common."""

    # Fields that would change the answer and are not honoured, with the values that change nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: object) -> object:
        for name, neutral in cls.unsupported.items():
            if isinstance(data, dict) and data.get(name) not in (None, *neutral):
                raise ValueError(f"this value of {name} is not supported; leave the field out")
        return data

    def sampling_params(self, logprobs: int | None) -> SamplingParams:
        values = self.model_dump(include={field.name for field in fields(SamplingParams)})
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        values["logprobs"] = logprobs
        return SamplingParams(**values)


class CompletionBody(Body):
    prompt: str | list[int] | list[str | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class ChatBody(Body):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.model_dump(include={"reasoning_effort"}, exclude_none=True) | self.chat_template_kwargs

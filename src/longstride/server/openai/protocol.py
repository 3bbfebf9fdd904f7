"""The request models of /v1/completions and /v1/chat/completions."""

import dataclasses
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.tool_calling.tools import read_tools
from longstride.server.common.conversation_request import ConversationRequest
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList, RequestModel, aliased
from longstride.server.common.sampling_request import SamplingRequest

MAX_COMPLETION_CHOICES = 2048  # the number of prompts times `n`
MAX_REQUEST_ID_CHARACTERS = 256  # every chunk repeats it

RequestId = Annotated[str, Field(max_length=MAX_REQUEST_ID_CHARACTERS)]


class StreamOptions(RequestModel):
    """Says which chunks of a stream report the usage."""

    include_usage: bool = False  # an extra chunk at the end
    continuous_usage_stats: bool = False  # every chunk


class OpenAIRequest(SamplingRequest):
    """The fields that shape the response to a completion or a chat completion."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: RequestId | None = aliased("request_id", "rid")
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_meta_info: bool = False

    @property
    def request_ids(self) -> list[str]:
        """The ids by which /abort_request finds this request."""
        return [self.request_id] if self.request_id else []

    def _resolve_prompt_logprobs(self) -> int | None:
        return self.prompt_logprobs


class CompletionRequest(OpenAIRequest):
    """A request to continue one prompt or several. A prompt is a string or a list of token ids."""

    field_table_section: ClassVar[str] = "completions"

    prompt: str | JsonList[int] | JsonList[str | JsonList[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def is_prompt_only(self) -> bool:
        """Whether it asks for its prompt and no completion, as evaluation harnesses do to score a text."""
        return self.echo and self.max_tokens == 0 and self.max_completion_tokens is None

    def list_prompts(self) -> list[Any]:
        prompts: list[Any]
        match self.prompt:
            case [str() | list(), *_]:
                prompts = list(self.prompt)
            case _:
                prompts = [self.prompt]

        # An `n` that is out of range gets its own error from `SamplingParams`.
        num_choices = len(prompts) * min(max(self.n, 1), MAX_COMPLETION_CHOICES)
        if num_choices > MAX_COMPLETION_CHOICES:
            raise RequestError(f"the prompts times n come to more than {MAX_COMPLETION_CHOICES}; split the request")
        return prompts

    def to_sampling_params(self) -> SamplingParams:
        params = super().to_sampling_params()
        if not self.echo or self.logprobs is None:
            return params

        # An echoed prompt has logprobs too.
        prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        return dataclasses.replace(params, prompt_logprobs=prompt_logprobs)

    def _resolve_max_tokens(self) -> int | None:
        if self.is_prompt_only:
            return 1  # the engine always samples a token, which the response leaves out
        return super()._resolve_max_tokens()

    def _resolve_logprobs(self) -> int | None:
        return self.logprobs


class ChatCompletionRequest(ConversationRequest, OpenAIRequest):
    """A request for the assistant's next message."""

    field_table_section: ClassVar[str] = "chat"

    messages: JsonList[Json]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def to_chat(self) -> Chat:
        template_kwargs: Json = {"add_generation_prompt": self.add_generation_prompt}
        template_kwargs |= self._build_template_kwargs()
        tools = read_tools(self._list_offered_tools(), self.tool_choice, self.parallel_tool_calls)
        messages = [_use_refusal_as_content(message) for message in self.messages]

        # DeepSeek's API marks the message to continue with `prefix`.
        ends_with_prefix = bool(messages) and messages[-1].get("prefix") is True
        return self._build_chat(
            messages,
            template_kwargs,
            tools,
            continue_final_message=self.continue_final_message or ends_with_prefix,
        )

    def _resolve_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _use_refusal_as_content(message: Json) -> Json:
    if message.get("refusal") and not message.get("content"):
        return message | {"content": message["refusal"]}
    return message

"""The bodies of OpenAI's completions and chats, and what the three APIs for chat have in common."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.chat.request import Chat, with_enable_thinking
from longstride.frontend.tools import Tools, read_tools
from longstride.server.common.encoding import Json
from longstride.server.common.field_table import is_harmless
from longstride.server.common.sampling_request import SamplingBody
from longstride.server.json_object import Items, Strict, spelled

MAX_ANSWERS = 2048
MAX_REQUEST_ID_CHARACTERS = 256  # every event repeats it

# No open model has a setting for verbosity, so it is asked in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(SamplingBody):
    """The fields that shape the reply to a completion or a chat completion."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: Annotated[str, Field(max_length=MAX_REQUEST_ID_CHARACTERS)] | None = spelled("request_id", "rid")
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_meta_info: bool = False

    @property
    def names(self) -> list[str]:
        """What /abort_request knows it by."""
        return [self.request_id] if self.request_id else []


class CompletionBody(OpenAIBody):
    section: ClassVar[str] = "completions"

    prompt: str | Items[int] | Items[str | Items[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = list(self.prompt) if several else [self.prompt]
        if len(prompts) > MAX_ANSWERS // max(1, min(self.n, MAX_ANSWERS)):
            raise RequestError(f"the prompts times n come to more than {MAX_ANSWERS}; split the request")
        return prompts

    @property
    def prompt_only(self) -> bool:
        return self.echo and self.max_tokens == 0 and self.max_completion_tokens is None

    def params(self) -> SamplingParams:
        """The engine always samples, so a request for the prompt alone gets one token that is not shown."""
        body = self.model_copy(update={"max_tokens": 1}) if self.prompt_only else self
        params = body.sampling_params()
        if self.echo and self.logprobs is not None:
            return replace(params, prompt_logprobs=max(self.logprobs, self.prompt_logprobs or 0))
        return params

    def _logprob_counts(self) -> dict[str, int | None]:
        return {"logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs}


class ConversationBody(SamplingBody):
    """What the three APIs for chat have in common."""

    model: str = ""
    stream: bool = False
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    documents: Items[Json | str] = Field(default_factory=list)
    verbosity: Literal["low", "medium", "high"] | None = spelled("verbosity", "text.verbosity")
    enable_thinking: bool | None = spelled("enable_thinking", "reasoning.enabled")
    thinking_type: str | None = spelled("thinking.type")
    reasoning_effort: str | int | None = spelled("reasoning_effort", "reasoning.effort", "thinking.effort")
    output_effort: str | None = spelled("output_config.effort")  # unlike the others, it does not turn thinking on
    reasoning_context: Literal["auto", "current_turn", "all_turns"] | None = spelled("reasoning.context")
    include_reasoning: bool = True
    exclude_reasoning: bool | None = spelled("reasoning.exclude")
    thinking_display: str | None = spelled("thinking.display")
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def offered_tools(self) -> list[Json]:
        return [tool for tool in self.tools if not is_harmless("hosted_tool", tool.get("type"))]

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.exclude_reasoning and self.thinking_display != "omitted"

    @property
    def template_variables(self) -> Json:
        """The most specific word on thinking wins."""
        variables: Json = {}
        if self.output_effort:
            variables["reasoning_effort"] = self.output_effort
        if self.reasoning_effort not in (None, ""):
            variables = effort_variables(self.reasoning_effort)
        if self.thinking_type:
            variables["enable_thinking"] = self.thinking_type not in ("disabled", "between_tools")
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        if self.reasoning_context not in (None, "auto"):
            variables["preserve_thinking"] = self.reasoning_context == "all_turns"  # Qwen's name
            variables["drop_thinking"] = self.reasoning_context != "all_turns"  # DeepSeek's
        if self.response_format and self.response_format.get("type") != "text":
            stated = self._format_schema()
            variables["response_schema"] = stated[0] if stated else {"type": "json_object"}
        return variables | with_enable_thinking(self.chat_template_kwargs)

    def _chat(self, messages: list[Json], variables: Json, tools: Tools, *, continued: bool = False) -> Chat:
        if messages and self.verbosity in _VERBOSITY:
            position = 1 if messages[0].get("role") in ("system", "developer") else 0
            instruction = {"role": "system", "content": _VERBOSITY[self.verbosity]}
            messages = [*messages[:position], instruction, *messages[position:]]
        return Chat(messages, variables, tools, continued, self.documents)


def effort_variables(effort: object) -> Json:
    """The template variables for one of OpenAI's efforts, of which `none` turns thinking off."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


class ChatBody(ConversationBody, OpenAIBody):
    section: ClassVar[str] = "chat"

    messages: Items[Json]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def chat(self) -> Chat:
        variables = {"add_generation_prompt": self.add_generation_prompt} | self.template_variables
        tools = read_tools(self.offered_tools, self.tool_choice, self.parallel_tool_calls)
        messages = [_with_refusal_as_content(message) for message in self.messages]
        is_prefix = bool(messages) and messages[-1].get("prefix") is True  # DeepSeek's spelling
        return self._chat(messages, variables, tools, continued=self.continue_final_message or is_prefix)

    def _logprob_counts(self) -> dict[str, int | None]:
        return {"logprobs": self.top_logprobs if self.logprobs else None, "prompt_logprobs": self.prompt_logprobs}


def _with_refusal_as_content(message: Json) -> Json:
    if message.get("refusal") and not message.get("content"):
        return message | {"content": message["refusal"]}
    return message

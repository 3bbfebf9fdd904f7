"""The request fields that Chat Completions, Responses and Anthropic's Messages share."""

from abc import abstractmethod
from typing import Literal

from pydantic import Field

from longstride.frontend.chat.request import Chat, with_enable_thinking
from longstride.frontend.tool_calling.tools import Tools
from longstride.server.common.encoding import Json
from longstride.server.common.field_table import is_harmless
from longstride.server.common.request_model import JsonList, aliased
from longstride.server.common.sampling_request import SamplingRequest

# No open model has a setting for verbosity, so a system message asks for it.
_VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers brief.",
    "high": "Give thorough, detailed answers.",
}


class ConversationRequest(SamplingRequest):
    """A request for the next message of a conversation. A subclass converts its API's messages and tools."""

    model: str = ""
    stream: bool = False

    tools: JsonList[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    documents: JsonList[Json | str] = Field(default_factory=list)
    verbosity: Literal["low", "medium", "high"] | None = aliased("verbosity", "text.verbosity")

    # Whether the model reasons, and how much.
    enable_thinking: bool | None = aliased("enable_thinking", "reasoning.enabled")
    thinking_type: str | None = aliased("thinking.type")
    reasoning_effort: str | int | None = aliased("reasoning_effort", "reasoning.effort", "thinking.effort")
    output_effort: str | None = aliased("output_config.effort")  # unlike the others, it does not turn reasoning on
    reasoning_context: Literal["auto", "current_turn", "all_turns"] | None = aliased("reasoning.context")

    # Whether the response includes the reasoning.
    include_reasoning: bool = True
    exclude_reasoning: bool | None = aliased("reasoning.exclude")
    thinking_display: str | None = aliased("thinking.display")

    chat_template_kwargs: Json = Field(default_factory=dict)

    @abstractmethod
    def to_chat(self) -> Chat:
        """Returns the conversation in the form that the front end renders."""

    @property
    def returns_reasoning(self) -> bool:
        if self.exclude_reasoning or self.thinking_display == "omitted":
            return False
        return self.include_reasoning

    def _list_offered_tools(self) -> list[Json]:
        """Returns `tools` without the hosted ones that agents offer unasked, such as web search."""
        return [tool for tool in self.tools if not is_harmless("hosted_tool", tool.get("type"))]

    def _build_template_kwargs(self) -> Json:
        """Returns the chat template's variables. Those in `chat_template_kwargs` override the rest."""
        kwargs = self._build_reasoning_kwargs()
        if self._format_type != "text":
            format_schema = self._find_format_schema()
            kwargs["response_schema"] = format_schema.schema if format_schema else {"type": "json_object"}
        return kwargs | with_enable_thinking(self.chat_template_kwargs)

    def _build_reasoning_kwargs(self) -> Json:
        """Returns the template's variables for reasoning. A more specific field overrides a less specific one."""
        kwargs: Json = {}
        if self.output_effort:
            kwargs["reasoning_effort"] = self.output_effort
        if self.reasoning_effort not in (None, ""):
            kwargs |= build_effort_kwargs(self.reasoning_effort)
        if self.thinking_type:
            kwargs["enable_thinking"] = self.thinking_type not in ("disabled", "between_tools")
        if self.enable_thinking is not None:
            kwargs["enable_thinking"] = self.enable_thinking

        if self.reasoning_context not in (None, "auto"):
            keeps_earlier_reasoning = self.reasoning_context == "all_turns"
            kwargs["preserve_thinking"] = keeps_earlier_reasoning  # Qwen's name
            kwargs["drop_thinking"] = not keeps_earlier_reasoning  # DeepSeek's
        return kwargs

    def _build_chat(
        self,
        messages: list[Json],
        template_kwargs: Json,
        tools: Tools,
        *,
        continue_final_message: bool = False,
    ) -> Chat:
        return Chat(
            messages=self._add_verbosity_instruction(messages),
            variables=template_kwargs,
            tools=tools,
            continue_final_message=continue_final_message,
            documents=self.documents,
        )

    def _add_verbosity_instruction(self, messages: list[Json]) -> list[Json]:
        """Returns the messages with the instruction for `verbosity`, which follows any system prompt."""
        if not messages or self.verbosity not in _VERBOSITY_INSTRUCTIONS:
            return messages

        instruction = {"role": "system", "content": _VERBOSITY_INSTRUCTIONS[self.verbosity]}
        has_system_prompt = messages[0].get("role") in ("system", "developer")
        position = 1 if has_system_prompt else 0
        return [*messages[:position], instruction, *messages[position:]]


def build_effort_kwargs(effort: object) -> Json:
    """Returns the template's variables for one of OpenAI's reasoning efforts. "none" turns reasoning off."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}

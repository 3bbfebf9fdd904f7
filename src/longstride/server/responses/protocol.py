"""The request model of /v1/responses and /v1/responses/input_tokens."""

from functools import cached_property
from typing import ClassVar

from pydantic import Field

from longstride.frontend.chat.request import Chat
from longstride.frontend.schemas.json_values import plain_json
from longstride.server.common.conversation_request import ConversationRequest, build_effort_kwargs
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList
from longstride.server.responses.input_items import convert_input_items
from longstride.server.responses.tools import convert_tools, list_client_tools, qualify_name


class ResponsesRequest(ConversationRequest):
    """A request to OpenAI's Responses API. The server stores nothing, so `input` holds the whole conversation."""

    field_table_section: ClassVar[str] = "responses"

    input: str | JsonList[Json]
    instructions: str | None = None
    metadata: Json | None = None
    include: JsonList[str] = Field(default_factory=list)
    top_logprobs: int = 0

    @property
    def returns_logprobs(self) -> bool:
        return self.top_logprobs != 0 or "message.output_text.logprobs" in self.include

    @property
    def input_items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    @cached_property
    def client_tools(self) -> dict[str, Json]:
        """The tools that the client runs, by the names that the model knows. Input items may add some."""
        tools = list(self.tools)
        for item in self.input_items:
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": list(added_tools)}:
                    tools += added_tools
        return {qualify_name(tool): tool for tool in list_client_tools(tools)}

    def to_chat(self) -> Chat:
        # The response repeats these, so they must hold no NaN or infinity.
        plain_json([self.tools, self.tool_choice, self.metadata], "tools, tool_choice or metadata")

        messages = convert_input_items(self.input_items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})

        tools = convert_tools(
            self.client_tools,
            self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return self._build_chat(messages, self._build_template_kwargs(), tools)

    def _build_template_kwargs(self) -> Json:
        kwargs = super()._build_template_kwargs()

        # An input item may change the effort, and the last change holds.
        for item in self.input_items:
            match item:
                case {"type": "configuration_update", "reasoning": {"effort": str(effort)}}:
                    kwargs |= build_effort_kwargs(effort)
        return kwargs

    def _resolve_logprobs(self) -> int | None:
        return self.top_logprobs if self.returns_logprobs else None

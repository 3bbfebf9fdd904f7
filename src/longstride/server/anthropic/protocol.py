"""The request model of /v1/messages and /v1/messages/count_tokens."""

from typing import ClassVar

from longstride.frontend.chat.request import Chat
from longstride.server.anthropic.messages import convert_messages, convert_system_prompt
from longstride.server.anthropic.tools import convert_tools
from longstride.server.common.conversation_request import ConversationRequest
from longstride.server.common.encoding import Json
from longstride.server.common.request_model import JsonList


class AnthropicMessagesRequest(ConversationRequest):
    """A request to Anthropic's Messages API. If its last message is the assistant's, that message is continued."""

    field_table_section: ClassVar[str] = "messages"

    messages: JsonList[Json]
    system: str | JsonList[Json] = ""

    def to_chat(self) -> Chat:
        messages = convert_messages(self.messages)
        if messages:
            messages = self._add_system_prompt(messages)

        continue_final_message = _ends_with_open_assistant_message(messages)
        if continue_final_message and not messages[-1]["content"]:
            messages.pop()  # there is nothing to continue
            continue_final_message = False

        tools = convert_tools(
            self._list_offered_tools(),
            self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
        )
        return self._build_chat(
            messages,
            self._build_template_kwargs(),
            tools,
            continue_final_message=continue_final_message,
        )

    def _add_system_prompt(self, messages: list[Json]) -> list[Json]:
        texts = convert_system_prompt(self.system)
        if not texts:
            return messages
        return [{"role": "system", "content": texts}, *messages]

    def _build_template_kwargs(self) -> Json:
        kwargs: Json = {"enable_thinking": False}  # in this API a model thinks only when it is asked to
        kwargs |= super()._build_template_kwargs()

        # A message may change the effort, and the last change holds.
        for message in self.messages:
            match message:
                case {"output_config": {"effort": str(effort)}}:
                    kwargs["reasoning_effort"] = effort
        return kwargs


def _ends_with_open_assistant_message(messages: list[Json]) -> bool:
    if not messages:
        return False
    last_message = messages[-1]
    return last_message["role"] == "assistant" and not last_message["tool_calls"]

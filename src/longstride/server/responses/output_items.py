"""The output items of a response: reasoning, messages, function calls and custom tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from longstride.frontend.schemas.json_values import parse_json
from longstride.server.common.blocks import ContentBlock
from longstride.server.common.encoding import Json

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}

# The events that stream an item's text have these types, followed by ".delta" or ".done".
_TEXT_EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


@dataclass
class OutputItem:
    """A content block, with what this API adds to it."""

    block: ContentBlock
    id: str
    type: str
    tool: Json  # the tool that it calls; empty if it is no call
    is_hidden: bool  # it is reasoning that the request does not want
    logprobs: list[Json] = field(default_factory=list)  # of a message

    @property
    def text_event_prefix(self) -> str:
        return _TEXT_EVENT_PREFIXES[self.type]

    def format(self) -> Json:
        item: Json = {
            "id": self.id,
            "type": self.type,
            "status": "incomplete" if self.block.is_truncated else "completed",
        }
        if self.type == "reasoning":
            return item | self._format_reasoning()
        if self.type == "message":
            return item | self._format_message()
        return item | self._format_call()

    def _format_reasoning(self) -> Json:
        content = []
        if not self.is_hidden:
            content.append({"type": "reasoning_text", "text": self.block.text})
        return {"summary": [], "content": content}

    def _format_message(self) -> Json:
        part = {
            "type": "output_text",
            "text": self.block.text,
            "annotations": [],
            "logprobs": list(self.logprobs),  # a copy, since the message may grow before this is encoded
        }
        return {"role": "assistant", "content": [part]}

    def _format_call(self) -> Json:
        call: Json = {"call_id": f"call_{self.block.id}"}
        for key in ("name", "namespace"):
            if self.tool.get(key):
                call[key] = self.tool[key]

        if self.type == "function_call":
            call["arguments"] = self.block.text
        else:
            call["input"] = _read_custom_tool_input(self.block.text)
        return call


def new_output_item(block: ContentBlock, client_tools: Mapping[str, Json], *, returns_reasoning: bool) -> OutputItem:
    tool: Json = {}
    if block.kind == "reasoning":
        item_type = "reasoning"
    elif block.kind == "text":
        item_type = "message"
    else:
        tool = client_tools.get(block.tool_name, {"name": block.tool_name})  # a model may call an unknown tool
        item_type = "custom_tool_call" if tool.get("type") == "custom" else "function_call"

    return OutputItem(
        block=block,
        id=_ID_PREFIXES[block.kind] + block.id,
        type=item_type,
        tool=tool,
        is_hidden=item_type == "reasoning" and not returns_reasoning,
    )


def _read_custom_tool_input(arguments: str) -> str:
    """Returns the free text that the model passed as the one parameter. Broken arguments are returned as they are."""
    try:
        return str(parse_json(arguments)["input"])
    except (ValueError, KeyError):
        return arguments

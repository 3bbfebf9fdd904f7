"""Converts the input items of a Responses request to messages of OpenAI's chat API, which the front end renders."""

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import ContentPart, input_parts, text_parts
from longstride.frontend.schemas.json_values import plain_json
from longstride.server.common.encoding import Json
from longstride.server.common.tool_records import render_tool_record
from longstride.server.responses.tools import list_client_tools, qualify_name

_ROLES = ("system", "developer", "user", "assistant")

# The items of built-in tools are known by these endings of their types.
_BUILT_IN_TOOL_SUFFIXES = ("_call", "_output", "program")
# Of their fields, the first are not shown to the model, and the second are the result. The rest are the arguments.
_BOOKKEEPING_FIELDS = ("type", "id", "call_id", "caller", "execution", "fingerprint")
_RESULT_FIELDS = ("status", "output", "outputs", "result", "results", "error")


def convert_input_items(items: list[Json]) -> list[Json]:
    """Returns the messages of these items. One turn of the assistant's is several items, which are joined."""
    messages: list[Json] = []
    for index, item in enumerate(items):
        for message in _convert_item(item, f"input[{index}]"):
            follows_assistant = bool(messages) and messages[-1]["role"] == "assistant"
            if follows_assistant and message["role"] == "assistant":
                _extend_message(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _extend_message(message: Json, addition: Json) -> None:
    """Appends the content, reasoning and tool calls of one assistant message to those of another."""
    for key, value in addition.items():
        if key not in message:
            message[key] = value
        elif key != "role":
            message[key] += value


def _convert_item(item: Json, where: str) -> list[Json]:
    item_type = item.get("type") or "message"
    if not isinstance(item_type, str):
        raise RequestError(f"{where}.type must be a string")

    call_id = item.get("call_id")
    match item_type:
        case "message":
            return [_convert_message(item, where)]
        case "reasoning":
            return _convert_reasoning(item)
        case "function_call":
            return [_build_call_message(call_id, qualify_name(item), item.get("arguments"))]
        case "custom_tool_call":
            arguments = {"input": item.get("input")}
            return [_build_call_message(call_id, qualify_name(item), arguments)]
        case "function_call_output" | "custom_tool_call_output":
            parts = input_parts(item.get("output") or "", f"{where}.output", is_tool_result=True)
            return [_build_tool_message(call_id, parts)]
        case "tool_search_output":
            return [_build_tool_message(call_id, _render_found_tools(item))]
        case "current_time_reminder":
            return [{"role": "system", "content": f"The current time is {item.get('current_time')}."}]

    if item_type.endswith(_BUILT_IN_TOOL_SUFFIXES):
        return _convert_built_in_tool_item(item_type, item, where)
    return []  # it adds tools, sets the effort, or is harmless


def _convert_message(item: Json, where: str) -> Json:
    role = item.get("role")
    if role not in _ROLES:
        raise RequestError(f"{where}.role must be system, developer, user or assistant")

    read_parts = text_parts if role == "assistant" else input_parts
    return {"role": role, "content": read_parts(item.get("content"), f"{where}.content")}


def _convert_reasoning(item: Json) -> list[Json]:
    """Returns a message with an item's reasoning, or failing that its summary. An item may have neither."""
    parts = item.get("content") or item.get("summary")
    if not isinstance(parts, list):
        return []

    reasoning = ""
    for part in parts:
        match part:
            case {"text": str(text)}:
                reasoning += text

    if not reasoning:
        return []
    return [{"role": "assistant", "reasoning_content": reasoning}]


def _render_found_tools(item: Json) -> str:
    """Returns the result of a tool search: the names of the tools that it found."""
    tools = item.get("tools")
    if not isinstance(tools, list):
        tools = []
    names = [qualify_name(tool) for tool in list_client_tools(tools)]
    return render_tool_record({"tools": names})


def _convert_built_in_tool_item(item_type: str, item: Json, where: str) -> list[Json]:
    """Shows what a built-in tool did as a call, a result, or both."""
    call_id = item.get("call_id") or item.get("id")
    fields = {}
    for key, value in item.items():
        if key not in _BOOKKEEPING_FIELDS and value is not None:
            fields[key] = value

    if item_type.endswith("_output"):
        return [_build_tool_message(call_id, _convert_built_in_output(fields, where))]

    arguments = {key: fields[key] for key in fields if key not in _RESULT_FIELDS}
    call_message = _build_call_message(
        call_id,
        name=item_type.removesuffix("_call"),
        arguments=plain_json(arguments, f"a {item_type} item"),
    )
    has_output_item = item.get("call_id") or item_type == "tool_search_call"
    if has_output_item:
        return [call_message]

    result = {key: fields[key] for key in fields if key in _RESULT_FIELDS}
    if item_type == "image_generation_call" and "result" in result:
        result["result"] = {"type": "image"}  # a note then replaces its base64
    return [call_message, _build_tool_message(call_id, render_tool_record(result))]


def _convert_built_in_output(fields: Json, where: str) -> list[ContentPart]:
    """Returns an output's fields as text, except for a screenshot, which stays an image."""
    match fields:
        case {"output": {"type": "computer_screenshot" | "input_image"} as screenshot, **other_fields}:
            record = render_tool_record(other_fields) if other_fields else ""
            return input_parts([screenshot, record], f"{where}.output", is_tool_result=True)
    return [render_tool_record(fields)]


def _build_call_message(call_id: object, name: str, arguments: object) -> Json:
    tool_call = {
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "tool_calls": [tool_call]}


def _build_tool_message(call_id: object, content: str | list[ContentPart]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}

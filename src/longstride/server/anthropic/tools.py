"""Converts Anthropic's `tools` and `tool_choice` to the form of OpenAI's chat API, which the front end reads."""

from longstride.errors import RequestError
from longstride.frontend.tool_calling.tools import Tools, read_tools
from longstride.server.common.encoding import Json
from longstride.server.common.tool_records import render_tool_record


def convert_tools(tools: list[Json], tool_choice: str | Json, *, parallel_tool_calls: bool) -> Tools:
    if isinstance(tool_choice, str):
        tool_choice = {"type": tool_choice}
    if tool_choice.get("disable_parallel_tool_use"):
        parallel_tool_calls = False

    choice = _convert_tool_choice(tool_choice)
    definitions = [_convert_tool(tool) for tool in tools]
    return read_tools(definitions, choice, parallel_tool_calls)


def _convert_tool_choice(tool_choice: Json) -> str | Json:
    match tool_choice:
        case {"type": "auto"}:
            return "auto"
        case {"type": "none"}:
            return "none"
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"function": {"name": name}}
    raise RequestError("tool_choice must have the type auto, any, none, or tool with a name")


def _convert_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool  # it is in OpenAI's form, or `read_tools` refuses it

    description = tool.get("description")
    examples = tool.get("input_examples")
    if examples:
        description = f"{description or ''}\n\nExample inputs: {render_tool_record(examples)}".strip()

    function = {
        "name": tool.get("name"),
        "description": description,
        "strict": tool.get("strict"),
        "parameters": tool.get("input_schema"),
    }
    return {"type": "function", "function": function}

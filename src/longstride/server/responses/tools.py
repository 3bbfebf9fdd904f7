"""Converts the tools of a Responses request to the form of OpenAI's chat API, which the front end reads.

The model knows a function in a namespace as "namespace.name". It knows a custom tool, which takes free text, as a
function with one string parameter.
"""

from collections.abc import Iterable, Mapping

from longstride.frontend.tool_calling.tools import Tools, read_tools
from longstride.server.common.encoding import Json

_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def list_client_tools(tools: Iterable[object]) -> list[Json]:
    """Returns the functions and custom tools among these tools and their namespaces, each with a "namespace"."""
    client_tools = []
    for tool in tools:
        if not isinstance(tool, dict):
            continue
        match tool:
            case {"type": "function" | "custom"}:
                client_tools.append(tool | {"namespace": None})
            case {"type": "namespace", "tools": list()}:
                client_tools += _list_namespace_tools(tool)
    return client_tools


def qualify_name(named: Json) -> str:
    """Returns the name under which the model knows a tool. It takes a tool, a call of one, or a choice of one."""
    parts = [named.get("namespace"), named.get("name")]
    return ".".join(str(part) for part in parts if part)


def convert_tools(client_tools: Mapping[str, Json], tool_choice: object, *, parallel_tool_calls: bool) -> Tools:
    definitions = [_convert_tool(name, tool) for name, tool in client_tools.items()]
    return read_tools(definitions, _convert_tool_choice(tool_choice), parallel_tool_calls)


def _list_namespace_tools(namespace: Json) -> list[Json]:
    """Returns the tools in a namespace. The first also carries the namespace's description."""
    tools = list_client_tools(namespace["tools"])
    for tool in tools:
        tool["namespace"] = namespace.get("name")

    if tools:
        first = tools[0]
        first["description"] = _join_paragraphs(namespace.get("description"), first.get("description"))
    return tools


def _convert_tool(name: str, tool: Json) -> Json:
    description = tool.get("description")
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(grammar)}:
            description = _join_paragraphs(description, f"The input must follow this {syntax} grammar:\n{grammar}")

    is_custom = tool["type"] == "custom"
    function = {
        "name": name,
        "description": description,
        "parameters": _CUSTOM_TOOL_PARAMETERS if is_custom else tool.get("parameters"),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": function}


def _convert_tool_choice(tool_choice: object) -> object:
    if not isinstance(tool_choice, dict):
        return tool_choice

    match tool_choice:
        case {"type": "function" | "custom"}:
            return {"function": {"name": qualify_name(tool_choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed_tools = {
                "mode": mode,
                "tools": [_convert_tool_choice(tool) for tool in tools],
            }
            return {"type": "allowed_tools", "allowed_tools": allowed_tools}
    return tool_choice


def _join_paragraphs(*texts: object) -> str | None:
    paragraphs = [str(text) for text in texts if text]
    return "\n\n".join(paragraphs) or None

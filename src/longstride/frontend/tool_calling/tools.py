"""The tools that a chat offers, and which of them the model may or must call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from longstride.errors import RequestError
from longstride.frontend.schemas.inspection import Schema
from longstride.frontend.schemas.json_values import plain_json
from longstride.frontend.schemas.limits import check_size

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
NAME_CHARACTERS = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool
    definition: Mapping[str, Any]  # as the chat template shows it to the model


@dataclass(frozen=True)
class Tools:
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`. The default offers no tool."""

    offered: Mapping[str, Tool] = field(default_factory=dict)  # the prompt shows these, by name
    allowed: tuple[Tool, ...] = ()  # the model may call these
    is_call_required: bool = False
    allows_parallel_calls: bool = True

    def parameters_of(self, name: str) -> Schema:
        """Returns a tool's schema, or an empty one. If the model calls an unknown tool, its client will tell it so."""
        tool = self.offered.get(name)
        return {} if tool is None else tool.parameters


class _ToolChoice(NamedTuple):
    names: list[str]
    is_call_required: bool
    is_single_call: bool = False


def read_tools(definitions: object, choice: object = None, parallel: bool = True) -> Tools:
    """Checks `tools`, `tool_choice` and `parallel_tool_calls`, given in the form of OpenAI's chat API."""
    if not isinstance(definitions, list | tuple) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools")
    offered = {}
    for index, definition in enumerate(plain_json(definitions, "tools")):
        tool = _read_tool(definition, f"tools[{index}]")
        offered[tool.name] = tool
    if choice == "none":
        return Tools()

    tool_choice = _read_tool_choice(choice, list(offered))
    allowed = {}
    for name in tool_choice.names:
        if name not in offered:
            raise RequestError(f"tool_choice names {name!r}, which is not a function in tools; add it")
        allowed[name] = offered[name]
    if not allowed:
        if tool_choice.is_call_required:
            raise RequestError("tool_choice demands a call, and there is no function to call; add one to tools")
        return Tools()

    return Tools(
        offered=offered,
        allowed=tuple(allowed.values()),
        is_call_required=tool_choice.is_call_required,
        allows_parallel_calls=parallel and not tool_choice.is_single_call,
    )


def is_tool_name(name: str) -> bool:
    return bool(name) and NAME_CHARACTERS.fullmatch(name) is not None


def _read_tool(definition: object, where: str) -> Tool:
    match definition:
        case {"type": str(kind)} if kind != "function":
            raise RequestError(f"{where} has the type {kind[:100]!r}, which no model here knows; send a function")
        case {"function": {"name": str(name)} as function} if len(name) <= MAX_NAME_LENGTH and is_tool_name(name):
            return _read_function(function, where)
    raise RequestError(
        f"{where} must hold a function with a name of 1 to {MAX_NAME_LENGTH} letters, digits and _ - . : /"
    )


def _read_function(function: Mapping[str, Any], where: str) -> Tool:
    name = function["name"]
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise RequestError(f"the parameters of {where} must be a JSON schema")
    check_size(parameters, f"the schema of {name}")

    shown = {key: value for key, value in function.items() if value is not None and key != "strict"}
    return Tool(
        name=name,
        parameters=parameters,
        strict=function.get("strict") is True,
        definition={"type": "function", "function": shown},
    )


def _read_tool_choice(choice: object, offered_names: list[str]) -> _ToolChoice:
    match choice:
        case None | "auto" | "required":
            return _ToolChoice(offered_names, is_call_required=choice == "required")
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            names = [name for name in map(_function_name, tools) if name]
            return _ToolChoice(names, is_call_required=mode == "required")

    name = _function_name(choice)
    if not name:
        raise RequestError("tool_choice must be none, auto, required, a function or allowed_tools")
    return _ToolChoice([name], is_call_required=True, is_single_call=True)


def _function_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None

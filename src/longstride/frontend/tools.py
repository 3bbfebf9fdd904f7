"""The tools that a chat offers, and which of them the answer may or must call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.schemas import Schema, check_size, plain_json

MAX_TOOLS = 1024
NAME = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool
    definition: Mapping[str, Any]  # as the template shows it to the model


@dataclass(frozen=True)
class Tools:
    offered: Mapping[str, Tool] = field(default_factory=dict)
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    def parameters(self, name: str) -> Schema:
        """A model may call a tool that does not exist. Its client is best placed to tell it so."""
        return self.offered[name].parameters if name in self.offered else {}


def read_tools(definitions: object, choice: object = None, parallel: bool = True) -> Tools:
    """From `tools`, `tool_choice` and `parallel_tool_calls` in the form of OpenAI's chat API."""
    if not isinstance(definitions, list | tuple) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools")
    read = (_tool(each, f"tools[{index}]") for index, each in enumerate(plain_json(definitions, "tools")))
    offered = {tool.name: tool for tool in read}
    match choice:
        case "none":
            return Tools()
        case None | "auto" | "required":
            names, required = list(offered), choice == "required"
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(named)}}:
            names, required = [name for each in named if (name := _name(each))], mode == "required"
        case _ if name := _name(choice):
            names, required, parallel = [name], True, False
        case _:
            raise RequestError("tool_choice must be none, auto, required, a function or allowed_tools")
    if unknown := next((name for name in names if name not in offered), None):
        raise RequestError(f"tool_choice names {unknown!r}, which is not a function in tools; add it")
    if required and not names:
        raise RequestError("tool_choice demands a call, and there is no function to call; add one to tools")
    allowed = tuple(offered[name] for name in dict.fromkeys(names))
    return Tools(offered, allowed, required, parallel) if allowed else Tools()


def _tool(definition: object, where: str) -> Tool:
    match definition:
        case {"type": str(kind)} if kind != "function":
            raise RequestError(f"{where} has the type {kind[:100]!r}, which no model here knows; send a function")
        case {"function": {"name": str(name)} as function} if name and len(name) <= 256 and NAME.fullmatch(name):
            parameters = function.get("parameters") or {}
            if not isinstance(parameters, dict):
                raise RequestError(f"the parameters of {where} must be a JSON schema")
            check_size(parameters, f"the schema of {name}")
            shown = {key: value for key, value in function.items() if value is not None and key != "strict"}
            return Tool(name, parameters, function.get("strict") is True, {"type": "function", "function": shown})
    raise RequestError(f"{where} must hold a function with a name of 1 to 256 letters, digits and _ - . : /")


def _name(named: object) -> str | None:
    match named:
        case {"function": {"name": str(name)}}:
            return name
    return None

"""A request to OpenAI's Responses API, as a chat."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from pydantic import Field

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import text_parts, tool_result_parts
from longstride.frontend.chat.request import Chat
from longstride.frontend.schemas.json_values import plain_json
from longstride.frontend.tools import read_tools
from longstride.server.common.encoding import Json
from longstride.server.common.tool_records import record_text
from longstride.server.json_object import Items
from longstride.server.openai.protocol import ConversationBody, effort_variables

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_BOOKKEEPING = ("type", "id", "call_id", "caller", "execution", "fingerprint")
_OUTCOME = ("status", "output", "outputs", "result", "results", "error")


class ResponsesBody(ConversationBody):
    section: ClassVar[str] = "responses"

    input: str | Items[Json]
    instructions: str | None = None
    metadata: Json | None = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = 0

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs != 0 or "message.output_text.logprobs" in self.include

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @cached_property
    def functions(self) -> dict[str, Json]:
        """The tools that the client runs, each under the name that the model knows, with any namespace."""
        tools = list(self.tools)
        for item in self.items:
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": list(added)}:
                    tools += added
        return {_full_name(function): function for tool in tools for function in _functions(tool)}

    def chat(self) -> Chat:
        quoted = [self.tools, self.tool_choice, self.metadata]  # in replies
        plain_json(quoted, "tools, tool_choice or metadata")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for message in (each for index, item in enumerate(self.items) for each in _messages(item, f"input[{index}]")):
            # One turn of the assistant's is several items.
            if messages and messages[-1]["role"] == message["role"] == "assistant":
                for key in message.keys() - {"role"}:
                    messages[-1].setdefault(key, type(message[key])())
                    messages[-1][key] += message[key]
            else:
                messages.append(message)
        definitions = [_definition(name, tool) for name, tool in self.functions.items()]
        tools = read_tools(definitions, _choice(self.tool_choice), self.parallel_tool_calls)
        variables = self.template_variables
        for item in self.items:
            match item:
                case {"type": "configuration_update", "reasoning": {"effort": str(effort)}}:
                    variables |= effort_variables(effort)
        return self._chat(messages, variables, tools)

    def _logprob_counts(self) -> dict[str, int | None]:
        return {"logprobs": self.top_logprobs if self.wants_logprobs else None, "prompt_logprobs": None}


def _functions(tool: object) -> list[Json]:
    """The functions in a tool. The first in a namespace also carries the namespace's description."""
    match tool:
        case {"type": "function" | "custom"} if isinstance(tool, dict):
            return [tool | {"namespace": None}]
        case {"type": "namespace", "tools": list(members)} if isinstance(tool, dict):
            functions = [each | {"namespace": tool.get("name")} for member in members for each in _functions(member)]
            if functions:
                functions[0]["description"] = _paragraphs(tool.get("description"), functions[0].get("description"))
            return functions
    return []


def _paragraphs(*texts: object) -> str | None:
    return "\n\n".join(str(text) for text in texts if text) or None


def _full_name(named: Json) -> str:
    return ".".join(str(part) for part in (named.get("namespace"), named.get("name")) if part)


def _definition(name: str, tool: Json) -> Json:
    """A custom tool takes free text, which the model passes as a function's one parameter."""
    parameters = _FREE_TEXT if tool["type"] == "custom" else tool.get("parameters")
    description = tool.get("description")
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(grammar)}:
            description = _paragraphs(description, f"The input must follow this {syntax} grammar:\n{grammar}")
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": tool.get("strict")}}


def _choice(choice: object) -> object:
    match choice:
        case {"type": "function" | "custom"} if isinstance(choice, dict):
            return {"function": {"name": _full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_choice, tools))}}
    return choice


def _messages(item: Json, where: str) -> Iterator[Json]:
    match item.get("type") or "message":
        case "message":
            if (role := item.get("role")) not in ("system", "developer", "user", "assistant"):
                raise RequestError(f"{where}.role must be system, developer, user or assistant")
            yield {"role": role, "content": text_parts(item.get("content"), f"{where}.content")}
        case "reasoning":
            parts = item.get("content") or item.get("summary")
            texts = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
            if thought := "".join(text for text in texts if isinstance(text, str)):
                yield {"role": "assistant", "reasoning_content": thought}
        case "function_call" | "custom_tool_call" as kind:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            yield _call(item.get("call_id"), _full_name(item), arguments)
        case "function_call_output" | "custom_tool_call_output":
            yield _result(item.get("call_id"), tool_result_parts(item.get("output") or "", f"{where}.output"))
        case "tool_search_output":
            tools = item.get("tools")
            found = [each for tool in tools for each in _functions(tool)] if isinstance(tools, list) else []
            yield _result(item.get("call_id"), record_text({"tools": [_full_name(each) for each in found]}))
        case "current_time_reminder":
            yield {"role": "system", "content": f"The current time is {item.get('current_time')}."}
        case str(kind) if kind.endswith(("_call", "_output", "program")):
            yield from _built_in_tool_messages(kind, item)
        case str():
            pass  # it sets tools or the effort, or is harmless
        case _:
            raise RequestError(f"{where}.type must be a string")


def _built_in_tool_messages(kind: str, item: Json) -> Iterator[Json]:
    """What a built-in tool did, as calls and results. An item without a `call_id` holds both."""
    call_id = item.get("call_id") or item.get("id")
    details = {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}
    if kind.endswith("_output"):
        yield _result(call_id, record_text(details))
        return
    outcome = {key: value for key, value in details.items() if key in _OUTCOME}
    arguments = {key: value for key, value in details.items() if key not in _OUTCOME}
    if kind == "image_generation_call" and "result" in outcome:
        outcome["result"] = {"type": "image"}
    yield _call(call_id, kind.removesuffix("_call"), plain_json(arguments, f"a {kind} item"))
    if not item.get("call_id") and kind != "tool_search_call":
        yield _result(call_id, record_text(outcome))


def _call(call_id: object, name: str, arguments: object) -> Json:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _result(call_id: object, content: str | list[str]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}

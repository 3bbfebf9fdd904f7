"""A request to Anthropic's Messages API, as a chat."""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import text_parts, tool_result_parts
from longstride.frontend.chat.request import Chat
from longstride.frontend.schemas.json_values import plain_json
from longstride.frontend.tools import Tools, read_tools
from longstride.server.common.encoding import Json
from longstride.server.common.tool_records import record_text
from longstride.server.json_object import Items
from longstride.server.openai.protocol import ConversationBody

# Claude Code changes this block in every request, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
_REMINDER = "<system-reminder>"
_HIDDEN_THINKING = "thinking:"


class MessagesBody(ConversationBody):
    section: ClassVar[str] = "messages"

    messages: Items[Json]
    system: str | Items[Json] = ""

    def chat(self) -> Chat:
        messages = self._history()
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not str(block.get("text")).startswith(_BILLING)]
        if messages and (text := text_parts(system, "system")):
            messages.insert(0, {"role": "system", "content": text})
        continued = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        if continued and not messages[-1]["content"]:
            messages, continued = messages[:-1], False
        # In this API a model thinks only when it is asked to.
        variables = {"enable_thinking": False} | self.template_variables
        for message in self.messages:
            match message:
                case {"output_config": {"effort": str(effort)}}:
                    variables["reasoning_effort"] = effort
        return self._chat(messages, variables, self._tools(), continued=continued)

    def _history(self) -> list[Json]:
        user_turns = [index for index, message in enumerate(self.messages) if message.get("role") == "user"]
        last_user_turn = max(user_turns, default=-1)
        history: list[Json] = []
        for index, message in enumerate(self.messages):
            where = f"messages[{index}]"
            role, content = message.get("role"), message.get("content")
            if role not in ("user", "assistant", "system"):
                raise RequestError(f"{where}.role must be user, assistant or system")
            if message.get("clear_at") == "next_user_message" and index < last_user_turn:
                continue
            if role == "system" and not content:
                continue  # it only sets the effort
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            for position in reversed(range(len(blocks))):
                match blocks[position]:
                    case {"type": "compaction", "content": str(summary)}:  # it stands for everything before it
                        history = [{"role": "user", "content": summary}]
                        blocks = blocks[position + 1 :]
                        break
            if blocks or not content:
                history += _assistant_messages(blocks, where) if role == "assistant" else _messages(role, blocks, where)
        return history

    def _tools(self) -> Tools:
        stated = self.tool_choice if isinstance(self.tool_choice, dict) else {"type": self.tool_choice}
        choice: object
        match stated:
            case {"type": "auto" | "any" | "none" as mode}:
                choice = "required" if mode == "any" else mode
            case {"type": "tool", "name": str(name)}:
                choice = {"function": {"name": name}}
            case _:
                raise RequestError("tool_choice must have the type auto, any, none, or tool with a name")
        parallel = self.parallel_tool_calls and not stated.get("disable_parallel_tool_use")
        return read_tools([_tool(tool) for tool in self.offered_tools], choice, parallel)


def thinking_signature(thinking: str) -> str:
    """A signature that holds thinking which the client asked not to see, so that it comes back in the next turn."""
    return _HIDDEN_THINKING + base64.b64encode(thinking.encode()).decode()


def _thinking(block: Json, where: str) -> str:
    signature = block.get("signature")
    if not isinstance(signature, str) or not signature.startswith(_HIDDEN_THINKING):
        return str(block["thinking"])
    try:
        return base64.b64decode(signature.removeprefix(_HIDDEN_THINKING), validate=True).decode()
    except ValueError:
        raise RequestError(f"a thinking block in {where} has a damaged signature; send it back unchanged") from None


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    if examples := tool.get("input_examples"):
        function["description"] = f"{function['description'] or ''}\n\nExample inputs: {record_text(examples)}".strip()
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _is_result(block: object) -> bool:
    return isinstance(block, dict) and str(block.get("type")).endswith("tool_result")


def _messages(role: str, blocks: list[Any], where: str) -> Iterator[Json]:
    """A user's or a system message. The results of tools become messages of their own, before its text."""
    results = [_tool_message(block, where) for block in blocks if _is_result(block)]
    others = [block for block in blocks if not _is_result(block)]
    text = text_parts([_as_text(block, where) for block in others], f"{where}.content")
    yield from results
    if results and text and all(part.startswith(_REMINDER) for part in text):
        yield {"role": "system", "content": text}  # a user's turn would make a template drop the loop's reasoning
    elif text or not results:
        yield {"role": role, "content": text}


def _assistant_messages(blocks: list[Any], where: str) -> Iterator[Json]:
    """The results of hosted tools lie inside the assistant's message, and divide it."""
    for are_results, run in groupby(blocks or [""], _is_result):
        if are_results:
            yield from (_tool_message(block, where) for block in run)
        else:
            yield _assistant_message(list(run), where)


def _assistant_message(blocks: list[Any], where: str) -> Json:
    texts = []
    thoughts = []
    calls = []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str()}:
                thoughts.append(_thinking(block, where))
            case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "name": str(name)}:
                function = {"name": name, "arguments": plain_json(block.get("input"), f"a tool's input in {where}")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case _:
                texts.append(_as_text(block, where))
    text = text_parts(texts, f"{where}.content")
    return {"role": "assistant", "content": text, "reasoning_content": "".join(thoughts) or None, "tool_calls": calls}


def _tool_message(block: Json, where: str) -> Json:
    content = block.get("content") or ""
    where = f"a {block['type']} in {where}"
    if block["type"] not in ("tool_result", "mcp_tool_result"):
        content = record_text(content)
    elif isinstance(content, list):
        content = [_as_text(part, where) for part in content]
    texts = tool_result_parts(content, where)
    if block.get("is_error") or block.get("status") == "failed":
        texts = [f"Error: {texts[0]}", *texts[1:]] if texts else ["Error: the tool failed and gave no details."]
    elif block.get("status") == "running":
        texts.append("[The tool is still running.]")
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": texts}


def _as_text(block: Any, where: str) -> object:
    """The text of a block that has some in a form of its own. Any other block is returned as it is."""
    match block:
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return _tagged("document", block, ("title", "context"), text_parts(content, f"a document in {where}"))
        case {"type": "search_result", "content": content}:
            texts = text_parts(content, f"a search_result in {where}")
            return _tagged("search_result", block, ("source", "title"), texts)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"{name}\n"
        case {"type": "tool_addition", "tool": {"name": str(name)}}:
            return f"The tool {name} is now available.\n"
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            return f"The tool {name} is no longer available.\n"
        case {"type": "browser_state"}:
            return record_text(block)
        case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing" | "compaction"}:
            return ""
    return block


def _tagged(tag: str, block: Json, labels: tuple[str, ...], texts: list[str]) -> str:
    header = [f"{label}: {block[label]}" for label in labels if block.get(label)]
    return "\n".join([f"<{tag}>", *header, *texts, f"</{tag}>\n"])

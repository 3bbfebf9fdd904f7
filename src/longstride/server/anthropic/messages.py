"""Converts Anthropic's messages and content blocks to messages of OpenAI's chat API, which the front end renders."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import ContentPart, ImagePart, input_parts, text_parts
from longstride.frontend.schemas.json_values import plain_json
from longstride.server.anthropic.signatures import read_thinking
from longstride.server.common.encoding import Json
from longstride.server.common.tool_records import render_tool_record

# Claude Code changes this system block in every request, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SYSTEM_REMINDER = "<system-reminder>"


def convert_system_prompt(system: str | list[Json]) -> list[str]:
    """Returns the texts of the `system` field."""
    if isinstance(system, list):
        system = [block for block in system if not _is_billing_header(block)]
    return text_parts(system, "system")


def convert_messages(messages: list[Json]) -> list[Json]:
    last_user_index = _find_last_user_message(messages)

    converted: list[Json] = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = message.get("role")
        content = message.get("content")
        if role not in ("user", "assistant", "system"):
            raise RequestError(f"{where}.role must be user, assistant or system")
        if message.get("clear_at") == "next_user_message" and index < last_user_index:
            continue
        if role == "system" and not content:
            continue  # it only sets the effort

        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        compaction_index = _find_last_compaction(blocks)
        if compaction_index is not None:
            # Its summary stands for everything before it.
            converted = [{"role": "user", "content": blocks[compaction_index]["content"]}]
            blocks = blocks[compaction_index + 1 :]
            if not blocks:
                continue

        if role == "assistant":
            converted += _convert_assistant_message(blocks, where)
        else:
            converted += _convert_input_message(role, blocks, where)
    return converted


def _is_billing_header(block: Json) -> bool:
    return str(block.get("text")).startswith(_BILLING_HEADER)


def _is_tool_result(block: object) -> bool:
    return isinstance(block, dict) and str(block.get("type")).endswith("tool_result")


def _find_last_user_message(messages: list[Json]) -> int:
    """Returns its index, or -1 if there is none."""
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            return index
    return -1


def _find_last_compaction(blocks: list[Any]) -> int | None:
    for index in reversed(range(len(blocks))):
        match blocks[index]:
            case {"type": "compaction", "content": str()}:
                return index
    return None


def _convert_input_message(role: str, blocks: list[Any], where: str) -> list[Json]:
    """Converts a user or system message. Its tool results become messages of their own, before its text."""
    tool_messages = [_convert_tool_result(block, where) for block in blocks if _is_tool_result(block)]
    parts = _convert_blocks([block for block in blocks if not _is_tool_result(block)], where)
    content = input_parts(parts, f"{where}.content")

    if tool_messages:
        if not content:
            return tool_messages
        if all(map(_is_system_reminder, content)):
            role = "system"  # after a user message, a chat template would drop the tool loop's reasoning
    return [*tool_messages, {"role": role, "content": content}]


def _is_system_reminder(part: ContentPart) -> bool:
    return isinstance(part, str) and part.startswith(_SYSTEM_REMINDER)


def _convert_assistant_message(blocks: list[Any], where: str) -> list[Json]:
    """Converts an assistant message. It holds the results of hosted tools, and is split at them."""
    if not blocks:
        return [_join_assistant_blocks([], where)]

    messages = []
    for are_tool_results, group in groupby(blocks, _is_tool_result):
        if are_tool_results:
            messages += [_convert_tool_result(block, where) for block in group]
        else:
            messages.append(_join_assistant_blocks(list(group), where))
    return messages


def _join_assistant_blocks(blocks: list[Any], where: str) -> Json:
    """Returns one message with the text, thinking and tool calls of these blocks."""
    parts = []
    reasoning = ""
    tool_calls = []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str()}:
                reasoning += read_thinking(block, where)
            case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "name": str()}:
                tool_calls.append(_convert_tool_use(block, where))
            case _:
                parts += _convert_blocks([block], where)

    return {
        "role": "assistant",
        "content": text_parts(parts, f"{where}.content"),
        "reasoning_content": reasoning or None,
        "tool_calls": tool_calls,
    }


def _convert_tool_use(block: Json, where: str) -> Json:
    arguments = plain_json(block.get("input"), f"a tool's input in {where}")
    return {
        "id": block.get("id"),
        "type": "function",
        "function": {"name": block["name"], "arguments": arguments},
    }


def _convert_tool_result(block: Json, message_where: str) -> Json:
    where = f"a {block['type']} in {message_where}"
    content = block.get("content") or ""
    is_hosted = block["type"] not in ("tool_result", "mcp_tool_result")
    if is_hosted:
        content = render_tool_record(content)
    elif isinstance(content, list):
        content = _convert_blocks(content, where)
    parts = input_parts(content, where, is_tool_result=True)

    status = block.get("status")
    if block.get("is_error") or status == "failed":
        parts = parts or ["the tool failed and gave no details."]
        if isinstance(parts[0], str):
            parts[0] = f"Error: {parts[0]}"
        else:
            parts.insert(0, "Error: ")
    elif status == "running":
        parts.append("[The tool is still running.]")

    return {
        "role": "tool",
        "tool_call_id": block.get("tool_use_id"),
        "content": parts,
    }


def _convert_blocks(blocks: list[Any], where: str) -> list[object]:
    """Returns the content parts of these blocks. A document that holds images becomes several."""
    parts: list[object] = []
    for block in blocks:
        match block:
            case {
                "type": "document",
                "source": {"type": "text", "data": content} | {"type": "content", "content": content},
            }:
                contents = input_parts(content, f"a document in {where}")
                parts += _render_tagged(block, contents, header_fields=("title", "context"))
            case {"type": "search_result", "content": content}:
                texts = text_parts(content, f"a search_result in {where}")
                parts += _render_tagged(block, texts, header_fields=("source", "title"))
            case _:
                parts.append(_convert_block(block))
    return parts


def _convert_block(block: Any) -> object:
    """Returns the text of a block that only Anthropic's API has. Any other block is returned as it is."""
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"{name}\n"
        case {"type": "tool_addition", "tool": {"name": str(name)}}:
            return f"The tool {name} is now available.\n"
        case {"type": "tool_removal", "tool": {"name": str(name)}}:
            return f"The tool {name} is no longer available.\n"
        case {"type": "browser_state"}:
            return render_tool_record(block)
        case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing" | "compaction"}:
            return ""
    return block


def _render_tagged(block: Json, contents: Sequence[ContentPart], *, header_fields: tuple[str, ...]) -> list[object]:
    """Returns a block's header fields and contents, one a line, between tags that are named for its type."""
    tag = block["type"]
    header = [f"{name}: {block[name]}" for name in header_fields if block.get(name)]

    parts: list[object] = []
    text = f"<{tag}>\n"
    for line in [*header, *contents]:
        if isinstance(line, ImagePart):
            parts += [text, line.fields]
            text = "\n"
        else:
            text += f"{line}\n"
    return [*parts, f"{text}</{tag}>\n"]

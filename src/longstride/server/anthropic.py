"""Anthropic's Messages API, as a chat."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from longstride.errors import RequestError
from longstride.server.blocks import Block, BlockWording
from longstride.server.bodies import ConversationBody, Items
from longstride.server.reply import Json
from longstride.text.answer import Piece
from longstride.text.chat import Chat
from longstride.text.messages import text_parts
from longstride.text.schemas import plain_json
from longstride.text.tools import Tools, read_tools

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code changes this block in every request, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
_REMINDER = "<system-reminder>"


def error_body(message: str, status: int) -> Json:
    return {"type": "error", "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message}}


class MessagesBody(ConversationBody):
    messages: Items[Json]
    system: str | Items[Json] = ""

    def chat(self) -> Chat:
        messages = [each for i, message in enumerate(self.messages) for each in _messages(message, f"messages[{i}]")]
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not str(block.get("text")).startswith(_BILLING)]
        if messages and (text := text_parts(system, "system")):
            messages.insert(0, {"role": "system", "content": text})
        continued = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        if continued and not messages[-1]["content"]:
            messages, continued = messages[:-1], False
        # In this API a model thinks only when it is asked to.
        return Chat(messages, {"enable_thinking": False} | self.template_variables, self._tools(), continued)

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
        return read_tools([_tool(tool) for tool in self.tools], choice, not stated.get("disable_parallel_tool_use"))


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _messages(message: Json, where: str) -> Iterator[Json]:
    """The results of tools become messages of their own."""
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise RequestError(f"{where}.role must be user, assistant or system")
    texts, thoughts, calls, answered = [], [], [], False
    for block in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "name": str(name)}:
                function = {"name": name, "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case {"type": "tool_result"}:
                answered, result = True, _result(block.get("content") or "", f"a tool_result in {where}")
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case {"type": str(kind)} if kind in ("redacted_thinking", "server_tool_use") or kind.endswith("_result"):
                pass  # left by a hosted model earlier in the conversation
            case _:
                texts.append(block)
    text = text_parts(texts, f"{where}.content")
    if role == "assistant":
        yield {"role": role, "content": text, "reasoning_content": "".join(thoughts) or None, "tool_calls": calls}
    elif answered and text and all(part.startswith(_REMINDER) for part in text):
        yield {"role": "system", "content": text}  # a user's turn would make a template drop the loop's reasoning
    elif text or not answered:
        yield {"role": role, "content": text}


def _result(content: object, where: str) -> list[str]:
    def as_text(block: object) -> object:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return {"type": "text", "text": f"{name}\n"}
        return block

    return text_parts(list(map(as_text, content)) if isinstance(content, list) else content, where)


class MessagesWording(BlockWording):
    def keep_alive(self) -> str:
        return self._spell([{"type": "ping"}])

    def failure(self, message: str, status: int = 503) -> str:
        return self._spell([error_body(message, status)])

    def _reply(self, last: Piece) -> Json:
        return self._message(last) | {"content": [_content(block) for block in self._blocks]} | _stop(last)

    def _message(self, piece: Piece) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model_name}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(piece)}

    def _begin(self) -> list[Json]:
        """The prefix cache may not have been asked yet, so only message_delta tells cached tokens from the rest."""
        (answer,) = self.answers
        message = self._message(Piece(answer))
        message["usage"] |= {"input_tokens": len(answer.prompt_ids), "cache_read_input_tokens": 0}
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grow(self, block: Block, text: str) -> list[Json]:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        return [{"type": "content_block_delta", "index": block.index, "delta": deltas[block.kind]}]

    def _close(self, block: Block) -> list[Json]:
        # Some clients send back only thinking that is signed. Nothing checks the signature.
        delta = {"type": "signature_delta", "signature": block.id}
        signature = [{"type": "content_block_delta", "index": block.index, "delta": delta}]
        return [*signature * (block.kind == "reasoning"), {"type": "content_block_stop", "index": block.index}]

    def _end(self, last: Piece) -> list[Json]:
        return [{"type": "message_delta", "delta": _stop(last), "usage": _usage(last)}, {"type": "message_stop"}]


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}
    with suppress(ValueError, TypeError):
        arguments = plain_json(from_json(block.text, allow_partial=True), "the input")
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _stop(last: Piece) -> Json:
    found = last.answer.stop_string
    return {"stop_reason": "stop_sequence" if found else _STOP_REASONS[str(last.finish_reason)], "stop_sequence": found}


def _usage(piece: Piece) -> Json:
    cached = piece.answer.request.cached_tokens
    return {
        "input_tokens": len(piece.answer.prompt_ids) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": piece.token_count,
    }

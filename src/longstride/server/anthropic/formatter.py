"""Formats the response of /v1/messages."""

from pydantic_core import from_json

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.schemas.json_values import plain_json
from longstride.server.anthropic.errors import format_anthropic_error
from longstride.server.anthropic.protocol import AnthropicMessagesRequest
from longstride.server.anthropic.signatures import encode_thinking
from longstride.server.common.blocks import BlockFormatter, ContentBlock
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import new_id
from longstride.server.common.served_model import ServedModel

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "abort": "pause_turn",
    "tool_calls": "tool_use",
}


class AnthropicMessagesFormatter(BlockFormatter):
    """Formats a message of thinking, text and tool_use blocks."""

    def __init__(self, request: AnthropicMessagesRequest, state: OutputState, model: ServedModel) -> None:
        super().__init__(state)
        self._returns_reasoning = request.returns_reasoning
        self._num_prompt_tokens = len(state.prompt_token_ids)
        self._empty_message: Json = {
            "id": f"msg_{new_id()}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def format_start(self) -> list[Json]:
        # The prefix cache may not have been searched yet, so only message_delta reports the cached tokens.
        usage = self._format_usage(num_cached_tokens=0, num_output_tokens=0)
        message = {**self._empty_message, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def format_keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def format_error(self, message: str, status: int) -> list[Json]:
        return [format_anthropic_error(message, status)]

    def _format_body(self, last_delta: OutputDelta) -> Json:
        return {
            **self._empty_message,
            **_format_stop_reason(last_delta),
            "content": [self._format_block(block) for block in self._blocks],
            "usage": self._format_final_usage(last_delta),
        }

    def _format_block_start(self, block: ContentBlock) -> list[Json]:
        content_block = self._format_block(block)
        if block.kind == "reasoning":
            content_block["signature"] = ""  # it comes at the block's end
        return [{"type": "content_block_start", "index": block.index, "content_block": content_block}]

    def _format_block_delta(self, block: ContentBlock, text: str) -> list[Json]:
        if block.kind == "text":
            delta = {"type": "text_delta", "text": text}
        elif block.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": text}
        elif self._returns_reasoning:
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            return []
        return [_format_delta_event(block, delta)]

    def _format_block_end(self, block: ContentBlock) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._sign(block)}
            events.append(_format_delta_event(block, delta))
        events.append({"type": "content_block_stop", "index": block.index})
        return events

    def _format_finish(self, last_delta: OutputDelta) -> list[Json]:
        message_delta = {
            "type": "message_delta",
            "delta": _format_stop_reason(last_delta),
            "usage": self._format_final_usage(last_delta),
        }
        return [message_delta, {"type": "message_stop"}]

    def _format_block(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text if self._returns_reasoning else "",
                "signature": self._sign(block),
            }
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.tool_name,
            "input": _parse_tool_input(block),
        }

    def _sign(self, block: ContentBlock) -> str:
        """Returns the signature of a thinking block. Each has one, since some clients send back only signed blocks."""
        if self._returns_reasoning:
            return block.id
        return encode_thinking(block.text)

    def _format_final_usage(self, last_delta: OutputDelta) -> Json:
        return self._format_usage(
            num_cached_tokens=last_delta.state.num_cached_tokens,
            num_output_tokens=last_delta.num_output_tokens,
        )

    def _format_usage(self, *, num_cached_tokens: int, num_output_tokens: int) -> Json:
        return {
            "input_tokens": self._num_prompt_tokens - num_cached_tokens,
            "cache_read_input_tokens": num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": num_output_tokens,
        }


def _format_delta_event(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _format_stop_reason(last_delta: OutputDelta) -> Json:
    stop_string = last_delta.state.stop_string
    stop_reason = "stop_sequence" if stop_string else _STOP_REASONS[str(last_delta.finish_reason)]
    return {"stop_reason": stop_reason, "stop_sequence": stop_string}


def _parse_tool_input(block: ContentBlock) -> object:
    """Parses a tool call's arguments.

    A truncated call keeps the values that are complete. A garbled one must not pass for another valid call.
    """
    try:
        arguments = from_json(block.text or "{}", allow_partial=block.is_truncated)
        return plain_json(arguments, "the input")
    except (ValueError, TypeError):
        return {"INVALID_JSON": block.text}

"""The wording of Anthropic's Messages API."""

from pydantic_core import from_json

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.schemas.json_values import plain_json
from longstride.server.anthropic.protocol import MessagesBody, thinking_signature
from longstride.server.common.blocks import Block, BlockWording
from longstride.server.common.encoding import Json

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(message: str, status: int) -> Json:
    return {"type": "error", "error": {"type": _ERRORS.get(status, "invalid_request_error"), "message": message}}


class MessagesWording(BlockWording):
    def __init__(self, body: MessagesBody, answer: OutputState, model_name: str) -> None:
        super().__init__(answer, model_name)
        self._shows_reasoning = body.shows_reasoning

    def keep_alive(self) -> str:
        return self._spell([{"type": "ping"}])

    def failure(self, message: str, status: int) -> str:
        return self._spell([error_body(message, status)])

    def _reply(self, last: OutputDelta) -> Json:
        return self._message(last) | {"content": [self._content(block) for block in self._blocks]} | _stop(last)

    def _message(self, piece: OutputDelta) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model_name}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(piece)}

    def _begin(self) -> list[Json]:
        """The prefix cache may not have been asked yet, so only message_delta tells cached tokens from the rest."""
        (answer,) = self.answers
        message = self._message(OutputDelta(answer))
        message["usage"] |= {"input_tokens": len(answer.prompt_token_ids), "cache_read_input_tokens": 0}
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grow(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and not self._shows_reasoning:
            return []
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        return [{"type": "content_block_delta", "index": block.index, "delta": deltas[block.kind]}]

    def _close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        # Some clients send back only thinking that is signed.
        delta = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}, stop]

    def _end(self, last: OutputDelta) -> list[Json]:
        return [{"type": "message_delta", "delta": _stop(last), "usage": _usage(last)}, {"type": "message_stop"}]

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning" and not self._shows_reasoning:
            return {"type": "thinking", "thinking": "", "signature": thinking_signature(block.text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": block.id}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block)}


def _input(call: Block) -> object:
    """A call that was cut off keeps its whole values. A garbled one must not pass for another valid call."""
    try:
        return plain_json(from_json(call.text or "{}", allow_partial=call.cut), "the input")
    except (ValueError, TypeError):
        return {"INVALID_JSON": call.text}


def _stop(last: OutputDelta) -> Json:
    found = last.state.stop_string
    return {"stop_reason": "stop_sequence" if found else _STOP_REASONS[str(last.finish_reason)], "stop_sequence": found}


def _usage(piece: OutputDelta) -> Json:
    cached = piece.state.num_cached_tokens
    return {
        "input_tokens": len(piece.state.prompt_token_ids) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": piece.num_output_tokens,
    }

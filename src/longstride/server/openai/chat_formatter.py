"""Formats the response of /v1/chat/completions."""

from collections.abc import Sequence
from typing import ClassVar

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import Part, tool_calls
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import new_id
from longstride.server.common.served_model import ServedModel
from longstride.server.openai.formatter import ChoiceProgress, OpenAIFormatter
from longstride.server.openai.protocol import ChatCompletionRequest


class ChatCompletionFormatter(OpenAIFormatter):
    """Formats choices that are messages, with content, reasoning and tool calls.

    Reasoning is sent twice: as SGLang's `reasoning_content` and as vLLM's `reasoning`. Every delta message has the
    former, if only as null, since code that was written for SGLang reads that attribute of each.
    """

    id_prefix: ClassVar[str] = "chatcmpl-"
    response_object: ClassVar[str] = "chat.completion"
    chunk_object: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, request: ChatCompletionRequest, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(request, states, model)
        self._returns_reasoning = request.returns_reasoning
        self._has_sent_prompt_fields = False

    def format_response(self, deltas: list[OutputDelta]) -> Json:
        response = super().format_response(deltas)
        return response | self._format_prompt_fields(deltas[0].state)

    def format_start(self) -> list[Json]:
        delta_message = {"role": "assistant", "content": "", "reasoning_content": None}
        return [self._format_empty_chunk(progress, delta_message) for progress in self._progress.values()]

    def format_keep_alive(self) -> list[Json]:
        """Returns an empty chunk of an unfinished choice, since the idle timers of some agents count only chunks."""
        delta_message = {"content": "", "reasoning_content": None}
        for progress in self._progress.values():
            if not progress.is_finished:
                return [self._format_empty_chunk(progress, delta_message)]
        return []

    def _format_empty_chunk(self, progress: ChoiceProgress, delta_message: Json) -> Json:
        choice = {
            "index": progress.index,
            "delta": delta_message,
            "logprobs": None,
            "finish_reason": None,
        }
        return {**self._header, "choices": [choice]}

    def _format_chunk(self, delta: OutputDelta) -> Json:
        chunk = super()._format_chunk(delta)
        if not self._has_sent_prompt_fields:
            chunk |= self._format_prompt_fields(delta.state)
            self._has_sent_prompt_fields = True
        return chunk

    def _format_content(self, delta: OutputDelta, progress: ChoiceProgress) -> Json:
        logprobs = None
        if delta.logprobs:
            logprobs = {
                "content": self._logprobs.format_output_logprobs(delta.logprobs),
                "refusal": None,
            }

        if self._request.stream:
            return {"delta": self._format_delta_message(delta, progress), "logprobs": logprobs}
        return {"message": self._format_message(delta), "logprobs": logprobs}

    def _format_message(self, delta: OutputDelta) -> Json:
        """Returns the message of a whole output."""
        reasoning = self._select_reasoning(delta)
        message: Json = {
            "role": "assistant",
            "content": delta.text,
            "refusal": None,
            "reasoning_content": reasoning,
            "reasoning": reasoning,
        }

        calls = tool_calls(delta.parts)
        if calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [_format_tool_call(call.name, call.arguments) for call in calls]
        return message

    def _format_delta_message(self, delta: OutputDelta, progress: ChoiceProgress) -> Json:
        """Returns what a chunk adds to its choice's message."""
        reasoning = self._select_reasoning(delta)
        message: Json = {"reasoning_content": reasoning}
        if reasoning:
            message["reasoning"] = reasoning

        call_deltas = _format_tool_call_deltas(delta.parts, progress)
        if call_deltas:
            message["tool_calls"] = call_deltas

        has_other_fields = reasoning or call_deltas
        if delta.text or not has_other_fields:
            message["content"] = delta.text
        return message

    def _select_reasoning(self, delta: OutputDelta) -> str | None:
        if delta.reasoning and self._returns_reasoning:
            return delta.reasoning
        return None


def _format_tool_call_deltas(parts: list[Part], progress: ChoiceProgress) -> list[Json]:
    """Returns an entry for each tool call that these parts begin or extend, and counts the new ones in `progress`."""
    call_deltas: list[Json] = []
    for part in parts:
        if part.kind == "call":
            call = _format_tool_call(name=part.text, arguments="")
            call_deltas.append({"index": progress.num_tool_calls, **call})
            progress.num_tool_calls += 1
        elif part.kind == "arguments":
            if not call_deltas:  # the call began in an earlier chunk
                call_deltas.append({"index": progress.num_tool_calls - 1, "function": {}})
            call_deltas[-1]["function"]["arguments"] = part.text
    return call_deltas


def _format_tool_call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{new_id()}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }

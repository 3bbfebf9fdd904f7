"""What the responses to completions and chat completions share: choices, stream chunks and usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import ResponseFormatter, new_id
from longstride.server.common.logprobs import LogprobsFormatter
from longstride.server.common.meta_info import format_meta_info
from longstride.server.common.served_model import ServedModel
from longstride.server.openai.protocol import OpenAIRequest
from longstride.server.openai.usage import UsageCounter


@dataclass(slots=True)
class ChoiceProgress:
    """Records how much of one choice has been formatted."""

    index: int
    last_delta: OutputDelta | None = None
    num_tool_calls: int = 0

    @property
    def is_finished(self) -> bool:
        return self.last_delta is not None and self.last_delta.finish_reason is not None


class OpenAIFormatter(ResponseFormatter):
    """Formats a response that is a list of choices. `states` holds the `n` choices of each prompt in turn."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the "object" of a whole response
    chunk_object: ClassVar[str]  # and of a stream's chunks

    def __init__(self, request: OpenAIRequest, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(states)
        self._request = request
        self._is_speculative = model.is_speculative
        self._has_continuous_usage = request.stream_options.continuous_usage_stats
        self._logprobs = LogprobsFormatter(model.tokenizer, tokens_as_ids=request.return_tokens_as_token_ids)
        self._usage = UsageCounter(first_choices=states[:: request.n])
        self._progress = {state: ChoiceProgress(index) for index, state in enumerate(states)}

        # The fields that the response, or every chunk of it, begins with.
        self._header: Json = {
            "id": self.id_prefix + (request.request_id or new_id()),
            "object": self.chunk_object if request.stream else self.response_object,
            "created": int(time.time()),
            "model": model.name,
        }
        if request.stream_options.include_usage:
            self._header["usage"] = None

    @abstractmethod
    def _format_content(self, delta: OutputDelta, progress: ChoiceProgress) -> Json:
        """Returns a choice's text or message, and its logprobs. `progress` does not include this delta yet."""

    def format_response(self, deltas: list[OutputDelta]) -> Json:
        choices = [self._format_choice(delta) for delta in deltas]
        choices.sort(key=lambda choice: choice["index"])
        return {**self._header, "choices": choices, "usage": self._usage.format()}

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        return [self._format_chunk(delta)]

    def format_end(self) -> list[Json]:
        if not self._request.stream_options.include_usage:
            return []
        return [{**self._header, "choices": [], "usage": self._usage.format()}]

    def _format_chunk(self, delta: OutputDelta) -> Json:
        chunk = {**self._header, "choices": [self._format_choice(delta)]}
        if self._has_continuous_usage:
            chunk["usage"] = self._usage.format()
        return chunk

    def _format_choice(self, delta: OutputDelta) -> Json:
        progress = self._progress[delta.state]
        choice = {
            "index": progress.index,
            **self._format_content(delta, progress),
            "finish_reason": delta.finish_reason,
        }
        self._usage.add(delta, progress.last_delta)
        progress.last_delta = delta

        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._request.return_meta_info and (delta.finish_reason or self._has_continuous_usage):
            choice["meta_info"] = self._format_meta_info(delta)
        return choice

    def _format_meta_info(self, delta: OutputDelta) -> Json:
        meta_info = format_meta_info(delta, is_speculative=self._is_speculative)
        if self._has_continuous_usage and delta.decode_seconds:
            num_decode_tokens = delta.num_output_tokens - 1  # prefill gave the first
            meta_info["decode_throughput"] = num_decode_tokens / delta.decode_seconds
        return meta_info

    def _format_prompt_fields(self, state: OutputState) -> Json:
        """Returns vLLM's fields about the prompt, which are sent once, and only on request."""
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = list(state.prompt_token_ids)

        num_top = self._request.prompt_logprobs
        if num_top is not None:
            fields["prompt_logprobs"] = self._logprobs.format_prompt_logprobs(state.prompt_logprobs, num_top)
        return fields

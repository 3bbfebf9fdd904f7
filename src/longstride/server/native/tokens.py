"""The request and the response of vLLM's /inference/v1/generate, which takes and returns token ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import ResponseFormatter, new_id
from longstride.server.common.logprobs import clamp_logprob
from longstride.server.common.request_model import JsonList, RequestModel
from longstride.server.common.sampling_request import SamplingRequest, join_cache_salts


class TokensSamplingParams(SamplingRequest):
    """The `sampling_params` of a request to /inference/v1/generate."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    forced_token_ids: JsonList[int] | None = None

    def _resolve_logprobs(self) -> int | None:
        return self.logprobs

    def _resolve_prompt_logprobs(self) -> int | None:
        return self.prompt_logprobs


class TokensRequest(RequestModel):
    """A request to continue one list of token ids."""

    field_table_section: ClassVar[str] = "tokens"

    token_ids: JsonList[int]
    sampling_params: TokensSamplingParams = TokensSamplingParams()
    model: Any = None
    lora_path: str | None = None
    request_id: str = ""
    cache_salt: str | None = None
    priority: int | None = None
    stream: bool = False

    def to_sampling_params(self) -> SamplingParams:
        params = self.sampling_params.to_sampling_params()
        priority = params.priority if self.priority is None else self.priority
        return replace(params, cache_salt=join_cache_salts(self.cache_salt, params.cache_salt), priority=priority)


class TokensFormatter(ResponseFormatter):
    """Formats the choices. An event holds one choice's new tokens."""

    def __init__(self, request: TokensRequest, states: Sequence[OutputState], tokenizer: Tokenizer) -> None:
        super().__init__(states)
        self.request_id = request.request_id or new_id()
        self._indices = {state: index for index, state in enumerate(states)}
        self._tokenizer = tokenizer

    def format_response(self, deltas: list[OutputDelta]) -> Json:
        deltas = sorted(deltas, key=lambda delta: self._indices[delta.state])
        first = self.states[0]
        prompt_logprobs = None
        if first.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *map(self._format_prompt_entry, first.prompt_logprobs)]

        return {
            "request_id": self.request_id,
            "choices": [self._format_choice(delta) for delta in deltas],
            "prompt_logprobs": prompt_logprobs,
        }

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        return [{"request_id": self.request_id, "choices": [self._format_choice(delta)]}]

    def _format_choice(self, delta: OutputDelta) -> Json:
        logprobs = None
        if delta.state.params.logprobs is not None:
            logprobs = {"content": [_format_output_entry(entry) for entry in delta.logprobs]}
        return {
            "index": self._indices[delta.state],
            "token_ids": delta.token_ids,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _format_prompt_entry(self, entry: TokenLogprobs) -> Json:
        """The prompt's own token comes first."""

        def describe(token: int, logprob: float, rank: int | None) -> Json:
            text = self._tokenizer.token_label(token)
            return {"logprob": clamp_logprob(logprob), "rank": rank, "decoded_token": text}

        by_token = {str(entry.token): describe(entry.token, entry.logprob, None)}
        for rank, (token, logprob) in enumerate(entry.top, start=1):
            by_token[str(token)] = describe(token, logprob, rank)
        return by_token


def _format_output_entry(entry: TokenLogprobs) -> Json:
    def describe(token: int, logprob: float) -> Json:
        return {"token": f"token_id:{token}", "logprob": clamp_logprob(logprob)}

    return describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top]}

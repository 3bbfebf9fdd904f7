"""Formats the response of /generate."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.common.encoding import Json
from longstride.server.common.formatter import ResponseFormatter, new_id
from longstride.server.common.logprobs import clamp_logprob
from longstride.server.common.meta_info import format_meta_info
from longstride.server.common.served_model import ServedModel
from longstride.server.native.protocol import GeneratePrompt, GenerateRequest

# Every event repeats the whole output. Events therefore grow sparser in a long output, whose cost would otherwise be
# the square of its length: a stream repeats at most this many entries for each new token.
_MAX_ENTRIES_PER_TOKEN = 2048
_ENTRIES_PER_LOGPROB = 4  # a token id is one entry
# They also grow sparser for a reader that lags: each covers at least this fraction of the tokens that it is behind.
_MIN_FRACTION_OF_LAG = 0.25

# SGLang's form of a logprob: its value, the token id and the token's text.
_LogprobTriple = tuple[float | None, int, str | None]


@dataclass(slots=True)
class _Choice:
    """One output of the request."""

    index: int
    rid: str
    is_prompt_only: bool
    output: OutputDelta  # the sum of its streamed deltas
    num_sent_tokens: int = 0


class GenerateFormatter(ResponseFormatter):
    """Formats one result for each choice. As in SGLang, an event holds all of its choice's output so far."""

    def __init__(
        self,
        request: GenerateRequest,
        prompts: Sequence[GeneratePrompt],
        states_by_prompt: Sequence[Sequence[OutputState]],
        model: ServedModel,
    ) -> None:
        self._choices: dict[OutputState, _Choice] = {}
        for prompt, states in zip(prompts, states_by_prompt, strict=True):
            for state in states:
                self._choices[state] = _Choice(
                    index=len(self._choices),
                    rid=prompt.rid or new_id(),
                    is_prompt_only=prompt.is_prompt_only,
                    output=OutputDelta(state),
                )

        super().__init__(list(self._choices))
        self._request = request
        self._tokenizer = model.tokenizer
        self._is_speculative = model.is_speculative
        self._returns_list = request.is_batch or len(self._choices) > 1

    @property
    def request_ids(self) -> set[str]:
        """The ids by which /abort_request finds this request."""
        return {choice.rid for choice in self._choices.values()}

    def format_response(self, deltas: list[OutputDelta]) -> Json | list[Json]:
        deltas = sorted(deltas, key=lambda delta: self._choices[delta.state].index)
        results = [self._format_result(delta) for delta in deltas]
        return results if self._returns_list else results[0]

    def format_delta(self, delta: OutputDelta) -> list[Json]:
        choice = self._choices[delta.state]
        _accumulate(choice.output, delta)
        if not self._is_event_due(choice):
            return []
        choice.num_sent_tokens = delta.num_output_tokens

        result = self._format_result(choice.output)
        if self._returns_list:
            result["index"] = choice.index
        return [result]

    def _is_event_due(self, choice: _Choice) -> bool:
        output = choice.output
        if output.finish_reason or not choice.num_sent_tokens:
            return True

        num_scored_tokens = len(output.logprobs) + len(output.state.prompt_logprobs)
        num_logprobs = num_scored_tokens * (1 + self._request.top_logprobs_num)
        num_entries = len(output.token_ids) + num_logprobs * _ENTRIES_PER_LOGPROB
        num_tokens_behind = output.state.num_output_tokens - output.num_output_tokens
        min_new_tokens = max(
            num_entries / _MAX_ENTRIES_PER_TOKEN,
            num_tokens_behind * _MIN_FRACTION_OF_LAG,
        )
        return output.num_output_tokens - choice.num_sent_tokens >= min_new_tokens

    def _format_result(self, output: OutputDelta) -> Json:
        choice = self._choices[output.state]
        if choice.is_prompt_only:
            output = OutputDelta(output.state, finish_reason="length")  # without the one token that the engine sampled

        meta_info = format_meta_info(output, is_speculative=self._is_speculative)
        meta_info["id"] = choice.rid
        meta_info["finish_reason"] = _format_finish_reason(output)
        if self._request.return_logprob:
            meta_info |= self._format_logprob_fields(output)
        if self._request.return_routed_experts and output.finish_reason:
            meta_info["routed_experts"] = base64.b64encode(output.state.routed_experts).decode()

        return {
            "text": output.text,
            "output_ids": output.token_ids,
            "meta_info": meta_info,
        }

    def _format_logprob_fields(self, output: OutputDelta) -> Json:
        """Returns the logprobs of the prompt and the output. As in SGLang, the prompt's begin with a null."""
        state = output.state
        start = self._request.logprob_start_len
        if start >= 0:
            unscored_tokens = state.prompt_token_ids[start : start + 1]
            prompt_entries = state.prompt_logprobs[start:]
        else:
            unscored_tokens = state.prompt_token_ids[-1:]
            prompt_entries = []

        unscored = [self._format_logprob(token, None) for token in unscored_tokens]
        fields: Json = {
            "input_token_logprobs": unscored + self._format_token_logprobs(prompt_entries),
            "output_token_logprobs": self._format_token_logprobs(output.logprobs),
        }
        if self._request.top_logprobs_num:
            nulls = [None for _ in unscored]
            fields["input_top_logprobs"] = [*nulls, *map(self._format_top_logprobs, prompt_entries)]
            fields["output_top_logprobs"] = list(map(self._format_top_logprobs, output.logprobs))
        return fields

    def _format_token_logprobs(self, entries: list[TokenLogprobs]) -> list[_LogprobTriple]:
        return [self._format_logprob(entry.token, entry.logprob) for entry in entries]

    def _format_top_logprobs(self, entry: TokenLogprobs) -> list[_LogprobTriple]:
        return [self._format_logprob(token, logprob) for token, logprob in entry.top]

    def _format_logprob(self, token: int, logprob: float | None) -> _LogprobTriple:
        """Returns one token's entry, which has its text only if the request asks for that."""
        if logprob is not None:
            logprob = clamp_logprob(logprob)

        text = None
        if self._request.return_text_in_logprobs:
            text = self._tokenizer.token_label(token)
        return logprob, token, text


def _accumulate(output: OutputDelta, delta: OutputDelta) -> None:
    output.text += delta.text
    output.token_ids += delta.token_ids
    output.logprobs += delta.logprobs
    output.finish_reason = delta.finish_reason
    output.num_output_tokens = delta.num_output_tokens
    output.num_decode_steps = delta.num_decode_steps


def _format_finish_reason(output: OutputDelta) -> Json | None:
    if output.finish_reason is None:
        return None
    if output.finish_reason == "abort":
        return {"type": "abort", "message": "Aborted"}
    if output.finish_reason == "length":
        return {"type": "length", "length": len(output.token_ids)}
    return {"type": "stop", "matched": output.state.stop_string or output.token_ids[-1]}

"""Formats the response of /v1/completions."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.server.common.encoding import Json
from longstride.server.common.logprobs import clamp_logprob
from longstride.server.common.served_model import ServedModel
from longstride.server.openai.formatter import ChoiceProgress, OpenAIFormatter
from longstride.server.openai.protocol import CompletionRequest


@dataclass(frozen=True)
class _Echo:
    """A prompt, as `echo` puts it before its completion."""

    text: str
    text_offsets: list[int]  # where each of its tokens starts


class CompletionFormatter(OpenAIFormatter):
    """Formats choices that are plain text, which may begin with the echoed prompt."""

    id_prefix: ClassVar[str] = "cmpl-"
    response_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, request: CompletionRequest, states: Sequence[OutputState], model: ServedModel) -> None:
        super().__init__(request, states, model)
        self._is_prompt_only = request.is_prompt_only
        self._num_top_logprobs = request.logprobs

        self._echoes: list[_Echo] = []  # one for each prompt
        if request.echo:
            self._echoes = _build_echoes(request, states, model.tokenizer)

    def _format_choice(self, delta: OutputDelta) -> Json:
        state = delta.state
        is_first = self._progress[state].last_delta is None
        if self._is_prompt_only:
            delta = OutputDelta(state, finish_reason="length")  # without the one token that the engine sampled

        choice = super()._format_choice(delta)
        if is_first:
            choice |= self._format_prompt_fields(state)
        return choice

    def _format_content(self, delta: OutputDelta, progress: ChoiceProgress) -> Json:
        if self._echoes:
            return self._format_echoed_content(delta, progress)
        return {
            "text": delta.text,
            "logprobs": self._format_output_logprobs(delta, first_offset=0),
        }

    def _format_echoed_content(self, delta: OutputDelta, progress: ChoiceProgress) -> Json:
        echo = self._echoes[progress.index // self._request.n]
        text = delta.text
        logprobs = self._format_output_logprobs(delta, first_offset=len(echo.text))

        if progress.last_delta is None:
            text = echo.text + text
            if logprobs:
                echo_logprobs = self._format_echo_logprobs(delta.state, echo)
                logprobs = {key: echo_logprobs[key] + logprobs[key] for key in logprobs}
        return {"text": text, "logprobs": logprobs}

    def _format_output_logprobs(self, delta: OutputDelta, *, first_offset: int) -> Json | None:
        if self._num_top_logprobs is None:
            return None
        text_offsets = [first_offset + offset for offset in delta.text_offsets]
        return self._format_logprobs(delta.logprobs, text_offsets)

    def _format_echo_logprobs(self, state: OutputState, echo: _Echo) -> Json:
        logprobs = self._format_logprobs(state.prompt_logprobs, echo.text_offsets)

        # Nothing predicts the first token of a prompt.
        first_token = self._logprobs.format_token(state.prompt_token_ids[0])
        logprobs["tokens"].insert(0, first_token)
        logprobs["token_logprobs"].insert(0, None)
        logprobs["top_logprobs"].insert(0, None)
        return logprobs

    def _format_logprobs(self, entries: Sequence[TokenLogprobs], text_offsets: list[int]) -> Json:
        return {
            "tokens": [self._logprobs.format_token(entry.token) for entry in entries],
            "token_logprobs": [clamp_logprob(entry.logprob) for entry in entries],
            "top_logprobs": [self._format_top_logprobs(entry) for entry in entries],
            "text_offset": text_offsets,
        }

    def _format_top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        """Returns the top tokens' logprobs. This API adds the chosen token even if it is not one of them."""
        top = entry.top[: self._num_top_logprobs]
        chosen = (entry.token, entry.logprob)

        top_logprobs = {}
        for token, logprob in (*top, chosen):
            top_logprobs[self._logprobs.format_token(token)] = clamp_logprob(logprob)
        return top_logprobs


def _build_echoes(request: CompletionRequest, states: Sequence[OutputState], tokenizer: Tokenizer) -> list[_Echo]:
    first_choices = states[:: request.n]
    may_be_truncated = request.truncate_prompt_tokens is not None

    echoes = []
    for prompt, state in zip(request.list_prompts(), first_choices, strict=True):
        is_verbatim = isinstance(prompt, str) and not may_be_truncated
        given_text = prompt if is_verbatim else None
        echoes.append(_build_echo(given_text, state.prompt_token_ids, tokenizer))
    return echoes


def _build_echo(given_text: str | None, token_ids: Sequence[int], tokenizer: Tokenizer) -> _Echo:
    """Finds where each token starts in the prompt's text. Without a given text, the tokens are decoded."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    token_texts = [decoder.decode(tokenizer.token_bytes(token)) for token in token_ids]
    decoded_text = "".join(token_texts) + decoder.decode(b"", final=True)
    text = decoded_text if given_text is None else given_text

    # The two texts are aligned at their ends, so a BOS that the tokenizer added takes no room.
    offset = len(text) - len(decoded_text)
    text_offsets = []
    for token_text in token_texts:
        text_offsets.append(max(0, offset))
        offset += len(token_text)
    return _Echo(text, text_offsets)

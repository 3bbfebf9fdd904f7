"""OpenAI's wording of completions, chat completions and errors."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from longstride.engine.protocol import TokenLogprobs
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import tool_calls
from longstride.frontend.tokenizer import Tokenizer
from longstride.server.common.encoding import Json, event
from longstride.server.openai.protocol import ChatBody, CompletionBody, OpenAIBody

KEEP_ALIVE = "\n"  # not a comment, which some benchmark clients would parse as JSON
_DONE = "data: [DONE]\n\n"
_NO_REASONING: Json = {"reasoning_content": None}  # code written for SGLang reads this attribute of every delta


def error_body(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "invalid_api_key" if status == 401 else code
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def meta_info(piece: OutputDelta, pipeline: FrontEnd) -> Json:
    """An answer's counts up to this piece, as SGLang names them."""
    meta: Json = {
        "prompt_tokens": len(piece.state.prompt_token_ids),
        "completion_tokens": piece.num_output_tokens,
        "cached_tokens": piece.state.num_cached_tokens,
    }
    if pipeline.info.speculative_algorithm and piece.num_decode_steps > 0:
        meta |= {
            "spec_verify_ct": piece.num_decode_steps,
            "spec_accept_length": piece.num_output_tokens / piece.num_decode_steps,
        }
    return meta


class TokenFormatter:
    """Writes tokens and their log-probabilities as OpenAI's APIs and vLLM's additions to them do."""

    def __init__(self, tokenizer: Tokenizer, *, as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def label(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._tokenizer.token_label(token)

    def logprobs(self, entries: Sequence[TokenLogprobs]) -> list[Json]:
        """The form of chat completions and Responses."""
        return [
            self._token(entry.token, entry.logprob) | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for entry in entries
        ]

    def prompt_logprobs(self, entries: Sequence[TokenLogprobs], count: int) -> list[Json | None]:
        """vLLM's form. Nothing predicts the first token, and a token has a rank only if it is among the likeliest."""
        positions: list[Json | None] = [None]
        for entry in entries:
            ranks = {token: rank for rank, (token, _) in enumerate(entry.top, start=1)}
            scores = {}
            for token, logprob in [(entry.token, entry.logprob), *entry.top[:count]]:
                label = self.label(token)
                scores[str(token)] = {"logprob": _finite(logprob), "rank": ranks.get(token), "decoded_token": label}
            positions.append(scores)
        return positions

    def _token(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token))
        return {"token": self.label(token), "logprob": _finite(logprob), "bytes": token_bytes}


class _Usage:
    """Running totals of a request's tokens, so that reporting them does not visit every choice."""

    def __init__(self, first_choices: Sequence[OutputState]) -> None:
        self._prompt_tokens = sum(len(answer.prompt_token_ids) for answer in first_choices)
        self._uncounted_prompts = set(first_choices)
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0

    def add(self, piece: OutputDelta, previous: OutputDelta | None) -> None:
        previous = previous or OutputDelta(piece.state)
        self._completion_tokens += piece.num_output_tokens - previous.num_output_tokens
        self._reasoning_tokens += piece.num_reasoning_tokens - previous.num_reasoning_tokens
        if piece.state in self._uncounted_prompts:
            self._uncounted_prompts.remove(piece.state)
            self._cached_tokens += piece.state.num_cached_tokens

    def report(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


class _Wording(ABC):
    """`answers` holds the `n` choices of each prompt in turn."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: OpenAIBody, answers: Sequence[OutputState], pipeline: FrontEnd, model_name: str) -> None:
        self.answers = answers
        self._body = body
        self._pipeline = pipeline
        self._tokenizer = pipeline.tokenizer
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._tokens = TokenFormatter(pipeline.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._latest: dict[OutputState, OutputDelta] = {}
        self._usage = _Usage(answers[:: body.n])
        self._head: Json = {
            "id": self.id_prefix + body.request_id if body.request_id else new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def _content(self, piece: OutputDelta) -> Json:
        """What a choice says, and its log-probabilities."""

    def whole(self, pieces: list[OutputDelta]) -> Json:
        choices = sorted(map(self._choice, pieces), key=lambda choice: choice["index"])
        return self._head | {"choices": choices, "usage": self._usage.report()}

    def opening(self) -> str:
        return ""

    def chunk(self, piece: OutputDelta) -> str:
        return event(self._chunk(piece))

    def closing(self) -> str:
        if not self._body.stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": self._usage.report()}) + _DONE

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def failure(self, message: str, status: int) -> str:
        return event(error_body(message, status)) + _DONE

    def _chunk(self, piece: OutputDelta) -> Json:
        chunk = self._head | {"choices": [self._choice(piece)]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage.report()
        return chunk

    def _choice(self, piece: OutputDelta) -> Json:
        choice = {"index": self._indices[piece.state], **self._content(piece), "finish_reason": piece.finish_reason}
        self._usage.add(piece, self._latest.get(piece.state))
        self._latest[piece.state] = piece
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        live = self._body.stream_options.continuous_usage_stats
        if self._body.return_meta_info and (piece.finish_reason or live):
            choice["meta_info"] = meta_info(piece, self._pipeline)
            if live and piece.decode_seconds:
                choice["meta_info"]["decode_throughput"] = (piece.num_output_tokens - 1) / piece.decode_seconds
        return choice

    def _prompt_details(self, answer: OutputState) -> Json:
        """What vLLM returns of the prompt, once and only if asked."""
        details: Json = {}
        if self._body.return_token_ids:
            details["prompt_token_ids"] = answer.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            scored = answer.prompt_logprobs
            details["prompt_logprobs"] = self._tokens.prompt_logprobs(scored, self._body.prompt_logprobs)
        return details


class CompletionWording(_Wording):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, answers: Sequence[OutputState], pipeline: FrontEnd, model_name: str
    ) -> None:
        super().__init__(body, answers, pipeline, model_name)
        self._prompt_only = body.prompt_only
        self._top_count = body.logprobs
        pairs = zip(body.prompts, answers[:: body.n], strict=True)
        self._echoes = [self._echo(prompt, answer.prompt_token_ids) for prompt, answer in pairs] if body.echo else []

    def _echo(self, prompt: object, prompt_ids: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and where each token starts in it. A BOS that the tokenizer added takes no room."""
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = [utf8.decode(self._tokenizer.token_bytes(token)) for token in prompt_ids]
        spelled = "".join(texts) + utf8.decode(b"", final=True)
        truncated = self._body.truncate_prompt_tokens is not None
        text = prompt if isinstance(prompt, str) and not truncated else spelled
        return text, [max(0, start) for start in accumulate(map(len, texts[:-1]), initial=len(text) - len(spelled))]

    def _choice(self, piece: OutputDelta) -> Json:
        details = {} if piece.state in self._latest else self._prompt_details(piece.state)
        return (
            super()._choice(OutputDelta(piece.state, finish_reason="length") if self._prompt_only else piece) | details
        )

    def _content(self, piece: OutputDelta) -> Json:
        answer, label = piece.state, self._tokens.label
        echo, starts = self._echoes[self._indices[answer] // self._body.n] if self._echoes else ("", [])
        echoing = bool(self._echoes) and answer not in self._latest
        text = echo * echoing + piece.text
        if self._top_count is None:
            return {"text": text, "logprobs": None}
        entries = answer.prompt_logprobs * echoing + piece.logprobs
        unpredicted = [None] * echoing  # the first token of a prompt
        logprobs = {
            "tokens": [label(answer.prompt_token_ids[0])] * echoing + [label(entry.token) for entry in entries],
            "token_logprobs": [*unpredicted, *(_finite(entry.logprob) for entry in entries)],
            "top_logprobs": [*unpredicted, *(self._top(entry) for entry in entries)],
            "text_offset": starts * echoing + [len(echo) + offset for offset in piece.text_offsets],
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """This API lists the chosen token among the likeliest even when it is not one of them."""
        pairs = [*entry.top[: self._top_count], (entry.token, entry.logprob)]
        return {self._tokens.label(token): _finite(logprob) for token, logprob in pairs}


class ChatWording(_Wording):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, answers: Sequence[OutputState], pipeline: FrontEnd, model_name: str) -> None:
        super().__init__(body, answers, pipeline, model_name)
        self._shows_reasoning = body.shows_reasoning
        self._last_call = dict.fromkeys(answers, -1)

    def whole(self, pieces: list[OutputDelta]) -> Json:
        return super().whole(pieces) | self._prompt_details(pieces[0].state)

    def opening(self) -> str:
        return "".join(self._empty_chunk(answer, role="assistant") for answer in self.answers)

    def keep_alive(self) -> str:
        """A chunk, since the idle timers of some agents count nothing else."""
        for answer in self.answers:
            if answer not in self._latest or not self._latest[answer].finish_reason:
                return self._empty_chunk(answer)
        return KEEP_ALIVE

    def _empty_chunk(self, answer: OutputState, **fields: str) -> str:
        delta = {**fields, "content": "", **_NO_REASONING}
        choice = {"index": self._indices[answer], "delta": delta, "logprobs": None, "finish_reason": None}
        return event(self._head | {"choices": [choice]})

    def _chunk(self, piece: OutputDelta) -> Json:
        details = {} if self._latest else self._prompt_details(piece.state)
        return super()._chunk(piece) | details

    def _content(self, piece: OutputDelta) -> Json:
        reasoning = piece.reasoning if self._shows_reasoning else ""
        logprobs = {"content": self._tokens.logprobs(piece.logprobs), "refusal": None} if piece.logprobs else None
        if self._body.stream:
            return {"delta": self._delta(piece, reasoning), "logprobs": logprobs}
        return {"message": _message(piece, reasoning), "logprobs": logprobs}

    def _delta(self, piece: OutputDelta, reasoning: str) -> Json:
        delta: Json = _reasoning(reasoning) if reasoning else {}
        calls: dict[int, Json] = {}
        for kind, text in piece.parts:
            if kind == "call":
                self._last_call[piece.state] += 1
                calls[self._last_call[piece.state]] = _call(text, "")
            elif kind == "arguments":
                calls.setdefault(self._last_call[piece.state], {"function": {}})["function"]["arguments"] = text
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if piece.text or not delta:
            delta["content"] = piece.text
        return _NO_REASONING | delta


def _message(piece: OutputDelta, reasoning: str) -> Json:
    message = {"role": "assistant", "content": piece.text, "refusal": None, **_reasoning(reasoning or None)}
    if calls := [_call(call.name, call.arguments) for call in tool_calls(piece.parts)]:
        message |= {"content": piece.text or None, "tool_calls": calls}
    return message


def _reasoning(text: str | None) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # SGLang's name, and vLLM's


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _finite(logprob: float) -> float:
    """JSON has no infinity, so OpenAI's API says -9999 for a token that is all but impossible."""
    return logprob if logprob > -9999 else -9999.0

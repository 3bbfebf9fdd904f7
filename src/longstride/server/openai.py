"""OpenAI's wording of completions, chat completions and errors."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from longstride.engine.admission import TOO_LONG
from longstride.server.bodies import Body, CompletionBody
from longstride.server.reply import Json, event
from longstride.text.answer import Answer, Piece
from longstride.text.parts import tool_calls
from longstride.text.pipeline import Pipeline

KEEP_ALIVE = "\n"  # not a comment, which some benchmark clients would parse as JSON
_DONE = "data: [DONE]\n\n"
_NO_REASONING: Json = {"reasoning_content": None}  # code written for SGLang reads this attribute of every delta


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "invalid_api_key" if status == 401 else "context_length_exceeded" if message.startswith(TOO_LONG) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def meta_info(piece: Piece, pipeline: Pipeline) -> Json:
    """An answer's counts up to this piece, as SGLang names them."""
    meta: Json = {
        "prompt_tokens": len(piece.answer.prompt_ids),
        "completion_tokens": piece.token_count,
        "cached_tokens": piece.answer.request.cached_tokens,
    }
    if pipeline.engine.speculator and piece.rounds > 0:
        meta |= {"spec_verify_ct": piece.rounds, "spec_accept_length": piece.token_count / piece.rounds}
    return meta


class _Wording(ABC):
    """`answers` holds the `n` choices of each prompt in turn."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, answers: Sequence[Answer], pipeline: Pipeline, model_name: str) -> None:
        self.answers = answers
        self._body = body
        self._pipeline = pipeline
        self._tokenizer = pipeline.tokenizer
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._latest: dict[Answer, Piece] = {}
        self._head: Json = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def _content(self, piece: Piece) -> Json:
        """What a choice says, and its log-probabilities."""

    def whole(self, pieces: list[Piece]) -> Json:
        choices = sorted(map(self._choice, pieces), key=lambda choice: choice["index"])
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def chunk(self, piece: Piece) -> str:
        chunk = self._head | {"choices": [self._choice(piece)]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return event(chunk)

    def closing(self) -> str:
        if not self._body.stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def failure(self, message: str, status: int = 503) -> str:
        return event(error_body(message, status)) + _DONE

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": self._indices[piece.answer], **self._content(piece), "finish_reason": piece.finish_reason}
        self._latest[piece.answer] = piece
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        live = self._body.stream_options.continuous_usage_stats
        if self._body.return_meta_info and (piece.finish_reason or live):
            choice["meta_info"] = meta_info(piece, self._pipeline)
            if live and piece.seconds:
                choice["meta_info"]["decode_throughput"] = (piece.token_count - 1) / piece.seconds
        return choice

    def _usage(self) -> Json:
        firsts, pieces = self.answers[:: self._body.n], self._latest.values()
        prompt = sum(len(answer.prompt_ids) for answer in firsts)
        completion = sum(piece.token_count for piece in pieces)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(answer.request.cached_tokens for answer in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(piece.reasoning_tokens for piece in pieces)},
        }


class CompletionWording(_Wording):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, answers: Sequence[Answer], pipeline: Pipeline, model_name: str) -> None:
        super().__init__(body, answers, pipeline, model_name)
        self._prompt_only, self._scored = body.prompt_only, body.logprobs is not None
        pairs = zip(body.prompts, answers[:: body.n], strict=True)
        self._echoes = [self._echo(prompt, answer.prompt_ids) for prompt, answer in pairs] if body.echo else []

    def _echo(self, prompt: object, prompt_ids: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and where each token starts in it. A BOS that the tokenizer added takes no room."""
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = [utf8.decode(self._tokenizer.token_bytes(token)) for token in prompt_ids]
        spelled = "".join(texts) + utf8.decode(b"", final=True)
        text = prompt if isinstance(prompt, str) else spelled
        return text, [max(0, start) for start in accumulate(map(len, texts[:-1]), initial=len(text) - len(spelled))]

    def _choice(self, piece: Piece) -> Json:
        return super()._choice(Piece(piece.answer, finish_reason="length") if self._prompt_only else piece)

    def _content(self, piece: Piece) -> Json:
        answer, label = piece.answer, self._tokenizer.token_label
        echo, starts = self._echoes[self._indices[answer] // self._body.n] if self._echoes else ("", [])
        echoing = bool(self._echoes) and answer not in self._latest
        text = echo * echoing + piece.text
        if not self._scored:
            return {"text": text, "logprobs": None}
        entries = answer.request.prompt_logprobs * echoing + piece.logprobs
        unpredicted = [None] * echoing  # the first token of a prompt
        logprobs = {
            "tokens": [label(answer.prompt_ids[0])] * echoing + [label(entry.token) for entry in entries],
            "token_logprobs": [*unpredicted, *(_finite(entry.logprob) for entry in entries)],
            # This API lists the chosen token among the likeliest even when it is not one of them.
            "top_logprobs": [*unpredicted, *(self._top((*each.top, (each.token, each.logprob))) for each in entries)],
            "text_offset": starts * echoing + [len(echo) + offset for offset in piece.offsets],
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, pairs: Sequence[tuple[int, float]]) -> dict[str, float]:
        return {self._tokenizer.token_label(token): _finite(logprob) for token, logprob in pairs}


class ChatWording(_Wording):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Body, answers: Sequence[Answer], pipeline: Pipeline, model_name: str) -> None:
        super().__init__(body, answers, pipeline, model_name)
        self._last_call = dict.fromkeys(answers, -1)

    def opening(self) -> str:
        choice = {
            "delta": {"role": "assistant", "content": "", **_NO_REASONING},
            "logprobs": None,
            "finish_reason": None,
        }
        return "".join(event(self._head | {"choices": [{"index": i, **choice}]}) for i in self._indices.values())

    def _content(self, piece: Piece) -> Json:
        said = {"delta": self._delta(piece)} if self._body.stream else {"message": _message(piece)}
        return said | {"logprobs": self._logprobs(piece) if piece.logprobs else None}

    def _delta(self, piece: Piece) -> Json:
        delta: Json = _reasoning(piece.reasoning) if piece.reasoning else {}
        calls: dict[int, Json] = {}
        for kind, text in piece.parts:
            if kind == "call":
                self._last_call[piece.answer] += 1
                calls[self._last_call[piece.answer]] = _call(text, "")
            elif kind == "arguments":
                calls.setdefault(self._last_call[piece.answer], {"function": {}})["function"]["arguments"] = text
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        if piece.text or not delta:
            delta["content"] = piece.text
        return _NO_REASONING | delta

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            self._token(entry.token, entry.logprob) | {"top_logprobs": [self._token(*top) for top in entry.top]}
            for entry in piece.logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_label(token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _message(piece: Piece) -> Json:
    message = {"role": "assistant", "content": piece.text, "refusal": None, **_reasoning(piece.reasoning or None)}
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

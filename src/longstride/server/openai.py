"""OpenAI's wording of completions, chat completions and errors."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from longstride.server.bodies import Body
from longstride.server.reply import Json, event
from longstride.text.answer import Answer, Piece
from longstride.text.tokenizer import Tokenizer

_DONE = "data: [DONE]\n\n"


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}


class _Wording(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, answers: Sequence[Answer], tokenizer: Tokenizer, model_name: str) -> None:
        self.answers = answers
        self._body = body
        self._tokenizer = tokenizer
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def whole(self, pieces: list[Piece]) -> Json:
        choices = sorted(map(self._choice, pieces), key=lambda choice: choice["index"])
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def chunk(self, piece: Piece) -> str:
        return event(self._head | {"choices": [self._choice(piece)]})

    def closing(self) -> str:
        if not self._body.stream_options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, message: str) -> str:
        return event(error_body(message, 503)) + _DONE

    def _choice(self, piece: Piece) -> Json:
        choice = {
            "index": self._indices[piece.answer],
            **self._content(piece),
            "logprobs": self._logprobs(piece) if piece.logprobs else None,
            "finish_reason": piece.finish_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _usage(self) -> Json:
        prompt = sum(len(answer.prompt_ids) for answer in self.answers)
        completion = sum(answer.token_count for answer in self.answers)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class CompletionWording(_Wording):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        label = self._tokenizer.token_label
        return {
            "tokens": [label(entry.token) for entry in piece.logprobs],
            "token_logprobs": [_finite(entry.logprob) for entry in piece.logprobs],
            # This API lists the chosen token among the likeliest even when it is not one of them.
            "top_logprobs": [
                {label(token): _finite(logprob) for token, logprob in (*entry.top, (entry.token, entry.logprob))}
                for entry in piece.logprobs
            ],
            "text_offset": piece.offsets,
        }


class ChatWording(_Wording):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return event(self._head | {"choices": [{"index": index, **choice} for index in self._indices.values()]})

    def _content(self, piece: Piece) -> Json:
        if self._body.stream:
            return {"delta": {"content": piece.text}}
        return {"message": {"role": "assistant", "content": piece.text, "refusal": None}}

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


def _finite(logprob: float) -> float:
    """JSON has no infinity, so OpenAI's API says -9999 for a token that is all but impossible."""
    return logprob if logprob > -9999 else -9999.0

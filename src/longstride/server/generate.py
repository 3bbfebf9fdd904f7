"""SGLang's own route, /generate."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from longstride.engine.params import SamplingParams
from longstride.engine.request import TokenLogprobs
from longstride.errors import RequestError
from longstride.server.bodies import Body
from longstride.server.engine_thread import EngineThread
from longstride.server.openai import error_body
from longstride.server.reply import Json, Reply, event
from longstride.text.answer import Answer, Piece
from longstride.text.pipeline import Pipeline
from longstride.text.tokenizer import Tokenizer

_DONE = "data: [DONE]\n\n"
_REPEATS = 2048  # the most entries that a stream repeats for each new token

_Ids = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


class Sampling(Body):
    max_new_tokens: int | None = 128
    sampling_seed: int | None = None


class GenerateBody(BaseModel, strict=True):
    text: str | _Texts | None = None
    input_ids: _Ids | Annotated[list[_Ids], Field(fail_fast=True)] | None = None
    sampling_params: Sampling | Annotated[list[Sampling], Field(fail_fast=True)] | None = None
    rid: str | _Texts | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False

    @property
    def batched(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))

    @property
    def prompts(self) -> list[Any]:
        given: Any = self.input_ids if self.text is None else self.text
        if not (isinstance(given, str) or given) or None not in (self.text, self.input_ids):
            raise RequestError("give either text or input_ids")
        return given if self.batched else [given]

    def params(self, sampling: Sampling) -> SamplingParams:
        top = self.top_logprobs_num if self.return_logprob else None
        named = sampling.model_copy(update={"max_tokens": sampling.max_new_tokens, "seed": sampling.sampling_seed})
        return replace(named.sampling_params(top), prompt_logprobs=top if self.logprob_start_len >= 0 else None)


def add_routes(app: FastAPI, pipeline: Pipeline, engine: EngineThread) -> None:
    @app.post("/generate")
    def generate(body: GenerateBody) -> Response:
        prompts = body.prompts
        engine.check_size(len(prompts))
        samplings = _one_each("sampling_params", body.sampling_params or Sampling(), len(prompts))
        names = [name or uuid.uuid4().hex for name in _one_each("rid", body.rid, len(prompts))]
        answers = [
            pipeline.prepare(prompt, body.params(sampling), streamed=body.stream)
            for prompt, sampling in zip(prompts, samplings, strict=True)
        ]
        return Reply(engine, _Wording(body, answers, names, pipeline.tokenizer), streamed=body.stream, names=names)


def _one_each(field: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise RequestError(f"{field} has {len(value)} entries; give one for each of the {count} prompts, or no list")
    return value if isinstance(value, list) else [value] * count


class _Wording:
    """Every event has an answer's whole text so far."""

    def __init__(self, body: GenerateBody, answers: Sequence[Answer], names: list[str], tokenizer: Tokenizer) -> None:
        self.answers = answers
        self._body, self._names, self._tokenizer = body, names, tokenizer
        self._indices = {answer: index for index, answer in enumerate(answers)}
        self._so_far = [Piece(answer) for answer in answers]
        self._sent = [0] * len(answers)

    def whole(self, pieces: list[Piece]) -> Json | list[Json]:
        results = [self._result(piece) for piece in sorted(pieces, key=lambda piece: self._indices[piece.answer])]
        return results if self._body.batched else results[0]

    def opening(self) -> str:
        return ""

    def chunk(self, piece: Piece) -> str:
        index = self._indices[piece.answer]
        so_far, sent = self._so_far[index], self._sent[index]
        so_far.text += piece.text
        so_far.token_ids += piece.token_ids
        so_far.logprobs += piece.logprobs
        so_far.finish_reason = piece.finish_reason
        # A long answer's events grow sparser, or its cost would be the square of its length.
        scored = len(so_far.logprobs) + len(piece.answer.request.prompt_logprobs)
        entries = len(so_far.token_ids) + 4 * scored * (1 + self._body.top_logprobs_num)
        if sent and not piece.finish_reason and entries > _REPEATS * (len(so_far.token_ids) - sent):
            return ""
        self._sent[index] = len(so_far.token_ids)
        return event(self._result(so_far) | ({"index": index} if self._body.batched else {}))

    def closing(self) -> str:
        return _DONE

    def failure(self, message: str) -> str:
        return event(error_body(message, 503)) + _DONE

    def _result(self, piece: Piece) -> Json:
        answer = piece.answer
        meta = {
            "id": self._names[self._indices[answer]],
            "finish_reason": self._finish_reason(piece),
            "prompt_tokens": len(answer.prompt_ids),
            "completion_tokens": len(piece.token_ids),
            "cached_tokens": answer.request.cached_tokens,
        }
        if self._body.return_logprob:
            meta |= self._logprobs(piece)
        return {"text": piece.text, "output_ids": piece.token_ids, "meta_info": meta}

    def _finish_reason(self, piece: Piece) -> Json | None:
        if piece.finish_reason == "length":
            return {"type": "length", "length": len(piece.token_ids)}
        return {"type": "stop", "matched": piece.token_ids[-1]} if piece.finish_reason else None

    def _logprobs(self, piece: Piece) -> Json:
        """Nothing predicts the first token that is asked for, so it has a null."""
        prompt, start = piece.answer.prompt_ids, self._body.logprob_start_len
        first = [self._entry(token, None) for token in (prompt[start : start + 1] if start >= 0 else prompt[-1:])]
        scored = piece.answer.request.prompt_logprobs[max(start, 0) :]
        meta: Json = {
            "input_token_logprobs": first + [self._entry(entry.token, entry.logprob) for entry in scored],
            "output_token_logprobs": [self._entry(entry.token, entry.logprob) for entry in piece.logprobs],
        }
        if self._body.top_logprobs_num:
            meta["input_top_logprobs"] = [None] * len(first) + self._tops(scored)
            meta["output_top_logprobs"] = self._tops(piece.logprobs)
        return meta

    def _tops(self, entries: list[TokenLogprobs]) -> list[list[tuple[object, ...]]]:
        return [[self._entry(*pair) for pair in entry.top] for entry in entries]

    def _entry(self, token: int, logprob: float | None) -> tuple[object, ...]:
        text = self._tokenizer.token_label(token) if self._body.return_text_in_logprobs else None
        return None if logprob is None else max(-9999.0, logprob), token, text

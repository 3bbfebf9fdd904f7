"""SGLang's own route, /generate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from fastapi import FastAPI, Response

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import TokenLogprobs
from longstride.errors import RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.server.async_engine import AsyncEngine
from longstride.server.common.encoding import Json, event
from longstride.server.common.reply import Reply
from longstride.server.common.sampling_request import SamplingBody, joined_salt
from longstride.server.json_object import Items, Strict
from longstride.server.openai.formatter import KEEP_ALIVE, error_body, meta_info, new_id
from longstride.server.tenant import Tenant

_DONE = "data: [DONE]\n\n"
_REPEATS = 2048  # the most entries that a stream repeats for each new token


class Sampling(SamplingBody):
    max_tokens: int | None = 128

    @property
    def prompt_only(self) -> bool:
        return self.max_completion_tokens == 0


class GenerateBody(Strict):
    section: ClassVar[str] = "generate"

    text: str | Items[str] | None = None
    input_ids: Items[int] | Items[Items[int]] | None = None
    sampling_params: Sampling | Items[Sampling] = Sampling()
    rid: str | Items[str] = ""
    cache_salt: str | Items[str | None] | None = None
    extra_key: str | Items[str | None] | None = None
    max_thinking_tokens: int | None = None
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
        if given in (None, []) or None not in (self.text, self.input_ids):
            raise RequestError("give either text or input_ids")
        return given if self.batched else [given]

    @property
    def samplings(self) -> list[Sampling]:
        """Each prompt's, with the settings that SGLang takes beside `sampling_params`."""
        count = len(self.prompts)
        samplings = _one_each("sampling_params", self.sampling_params, count)
        salts = _one_each("cache_salt", self.cache_salt, count)
        keys = _one_each("extra_key", self.extra_key, count)
        merged = []
        for sampling, salt, key in zip(samplings, salts, keys, strict=True):
            update: Json = {"cache_salt": joined_salt(salt, key, sampling.cache_salt)}
            if self.max_thinking_tokens is not None:
                if sampling.thinking_budget not in (None, self.max_thinking_tokens):
                    raise RequestError("max_thinking_tokens and sampling_params give different budgets; give one")
                update["thinking_budget"] = self.max_thinking_tokens
            merged.append(sampling.model_copy(update=update))
        return merged

    def params(self, sampling: Sampling) -> SamplingParams:
        """The engine always samples, so a request for the prompt alone gets one token that is not shown."""
        top = self.top_logprobs_num if self.return_logprob else None
        sampling = sampling.model_copy(update={"max_completion_tokens": 1}) if sampling.prompt_only else sampling
        prompt_top = top if self.logprob_start_len >= 0 else None
        return replace(sampling.sampling_params(), logprobs=top, prompt_logprobs=prompt_top)


class _Tag(NamedTuple):
    place: int
    name: str
    prompt_only: bool


def add_routes(app: FastAPI, pipeline: FrontEnd, engine: AsyncEngine) -> None:
    @app.post("/generate")
    def generate(body: GenerateBody, tenant: Tenant) -> Response:
        prompts, tags = body.prompts, dict[OutputState, _Tag]()
        names = _one_each("rid", body.rid, len(prompts))
        engine.admission.check_fits(len(prompts))
        samplings = body.samplings
        params = [body.params(sampling) for sampling in samplings]
        engine.admission.check_fits(sum(each.n for each in params))
        batch = pipeline.inputs.prepare_batch(zip(prompts, params, strict=True), stream=body.stream, tenant=tenant)
        for choices, sampling, name in zip(batch, samplings, names, strict=True):
            for answer in choices:
                tags[answer] = _Tag(len(tags), name or new_id(""), sampling.prompt_only)
        wording = _Wording(body, tags, pipeline)
        return Reply(engine, wording, streamed=body.stream, names={tag.name for tag in tags.values()})


def _one_each(field: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise RequestError(f"{field} has {len(value)} entries; give one for each of the {count} prompts, or no list")
    return value if isinstance(value, list) else [value] * count


class _Wording:
    """Every event has an answer's whole text so far."""

    def __init__(self, body: GenerateBody, tags: Mapping[OutputState, _Tag], pipeline: FrontEnd) -> None:
        self.answers: Sequence[OutputState] = list(tags)
        self._body, self._tags, self._pipeline = body, tags, pipeline
        self._several = body.batched or len(tags) > 1
        self._so_far = {answer: OutputDelta(answer) for answer in tags}
        self._sent = dict.fromkeys(tags, 0)

    def whole(self, pieces: list[OutputDelta]) -> Json | list[Json]:
        results = [self._result(piece) for piece in sorted(pieces, key=lambda piece: self._tags[piece.state])]
        return results if self._several else results[0]

    def opening(self) -> str:
        return ""

    def chunk(self, piece: OutputDelta) -> str:
        answer = piece.state
        so_far, sent = self._so_far[answer], self._sent[answer]
        so_far.text += piece.text
        so_far.token_ids += piece.token_ids
        so_far.logprobs += piece.logprobs
        so_far.finish_reason, so_far.num_output_tokens, so_far.num_decode_steps = (
            piece.finish_reason,
            piece.num_output_tokens,
            piece.num_decode_steps,
        )
        # Events grow sparser in a long answer, or its cost would be the square of its length, and for a late reader.
        scored = len(so_far.logprobs) + len(answer.prompt_logprobs)
        size = len(so_far.token_ids) + 4 * scored * (1 + self._body.top_logprobs_num)
        stride = max(size / _REPEATS, (answer.num_output_tokens - piece.num_output_tokens) / 4)
        if sent and not piece.finish_reason and piece.num_output_tokens - sent < stride:
            return ""
        self._sent[answer] = piece.num_output_tokens
        return event(self._result(so_far) | ({"index": self._tags[answer].place} if self._several else {}))

    def closing(self) -> str:
        return _DONE

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def failure(self, message: str, status: int) -> str:
        return event(error_body(message, status)) + _DONE

    def _result(self, piece: OutputDelta) -> Json:
        tag = self._tags[piece.state]
        piece = OutputDelta(piece.state, finish_reason="length") if tag.prompt_only else piece
        meta = meta_info(piece, self._pipeline) | {"id": tag.name, "finish_reason": _finish_reason(piece)}
        if self._body.return_logprob:
            meta |= self._logprobs(piece)
        return {"text": piece.text, "output_ids": piece.token_ids, "meta_info": meta}

    def _logprobs(self, piece: OutputDelta) -> Json:
        """Nothing predicts the first token that is asked for, so it has a null."""
        prompt, start = piece.state.prompt_token_ids, self._body.logprob_start_len
        first = [self._triple(token, None) for token in (prompt[start : start + 1] if start >= 0 else prompt[-1:])]
        scored = piece.state.prompt_logprobs[max(start, 0) :]
        meta: Json = {
            "input_token_logprobs": first + [self._triple(entry.token, entry.logprob) for entry in scored],
            "output_token_logprobs": [self._triple(entry.token, entry.logprob) for entry in piece.logprobs],
        }
        if self._body.top_logprobs_num:
            meta["input_top_logprobs"] = [None] * len(first) + self._tops(scored)
            meta["output_top_logprobs"] = self._tops(piece.logprobs)
        return meta

    def _tops(self, entries: list[TokenLogprobs]) -> list[list[tuple[object, ...]]]:
        return [[self._triple(*pair) for pair in entry.top] for entry in entries]

    def _triple(self, token: int, logprob: float | None) -> tuple[object, ...]:
        text = self._pipeline.tokenizer.token_label(token) if self._body.return_text_in_logprobs else None
        return None if logprob is None else max(-9999.0, logprob), token, text


def _finish_reason(piece: OutputDelta) -> Json | None:
    if piece.finish_reason == "length":
        return {"type": "length", "length": len(piece.token_ids)}
    return {"type": "stop", "matched": piece.state.stop_string or piece.token_ids[-1]} if piece.finish_reason else None

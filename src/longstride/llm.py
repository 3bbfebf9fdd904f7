"""The Python API."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import TokenLogprobs
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd, Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import ToolCall, tool_calls
from longstride.frontend.tools import read_tools
from longstride.startup.tp_worker import run_if_tp_worker

log = logging.getLogger("longstride")

Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "tool_calls" or "error"
    logprobs: list[TokenLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None = None  # why it could not go on: its limits left no token, or its schema proved too costly


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs] | None  # for each prompt token after the first
    outputs: list[Output]
    cached_tokens: int = field(compare=False)  # of the prompt; it changes nothing in the answer


class LLM:
    """A model loaded in this process, from a hub name, a folder or a GGUF file. Every engine flag is a keyword."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        options = EngineOptions.from_keywords(engine_flags)
        run_if_tp_worker(os.fspath(model), options)  # under torchrun, a script goes on only on rank 0
        self._pipeline = FrontEnd(os.fspath(model), options, chat_template)
        self._lock = threading.RLock()  # a signal handler may call close() on the thread that is generating
        self._closed = False

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Result]:
        """Continues a text, a list of token ids, or several of either as one batch. Gives a result a prompt."""
        return self._run(_batch(prompts), sampling_params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Answers a conversation, or several as one batch. Gives a result a conversation."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        offered = read_tools(tools or (), tool_choice)
        chats = [Chat(conversation, chat_template_kwargs, offered) for conversation in conversations]
        return self._run(chats, sampling_params)

    def close(self) -> None:
        """Gives back the weights and caches now, without waiting for garbage collection."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._pipeline.abort_all()
                self._pipeline.client.close()

    def _run(self, batch: Sequence[Prompt | Chat], sampling_params: object) -> list[Result]:
        pairs = zip(batch, _one_each(sampling_params, len(batch)), strict=True)
        pieces: dict[OutputState, OutputDelta] = {}
        with self._lock:
            if self._closed:
                raise LongstrideError("this LLM is closed; make a new one")
            groups = [self._pipeline.choices(prompt, params) for prompt, params in pairs]
            answers = [answer for group in groups for answer in group]
            self._pipeline.run(answers, lambda piece: pieces.setdefault(piece.state, piece))
        if len(pieces) < len(answers):
            raise LongstrideError("a signal handler ended this call by using or closing its LLM")
        return [_result([pieces[answer] for answer in group]) for group in groups]


def _batch(prompts: object) -> list[Prompt]:
    whole = _text_or_list(prompts)
    if isinstance(whole, str) or (whole and isinstance(whole[0], Integral)):
        return [whole]
    return [_text_or_list(prompt) for prompt in whole]


def _text_or_list(value: Any) -> str | list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # arrays and tensors
    if isinstance(value, str):
        return value
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes):
        raise RequestError(f"a prompt must be a string or a list of token ids, not {type(value).__name__}")
    return list(value)


def _one_each(params: object, count: int) -> Sequence[SamplingParams]:
    if isinstance(params, SamplingParams | None):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or [isinstance(each, SamplingParams) for each in params] != [True] * count:
        raise RequestError(f"sampling_params must be one SamplingParams, or a list of {count}: one for each prompt")
    return params


def _result(choices: list[OutputDelta]) -> Result:
    answer = choices[0].state
    return Result(
        prompt_token_ids=answer.prompt_ids,
        prompt_logprobs=None if answer.params.prompt_logprobs is None else answer.prompt_logprobs,
        outputs=[_output(piece) for piece in choices],
        cached_tokens=answer.cached_tokens,
    )


def _output(piece: OutputDelta) -> Output:
    assert piece.finish_reason is not None
    error = None
    if piece.finish_reason == "error":
        error = str(piece.state.failure)
        log.warning("An answer was ended early: %s", error)
    logprobs, calls = piece.logprobs or None, tool_calls(piece.parts)
    return Output(piece.text, piece.token_ids, piece.finish_reason, logprobs, piece.reasoning, calls, error)

"""The Python API: offline inference with an engine in this process."""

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
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import AnyPrompt, Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.parsers.parts import ToolCall, tool_calls
from longstride.frontend.tool_calling.tools import read_tools
from longstride.startup.tp_worker import run_if_tp_worker

log = logging.getLogger("longstride")

Conversation = Sequence[Mapping[str, Any]]
PromptDict = Mapping[str, Any]  # as in vLLM: `prompt` or `prompt_token_ids`, and perhaps `multi_modal_data`


@dataclass(frozen=True)
class Output:
    """One completion of a prompt."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "tool_calls" or "error"
    logprobs: list[TokenLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall]
    error: str | None = None  # why it could not go on: its limits left no token, or its schema proved too costly


@dataclass(frozen=True)
class Result:
    """A prompt and its `n` completions."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs] | None  # for each prompt token after the first
    outputs: list[Output]
    cached_tokens: int = field(compare=False)  # of the prompt; they change nothing in the outputs


class LLM:
    """A model loaded in this process, from a hub name, a folder or a GGUF file. Every engine flag is a keyword."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        model = os.fspath(model)
        options = EngineOptions.from_keywords(engine_flags)
        run_if_tp_worker(model, options)  # under torchrun, a script goes on only on rank 0

        self._front_end = FrontEnd(model, options, chat_template)
        self._lock = threading.RLock()  # a signal handler may call close() on the thread that is generating
        self._is_closed = False

    def generate(
        self,
        prompts: Prompt | PromptDict | Sequence[Prompt | PromptDict],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Result]:
        """Completes a text, a list of token ids, a dict with images, or a batch of these. Each prompt gets a result."""
        return self._run(_as_prompts(prompts), sampling_params)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Writes the next message of a conversation, or of several as one batch. Each conversation gets a result."""
        offered_tools = read_tools(tools or (), tool_choice)
        chats = [Chat(each, chat_template_kwargs, offered_tools) for each in _as_conversations(messages)]
        return self._run(chats, sampling_params)

    def close(self) -> None:
        """Frees the weights and caches now, without waiting for garbage collection."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._front_end.outputs.abort_all()
            self._front_end.client.close()

    def _run(self, prompts: Sequence[AnyPrompt], sampling_params: object) -> list[Result]:
        all_params = _params_for_each_prompt(sampling_params, len(prompts))
        choices_by_prompt: list[list[OutputState]] = []
        states: list[OutputState] = []
        deltas: list[OutputDelta] = []

        with self._lock:
            if self._is_closed:
                raise LongstrideError("this LLM is closed; make a new one")
            for prompt, params in zip(prompts, all_params, strict=True):
                choices = self._front_end.inputs.prepare(prompt, params)
                choices_by_prompt.append(choices)
                states += choices
            self._front_end.run(states, deltas.append)

        if len(deltas) < len(states):
            raise LongstrideError("a signal handler ended this call by using or closing its LLM")
        delta_by_state = {delta.state: delta for delta in deltas}
        return [_make_result(choices, delta_by_state) for choices in choices_by_prompt]


def _as_prompts(prompts: object) -> list[AnyPrompt]:
    """Returns a batch, whether one prompt or several were given."""
    if isinstance(prompts, Mapping):
        return [_read_prompt_dict(prompts)]
    items = _as_text_or_list(prompts)
    if isinstance(items, str):
        return [items]
    if items and isinstance(items[0], Integral):
        return [items]
    return [_read_prompt_dict(each) if isinstance(each, Mapping) else _as_text_or_list(each) for each in items]


def _read_prompt_dict(fields: PromptDict) -> Prompt | ImagePrompt:
    keys = fields.keys() - {"multi_modal_data"}
    if keys not in ({"prompt"}, {"prompt_token_ids"}):
        raise RequestError(
            "a prompt must be a string or a list of token ids, or a dict with one of them as prompt or "
            "prompt_token_ids, and no other key but multi_modal_data"
        )
    prompt = _as_text_or_list(fields[keys.pop()])

    media = fields.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise RequestError('multi_modal_data must look like {"image": ...}; video and audio are not supported')
    images = media.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    return ImagePrompt(prompt, images) if images else prompt


def _as_text_or_list(value: Any) -> str | list[Any]:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise RequestError(f"a prompt must be a string or a list of token ids, not {type(value).__name__}")
    return list(value)


def _as_conversations(messages: Any) -> Sequence[Any]:
    """Returns a batch, whether one conversation or several were given."""
    has_items = isinstance(messages, list | tuple) and len(messages) > 0
    if has_items and isinstance(messages[0], list | tuple):
        return list(messages)
    return [messages]


def _params_for_each_prompt(params: object, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * num_prompts

    if isinstance(params, Sequence) and len(params) == num_prompts:
        are_all_params = all(isinstance(each, SamplingParams) for each in params)
        if are_all_params:
            return params
    raise RequestError(f"sampling_params must be one SamplingParams, or a list of {num_prompts}: one for each prompt")


def _make_result(choices: list[OutputState], delta_by_state: Mapping[OutputState, OutputDelta]) -> Result:
    first = choices[0]
    wants_prompt_logprobs = first.params.prompt_logprobs is not None
    return Result(
        prompt_token_ids=list(first.prompt_token_ids),
        prompt_logprobs=first.prompt_logprobs if wants_prompt_logprobs else None,
        outputs=[_make_output(delta_by_state[state]) for state in choices],
        cached_tokens=first.num_cached_tokens,
    )


def _make_output(delta: OutputDelta) -> Output:
    """The one delta of an output that is not streamed holds all of it."""
    assert delta.finish_reason is not None
    error = None
    if delta.finish_reason == "error":
        error = str(delta.state.error)
        log.warning("An output was ended early: %s", error)

    return Output(
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        logprobs=delta.logprobs or None,
        reasoning=delta.reasoning,
        tool_calls=tool_calls(delta.parts),
        error=error,
    )

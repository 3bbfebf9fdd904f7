"""The `LLM` class, which has the shape of vLLM's."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import AnyPrompt, Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.tool_calling.tools import read_tools
from longstride.llm.arguments import (
    Conversation,
    PromptDict,
    as_conversations,
    as_prompts,
    params_for_each_prompt,
    with_priorities,
)
from longstride.llm.lora import AdapterCache, LoraRequests
from longstride.llm.progress import progress_bar
from longstride.llm.results import Result, make_result
from longstride.llm.tokenizer import LibraryTokenizer
from longstride.startup.tp_worker import run_if_tp_worker


class LLM:
    """A model loaded in this process, from a hub name, a folder or a GGUF file. Every engine flag is a keyword."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        model = os.fspath(model)
        options = EngineOptions.from_keywords(engine_flags)
        run_if_tp_worker(model, options)  # under torchrun, a script goes on only on rank 0

        self._front_end = FrontEnd(model, options, chat_template)
        self._adapters = AdapterCache(self._front_end.adapters, self._front_end.options)
        self._lock = threading.RLock()  # a signal handler may call close() on the thread that is generating
        self._is_closed = False
        self._tokenizer = LibraryTokenizer(self._front_end.tokenizer, self._front_end.info.vocab_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_tokenizer(self) -> LibraryTokenizer:
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the values that unset sampling fields take."""
        defaults: dict[str, Any] = self._front_end.info.sampling_defaults
        return SamplingParams(**defaults)

    def generate(
        self,
        prompts: Prompt | PromptDict | Sequence[Prompt | PromptDict],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
        priority: Sequence[int] | None = None,
    ) -> list[Result]:
        """Completes a text, a list of token ids, a dict with images, or a batch of these. Each prompt gets a result."""
        batch = as_prompts(prompts)
        all_params = params_for_each_prompt(sampling_params, len(batch))
        if priority is not None:
            all_params = with_priorities(all_params, priority)
        return self._run(batch, all_params, lora_request, show_progress=bool(use_tqdm))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
    ) -> list[Result]:
        """Writes the next message of a conversation, or of several as one batch. Each conversation gets a result."""
        offered_tools = read_tools(tools or (), tool_choice)
        chats = [Chat(each, chat_template_kwargs, offered_tools) for each in as_conversations(messages)]
        all_params = params_for_each_prompt(sampling_params, len(chats))
        return self._run(chats, all_params, lora_request, show_progress=bool(use_tqdm))

    def close(self) -> None:
        """Frees the weights and caches now, without waiting for garbage collection."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._front_end.outputs.abort_all()
            self._front_end.client.close()

    def _run(
        self,
        prompts: Sequence[AnyPrompt],
        all_params: Sequence[SamplingParams],
        lora_request: LoraRequests,
        *,
        show_progress: bool,
    ) -> list[Result]:
        choices_by_prompt: list[list[OutputState]] = []
        states: list[OutputState] = []
        deltas: dict[OutputState, OutputDelta] = {}

        def keep(delta: OutputDelta) -> None:
            deltas[delta.state] = delta
            advance()

        with self._lock:
            if self._is_closed:
                raise LongstrideError("this LLM is closed; make a new one")
            adapters = self._adapters.for_each_prompt(lora_request, len(prompts))
            for prompt, params, adapter in zip(prompts, all_params, adapters, strict=True):
                choices = self._front_end.inputs.with_adapter(adapter).prepare(prompt, params)
                choices_by_prompt.append(choices)
                states += choices
            with progress_bar(len(states), is_wanted=show_progress) as advance:
                self._front_end.run(states, keep)

        if len(deltas) < len(states):
            raise LongstrideError("a signal handler ended this call by using or closing its LLM")

        results = []
        for prompt, choices in zip(prompts, choices_by_prompt, strict=True):
            text = self._prompt_text(prompt, choices[0].prompt_token_ids)
            results.append(make_result(text, choices, deltas, self._front_end.tokenizer))
        return results

    def _prompt_text(self, prompt: AnyPrompt, token_ids: Sequence[int]) -> str | None:
        if isinstance(prompt, Chat):
            return self._tokenizer.decode(token_ids)
        given = prompt.prompt if isinstance(prompt, ImagePrompt) else prompt
        return given if isinstance(given, str) else None

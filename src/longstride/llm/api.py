"""The `LLM` class, which has the shape of vLLM's."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import Control, Sleep
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.engine_control import wake_up_command
from longstride.frontend.input_processor import AnyPrompt, Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.pooling.embedder import EmbeddingParams
from longstride.frontend.signals import deferred_signals
from longstride.frontend.tool_calling.tools import read_tools
from longstride.llm.arguments import (
    Conversation,
    PromptDict,
    Weights,
    as_conversations,
    as_one_prompt,
    as_prompts,
    as_update,
    split_rollouts,
)
from longstride.llm.loaded_model import LoadedModel
from longstride.llm.lora import LoRARequest, LoraRequests
from longstride.llm.pooling import EmbeddingOutput, PoolingParams, PoolingResult, ScoringOutput, read_dimensions
from longstride.llm.progress import progress_bar
from longstride.llm.results import RequestOutput, ResultBuilder
from longstride.llm.sampling import params_for_each_prompt, with_priorities

_ENDED_BY_SIGNAL = "a signal handler ended this call by using or closing its LLM"


class LLM(LoadedModel):
    """A model loaded in this process, from a hub name, a folder or a GGUF file. Every engine flag is a keyword."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        super().__init__(model, chat_template, engine_flags)
        self._lock = threading.RLock()  # a signal handler may call close() on the thread that is generating
        self._is_sleeping = False
        self._stream: ResultBuilder | None = None  # the one whose requests the engine has

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: Prompt | PromptDict | Sequence[Prompt | PromptDict],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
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
        continue_final_message: bool = False,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
    ) -> list[RequestOutput]:
        """Writes the next message of a conversation, or of several as one batch. Each conversation gets a result."""
        offered_tools = read_tools(tools or (), tool_choice)
        conversations = as_conversations(messages)
        chats = [Chat(each, chat_template_kwargs, offered_tools, continue_final_message) for each in conversations]
        all_params = params_for_each_prompt(sampling_params, len(chats))
        return self._run(chats, all_params, lora_request, show_progress=bool(use_tqdm))

    def stream(
        self,
        prompt: Prompt | PromptDict,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[RequestOutput]:
        """Yields one prompt's result so far after each step. Any other call that uses the engine ends the stream."""
        return self._run_stream(self._prepare_stream(as_one_prompt(prompt), sampling_params, lora_request))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> Iterator[RequestOutput]:
        """Does what `stream` does, for the next message of one conversation."""
        chat = Chat(messages, chat_template_kwargs, read_tools(tools or (), tool_choice))
        return self._run_stream(self._prepare_stream(chat, sampling_params, lora_request))

    def score_rollouts(
        self,
        rollouts: Sequence[Sequence[int]],
        prompt_lengths: Sequence[int],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
    ) -> list[RequestOutput]:
        """Returns each rollout's tokens after its prompt as an output, with the logprobs that sampling them gives."""
        prompts, all_params = split_rollouts(rollouts, prompt_lengths, sampling_params)
        return self._run(prompts, all_params, lora_request, show_progress=bool(use_tqdm))

    def embed(
        self,
        prompts: Prompt | PromptDict | Sequence[Prompt | PromptDict],
        *,
        dimensions: int | None = None,
        pooling_params: PoolingParams | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
    ) -> list[PoolingResult[EmbeddingOutput]]:
        """Embeds a text, a list of token ids, or a batch of these, with an embedding model."""
        params = EmbeddingParams(
            dimensions=read_dimensions(dimensions, pooling_params),
            prompt_name=prompt_name,
            truncate_prompt_tokens=truncate_prompt_tokens,
        )
        call = self._prepare_embeddings(prompts, params, lora_request)
        return call.results(self._run_prefills(call.states, show_progress=bool(use_tqdm)))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
    ) -> list[PoolingResult[ScoringOutput]]:
        """Scores each document with a reranker, against one query or against its own."""
        call = self._prepare_scores(queries, documents, instruction, lora_request)
        return call.results(self._run_prefills(call.states, show_progress=bool(use_tqdm)))

    def update_weights(self, weights: Weights) -> None:
        """Replaces every weight in place, from a folder or a state dict. If it raises, the old ones stay."""
        self._control(as_update(weights))

    def sleep(self, level: int = 1) -> None:
        """Frees the caches, and moves the weights from a GPU to host memory, whatever vLLM's `level` is."""
        with self._lock, deferred_signals():
            self._control(Sleep())
            self._is_sleeping = True

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Ends a sleep. With the tags ["weights"] only those come back, so that they can be updated."""
        command = wake_up_command(tags)
        with self._lock, deferred_signals():
            self._control(command)
            self._is_sleeping = self._is_sleeping and command.weights_only

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix."""
        with self._engine_to_itself():
            self._front_end.client.flush_cache()

    def close(self) -> None:
        """Frees the weights and caches now, without waiting for garbage collection."""
        with self._lock:
            self._stream = None
            self._close_engine()

    @contextmanager
    def _engine_to_itself(self) -> Iterator[None]:
        with self._lock:
            self._check_open()
            self._stream = None
            self._front_end.outputs.abort_all()
            yield

    def _check_awake(self) -> None:
        if self._is_sleeping:
            raise LongstrideError("this LLM is asleep; call wake_up() first")

    def _control(self, command: Control) -> None:
        client = self._front_end.client
        with self._engine_to_itself(), deferred_signals():
            client.control(command)
            error = client.stats().control_error
        if error:
            raise RequestError(error)

    def _run(
        self,
        prompts: Sequence[AnyPrompt],
        all_params: Sequence[SamplingParams],
        lora_request: LoraRequests,
        *,
        show_progress: bool,
    ) -> list[RequestOutput]:
        builder_of: dict[OutputState, ResultBuilder] = {}

        def keep(delta: OutputDelta) -> None:
            builder_of[delta.state].add(delta)
            advance()

        with self._engine_to_itself():
            self._check_awake()
            builders = self._prepare(prompts, all_params, lora_request, stream=False)
            for builder in builders:
                builder_of.update(dict.fromkeys(builder.choices, builder))
            with progress_bar(len(builder_of), is_wanted=show_progress) as advance:
                self._front_end.run(list(builder_of), keep)

        if not all(builder.is_finished for builder in builders):
            raise LongstrideError(_ENDED_BY_SIGNAL)
        return [builder.take_result() for builder in builders]

    def _run_prefills(self, states: list[OutputState], *, show_progress: bool) -> dict[OutputState, OutputDelta]:
        """Returns each request's only delta."""
        deltas: dict[OutputState, OutputDelta] = {}

        def keep(delta: OutputDelta) -> None:
            deltas[delta.state] = delta
            advance()

        with self._engine_to_itself():
            self._check_awake()
            with progress_bar(len(states), is_wanted=show_progress) as advance:
                self._front_end.run(states, keep)

        if len(deltas) < len(states):
            raise LongstrideError(_ENDED_BY_SIGNAL)
        return deltas

    def _run_stream(self, builder: ResultBuilder) -> Iterator[RequestOutput]:
        """It holds the lock only during a step, so a stream that is left unfinished blocks nobody."""
        outputs = self._front_end.outputs
        try:
            with self._engine_to_itself(), deferred_signals():
                self._check_awake()
                self._stream = builder
                self._submit(builder.choices)

            while not builder.is_finished:
                deltas = self._step_stream(builder)
                for delta in deltas:
                    builder.add(delta)
                if deltas and builder.has_result:
                    yield builder.take_result()
        finally:
            with self._lock:
                if self._stream is builder:
                    self._stream = None
                    outputs.abort_all()

    def _step_stream(self, builder: ResultBuilder) -> list[OutputDelta]:
        deltas: list[OutputDelta] = []
        with self._lock, deferred_signals():
            if self._stream is not builder:
                raise LongstrideError("another call to this LLM has ended the stream; AsyncLLM runs several at once")
            self._front_end.step(deltas.append)
        return deltas

"""The `AsyncLLM` class, whose streams share the engine's steps as a server's requests do."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from longstride.config.sampling_params import SamplingParams
from longstride.errors import GenerationError, LongstrideError, RequestError
from longstride.frontend.chat.request import Chat
from longstride.frontend.engine_control import EngineControl, PauseMode
from longstride.frontend.input_processor import AnyPrompt, Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.pooling.embedder import EmbeddingParams
from longstride.frontend.tool_calling.tools import read_tools
from longstride.llm.arguments import Conversation, PromptDict, Weights, as_one_prompt, as_update
from longstride.llm.engine_thread import EngineThread, Inbox
from longstride.llm.loaded_model import LoadedModel
from longstride.llm.lora import LoRARequest, LoraRequests
from longstride.llm.pooling import EmbeddingOutput, PoolingResult, ScoringOutput
from longstride.llm.results import RequestOutput, ResultBuilder


class AsyncLLM(LoadedModel):
    """A model loaded in this process, for one event loop. It takes the arguments of `LLM`."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        super().__init__(model, chat_template, engine_flags)
        self._thread = EngineThread(self._front_end)
        self._control = EngineControl(self._front_end, self._thread)
        self._choices_by_id: dict[str, list[OutputState]] = {}
        self._is_closing = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def generate(
        self,
        prompt: Prompt | PromptDict,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields a prompt's result so far whenever it has grown. Closing or cancelling the stream aborts it."""
        return self._run_stream(as_one_prompt(prompt), copy(sampling_params), request_id, lora_request)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Does what `generate` does, for the next message of a conversation."""
        chat = Chat(messages, chat_template_kwargs, read_tools(tools or (), tool_choice))
        return self._run_stream(chat, copy(sampling_params), request_id, lora_request)

    async def embed(
        self,
        prompts: Prompt | PromptDict | Sequence[Prompt | PromptDict],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoraRequests = None,
    ) -> list[PoolingResult[EmbeddingOutput]]:
        """Does what `LLM.embed` does."""
        params = EmbeddingParams(
            dimensions=dimensions, prompt_name=prompt_name, truncate_prompt_tokens=truncate_prompt_tokens
        )
        call = await asyncio.to_thread(self._prepare_embeddings, prompts, params, lora_request)
        return call.results(await self._run_prefills(call.states))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        lora_request: LoraRequests = None,
    ) -> list[PoolingResult[ScoringOutput]]:
        """Does what `LLM.score` does."""
        call = await asyncio.to_thread(self._prepare_scores, queries, documents, instruction, lora_request)
        return call.results(await self._run_prefills(call.states))

    async def abort(self, request_id: str) -> None:
        """Ends a stream, whose last result has its output so far. It ignores an id that is not open."""
        self._check_open()
        await self._thread.abort_with_outputs(self._choices_by_id.get(request_id, ()))

    async def pause_generation(self, mode: PauseMode = "abort") -> None:
        """Stops generating. Open streams end at once ("abort"), finish first ("wait"), or go on later ("keep")."""
        self._check_open()
        await self._control.pause(mode)

    async def resume_generation(self) -> None:
        self._check_open()
        await self._control.resume()

    async def update_weights(self, weights: Weights) -> None:
        """Does what `LLM.update_weights` does, once the open streams have finished or been paused."""
        self._check_open()
        await self._control.update_weights(as_update(weights), version=None)

    async def sleep(self, level: int = 1) -> None:
        """Does what `LLM.sleep` does, once the open streams have finished or been paused. New streams wait."""
        self._check_open()
        await self._control.sleep()

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._check_open()
        await self._control.wake_up(tags)

    async def close(self) -> None:
        """Fails the open streams, and frees the weights and caches."""
        if not self._is_closing:
            self._is_closing = True
            await asyncio.shield(asyncio.wrap_future(self._thread.stop(self._close_engine, _closed_error())))

    def shutdown(self) -> None:
        """Does what `close` does, and blocks the event loop meanwhile."""
        if not self._is_closing:
            self._is_closing = True
            self._thread.stop(self._close_engine, _closed_error()).result()

    def _check_open(self) -> None:
        if self._is_closing:
            raise _closed_error()

    async def _run_stream(
        self, prompt: AnyPrompt, params: SamplingParams | None, request_id: str | None, lora: LoRARequest | None
    ) -> AsyncGenerator[RequestOutput, None]:
        """It reads `params` late and on another thread, so they must be a copy that nobody assigns to."""
        builder = await asyncio.to_thread(self._prepare_stream, prompt, params, lora)
        self._check_open()
        choices = builder.choices
        request_id = request_id or f"request-{choices[0].request.request_id}"
        if request_id in self._choices_by_id:
            raise RequestError(f"the request_id {request_id!r} is in use; give each open request its own")

        self._choices_by_id[request_id] = choices
        try:
            async with self._running(choices) as inbox:
                while not builder.is_finished:
                    await _add_waiting_deltas(inbox, builder)
                    if builder.has_result:
                        yield replace(builder.take_result(), request_id=request_id)
        finally:
            del self._choices_by_id[request_id]

    async def _run_prefills(self, states: list[OutputState]) -> dict[OutputState, OutputDelta]:
        """Returns each request's only delta."""
        self._check_open()
        deltas: dict[OutputState, OutputDelta] = {}
        async with self._running(states) as inbox:
            while len(deltas) < len(states):
                delta = _checked_delta(await inbox.get())
                if delta.finish_reason == "abort":
                    raise LongstrideError("a pause has aborted this call; make it again")
                deltas[delta.state] = delta
        return deltas

    @asynccontextmanager
    async def _running(self, states: list[OutputState]) -> AsyncIterator[Inbox]:
        """Submits requests, and gives the queue of their deltas. Leaving early aborts them."""
        inbox: Inbox = asyncio.Queue()
        self._thread.inboxes.update(dict.fromkeys(states, inbox))
        try:
            await self._thread.call(partial(self._submit, states))
            yield inbox
        except BaseException:
            if not self._is_closing:
                self._thread.start(partial(self._front_end.outputs.abort_with_outputs, states))
            raise
        finally:
            for state in states:
                del self._thread.inboxes[state]


async def _add_waiting_deltas(inbox: Inbox, builder: ResultBuilder) -> None:
    """Waits for at least one. A reader that lags thus gets one result for several steps."""
    builder.add(_checked_delta(await inbox.get()))
    while not inbox.empty() and not builder.is_finished:
        builder.add(_checked_delta(inbox.get_nowait()))


def _checked_delta(item: OutputDelta | Exception) -> OutputDelta:
    if isinstance(item, Exception):
        raise item
    if item.finish_reason and isinstance(item.state.error, GenerationError):
        raise item.state.error
    return item


def _closed_error() -> LongstrideError:
    return LongstrideError("this AsyncLLM is closed; make a new one")

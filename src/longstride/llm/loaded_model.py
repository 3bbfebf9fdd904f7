"""What the library's classes have in common: a loaded model, and the way from a prompt to its requests."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.frontend.chat.request import Chat
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import AnyPrompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.pooling.embedder import EmbeddingParams
from longstride.llm.engine_args import EngineArgs
from longstride.llm.lora import AdapterCache, LoRARequest, LoraRequests
from longstride.llm.pooling import EmbeddingOutput, PoolingCall, ScoringOutput, as_embedding_inputs, as_pairs
from longstride.llm.results import ResultBuilder
from longstride.llm.sampling import params_for_each_prompt
from longstride.llm.tokenizer import LibraryTokenizer
from longstride.startup.tp_worker import run_if_tp_worker


class LoadedModel:
    """Holds a front end whose engine is in this process."""

    def __init__(
        self, model: str | os.PathLike[str], chat_template: str | Path | None, engine_flags: dict[str, Any]
    ) -> None:
        model = os.fspath(model)
        options = EngineOptions.from_keywords(engine_flags)
        run_if_tp_worker(model, options)  # under torchrun, a script goes on only on rank 0

        self._front_end = FrontEnd(model, options, chat_template)
        self._adapters = AdapterCache(self._front_end.adapters, self._front_end.options)
        self._is_closed = False
        self._tokenizer = LibraryTokenizer(self._front_end.renderer, self._front_end.info.vocab_size)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def get_tokenizer(self) -> LibraryTokenizer:
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the values that unset sampling fields take."""
        defaults: dict[str, Any] = self._front_end.info.sampling_defaults
        return SamplingParams(**defaults)

    def _check_open(self) -> None:
        if self._is_closed:
            raise LongstrideError(f"this {type(self).__name__} is closed; make a new one")

    def _close_engine(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._front_end.outputs.abort_all()
            self._front_end.client.close()

    def _prepare(
        self,
        prompts: Sequence[AnyPrompt],
        all_params: Sequence[SamplingParams],
        lora_request: LoraRequests,
        *,
        stream: bool,
    ) -> list[ResultBuilder]:
        """Checks every prompt, and starts nothing."""
        front_end = self._front_end
        adapters = self._adapters.for_each_prompt(lora_request, len(prompts))
        builders = []
        for prompt, params, adapter in zip(prompts, all_params, adapters, strict=True):
            choices = front_end.inputs.with_adapter(adapter).prepare(prompt, params, stream=stream)
            text = self._prompt_text(prompt, choices[0].prompt_token_ids)
            builders.append(ResultBuilder(text, choices, front_end.tokenizer, front_end.info))
        return builders

    def _prepare_stream(
        self, prompt: AnyPrompt, params: SamplingParams | None, lora_request: LoRARequest | None
    ) -> ResultBuilder:
        self._check_open()
        [builder] = self._prepare([prompt], params_for_each_prompt(params, 1), lora_request, stream=True)
        return builder

    def _prepare_embeddings(
        self, prompts: object, params: EmbeddingParams, lora_request: LoraRequests
    ) -> PoolingCall[EmbeddingOutput]:
        embedder = self._front_end.pooling.require_embedder()
        batch = [embedder.encode(each, params) for each in as_embedding_inputs(prompts)]

        def read_output(delta: OutputDelta) -> EmbeddingOutput:
            return EmbeddingOutput(embedder.embedding(delta.state, params).tolist())

        return PoolingCall(self._prepare_prefills(batch, SamplingParams(), lora_request), read_output)

    def _prepare_scores(
        self, queries: object, documents: object, instruction: str | None, lora_request: LoraRequests
    ) -> PoolingCall[ScoringOutput]:
        reranker = self._front_end.pooling.require_reranker()
        batch = [reranker.encode(pair.query, pair.document, instruction) for pair in as_pairs(queries, documents)]
        states = self._prepare_prefills(batch, reranker.params, lora_request)
        return PoolingCall(states, lambda delta: ScoringOutput(reranker.score(delta)))

    def _prepare_prefills(
        self, prompts: Sequence[list[int]], params: SamplingParams, lora_request: LoraRequests
    ) -> list[OutputState]:
        self._check_open()
        states = []
        for prompt, adapter in zip(prompts, self._adapters.for_each_prompt(lora_request, len(prompts)), strict=True):
            states += self._front_end.inputs.with_adapter(adapter).prepare_prefills([prompt], params)
        return states

    def _submit(self, states: Sequence[OutputState]) -> None:
        """Gives the engine the requests of one call."""
        for state in states:
            self._front_end.outputs.submit(state, first_of_group=states[0])

    def _prompt_text(self, prompt: AnyPrompt, token_ids: Sequence[int]) -> str | None:
        if isinstance(prompt, Chat):
            return self._tokenizer.decode(token_ids)
        given = prompt.prompt if isinstance(prompt, ImagePrompt) else prompt
        return given if isinstance(given, str) else None

"""The `LLMEngine` class, whose caller adds requests and runs the steps, as with vLLM's."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.input_processor import Prompt
from longstride.frontend.output_state import OutputDelta, OutputState
from longstride.frontend.signals import deferred_signals
from longstride.llm.arguments import PromptDict, as_one_prompt
from longstride.llm.loaded_model import LoadedModel
from longstride.llm.lora import LoRARequest
from longstride.llm.results import RequestOutput, ResultBuilder


class LLMEngine(LoadedModel):
    """A model loaded in this process, for one thread. It takes the arguments of `LLM`."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | Path | None = None, **engine_flags: Any
    ) -> None:
        super().__init__(model, chat_template, engine_flags)
        self._builders: dict[str, ResultBuilder] = {}  # of the open requests, by their ids
        self._request_ids: dict[OutputState, str] = {}

    def add_request(
        self,
        request_id: str,
        prompt: Prompt | PromptDict,
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> None:
        if request_id in self._builders:
            raise RequestError(f"the request_id {request_id!r} is in use; give each open request its own")
        builder = self._prepare_stream(as_one_prompt(prompt), params, lora_request)

        with deferred_signals():
            self._builders[request_id] = builder
            self._request_ids.update(dict.fromkeys(builder.choices, request_id))
            self._submit(builder.choices)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Ends requests, with no further result. It ignores an id that is not open."""
        with deferred_signals():
            for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
                if request_id in self._builders:
                    self._remove(request_id)

    def has_unfinished_requests(self) -> bool:
        return bool(self._builders)

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the results that have grown. If it raises, all open requests have ended."""
        self._check_open()
        if not self._builders:
            return []

        try:
            with deferred_signals():
                return self._run_step()
        except BaseException:
            self._forget_all()
            if not self._is_closed:
                self._front_end.outputs.abort_all()
            raise

    def close(self) -> None:
        """Ends the open requests, and frees the weights and caches."""
        self._forget_all()
        self._close_engine()

    def _run_step(self) -> list[RequestOutput]:
        deltas: list[OutputDelta] = []
        self._front_end.step(deltas.append)
        changed = {}
        for delta in deltas:
            request_id = self._request_ids[delta.state]
            changed[request_id] = self._builders[request_id]
            changed[request_id].add(delta)

        results = []
        for request_id, builder in changed.items():
            if builder.has_result:
                results.append(replace(builder.take_result(), request_id=request_id))
            if builder.is_finished:
                self._remove(request_id)
        return results

    def _remove(self, request_id: str) -> None:
        for state in self._builders.pop(request_id).choices:
            del self._request_ids[state]
            self._front_end.outputs.abort(state)

    def _forget_all(self) -> None:
        self._builders.clear()
        self._request_ids.clear()

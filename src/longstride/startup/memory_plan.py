"""Fits a model into the device's memory and the host's, or finds the flags with which it would fit."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.errors import LongstrideError, format_bytes
from longstride.kernels.offload import choose_host_layers
from longstride.kernels.ops.core import Kernels
from longstride.platform.memory import ulimit_advice
from longstride.startup.capacity_plan import (
    DEFAULT_MEM_FRACTION,
    SCRATCH_BYTES,
    USEFUL_CONTEXT,
    DoesNotFitError,
    ModelNeeds,
    Notice,
    no_notice,
    plan_capacity,
)

log = logging.getLogger("longstride")

MAX_SPARED_FRACTION = 0.1  # of the KV cache or of the slots, for weights that only add speed

DryRun = Callable[[str], ModelNeeds]  # with another --quantization


@dataclass(frozen=True, kw_only=True)
class MemoryPlanner:
    """Plans for the free memory of one rank."""

    options: EngineOptions
    kernels: Kernels
    device_free: int
    host_free: int | None  # None if the back end cannot keep experts on the host

    def fit(self, needs: ModelNeeds, dry_run: DryRun) -> Capacity:
        """Returns the capacity, or raises an error that lists flags with which the engine would start."""
        return self._plan_or_advise(needs, log.warning, self._advice(needs, dry_run))

    def has_room_for(self, needs: ModelNeeds, extra_bytes: int) -> bool:
        """Tells whether the engine starts with that much less memory, and keeps as much of a useful context."""
        larger = replace(needs, weight_bytes=needs.weight_bytes + extra_bytes)
        try:
            with_extra = self._plan(larger, self.options.cpu_moe_layers, no_notice)
        except DoesNotFitError:
            return False
        without = self._plan(needs, self.options.cpu_moe_layers, no_notice)
        return with_extra.max_model_len >= min(without.max_model_len, USEFUL_CONTEXT)

    def can_spare(self, needs: ModelNeeds, extra_bytes: int) -> bool:
        """Tells whether the engine starts with that much less memory, and keeps nearly all its pages and slots.

        An engine that has the model's whole context must keep all of that.
        """
        if not self.has_room_for(needs, extra_bytes):
            return False
        larger = replace(needs, weight_bytes=needs.weight_bytes + extra_bytes)
        with_extra = self._plan(larger, self.options.cpu_moe_layers, no_notice)
        without = self._plan(needs, self.options.cpu_moe_layers, no_notice)
        if with_extra.max_model_len < without.max_model_len == needs.max_model_len:
            return False
        kept_fraction = min(with_extra.num_pages / without.num_pages, with_extra.num_slots / without.num_slots)
        return kept_fraction >= 1 - MAX_SPARED_FRACTION

    def check_before_download(
        self, needs: ModelNeeds, dry_run: DryRun, source: ModelSource, measure: Callable[[Checkpoint], ModelNeeds]
    ) -> None:
        """Raises as `fit` would. The advice also names a smaller file to download, for which `measure` is a dry run."""
        advice = chain(self._advise_smaller_file(needs, source, measure), self._advice(needs, dry_run))
        self._plan_or_advise(needs, no_notice, advice)

    def _plan_or_advise(self, needs: ModelNeeds, notice: Notice, choices: Iterable[str]) -> Capacity:
        try:
            return self._plan(needs, self.options.cpu_moe_layers, notice)
        except DoesNotFitError as error:
            advice = "".join(f"use {choice}; or " for choice in choices)
            raise LongstrideError(f"{error.cause}; {ulimit_advice()}{advice}{error.remedy}") from None

    def _plan(self, needs: ModelNeeds, cpu_moe_layers: int, notice: Notice) -> Capacity:
        host_bytes = 0
        if self.host_free is not None:
            layers = choose_host_layers(len(needs.expert_bytes), cpu_moe_layers)
            host_bytes = sum(needs.expert_bytes[layer] for layer in layers)
            allowed = max(int(DEFAULT_MEM_FRACTION * self.host_free), self.host_free - SCRATCH_BYTES)
            if host_bytes > allowed:
                raise DoesNotFitError(
                    f"too little host memory for --cpu-moe-layers: the experts of {len(layers)} layers need "
                    f"{format_bytes(host_bytes)}, and may take {format_bytes(allowed)} of the "
                    f"{format_bytes(self.host_free)} free",
                    "free some memory",
                )

        on_device = replace(needs, weight_bytes=needs.weight_bytes - host_bytes)
        return plan_capacity(self.options, self.kernels, on_device, self.device_free, notice)

    def _advise_smaller_file(
        self, needs: ModelNeeds, source: ModelSource, measure: Callable[[Checkpoint], ModelNeeds]
    ) -> Iterator[str]:
        """Yields the largest GGUF file of the model's repository that loads and leaves a useful context."""
        if source.gguf is None:
            return
        for model in source.gguf.list_smaller_models():
            # The estimate saves reading the header of a file that is clearly too large.
            estimate = replace(
                needs,
                weight_bytes=int(needs.weight_bytes * model.size_ratio),
                expert_bytes=[int(size * model.size_ratio) for size in needs.expert_bytes],
            )
            with suppress(LongstrideError):  # it does not fit either, or is not supported
                if not self._leaves_useful_context(estimate):
                    continue
                smaller = model.open()
                if self._leaves_useful_context(measure(smaller.preview_checkpoint() or smaller.open_checkpoint())):
                    yield model.name
                    return

    def _leaves_useful_context(self, needs: ModelNeeds) -> bool:
        capacity = self._plan(needs, self.options.cpu_moe_layers, no_notice)
        return capacity.max_model_len >= self._useful_context(needs)

    def _useful_context(self, needs: ModelNeeds) -> int:
        limits = (self.options.context_length, self.options.max_total_tokens, needs.max_model_len, USEFUL_CONTEXT)
        return min(limit for limit in limits if limit)

    def _advice(self, needs: ModelNeeds, dry_run: DryRun) -> Iterator[str]:
        """Tries the weights as they are and then ever smaller ones, until those leave a useful context on their own."""
        useful_context = self._useful_context(needs)

        for quantization in (None, "int8", "int4"):
            if quantization:
                quantized = dry_run(quantization)
                if quantized.weight_bytes >= needs.weight_bytes:
                    continue
                needs = quantized

            contexts = self._contexts(needs)
            if not contexts:
                continue
            useful_counts = [count for count, context in contexts.items() if context >= useful_context]
            fewest_useful = min(useful_counts, default=None)
            yield self._describe(quantization, contexts, fewest_useful)
            if fewest_useful == 0:
                return

    def _contexts(self, needs: ModelNeeds) -> dict[int, int]:
        """Returns the context for each value of --cpu-moe-layers with which the engine starts."""
        max_layers = 0 if self.host_free is None else len(needs.expert_bytes)
        contexts = {}
        for cpu_moe_layers in range(max_layers + 1):
            with suppress(DoesNotFitError):
                contexts[cpu_moe_layers] = self._plan(needs, cpu_moe_layers, no_notice).max_model_len
        return contexts

    def _describe(self, quantization: str | None, contexts: dict[int, int], fewest_useful: int | None) -> str:
        """Words the flags with the fewest layers on the host, and their context if it is short."""
        fewest = min(contexts)
        words = []
        if quantization:
            words.append(f"--quantization {quantization}")
        if self.host_free is not None and fewest != self.options.cpu_moe_layers:
            words.append(f"--cpu-moe-layers {fewest}")

        if fewest_useful != fewest:
            longer = ""
            if fewest_useful is not None:
                longer = f", or {contexts[fewest_useful]} with {fewest_useful} layers on the host"
            words.append(f"(a context of {contexts[fewest]} tokens{longer})")
        return " ".join(words)

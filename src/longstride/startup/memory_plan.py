"""Fits a model into the device's memory and the host's, or finds the flags with which it would fit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.errors import LongstrideError, format_bytes
from longstride.kernels.offload import choose_host_layers
from longstride.kernels.ops.core import Kernels
from longstride.platform.memory import ulimit_advice
from longstride.startup.capacity_plan import (
    DEFAULT_MEM_FRACTION,
    SCRATCH_BYTES,
    DoesNotFitError,
    ModelNeeds,
    Notice,
    plan_capacity,
)

log = logging.getLogger("longstride")

USEFUL_CONTEXT = 8192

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
        try:
            return self._plan(needs, self.options.cpu_moe_layers, log.warning)
        except DoesNotFitError as error:
            advice = "".join(f"use {flags}; or " for flags in self._advice(needs, dry_run))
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

    def _advice(self, needs: ModelNeeds, dry_run: DryRun) -> Iterator[str]:
        """Tries the weights as they are and then ever smaller ones, until those leave a useful context on their own."""
        limits = (self.options.context_length, self.options.max_total_tokens, needs.max_model_len, USEFUL_CONTEXT)
        useful_context = min(limit for limit in limits if limit)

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
                contexts[cpu_moe_layers] = self._plan(needs, cpu_moe_layers, _no_notice).max_model_len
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


def _no_notice(*_: object) -> None:
    pass

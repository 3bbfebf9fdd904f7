"""Fits a model into the device's memory and the host's, or finds the flags with which it would fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from longstride.cache.storage import CacheSpec
from longstride.config.options import EngineOptions
from longstride.engine.capacity import SCRATCH, USUAL_SHARE, Capacity, NoRoom, Notice, log, plan_capacity, size
from longstride.errors import LongstrideError
from longstride.kernels.offload import host_layers
from longstride.kernels.ops.core import Kernels
from longstride.platform.memory import ulimit_advice

USEFUL_CONTEXT = 8192


class Needs(NamedTuple):
    """What a dry run finds."""

    weights: int  # the drafter's too, wherever they are
    routed: list[int]  # the part that each layer's routed experts take
    spec: CacheSpec
    max_context: int
    step_drafts: int

    def plus(self, nbytes: int) -> "Needs":
        return self._replace(weights=self.weights + nbytes)


@dataclass(frozen=True)
class Room:
    kernels: Kernels
    free: int
    host_free: int | None  # None where experts cannot be kept apart

    def fit(self, options: EngineOptions, needs: Needs, outline: Callable[[str], Needs]) -> Capacity:
        """`outline` makes a dry run with another --quantization."""
        try:
            return self._plan(options, needs, log.warning)
        except NoRoom as error:
            ways = "".join(f"use {way}; or " for way in self._ways(options, needs, outline))
            raise LongstrideError(f"{error.cause}; {ulimit_advice()}{ways}{error.remedy}") from None

    def _plan(self, options: EngineOptions, needs: Needs, notice: Notice) -> Capacity:
        apart = 0
        if self.host_free is not None:
            layers = host_layers(len(needs.routed), options.cpu_moe_layers)
            apart = sum(needs.routed[layer] for layer in layers)
            if apart > (allowed := max(int(USUAL_SHARE * self.host_free), self.host_free - SCRATCH)):
                raise NoRoom(
                    f"too little host memory for --cpu-moe-layers: the experts of {len(layers)} layers need "
                    f"{size(apart)}, and may take {size(allowed)} of the {size(self.host_free)} free",
                    "free some memory",
                )
        sizes = (needs.max_context, needs.weights - apart, self.free, needs.step_drafts)
        return plan_capacity(options, self.kernels, needs.spec, *sizes, notice=notice)

    def _ways(self, options: EngineOptions, needs: Needs, outline: Callable[[str], Needs]) -> Iterator[str]:
        """From the weights as they are to ever smaller ones, until those leave a useful context on their own."""
        limits = (options.context_length, options.max_total_tokens, needs.max_context, USEFUL_CONTEXT)
        useful = min(limit for limit in limits if limit)
        for quantization in (None, "int8", "int4"):
            if quantization:
                if (smaller := outline(quantization)).weights >= needs.weights:
                    continue
                needs = smaller
            if not (contexts := self._contexts(options, needs)):
                continue
            least = min(contexts)
            flags = [f"--quantization {quantization}"] * bool(quantization)
            flags += [f"--cpu-moe-layers {least}"] * (self.host_free is not None and least != options.cpu_moe_layers)
            enough = next((layers for layers, context in contexts.items() if context >= useful), None)
            better = "" if enough is None else f", or {contexts[enough]} with {enough} layers on the host"
            yield " ".join(flags) + ("" if enough == least else f" (a context of {contexts[least]} tokens{better})")
            if enough == 0:
                return

    def _contexts(self, options: EngineOptions, needs: Needs) -> dict[int, int]:
        """The context for each number of layers on the host with which the engine starts."""
        contexts = {}
        for layers in range(1 if self.host_free is None else len(needs.routed) + 1):
            with suppress(NoRoom):
                contexts[layers] = self._plan(
                    replace(options, cpu_moe_layers=layers), needs, lambda *_: None
                ).max_model_len
        return contexts

"""The card's limits, and the one way in which kernels are launched."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton

from longstride.kernels.cpu.cores import allowed_cpus
from longstride.kernels.triton.primitives import INTERPRETED


@dataclass
class Card:
    name: str
    processors: int
    shared_memory: int  # bytes that one program may use
    capability: int = 0  # NVIDIA's major compute capability
    _compiling: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if INTERPRETED:
            _skip_overflow_checks()
            return cls("interpreter", 0, 0)
        facts = torch.cuda.get_device_properties(device)
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        capability = 0 if torch.version.hip else facts.major
        return cls(facts.name, facts.multi_processor_count, limits["max_shared_mem"], capability)

    @property
    def roomy(self) -> bool:
        """Whether it has the 227 KB of shared memory that the tuned tiles need. The others fit in 99 KB."""
        return self.shared_memory >= 227 * 1024

    def grid(self, items: int, per_processor: int, shared_by: int = 1) -> tuple[int]:
        """The grid of a kernel in which program p of P takes items p, p + P, p + 2P and so on.

        `shared_by` is the length of a second axis that the caller adds.
        """
        return (max(1, min(items, per_processor * self.processors // shared_by)),)

    def size(self, size: int, interpreted: int) -> int:
        """One side of a tile. The interpreter pays by the operation, not by the element, so it takes large ones."""
        return interpreted if INTERPRETED else size

    def registers(self, warps: int) -> dict[str, int]:
        """The launch option that leaves a processor room for that many warps."""
        return {"maxnreg": min(255, 2048 // warps // 8 * 8)} if self.capability else {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options.setdefault("enable_fp_fusion", True)
        if self.capability >= 9:
            options["launch_pdl"] = True  # see `primitives.begin`
        with np.errstate(all="ignore") if INTERPRETED else nullcontext():  # padding may hold anything
            kernel.run(*arguments, grid=grid, warmup=self._compiling, **options)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside it nothing runs: the kernels that would are compiled, side by side."""
        self._compiling = True
        try:
            with ThreadPoolExecutor(allowed_cpus()) as pool, triton.AsyncCompileMode(pool):
                yield
        finally:
            self._compiling = False


def _skip_overflow_checks() -> None:
    """The interpreter spends a third of its time on them, and outside its debug mode ignores what they find."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

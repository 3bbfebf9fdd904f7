"""The card's limits, and the one way in which kernels are launched."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton

from longstride.errors import LongstrideError
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.platform.cores import allowed_cpus


@dataclass
class Gpu:
    name: str
    num_sms: int
    shared_memory_bytes: int  # bytes that one program may use
    capability: float = 0  # NVIDIA's compute capability, such as 8.6, and 0 for other makers
    index: int | None = None  # among CUDA's devices
    min_warps: int = 0  # of a program that has several
    _compiling: bool = False

    INTEL_WARPS = 16  # each has a quarter to a half of the registers of NVIDIA's, and with fewer the products spill

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type == "cpu":
            _skip_overflow_checks()
            return cls("interpreter", 0, 0)
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        if device.type == "xpu":
            intel = torch.xpu.get_device_properties(device)
            return cls(intel.name, intel.gpu_subslice_count, limits["max_shared_mem"], min_warps=cls.INTEL_WARPS)
        facts = torch.cuda.get_device_properties(device)
        capability = 0 if torch.version.hip else (10 * facts.major + facts.minor) / 10
        if 0 < capability < 8:
            raise LongstrideError(
                f"the {facts.name} has compute capability {capability}, and the kernels need 8.0; use --device cpu"
            )
        return cls(facts.name, facts.multi_processor_count, limits["max_shared_mem"], capability, device.index)

    @property
    def fits_hopper_tiles(self) -> bool:
        """Whether it takes the tiles that were tuned on Hopper, in 227 KB. Every other card's fit in 99 KB."""
        return self.capability == 9 and self.shared_memory_bytes >= 227 * 1024

    @property
    def has_fp8(self) -> bool:
        """Whether it has instructions that convert and multiply e4m3 numbers."""
        return self.capability >= 8.9

    def persistent_grid(self, items: int, programs_per_sm: int, second_axis: int = 1) -> tuple[int]:
        """The grid of a kernel in which program p of P takes items p, p + P, p + 2P and so on.

        `second_axis` is the length of a second axis that the caller adds.
        """
        return (max(1, min(items, programs_per_sm * self.num_sms // second_axis)),)

    def block_size(self, size: int, interpreted: int) -> int:
        """One side of a tile. The interpreter pays by the operation, not by the element, so it takes large ones."""
        return interpreted if INTERPRETED else size

    def items_per_program(self, items: int, elements: int) -> int:
        """How many items a program takes at once, if each has tiles of that size. See `primitives.program_items`."""
        return self.block_size(1, interpreted=min(triton.next_power_of_2(items), max(1, 2**17 // elements)))

    def register_limit(self, warps: int) -> dict[str, int]:
        """The launch option that leaves a processor room for that many warps."""
        return {"maxnreg": min(255, 2048 // warps // 8 * 8)} if self.capability else {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options.setdefault("enable_fp_fusion", True)
        if self.capability >= 9:
            options["launch_pdl"] = True  # see `primitives.pdl_begin`
        if 1 < options.get("num_warps", 4) < self.min_warps:
            options["num_warps"] = self.least_warps
        try:
            with np.errstate(all="ignore") if INTERPRETED else nullcontext():  # padding may hold anything
                kernel.run(*arguments, grid=grid, warmup=self._compiling, **options)
        except triton.OutOfResources as error:
            raise LongstrideError(
                f"at this model's sizes the kernel {kernel.__name__} needs more {error.name} than the {self.name} has "
                f"({error.required} against {error.limit}); use another card, or --device cpu"
            ) from None

    @contextmanager
    def compile_only(self) -> Iterator[None]:
        """Inside it nothing runs: the kernels that would are compiled, for CUDA side by side.

        Intel's compiler changes the process's environment, which no other thread may read meanwhile.
        """
        self._compiling = True
        try:
            with ExitStack() as stack:
                if self.index is not None:  # `on_nvidia` asks the compiling thread's device
                    pool = ThreadPoolExecutor(allowed_cpus(), "compile", torch.cuda.set_device, (self.index,))
                    stack.enter_context(triton.AsyncCompileMode(stack.enter_context(pool)))
                yield
        finally:
            self._compiling = False


def _skip_overflow_checks() -> None:
    """The interpreter spends a third of its time on them, and outside its debug mode ignores what they find."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

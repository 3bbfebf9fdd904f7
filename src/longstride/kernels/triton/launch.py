"""Describes a GPU's limits, and launches every kernel of the back end."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton

from longstride.errors import LongstrideError
from longstride.kernels.triton.primitives import INTERPRETED
from longstride.platform.cores import count_allowed_cpus

# An Intel warp has a quarter to a half of the registers of an NVIDIA one, and with fewer warps the GEMMs spill.
INTEL_MIN_WARPS = 16

_HOPPER_SHARED_MEMORY_BYTES = 227 * 1024
_REGISTERS_PER_SM = 65536
_MAX_REGISTERS_PER_THREAD = 255
_WARP_SIZE = 32
_DEFAULT_NUM_WARPS = 4  # Triton's
_MAX_INTERPRETED_ELEMENTS = 2**17  # in the tiles of all items that one program takes at once


@dataclass
class Gpu:
    """The GPU that kernels are compiled for and launched on, or Triton's interpreter."""

    name: str
    num_sms: int
    shared_memory_bytes: int  # what one program may use
    capability: float = 0  # NVIDIA's compute capability, such as 8.6; 0 for other makers
    cuda_index: int | None = None
    min_warps: int = 0  # for a program that has more than one warp
    is_compile_only: bool = False  # see `compile_only`
    _compile_pool: ThreadPoolExecutor | None = None

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type == "cpu":
            _disable_interpreter_overflow_checks()
            return cls("interpreter", num_sms=0, shared_memory_bytes=0)

        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        shared_memory_bytes = limits["max_shared_mem"]
        if device.type == "xpu":
            xpu = torch.xpu.get_device_properties(device)
            return cls(xpu.name, xpu.gpu_subslice_count, shared_memory_bytes, min_warps=INTEL_MIN_WARPS)

        cuda = torch.cuda.get_device_properties(device)
        capability = 0 if torch.version.hip else (10 * cuda.major + cuda.minor) / 10
        if 0 < capability < 8:
            raise LongstrideError(
                f"the {cuda.name} has compute capability {capability}, and the kernels need 8.0; use --device cpu"
            )
        return cls(cuda.name, cuda.multi_processor_count, shared_memory_bytes, capability, cuda_index=device.index)

    @property
    def fits_hopper_tiles(self) -> bool:
        """Whether it takes the tiles that were tuned on Hopper. All other GPUs get tiles that fit in 99 KB."""
        return self.capability == 9 and self.shared_memory_bytes >= _HOPPER_SHARED_MEMORY_BYTES

    @property
    def has_fp8(self) -> bool:
        """Whether it has instructions that convert and multiply e4m3 numbers."""
        return self.capability >= 8.9

    @property
    def has_tma(self) -> bool:
        """Whether it has a Tensor Memory Accelerator, which loads tiles through tensor descriptors."""
        return self.capability >= 9

    def persistent_grid(self, num_items: int, programs_per_sm: int, second_axis: int = 1) -> tuple[int]:
        """Returns the grid of a persistent kernel, in which program p of P takes items p, p + P, p + 2P and so on.

        `second_axis` is the length of a second grid axis that the caller adds.
        """
        max_programs = programs_per_sm * self.num_sms // second_axis
        return (max(1, min(num_items, max_programs)),)

    def block_size(self, size: int, interpreted: int) -> int:
        """Chooses one side of a tile. The interpreter pays by the operation, not the element, so it gets large ones."""
        return interpreted if INTERPRETED else size

    def items_per_program(self, num_items: int, elements_per_item: int) -> int:
        """Returns how many work items a program takes at once. It is 1 on a GPU; see `primitives.program_items`."""
        if not INTERPRETED:
            return 1
        max_items = max(1, _MAX_INTERPRETED_ELEMENTS // elements_per_item)
        return min(int(triton.next_power_of_2(num_items)), max_items)

    def register_limit(self, warps_per_sm: int) -> dict[str, int]:
        """Returns the launch option that leaves an SM enough registers for that many warps."""
        if not self.capability:
            return {}
        registers_per_thread = _REGISTERS_PER_SM // (warps_per_sm * _WARP_SIZE)
        allocated_in_eights = registers_per_thread // 8 * 8
        return {"maxnreg": min(_MAX_REGISTERS_PER_THREAD, allocated_in_eights)}

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
        """Does what `kernel[grid](*args, **kwargs)` does, with the launch options that this GPU needs."""
        kwargs.setdefault("enable_fp_fusion", True)
        if self.capability >= 9:
            kwargs["launch_pdl"] = True  # see `primitives.pdl_begin`
        if 1 < kwargs.get("num_warps", _DEFAULT_NUM_WARPS) < self.min_warps:
            kwargs["num_warps"] = self.min_warps

        try:
            with np.errstate(all="ignore") if INTERPRETED else nullcontext():  # padding may hold anything
                kernel.run(*args, grid=grid, warmup=self.is_compile_only, **kwargs)
        except triton.OutOfResources as error:
            raise LongstrideError(
                f"at this model's sizes the kernel {kernel.__name__} needs more {error.name} than the {self.name} has "
                f"({error.required} against {error.limit}); use another GPU, or --device cpu"
            ) from None

    @contextmanager
    def compile_only(self) -> Iterator[None]:
        """Makes `launch` compile its kernel without running it. On CUDA the kernels compile in parallel.

        On Intel they cannot: its compiler changes the process's environment, which no other thread may read meanwhile.
        """
        self.is_compile_only = True
        try:
            with ExitStack() as stack:
                if self.cuda_index is not None:
                    pool = ThreadPoolExecutor(
                        max_workers=count_allowed_cpus(),
                        thread_name_prefix="compile",
                        initializer=torch.cuda.set_device,  # `on_nvidia` looks at the compiling thread's device
                        initargs=(self.cuda_index,),
                    )
                    self._compile_pool = stack.enter_context(pool)
                    stack.enter_context(triton.AsyncCompileMode(pool))
                yield
        finally:
            self.is_compile_only = False
            self._compile_pool = None

    def compile_in_background(self, compile_kernel: Callable[[], object]) -> None:
        """Runs another compiler beside Triton's, inside `compile_only`. A failure shows when the kernel is loaded."""
        if self._compile_pool:
            self._compile_pool.submit(compile_kernel)
        else:
            compile_kernel()


def _disable_interpreter_overflow_checks() -> None:
    """The interpreter spends a third of its time on these checks, and outside its debug mode ignores their results."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

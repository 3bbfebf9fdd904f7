"""Host callbacks: work that the host does in the middle of a step.

1. `copy_to_host_kernel` writes the real tokens' rows to pinned memory, and sets a flag there.
2. The host does its work, leaves the result in pinned memory, and clears the flag.
3. The next kernel reads the result where it lies.

So a graph holds nothing but kernels. Usually the graph is split at a callback, and the kernel of step 3 is launched
once the host is done. But for a short callback that launch would be a large part of the time. There the graph goes on,
and `wait_for_host_kernel` holds the GPU back until the flag is clear.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.graphs import Action, GraphRecorder
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, to_float32
from longstride.kernels.triton.tensors import tile_offsets
from longstride.platform.gpus import GpuPlatform

_BUFFER_ALIGNMENT = 256

# The values of the flag. The GPU sets it to _INPUTS_READY, and a callback that polls it raises it to _INPUTS_TAKEN (see
# `CpuKernels.fused_experts`).
_IDLE = 0
_INPUTS_READY = tl.constexpr(1)
_INPUTS_TAKEN = 2

# How long a callback polls before the driver is asked whether the waiting graph has failed. Asking may block behind
# another thread's call that waits for that same graph.
_SECONDS_BEFORE_QUERY = 2.0


class BufferSpec(NamedTuple):
    """Describes a host matrix that has a row for each token."""

    width: int
    dtype: torch.dtype


class HostCopy(NamedTuple):
    """A matrix on the GPU, and the float32 or int32 host buffer that it is copied to."""

    source: Tensor
    destination: Tensor


class _CopyArg(NamedTuple):
    """A `HostCopy` as the kernel takes it."""

    source: Tensor
    source_stride: int
    destination: Tensor
    width: int


class HostCallbacks:
    """Runs the host callbacks of one back end.

    A callback's result is read before the next callback's inputs are sent, so all of them, in every tier, share one
    block of pinned memory and one flag.
    """

    def __init__(
        self, gpu: Gpu, device: torch.device, platform: GpuPlatform | None, graphs: GraphRecorder | None
    ) -> None:
        self._gpu = gpu
        self._device = device
        self._platform = platform
        self._graphs = graphs
        self._pin_memory = platform is not None
        self.gpu_can_wait = platform is not None and platform.can_wait_for_host

        # The GPU waits while this int64 is positive. Its low half is the flag. A -1 in its high half cancels all waits.
        self._signal = torch.zeros(1, dtype=torch.int64, pin_memory=self._pin_memory)
        self.flag = self._signal.view(torch.int32)[:1]
        halves = self._signal.numpy().view("int32")
        self._flag_value = halves[:1]
        self._cancel_value = halves[1:]

        self._num_programs_done = torch.zeros(1, dtype=torch.int32, device=device)
        self._block = torch.empty(0, dtype=torch.uint8)
        self._buffers: dict[tuple[int, tuple[BufferSpec, ...]], list[Tensor]] = {}

    def buffers(self, num_rows: int, *specs: BufferSpec) -> list[Tensor]:
        """Returns host memory that the GPU can reach: an int32 for the number of tokens, then a matrix for each spec.

        The same arguments always give the same addresses.
        """
        key = (num_rows, specs)
        if key not in self._buffers:
            self._buffers[key] = self._allocate(num_rows, specs)
        return self._buffers[key]

    def send(
        self, num_tokens: Tensor, host_num_tokens: Tensor, copies: Sequence[HostCopy], *, set_flag: bool = True
    ) -> None:
        """Copies `num_tokens`, and that many rows of each matrix, to the host.

        If it sets the flag, `run_on_host` must follow. Kernels launched between the two run beside the host's work.
        """
        copy_args = tuple(
            _CopyArg(source, source.stride(0), destination, source.shape[1]) for source, destination in copies
        )
        num_rows = len(copies[0].source)
        max_width = max(copy.width for copy in copy_args)
        block_m = self._gpu.block_size(1, interpreted=128)
        block_n = self._gpu.block_size(512, interpreted=128)
        self._gpu.launch(
            copy_to_host_kernel,
            (triton.cdiv(num_rows, block_m), triton.cdiv(max_width, block_n)),
            num_tokens_ptr=num_tokens,
            host_num_tokens_ptr=host_num_tokens,
            copies=copy_args,
            num_programs_done_ptr=self._num_programs_done if set_flag else None,
            flag_ptr=self.flag if set_flag else None,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )

    def run_on_host(self, callback: Action, *, polls_flag: bool = False, is_short: bool = False) -> None:
        """Calls `callback` once its inputs have arrived: now, or in each replay of the step that is being recorded.

        A callback that `polls_flag` waits for its inputs itself, for a few milliseconds. A replay calls it at once, and
        again until it has taken them. Only such a callback may be `is_short`, which lets the GPU wait inside a graph.
        """
        assert polls_flag or not is_short
        gpu_waits = is_short and self.gpu_can_wait

        if self._graphs is not None and self._graphs.is_recording:
            if gpu_waits:
                self._launch_wait()
            if polls_flag:
                host_call = partial(self._call_until_taken, callback, gpu_waits=gpu_waits)
            else:
                host_call = partial(self._synchronize_and_call, callback)
            self._graphs.add_host_call(host_call, split_graph=not gpu_waits)
            return

        if not self._gpu.is_compile_only:
            self._synchronize_and_call(callback)
        if gpu_waits:  # the flag is clear by now, so this only compiles and loads the kernel
            self._launch_wait()

    def run_guarded(self, replay: Action) -> None:
        """Replays a step. If it is interrupted, the GPU is not left waiting, nor the flag set for the next step."""
        try:
            replay()
        except BaseException:
            try:
                self._cancel_value[0] = -1
                self._synchronize()
            finally:
                self._flag_value[0] = _IDLE
                self._cancel_value[0] = 0
            raise

    def _allocate(self, num_rows: int, specs: Sequence[BufferSpec]) -> list[Tensor]:
        sizes = [torch.int32.itemsize]
        sizes += [num_rows * spec.width * spec.dtype.itemsize for spec in specs]
        padded_sizes = [size + -size % _BUFFER_ALIGNMENT for size in sizes]
        total_size = sum(padded_sizes)
        if total_size > len(self._block):  # earlier buffers keep the old block alive
            self._block = torch.zeros(total_size, dtype=torch.uint8, pin_memory=self._pin_memory)

        regions = self._block[:total_size].split(padded_sizes)
        buffers = [regions[0][: sizes[0]].view(torch.int32)]
        for spec, region, size in zip(specs, regions[1:], sizes[1:], strict=True):
            buffers.append(region[:size].view(spec.dtype).view(num_rows, spec.width))
        return buffers

    def _launch_wait(self) -> None:
        self._gpu.launch(wait_for_host_kernel, (1,), signal_ptr=self._signal, num_warps=1)

    def _synchronize_and_call(self, callback: Action) -> None:
        self._synchronize()  # this also reports a fault of the GPU
        callback()
        self._flag_value[0] = _IDLE

    def _call_until_taken(self, callback: Action, *, gpu_waits: bool) -> None:
        start_time = time.monotonic()
        callback()
        while self._flag_value[0] != _INPUTS_TAKEN:
            # Synchronizing with a GPU that waits for the host would never end, unless its graph has failed.
            is_overdue = time.monotonic() - start_time > _SECONDS_BEFORE_QUERY
            if not gpu_waits or (is_overdue and self._is_gpu_idle()):
                self._synchronize_and_call(callback)
                return
            callback()
        self._flag_value[0] = _IDLE

    def _synchronize(self) -> None:
        if self._platform is not None:
            self._platform.api.current_stream(self._device).synchronize()

    def _is_gpu_idle(self) -> bool:
        return self._platform is None or bool(self._platform.api.current_stream(self._device).query())


@device_function
def load_from_host(ptr, mask):
    """Loads a callback's result. The host has written it, so none of the GPU's caches may serve it."""
    return tl.load(ptr, mask, 0, volatile=True)


@triton.jit
def copy_to_host_kernel(
    num_tokens_ptr,
    host_num_tokens_ptr,
    copies,
    num_programs_done_ptr,
    flag_ptr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    pdl_begin()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    num_tokens = tl.load(num_tokens_ptr)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(host_num_tokens_ptr, num_tokens)
    for index in tl.static_range(len(copies)):
        _copy_tile(copies[index], offs_m, offs_n, num_tokens)

    if flag_ptr is not None:
        tl.debug_barrier()
        # With system scope, no earlier store passes this atomic on the way to the host.
        num_done_before = tl.atomic_add(num_programs_done_ptr, 1, sem="acq_rel", scope="sys")
        if num_done_before + 1 == tl.num_programs(0) * tl.num_programs(1):
            tl.store(num_programs_done_ptr, 0)  # this is the last program, so no other will touch the counter
            tl.store(flag_ptr, _INPUTS_READY)


@device_function
def _copy_tile(copy, offs_m, offs_n, num_tokens):
    mask = (offs_m < num_tokens) & (offs_n < copy.width)
    values = tl.load(copy.source + offs_m * copy.source_stride + offs_n, mask)
    if copy.destination.dtype.element_ty == tl.float32:
        values = to_float32(values)
    tl.store(copy.destination + offs_m * copy.width + offs_n, values, mask)


@triton.jit
def wait_for_host_kernel(signal_ptr):
    """Spins until the host clears the flag or cancels. Only one warp polls, as the bus would serve several in turn."""
    pdl_begin()
    while tl.load(signal_ptr, volatile=True) > 0:
        pass

"""A *crossing*: work for the host in the middle of a step.

A kernel writes the live rows into pinned memory and sets a flag, the host leaves its answer there and clears the flag,
and the next kernel reads the answer where it lies. So a graph holds only kernels. That next kernel is launched once the
host has answered; or, where a launch would be a large part of a short turn, beforehand, behind one that waits.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.triton.graphs import Graphs
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.primitives import device_function, pdl_begin, to_float32
from longstride.platform.gpus import GpuPlatform

Columns = tuple[int, torch.dtype]  # a buffer's width and type
Run = Callable[[], None]

_ALIGNMENT = 256
_TAKEN = 2  # see `CpuKernels.mix_scored`
# Seconds before the driver is asked whether a waiting graph has failed. Asking may block behind another thread's call
# that waits for that graph.
_PATIENCE = 2.0


class Crossings:
    """A crossing's answer is read before the next one sends, so all of them, in every tier, share one block."""

    def __init__(self, gpu: Gpu, device: torch.device, gpus: GpuPlatform | None, graphs: Graphs | None) -> None:
        self._card, self._pinned, self._graphs = gpu, gpus is not None, graphs
        self._drain = (lambda: gpus.api.current_stream(device).synchronize()) if gpus else _nothing
        self._idle = (lambda: gpus.api.current_stream(device).query()) if gpus else lambda: True
        self._card_waits = bool(gpus and gpus.waits_for_host)
        # The low half is the flag, which is set while rows await their answer. The high half calls all waiting off.
        self._signals = torch.zeros(1, dtype=torch.int64, pin_memory=self._pinned)
        self.flag = self._signals.view(torch.int32)[:1]
        self._flag, self._called_off = self._signals.numpy().view("int32").reshape(2, 1)
        self._arrived = torch.zeros(1, dtype=torch.int32, device=device)  # programs that have sent their part
        self._block = torch.empty(0, dtype=torch.uint8)
        self._buffers: dict[tuple[int, tuple[Columns, ...]], list[Tensor]] = {}

    def buffers(self, rows: int, *shapes: Columns) -> list[Tensor]:
        """Host memory that the card can reach: an int32 count, then dense matrices. A shape keeps its addresses."""
        if (rows, shapes) not in self._buffers:
            sizes = [4, *(rows * width * dtype.itemsize for width, dtype in shapes)]
            spans = [size + -size % _ALIGNMENT for size in sizes]
            if sum(spans) > len(self._block):
                self._block = torch.zeros(sum(spans), dtype=torch.uint8, pin_memory=self._pinned)
            count, *parts = (x[:size] for x, size in zip(self._block[: sum(spans)].split(spans), sizes, strict=True))
            matrices = (x.view(dtype).view(rows, width) for x, (width, dtype) in zip(parts, shapes, strict=True))
            self._buffers[rows, shapes] = [count.view(torch.int32), *matrices]
        return self._buffers[rows, shapes]

    def send(self, sent: Sequence[Tensor], buffers: Sequence[Tensor], *, asking: bool = True) -> None:
        """Copies a live count and up to three matrices, as float32 or int32, to the first `buffers`.

        If it is `asking`, `answer` must follow. What is launched between the two runs beside the host's work.
        """
        live, *matrices = sent
        parts = [(x, x.stride(0), to, x.shape[1]) for x, to in zip(matrices, buffers[1:], strict=False)]
        tile, block = self._card.block_size(1, interpreted=128), self._card.block_size(512, interpreted=128)
        grid = (triton.cdiv(len(matrices[0]), tile), triton.cdiv(max(x.shape[1] for x in matrices), block))
        signal = (self._arrived, self.flag) if asking else None
        self._card.launch(_send, grid, live, buffers[0], *[*parts, None, None][:3], signal, tile, block)

    def answer(self, work: Run, *, watching: bool = False, brief: bool = False) -> None:
        """Calls `work` once the rows are there. If that is `brief`, a graph may wait for it.

        A replay calls work that is `watching` the flag at once, and again until it has raised that to `_TAKEN`.
        """
        assert watching or not brief
        waits = brief and self._card_waits
        graphs = self._graphs if self._graphs and self._graphs.recording else None
        if not (graphs or self._card._compiling):
            self._follow(work)
        if waits:  # outside a graph this only loads the kernel
            self._card.launch(_wait, (1,), self._signals, num_warps=1)
        if graphs:
            graphs.call(partial(self._watch, work, waits) if watching else partial(self._follow, work), cut=not waits)

    def guarded(self, replay: Run) -> None:
        """An interrupted step must not leave the card waiting, nor the flag set for the next."""
        try:
            replay()
        except BaseException:
            try:
                self._called_off[0] = -1
                self._drain()
            finally:
                self._flag[0] = self._called_off[0] = 0
            raise

    def _follow(self, work: Run) -> None:
        self._drain()  # which also reports a fault of the card
        work()
        self._flag[0] = 0

    def _watch(self, work: Run, card_waits: bool) -> None:
        began = time.monotonic()
        work()
        while self._flag[0] != _TAKEN:
            if not card_waits or (time.monotonic() - began > _PATIENCE and self._idle()):
                return self._follow(work)
            work()
        self._flag[0] = 0


def _nothing() -> None:
    pass


@device_function
def from_host(pointer, mask):
    """Loads an answer. No cache of the card may serve it, since the host has written there."""
    return tl.load(pointer, mask, 0, volatile=True)


@triton.jit
def _send(live, count, a, b, c, signal, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    pdl_begin()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(live)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(count, rows)
    _copy(a, row, column, rows)
    if b is not None:
        _copy(b, row, column, rows)
    if c is not None:
        _copy(c, row, column, rows)
    if signal is not None:
        tl.debug_barrier()
        others = tl.atomic_add(signal[0], 1, sem="acq_rel", scope="sys")  # no store passes it on the way to the host
        if others + 1 == tl.num_programs(0) * tl.num_programs(1):
            tl.store(signal[0], 0)
            tl.store(signal[1], 1)


@triton.jit
def _wait(signals):
    """One warp looks, since the bus would serve several in turn."""
    pdl_begin()
    while tl.load(signals, volatile=True) > 0:
        pass


@device_function
def _copy(part, row, column, rows):
    mask = (row < rows) & (column < part[3])
    values = tl.load(part[0] + row * part[1] + column, mask)
    if part[2].dtype.element_ty == tl.float32:
        values = to_float32(values)
    tl.store(part[2] + row * part[3] + column, values, mask)

"""Measures a CPU's memory bandwidth and float32 arithmetic with the loops of cpu_limits.c. It needs a C compiler."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride.kernels.cpu.allocation import Arena

_BUFFER_BYTES = 2**30  # of all threads
_STREAM_COUNTS = (4, 8)
_NUM_ARITHMETIC_ROUNDS = 10**7

Buffer = NDArray[np.uint8]


class CpuLimits(NamedTuple):
    bytes_per_second: float
    macs_per_second: float  # multiply-adds in float32


class CpuProbe:
    """Runs the loops on some threads."""

    def __init__(self, num_threads: int) -> None:
        self._library = _compile_library()
        self._pool = ThreadPoolExecutor(num_threads)

        bytes_per_thread = _BUFFER_BYTES // num_threads
        memory = Arena().allocate(num_threads * bytes_per_thread)
        memory.fill(1)
        self._buffers = list(memory.reshape(num_threads, bytes_per_thread))

    def measure(self) -> CpuLimits:
        """Returns each limit as the better of two tries."""
        read_rates = [self._rate(partial(self._read, num_streams)) for num_streams in _STREAM_COUNTS]
        mac_rates = [self._rate(self._multiply_add) for _ in range(2)]
        return CpuLimits(max(read_rates), max(mac_rates))

    def _rate(self, work: Callable[[Buffer], int]) -> float:
        start = time.perf_counter()
        amount = sum(self._pool.map(work, self._buffers))
        return amount / (time.perf_counter() - start)

    def _read(self, num_streams: int, buffer: Buffer) -> int:
        self._library.read_memory(buffer.ctypes.data, len(buffer), num_streams)
        return len(buffer)

    def _multiply_add(self, _buffer: Buffer) -> int:
        return int(self._library.multiply_add(_NUM_ARITHMETIC_ROUNDS))


def _compile_library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/cpu_limits.so"
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", path], check=True)
        library = ctypes.CDLL(path)

    library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
    library.multiply_add.argtypes = [ctypes.c_long]
    library.multiply_add.restype = ctypes.c_long
    return library

"""What all of the CPU's op sets share: the instruction set, the thread pool, memory, and capture."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from longstride.errors import LongstrideError
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.allocation import ActivationPool, Arena
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import FLOAT_FORMATS, Recording
from longstride.kernels.ops.core import Kernels
from longstride.platform.cores import count_allowed_cpus, count_usable_cores


def available_isas() -> list[str]:
    """Lists the instruction sets that this machine can run, with the best first."""
    return [isa.name for isa in _native.supported_isas()]


def _find_isa(name: str | None) -> _native.Isa:
    """Returns the instruction set of that name, or without a name the best."""
    for isa in _native.supported_isas():
        if name is None or isa.name == name:
            return isa
    choices = ", ".join(available_isas())
    raise LongstrideError(f"this machine cannot run the instruction set {name}; choose from {choices}")


def _start_thread_pool(num_threads: int) -> _native.ThreadPool:
    try:
        return _native.ThreadPool(num_threads, oversubscribed=num_threads > count_allowed_cpus())
    except RuntimeError as error:
        raise LongstrideError(f"cannot start {num_threads} threads ({error}); lower --threads") from error


class _CaptureState(threading.local):
    """The capture that the current Python thread is recording, if any. Other threads' ops still run at once."""

    recording: Recording | None = None


class CpuBase(Kernels):
    """Runs or captures the native calls that the op sets record."""

    device = torch.device("cpu")
    activation_dtype = torch.float32
    page_size = _native.KV_PAGE_SIZE
    gdn_chunk_size = _native.GDN_CHUNK_SIZE
    default_max_batch_tokens = 256
    prefill_matches_decode = True

    def __init__(self, dtype: torch.dtype, num_threads: int | None = None, isa: str | None = None) -> None:
        """By default it uses every physical core that the process may, and the best instruction set."""
        self._native_isa = _find_isa(isa)
        if num_threads is None:
            num_threads = count_usable_cores()
        require(num_threads > 0, "at least one thread")
        require(dtype in FLOAT_FORMATS, "float32, bfloat16 or float16")

        self.dtype = dtype
        self.num_threads = num_threads
        self.isa = self._native_isa.name
        self.target = self.isa
        noun = "thread" if num_threads == 1 else "threads"
        self.name = f"cpu ({self.isa}, {num_threads} {noun})"

        self._thread_pool = _start_thread_pool(num_threads)
        self._arena = Arena()
        self._activations = ActivationPool(self._arena)
        self._capture_lock = threading.Lock()  # captures share the activation pool
        self._capture = _CaptureState()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        require(self._capture.recording is None, "one capture at a time")
        recording = Recording(self._native_isa, self._activations)
        with self._capture_lock:
            self._capture.recording = recording
            try:
                step()
            finally:
                self._capture.recording = None
        return partial(recording.run, self._thread_pool)

    @contextmanager
    def _record(self) -> Iterator[Recording]:
        """Gives the recording for a step's op: the capture in progress, or else one that runs when the block ends."""
        if self._capture.recording is not None:
            yield self._capture.recording
        else:
            with self._run_now() as recording:
                yield recording

    @contextmanager
    def _run_now(self) -> Iterator[Recording]:
        """Gives a recording that runs when the block ends, even during a capture."""
        recording = Recording(self._native_isa)
        yield recording
        recording.run(self._thread_pool)

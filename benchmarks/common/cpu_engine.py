"""Times prefills and decode steps on the CPU as llama-batched-bench does, and gives the least time they could take."""

import tempfile
import time
from enum import Enum
from typing import Any, NamedTuple

import torch

from benchmarks.common.cpu_limits import CpuLimits
from benchmarks.common.driver import ENDLESS, Driver
from benchmarks.common.patching import replace_method
from benchmarks.shapes import SHAPES, write_shape
from longstride.bench.step import decode_bytes
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.batch import BatchPlan
from longstride.engine.kv_cache_manager import PrefixHit
from longstride.engine.request import Request
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Weight, WeightFormat
from longstride.models.layers.base import Layer
from longstride.models.layers.linear import Linear, MergedLinear, RowParallelLinear
from longstride.startup.build import build_engine

CONTEXT_LENGTH = 1024
BATCH_SIZE = 16
NUM_STEPS = 8  # in one timing of decode
NUM_SINGLE_TURNS = 4  # one request's steps are short, so they are timed this many times in a round
MODEL_HELP = "a hub name, a folder, or a name in shapes.py for random weights"

_WARMUP_LENGTH = 256
_MAX_OUTPUT_LENGTH = 128
_ISAS_WITH_WIDE_INT8 = ("avx2", "avx512", "portable")  # they have no byte dot product
_MACS_PER_STATE_VALUE = 3


class Work(Enum):
    """What the CPU tables compare. The value is its heading."""

    DECODE = "Decode"
    BATCH_DECODE = f"Decode of {BATCH_SIZE} requests"
    PREFILL = "Prefill"

    @property
    def num_requests(self) -> int:
        return BATCH_SIZE if self is Work.BATCH_DECODE else 1

    @property
    def tokens_per_request(self) -> int:
        return CONTEXT_LENGTH if self is Work.PREFILL else 1

    @property
    def num_tokens(self) -> int:
        return self.num_requests * self.tokens_per_request


class Floor(NamedTuple):
    seconds: float
    bound_by: str  # "memory" or "arithmetic"


class CpuEngine:
    """An engine without speculation or a prefix cache. Its requests go on running from one timing to the next."""

    def __init__(self, model: str, *, num_threads: int, max_requests: int, **options: Any) -> None:
        torch.set_num_threads(1)  # after each copy, torch's own threads would spin beside the engine's
        is_shape = model in SHAPES
        engine_options = EngineOptions(
            device="cpu",
            threads=num_threads,
            load_format="dummy" if is_shape else "auto",
            speculative_algorithm="NONE",
            disable_radix_cache=True,
            max_running_requests=max_requests,
            max_total_tokens=max_requests * (CONTEXT_LENGTH + _MAX_OUTPUT_LENGTH),
            **options,
        )
        with tempfile.TemporaryDirectory() as folder:
            name = write_shape(model, folder) if is_shape else model
            self.engine = build_engine(ModelSource(name), engine_options)

        self._driver = Driver(self.engine)
        self.time_prefill(_WARMUP_LENGTH)

    def time_prefill(self, num_tokens: int) -> float:
        """Replaces all requests with a new one, and returns the seconds until its first token."""
        self._driver.abort_all()
        self._driver.add(self._driver.random_prompt(num_tokens), ENDLESS)

        start = time.perf_counter()
        self._driver.step_until_output()
        return time.perf_counter() - start

    def time_decode(self, num_requests: int) -> float:
        """Returns the mean seconds of a step. It must follow a prefill of `CONTEXT_LENGTH` tokens."""
        self._grow_batch(num_requests)

        start = time.perf_counter()
        num_tokens = sum(self._driver.step() for _ in range(NUM_STEPS))
        seconds = time.perf_counter() - start

        assert num_tokens == NUM_STEPS * num_requests, "a request was not decoding"
        return seconds / NUM_STEPS

    def floor(self, work: Work, limits: CpuLimits) -> Floor:
        """Returns the time that some work takes at the machine's limits."""
        num_macs = work.num_requests * self.count_macs(work.tokens_per_request, CONTEXT_LENGTH)
        num_bytes = decode_bytes(self.engine, work.num_requests, CONTEXT_LENGTH)

        arithmetic = Floor(num_macs / limits.macs_per_second, "arithmetic")
        memory = Floor(num_bytes / limits.bytes_per_second, "memory")
        return max(arithmetic, memory)

    def count_macs(self, num_tokens: int, context_length: int) -> float:
        """Returns the multiply-adds of a request's last tokens, as the float32 ones that take as many instructions."""
        model = self.engine.model
        num_heads = model.builder.config.get_size("num_attention_heads")
        mean_num_keys = context_length - (num_tokens - 1) / 2
        num_state_values = model.cache_spec.slot_bytes() / torch.float32.itemsize

        token_macs = self._weight_macs(model.sublayers)
        for layer in model.cache_spec.kv:
            num_keys = min(mean_num_keys, layer.window.size) if layer.window else mean_num_keys
            token_macs += 2 * num_heads * layer.head_dim * num_keys
        token_macs += _MACS_PER_STATE_VALUE * num_state_values
        return num_tokens * token_macs + self._weight_macs(model.lm_head)

    def _weight_macs(self, part: object) -> float:
        """Counts one token's multiply-adds in all the weights that a part of the model holds."""
        if isinstance(part, Weight):
            return part.out_features * part.in_features / self._macs_per_lane(part.format)
        if isinstance(part, MoEWeights):
            routed_macs = part.router.top_k * self._weight_macs([part.gate_up, part.down])
            return routed_macs + self._weight_macs([part.router.weight, part.shared_expert])
        if isinstance(part, Linear | RowParallelLinear):
            return self._weight_macs(part.weight)
        if isinstance(part, Layer | MergedLinear):
            return self._weight_macs(list(vars(part).values()))
        if isinstance(part, list | tuple):
            return sum(self._weight_macs(item) for item in part)
        return 0

    def _macs_per_lane(self, format: WeightFormat) -> int:
        """Returns how many multiply-adds an instruction does in the 32 bits in which float32 does one."""
        kernels = self.engine.runner.kernels
        assert isinstance(kernels, CpuKernels)
        if format is WeightFormat.INT8 and kernels.isa in _ISAS_WITH_WIDE_INT8:
            return 2
        return 4 if format.quantized else 1

    def _grow_batch(self, num_requests: int) -> None:
        """Adds requests that skip their prefill, and runs one step. Each gets a copy of the first request's cache."""
        scheduler = self.engine.scheduler
        first_request = scheduler.running[0]
        start_request = scheduler.start

        def start_with_copy(request: Request, hit: PrefixHit, plan: BatchPlan) -> None:
            start_request(request, PrefixHit(CONTEXT_LENGTH, hit.snapshot), plan)
            has_pages = scheduler.kv_cache.allocate(request, CONTEXT_LENGTH)
            assert has_pages
            self._copy_cache(first_request, request)

        for _ in range(num_requests - len(scheduler.running)):
            self._driver.add(self._driver.random_prompt(CONTEXT_LENGTH + 1), ENDLESS)
        with replace_method(start_request, start_with_copy):
            self._driver.step()

    def _copy_cache(self, source: Request, target: Request) -> None:
        allocations = self.engine.scheduler.kv_cache.allocations
        target_pages = allocations[target].pages
        source_pages = allocations[source].pages[: len(target_pages)]

        cache = self.engine.runner.cache
        for pages in cache.page_tensors():
            pages[target_pages] = pages[source_pages]
        for state in cache.states:
            state[target.slot] = state[source.slot]

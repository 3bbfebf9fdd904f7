"""The device on which a GPU benchmark runs, and its limits.

With `--trial`, a GPU benchmark runs at a tiny size on the CPU, to show that it works; the figures then mean nothing.
A trial uses the CPU back end, or Triton's interpreter if TRITON_INTERPRET=1 is set.
"""

import argparse
import logging
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.common.arguments import new_parser
from benchmarks.shapes import SHAPES, Config, shrink, write_config
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from longstride.kernels.ops.core import Kernels
from longstride.kernels.select import select_kernels
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.gpus import GpuPlatform, find_gpu_platform
from longstride.startup.build import build_engine

# The share of a hardware limit that each measurement reached, by its label in the plot.
Shares = dict[str, float]


class Datasheet(NamedTuple):
    """A GPU's peak rates a second. FLOPs are for dense matrices."""

    bandwidth: float
    bf16_flops: float
    fp8_flops: float


_SXM_DATASHEETS = {
    "H200": Datasheet(bandwidth=4.8e12, bf16_flops=989e12, fp8_flops=1979e12),
    "H100": Datasheet(bandwidth=3.35e12, bf16_flops=989e12, fp8_flops=1979e12),
}
_UNKNOWN_DATASHEET = Datasheet(bandwidth=math.nan, bf16_flops=math.nan, fp8_flops=math.nan)


@dataclass(frozen=True)
class Testbed:
    """Builds kernels and engines on the GPU, or for a trial on the CPU."""

    is_trial: bool

    @property
    def platform(self) -> GpuPlatform:
        platform = find_gpu_platform("auto") or find_gpu_platform("cuda")  # the second raises, and gives the reason
        assert platform
        return platform

    @property
    def device_type(self) -> str:
        return "cpu" if self.is_trial else self.platform.device_type

    @property
    def name(self) -> str:
        return "the CPU, as a trial" if self.is_trial else str(self.platform.api.get_device_name())

    @property
    def datasheet(self) -> Datasheet:
        for gpu_name, datasheet in _SXM_DATASHEETS.items():
            if gpu_name in self.name:
                return datasheet
        return _UNKNOWN_DATASHEET

    def announce(self, title: str) -> None:
        """Prints a heading, and lets engines log their start-up below it."""
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        print(f"\n## {title}, on {self.name}", flush=True)

    def config(self, shape: str) -> Config:
        return shrink(SHAPES[shape]) if self.is_trial else SHAPES[shape]

    def new_kernels(self, dtype: torch.dtype = torch.bfloat16) -> Kernels:
        if self._uses_interpreter:
            from longstride.kernels.triton import TritonKernels  # Triton is not installed on every platform

            return TritonKernels(dtype, torch.device("cpu"))
        return select_kernels(self.device_type, dtype, None)

    def new_engine(
        self,
        config: Config,
        algorithm: str = "NONE",
        *,
        drafter_config: Config | None = None,
        ranks: RankCoordinator | None = None,
        **options: Any,
    ) -> Engine:
        """Builds an engine with random weights, no prefix cache, and no n-gram drafts mixed into another drafter's."""
        options["device"] = self.device_type
        options["speculative_algorithm"] = algorithm
        with tempfile.TemporaryDirectory() as folder:
            if drafter_config:
                options["speculative_draft_model_path"] = write_config(drafter_config, Path(folder, "drafter"))
            engine_options = EngineOptions(
                load_format="dummy", disable_radix_cache=True, speculative_mix="none", **options
            )
            source = ModelSource(write_config(config, folder))
            backend = self.new_kernels if self._uses_interpreter else None
            return build_engine(source, engine_options, backend=backend, ranks=ranks)

    def synchronize(self) -> None:
        if not self.is_trial:
            torch.accelerator.synchronize()

    def time_calls(self, function: Callable[[], object], num_calls: int) -> float:
        """Returns the mean seconds of a call, with the work that it leaves queued on the GPU."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(num_calls):
            function()
        self.synchronize()
        return (time.perf_counter() - start) / num_calls

    def time_replays(self, replay: Callable[[], None], *, num_replays: int = 32, num_rounds: int = 3) -> float:
        """Returns the seconds of a captured graph: the median over some rounds of their mean."""
        if self.is_trial:
            return self.time_calls(replay, 1)
        replay()
        return statistics.median(self.time_calls(replay, num_replays) for _ in range(num_rounds))

    def limit_memory(self, num_bytes: float) -> torch.Tensor:
        """Returns a ballast that holds all of the GPU's memory but `num_bytes`, for as long as it is kept."""
        if self.is_trial:
            return torch.empty(0)
        _, total_bytes = self.platform.api.mem_get_info()
        ballast_bytes = max(0, total_bytes - int(num_bytes))
        return torch.empty(ballast_bytes, dtype=torch.uint8, device=self.device_type)

    def free_bytes(self) -> float:
        if self.is_trial:
            return math.nan
        free_bytes, _ = self.platform.api.mem_get_info()
        return float(free_bytes)

    @property
    def _uses_interpreter(self) -> bool:
        return self.is_trial and os.environ.get("TRITON_INTERPRET") == "1"


def new_gpu_parser(docstring: str | None) -> argparse.ArgumentParser:
    parser = new_parser(docstring)
    parser.add_argument("--trial", action="store_true", help="run at a tiny size on the CPU, to see that it works")
    return parser


def parse_testbed(docstring: str | None) -> Testbed:
    """Reads the command line of a benchmark whose only flag is --trial."""
    args = new_gpu_parser(docstring).parse_args()
    return Testbed(is_trial=args.trial)

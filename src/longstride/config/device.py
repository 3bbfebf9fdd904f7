"""The options that choose where and how a step runs."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import NonNegativeInt, PositiveInt, PositiveInts, option


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Says which device runs the model, with which CPU resources, and which steps are captured."""

    device: Literal["auto", "cpu", "cuda", "xpu"] = option(
        "auto",
        "Where the model runs; auto takes a GPU if there is one.",
    )
    threads: PositiveInt | None = option(
        None,
        "The CPU threads of each rank. Default: its share of the physical cores that the process may use.",
    )
    cpu_isa: str | None = option(
        None,
        "The instruction set of the CPU kernels, such as avx2. Default: the machine's best.",
    )
    cpu_moe_layers: NonNegativeInt = option(
        0,
        "How many MoE layers keep their routed experts in host memory and run them on the CPU.",
        aliases=("n_cpu_moe",),
    )
    enforce_eager: bool = option(
        False,
        "Run every step eagerly: capture no CUDA graph or CPU program.",
        aliases=("disable_cuda_graph",),
    )
    cudagraph_capture_sizes: PositiveInts | None = option(
        None,
        "The token counts (tiers) for which a step is captured, on any device. The largest step always is.",
    )

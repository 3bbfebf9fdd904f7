"""Times --cpu-moe-layers on a GPU of which a ballast holds all but 12 GiB, beside the limit of the host's memory.

    python -m benchmarks.engine.host_experts
    TRITON_INTERPRET=1 python -m benchmarks.engine.host_experts --trial

The shape is Qwen3.6-35B-A3B with random weights and routed experts in int4. The floor is the time in which the host
reads the experts that the streams use between them on average, if routing is uniform.
"""

import gc
import math
import re
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.cpu_limits import CpuProbe
from benchmarks.common.driver import Driver
from benchmarks.common.experts import bytes_per_expert, expected_used_experts
from benchmarks.common.patching import replace_function, replace_method
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from longstride.bench.step import moe_layers, time_prefill
from longstride.checkpoint.formats import dummy
from longstride.checkpoint.formats.dummy import random_block
from longstride.checkpoint.weights.pack_spec import PackSpec, RowBlock
from longstride.engine.engine import Engine
from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.triton import TritonKernels
from longstride.kernels.triton.offload.host_callback import HostCopy

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
STREAM_COUNTS = (1, 4)
MAX_MODEL_LEN = 8192


class Sizes(NamedTuple):
    context_length: int
    num_rounds: int
    num_warmup_steps: int  # in each round: the system takes a few steps to give each woken thread a core again
    num_steps: int


FULL_SIZES = Sizes(context_length=1024, num_rounds=7, num_warmup_steps=8, num_steps=32)
TRIAL_SIZES = Sizes(context_length=2, num_rounds=1, num_warmup_steps=0, num_steps=1)


class Round(NamedTuple):
    step_seconds: float
    host_bandwidth: float


@dataclass
class HostExpertsBenchmark:
    testbed: Testbed
    sizes: Sizes
    num_threads: int
    probe: CpuProbe

    def new_engine(self, num_host_layers: int) -> Engine:
        """Drawing every weight anew would take the host minutes, so it packs the same block again and again."""
        blocks: dict[tuple[int, int], RowBlock] = {}

        def reuse_block(shape: tuple[int, int], spec: PackSpec, std: float, generator: torch.Generator) -> RowBlock:
            is_host_expert = generator.device.type == "cpu" and spec.format.quantized
            if not is_host_expert:
                return random_block(shape, spec, std, generator)
            if shape not in blocks:
                blocks[shape] = random_block(shape, spec, std, generator)
            return blocks[shape]

        gc.collect()  # the engine before this one must leave the GPU
        with replace_function(dummy, random_block, reuse_block):
            return self.testbed.new_engine(
                self.testbed.config(SHAPE),
                cpu_moe_layers=num_host_layers,
                threads=self.num_threads,
                cudagraph_capture_sizes=list(STREAM_COUNTS),
                max_running_requests=max(STREAM_COUNTS),
                context_length=MAX_MODEL_LEN,
                chunked_prefill_size=self.sizes.context_length,
            )

    def default_layer_counts(self) -> list[int]:
        """Returns the fewest host layers with which the model fits, all layers, and the number half way."""
        fewest = 1
        try:
            self.new_engine(num_host_layers=0).close()
        except LongstrideError as error:
            advice = re.search(r"use --cpu-moe-layers (\d+)", str(error))  # as a user would find it
            if not advice:
                raise
            fewest = int(advice[1])

        num_layers = self.testbed.config(SHAPE)["num_hidden_layers"]
        return sorted({fewest, (fewest + num_layers) // 2, num_layers})

    def print_rows(self, num_host_layers: int) -> None:
        with closing(self.new_engine(num_host_layers)) as engine:
            layers = moe_layers(engine.model)
            num_host_layers = min(num_host_layers, len(layers))
            moe = layers[0]
            context_length = self.sizes.context_length
            prefill_seconds = min(time_prefill(engine, context_length) for _ in range(2))

            for num_streams in STREAM_COUNTS:
                rounds = self.time_rounds(Driver(engine), num_streams)
                step_bytes = num_host_layers * expected_used_experts(moe, num_streams) * bytes_per_expert(moe)
                seconds = [each.step_seconds for each in rounds]
                bandwidths = [each.host_bandwidth for each in rounds]
                floors = [step_bytes / bandwidth for bandwidth in bandwidths]

                print_row(
                    num_host_layers,
                    num_streams,
                    f"{num_streams / statistics.median(seconds):.0f}",
                    f"{statistics.median(bandwidths) / 1e9:.0f}",
                    f"{statistics.median(floors) * 1e3:.2f}",
                    format_ratio(seconds, floors),
                    f"{prediction_accuracy(engine, num_streams, moe.router.top_k):.0%}",
                    f"{context_length / prefill_seconds:,.0f}",
                )

    def time_rounds(self, driver: Driver, num_streams: int) -> list[Round]:
        """Measures steps and the bandwidth in turns, since a shared host's bandwidth drifts."""
        completions = driver.add_seeded(num_streams, self.sizes.context_length)
        driver.step_until_decoding(completions[-1])

        rounds = []
        for _ in range(self.sizes.num_rounds):
            time.sleep(0.01)  # the engine's threads fall asleep
            bandwidth = self.probe.measure().bytes_per_second
            for _ in range(self.sizes.num_warmup_steps):
                driver.step()

            start = time.perf_counter()
            for _ in range(self.sizes.num_steps):
                driver.step()
            step_seconds = (time.perf_counter() - start) / self.sizes.num_steps
            rounds.append(Round(step_seconds, bandwidth))

        assert all(completion.is_decoding for completion in completions)
        driver.abort_all()
        return rounds


def prediction_accuracy(engine: Engine, tier: int, top_k: int) -> float:
    """Runs a tier's last step again, and returns the share of the host's experts that the layer before predicted."""
    kernels = engine.runner.kernels
    assert isinstance(kernels, TritonKernels)
    send = kernels.host_callbacks.send
    used_experts = []
    predicted_experts = []

    def send_and_record(
        num_tokens: Tensor, host_num_tokens: Tensor, copies: Sequence[HostCopy], *, set_flag: bool = True
    ) -> None:
        router_logits = copies[-1].source
        expert_ids = router_logits.topk(top_k).indices
        if set_flag:
            used_experts.append(expert_ids)
        else:
            predicted_experts.append(expert_ids)
        send(num_tokens, host_num_tokens, copies, set_flag=set_flag)

    with replace_method(send, send_and_record):
        engine.runner.tiers[tier].step()

    # Nothing predicts the first host layer, which counts as all misses.
    hit_rates = []
    for used, predicted in zip(used_experts[1:], predicted_experts, strict=True):
        is_hit = (used.unsqueeze(2) == predicted.unsqueeze(1)).any(dim=2)
        hit_rates.append(float(is_hit.float().mean()))
    return math.fsum(hit_rates) / len(used_experts)


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--gigabytes", type=float, default=12, help="the GPU's memory, in GiB")
    parser.add_argument("--layers", type=int, nargs="+", help="default: the fewest that fit, all, and half way")
    args = parser.parse_args()

    testbed = Testbed(is_trial=args.trial)
    cpu_kernels = CpuKernels(torch.bfloat16, args.threads)
    print(f"The host's back end: {cpu_kernels.name}")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    benchmark = HostExpertsBenchmark(testbed, sizes, cpu_kernels.num_threads, CpuProbe(cpu_kernels.num_threads))

    _ballast = testbed.limit_memory(args.gigabytes * 2**30)
    layer_counts = args.layers or benchmark.default_layer_counts()
    print_header(
        "Host layers",
        "Streams",
        "Tokens/s",
        "Host, GB/s",
        "Floor, ms",
        "Times the floor (range)",
        "Predicted",
        "Prefill, tokens/s",
    )
    for num_host_layers in layer_counts:
        benchmark.print_rows(num_host_layers)


if __name__ == "__main__":
    main()

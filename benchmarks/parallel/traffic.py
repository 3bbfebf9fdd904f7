"""Counts what a GPU rank sends in one step, beside ring collectives in bf16, and projects the time on two links.

    python -m benchmarks.parallel.traffic [--shape Qwen3.5-27B]

It needs no GPU. The engine's own collectives run on the reference back end, at the model's widths and in a
GPU's types, through a communicator that counts. A dry run of the model says how many all-reduces a step has.

The times are a projection, and not a measurement: each collective takes an assumed latency, plus its bytes at an
assumed rate. They hold no compute.
"""

import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from benchmarks.shapes import SHAPES, write_shape
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.kernels.communicator import Communicator
from longstride.kernels.ops.sharded_sampling import WINNER_WIDTH
from longstride.kernels.reference import ReferenceKernels
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.parallel.state import ParallelState

TP_SIZES = (2, 4, 8)


class Link(NamedTuple):
    name: str
    seconds_per_collective: float
    bytes_per_second: float  # out of one GPU


LINKS = (Link("NVLink", 10e-6, 360e9), Link("PCIe", 20e-6, 25e9))


@dataclass
class Traffic:
    """What one rank sends to the others."""

    num_collectives: int = 0
    num_bytes: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.num_collectives + other.num_collectives, self.num_bytes + other.num_bytes)

    def times(self, count: int) -> "Traffic":
        return Traffic(count * self.num_collectives, count * self.num_bytes)

    def project_ms(self, link: Link) -> float:
        return 1e3 * (self.num_collectives * link.seconds_per_collective + self.num_bytes / link.bytes_per_second)


class CountingCommunicator(Communicator):
    """Is rank 0 of a group whose other ranks send what it sends."""

    def __init__(self, size: int) -> None:
        self.rank = 0
        self.size = size
        self._traffic = Traffic()

    def send_and_receive(self, x: Tensor) -> Tensor:
        self._traffic += Traffic(1, (self.size - 1) * x[0].nbytes)
        return x.expand(self.size, *x.shape[1:])

    def take_traffic(self) -> Traffic:
        """Returns the traffic since the last call."""
        traffic = self._traffic
        self._traffic = Traffic()
        return traffic


class StepTraffic(NamedTuple):
    with_winners: Traffic
    with_all_logits: Traffic
    ring: Traffic  # ring all-reduces, and an all-gather of the logits, in bf16


def dry_run(shape: str, kernels: ReferenceKernels, parallel: ParallelState) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        source = ModelSource(write_shape(shape, folder))
        config = ModelConfig.read(source)
        loader = Loader(kernels, open_checkpoint(source, config, "dummy"), parallel=parallel, is_dry_run=True)
        return find_family(config)(config, loader)


def count_step(shape: str, tp_size: int, num_tokens: int) -> StepTraffic:
    """Counts a step that fills its tier with decode tokens, each of which has logits."""
    kernels = ReferenceKernels(torch.bfloat16)
    kernels.partial_dtype = torch.bfloat16
    group = CountingCommunicator(tp_size)
    parallel = ParallelState(tp_size=tp_size, tp_group=group)
    model = dry_run(shape, kernels, parallel)
    num_all_reduces = 1 + len(model.sublayers)  # the embedding has one too
    count = torch.tensor([num_tokens], dtype=torch.int32)

    partial = torch.zeros(num_tokens, model.builder.hidden_size)
    parallel.all_reduce(kernels, partial, count)
    layers = group.take_traffic().times(num_all_reduces)

    kernels.all_gather([torch.zeros(num_tokens, WINNER_WIDTH)], group, count)
    winners = group.take_traffic()
    shard = torch.zeros(num_tokens, model.lm_head.out_features)
    parallel.gather_logits(kernels, shard, count, model.vocab_size)
    all_logits = group.take_traffic()

    # A ring sends each other rank's part of the tensor twice: to be summed, and to be gathered.
    bytes_per_part = partial.numel() * torch.bfloat16.itemsize // tp_size
    ring_all_reduce = Traffic(1, 2 * (tp_size - 1) * bytes_per_part)
    ring_logits = Traffic(1, (tp_size - 1) * shard.numel() * torch.bfloat16.itemsize)
    return StepTraffic(layers + winners, layers + all_logits, ring_all_reduce.times(num_all_reduces) + ring_logits)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--shape", choices=[name for name in SHAPES if name.startswith("Qwen")], default="Qwen3.5-27B")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    args = parser.parse_args()

    for link in LINKS:
        latency_us = link.seconds_per_collective * 1e6
        print(f"{link.name} is assumed to take {latency_us:.0f} us, and send {link.bytes_per_second / 1e9:.0f} GB/s")
    counted = ("Collectives: ours, ring", "MB: winners", "MB: all logits", "MB: ring")
    print_header("TP", "Tokens", *counted, *(f"Projected ms on {link.name}: winners, ring" for link in LINKS))

    for tp_size in TP_SIZES:
        for num_tokens in args.tokens:
            step = count_step(args.shape, tp_size, num_tokens)
            collectives = f"{step.with_winners.num_collectives}, {step.ring.num_collectives}"
            megabytes = [f"{traffic.num_bytes / 1e6:.1f}" for traffic in step]
            times = [f"{step.with_winners.project_ms(link):.1f}, {step.ring.project_ms(link):.1f}" for link in LINKS]
            print_row(tp_size, num_tokens, collectives, *megabytes, *times)


if __name__ == "__main__":
    main()

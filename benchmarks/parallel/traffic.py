"""Counts what a GPU rank sends in one step on one host, beside vLLM's collectives and a ring's, both in bf16.

    python -m benchmarks.parallel.traffic [--shape Qwen3.5-27B]

It needs no GPU. The engine's own all-reduce chooses its algorithm at the model's widths and in a GPU's types, on a back
end and a communicator that count. A dry run of the model says how many all-reduces a step has. The other two are
calculated. `gpu_shard` turns the counts into times.
"""

import math
import operator
import tempfile
from dataclasses import astuple, dataclass
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
from torch import Tensor

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from benchmarks.shapes import SHAPES, write_shape
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.engine.sampler import Sampler
from longstride.kernels.communicator import Communicator
from longstride.kernels.layout import Layout, Sequences
from longstride.kernels.ops.all_reduce import PeerMemoryOps, SumOutput
from longstride.kernels.ops.sharded_sampling import WINNER_WIDTH
from longstride.kernels.peer_memory import NUM_LANES, PeerMemory
from longstride.kernels.reference import ReferenceKernels
from longstride.kernels.sampling import SAMPLE_RECORD_WORDS, SAMPLING_RECORD_WORDS
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.parallel.state import ParallelState

TP_SIZES = (2, 4, 8)
# Below these sizes, vLLM's custom all-reduce takes one shot on NVLink. Above them it sends as much as a ring.
VLLM_ONE_SHOT_BYTES = {2: math.inf, 4: 512 * 1024, 8: 256 * 1024}


@dataclass
class Traffic:
    """What one rank sends to the others."""

    num_collectives: int = 0  # kernels in peer memory, and calls of the library
    num_bytes: int = 0
    num_peer_rounds: int = 0  # the waits for peers that follow one another in those kernels

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, astuple(self), astuple(other)))

    def times(self, count: int) -> "Traffic":
        return Traffic(*(count * value for value in astuple(self)))


class CountingCommunicator(Communicator):
    """Is rank 0 of a group whose other ranks send what it sends."""

    def __init__(self, size: int) -> None:
        self.rank = 0
        self.size = size
        self.peer_memory = PeerMemory(0, (0,) * size, torch.zeros(1))
        self.traffic = Traffic()

    def send_and_receive(self, x: Tensor) -> Tensor:
        self.traffic += Traffic(1, (self.size - 1) * x[0].nbytes)
        return x.expand(self.size, *x.shape[1:])

    def take_traffic(self) -> Traffic:
        """Returns the traffic since the last call."""
        traffic = self.traffic
        self.traffic = Traffic()
        return traffic


class CountingKernels(ReferenceKernels, PeerMemoryOps):
    """Counts the all-reduces that a GPU would run through peer memory, and computes nothing for them."""

    def __init__(self, group: CountingCommunicator) -> None:
        super().__init__(torch.bfloat16)
        self.partial_dtype = torch.bfloat16
        self._group = group

    def peer_all_reduce(
        self, partial: Tensor, peers: PeerMemory, num_tokens: Tensor, out: SumOutput, *, is_two_shot: bool
    ) -> None:
        num_bytes = all_reduce_bytes(partial.numel(), self._group.size, is_two_shot=is_two_shot)
        rounds_per_token = 2 if is_two_shot else 1
        self._group.traffic += Traffic(1, num_bytes, rounds_per_token * math.ceil(len(partial) / NUM_LANES))


class StepTraffic(NamedTuple):
    with_winners: Traffic
    with_all_logits: Traffic
    vllm: Traffic  # these two gather all logits, in bf16
    ring: Traffic


def all_reduce_bytes(num_elements: int, num_ranks: int, *, is_two_shot: bool) -> int:
    """Two shots, like a ring, send each other rank's piece twice: to be summed, and to be gathered."""
    one_shot_bytes = (num_ranks - 1) * num_elements * torch.bfloat16.itemsize
    return 2 * one_shot_bytes // num_ranks if is_two_shot else one_shot_bytes


def dry_run(shape: str, kernels: ReferenceKernels, parallel: ParallelState) -> Decoder:
    with tempfile.TemporaryDirectory() as folder:
        source = ModelSource(write_shape(shape, folder))
        config = ModelConfig.read(source)
        loader = Loader(kernels, open_checkpoint(source, config, "dummy"), parallel=parallel, is_dry_run=True)
        return find_family(config)(config, loader)


def sample_no_output(kernels: CountingKernels, parallel: ParallelState, shard: Tensor, vocab_size: int) -> None:
    """Runs the sampler of a step that needs all logits. The communicator counts its padding as if it were real."""
    layout = Layout(len(shard), len(shard), Sequences(1, kernels.page_size, kernels.page_size, kernels.device))
    records = torch.zeros(1, SAMPLING_RECORD_WORDS, dtype=torch.int32)
    sampler = Sampler(
        kernels=kernels, parallel=parallel, vocab_size=vocab_size, bias_and_bitmask=Mock(), sampling_records=records
    )
    with patch.object(kernels, "apply_bias_and_bitmask"):
        sampler.sample_from_all_logits(shard, torch.zeros(len(shard), SAMPLE_RECORD_WORDS, dtype=torch.int32), layout)


def count_step(shape: str, tp_size: int, num_tokens: int) -> StepTraffic:
    """Counts a step that fills its tier with decode tokens, each of which has logits."""
    group = CountingCommunicator(tp_size)
    kernels = CountingKernels(group)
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
    sample_no_output(kernels, parallel, shard, model.vocab_size)
    all_logits = group.take_traffic()

    bf16_logits = Traffic(1, (tp_size - 1) * shard.numel() * torch.bfloat16.itemsize)

    def calculate(*, is_two_shot: bool) -> Traffic:
        num_bytes = all_reduce_bytes(partial.numel(), tp_size, is_two_shot=is_two_shot)
        return Traffic(1, num_bytes).times(num_all_reduces) + bf16_logits

    vllm = calculate(is_two_shot=partial.numel() * torch.bfloat16.itemsize >= VLLM_ONE_SHOT_BYTES[tp_size])
    return StepTraffic(layers + winners, layers + all_logits, vllm, ring=calculate(is_two_shot=True))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--shape", choices=[name for name in SHAPES if name.startswith("Qwen")], default="Qwen3.5-27B")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    args = parser.parse_args()

    print_header("TP", "Tokens", "Collectives: ours, ring", "MB: winners", "MB: all logits", "MB: vLLM", "MB: ring")
    for tp_size in TP_SIZES:
        for num_tokens in args.tokens:
            step = count_step(args.shape, tp_size, num_tokens)
            collectives = f"{step.with_winners.num_collectives}, {step.ring.num_collectives}"
            print_row(tp_size, num_tokens, collectives, *(f"{traffic.num_bytes / 1e6:.1f}" for traffic in step))


if __name__ == "__main__":
    main()

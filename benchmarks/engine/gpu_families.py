"""Times any family at a published shape on a GPU: one stream, 64 requests and a prefill, as shares of the limits.

    python -m benchmarks.engine.gpu_families [SHAPE ...] [--profile] [--share-experts]

A SHAPE is a name in shapes.py, and gets random weights. A decode step's limit is the time in which the GPU reads its
bytes, with the experts that its last step used. A prefill's is the time of its GEMMs' FLOPs in bf16.
"""

import statistics
from collections.abc import Iterator
from contextlib import nullcontext

import torch

from benchmarks.common.experts import bytes_per_expert, count_used_experts, expected_used_experts
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.profiling import print_profile
from benchmarks.common.shared_experts import saved_bytes, sharing_experts
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from benchmarks.engine.gpu_step import FULL_SIZES, TRIAL_SIZES, Model, start_engine
from longstride.bench.step import add_random_requests, decode_bytes, moe_layers, time_decode, time_prefill
from longstride.engine.engine import Engine
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder

DEFAULT_SHAPES = ("Qwen3.6-35B-A3B", "gpt-oss-20b", "gemma-4-26B-A4B", "Qwen3.5-27B", "gemma-4-31B")
SIZES = FULL_SIZES._replace(batch_sizes=(1, 64))
NUM_PROFILED_STEPS = 2


def active_weights(part: object, seen: set[int]) -> Iterator[int]:
    """Yields the number of weights that one token multiplies, for each matrix that a part of a model holds."""
    if id(part) in seen or isinstance(part, torch.Tensor):
        return
    seen.add(id(part))

    if isinstance(part, MoEWeights):
        for experts in (part.gate_up, part.down):
            yield part.router.top_k * experts.out_features * experts.in_features
        yield from active_weights(part.shared_expert, seen)
    elif isinstance(part, Weight):
        yield part.num_experts * part.out_features * part.in_features
    elif isinstance(part, list | tuple):
        for item in part:
            yield from active_weights(item, seen)
    elif isinstance(part, dict):
        for item in part.values():
            yield from active_weights(item, seen)
    elif type(part).__module__.startswith("longstride.models."):
        for member in vars(part).values():
            yield from active_weights(member, seen)


def count_prefill_weights(model: Decoder) -> int:
    """Counts the weights that every token of a prompt multiplies."""
    left_out = [model.builder, model.lm_head, *model.embedding_tables()]
    return sum(active_weights(model, seen=set(map(id, left_out))))


def count_decode_bytes(engine: Engine, batch_size: int, context_length: int) -> float:
    """Counts the bytes of the decode step that has just run. Random weights use fewer experts than uniform routing."""
    num_bytes: float = decode_bytes(engine, batch_size, context_length) + saved_bytes(engine)
    layers = moe_layers(engine.model)
    if not layers or batch_size == 1:
        return num_bytes

    num_used = count_used_experts(engine, batch_size)
    for moe in layers:
        num_bytes += (num_used - expected_used_experts(moe, batch_size)) * bytes_per_expert(moe)
    return num_bytes


def profile_decode(testbed: Testbed, engine: Engine, batch_size: int, context_length: int) -> None:
    request_ids = add_random_requests(engine, batch_size, context_length, output_length=context_length)
    while all(output.request_id != request_ids[-1] for output in engine.step()):
        pass
    print_profile(testbed, f"Batch of {batch_size}", engine.step, NUM_PROFILED_STEPS)
    for request_id in request_ids:
        engine.abort(request_id)
    while engine.busy:
        engine.step()


def run(testbed: Testbed, shape: str, with_profile: bool, share_experts: bool = False) -> None:
    testbed.announce(shape)
    datasheet = testbed.datasheet
    sizes = TRIAL_SIZES if testbed.is_trial else SIZES
    with sharing_experts() if share_experts else nullcontext():
        engine = start_engine(testbed, Model(shape), sizes)
    for moe in moe_layers(engine.model):
        if moe.router.correction_bias is not None:  # a random one would send most tokens to a few experts
            moe.router.correction_bias.zero_()
    print_header("Work", "ms", "Tokens/s", "Share of the limit")

    for batch_size in sizes.batch_sizes:
        seconds = time_decode(engine, batch_size, sizes.context_length, sizes.num_steps)
        num_bytes = count_decode_bytes(engine, batch_size, sizes.context_length)
        share = num_bytes / seconds / datasheet.bandwidth
        print_row(
            f"Decode, batch of {batch_size}", f"{seconds * 1e3:.3f}", f"{batch_size / seconds:,.0f}", f"{share:.0%}"
        )

    length = sizes.prefill_length
    seconds = statistics.median(time_prefill(engine, length) for _ in range(sizes.num_rounds))
    num_weights = count_prefill_weights(engine.model)
    share = 2 * length * num_weights / seconds / datasheet.bf16_flops
    print_row(f"Prefill of {length:,} tokens", f"{seconds * 1e3:.1f}", f"{length / seconds:,.0f}", f"{share:.0%}")

    if with_profile:
        print_profile(testbed, "Prefill", lambda: time_prefill(engine, length), num_steps=1)
        for batch_size in sizes.batch_sizes:
            profile_decode(testbed, engine, batch_size, sizes.context_length)


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("shapes", nargs="*", default=DEFAULT_SHAPES, metavar="SHAPE")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take longest")
    parser.add_argument("--share-experts", action="store_true", help="give all layers one set of routed experts")
    args = parser.parse_args()
    for shape in args.shapes:
        run_in_new_process(run, Testbed(is_trial=args.trial), shape, args.profile, args.share_experts)


if __name__ == "__main__":
    main()

"""Times one rank's shard of Qwen3.5-27B in FP8 on one GPU, and projects the step to NVLink and to PCIe.

    python -m benchmarks.parallel.gpu_shard [TP_SIZE ...] [--layers N] [--profile]

The shard's time is measured, with all its kernels, those of the collectives too. The rest is not. A decode step is
projected by adding the rounds and bytes that `traffic` counts, at a link's assumed latency and rate. A prefill is
simulated: each library call is a kernel that takes the assumed time, so that it can overlap with the GEMMs.
"""

import statistics
from contextlib import closing
from unittest import mock

from benchmarks.common.processes import run_in_new_process
from benchmarks.common.profiling import print_profile
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from benchmarks.engine.gpu_step import FULL_SIZES, TRIAL_SIZES, Sizes
from benchmarks.parallel.absent_ranks import LINKS, NO_LINK, AbsentGroup, Link, LoneRank
from benchmarks.parallel.traffic import TP_SIZES, Traffic, count_step
from benchmarks.shapes import SHAPES, Config
from longstride.bench.step import time_decode, time_prefill
from longstride.engine.engine import Engine
from longstride.parallel import all_reduce

SHAPE = "Qwen3.5-27B-FP8"
TRIAL_HEADS = {"num_attention_heads": 8, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
SIZES = FULL_SIZES._replace(batch_sizes=(1, 16, 128), context_length=256, num_steps=24)


def start_shard(testbed: Testbed, config: Config, group: AbsentGroup, sizes: Sizes) -> Engine:
    max_batch_size = max(sizes.batch_sizes)
    return testbed.new_engine(
        config,
        ranks=LoneRank(group),
        tp_size=group.size,
        context_length=2 * sizes.prefill_length,
        max_running_requests=max_batch_size,
        max_total_tokens=2 * sizes.prefill_length + 2 * max_batch_size * sizes.context_length,
        chunked_prefill_size=sizes.prefill_length,
        cudagraph_capture_sizes=list(sizes.batch_sizes),
    )


def link_ms(traffic: Traffic, link: Link) -> float:
    return (traffic.num_peer_rounds * link.peer_round_ns + traffic.num_bytes / link.bytes_per_ns) / 1e6


def simulate_prefill_ms(engine: Engine, group: AbsentGroup, link: Link, sizes: Sizes) -> float:
    group.set_link(link)
    seconds = statistics.median(time_prefill(engine, sizes.prefill_length) for _ in range(sizes.num_rounds))
    group.set_link(NO_LINK)
    return 1e3 * seconds


def run(testbed: Testbed, tp_size: int, num_layers: int | None, with_profile: bool) -> None:
    sizes = TRIAL_SIZES if testbed.is_trial else SIZES
    config = testbed.config("Qwen3.5-27B") | TRIAL_HEADS if testbed.is_trial else SHAPES[SHAPE]
    config = config | {"num_hidden_layers": num_layers or config["num_hidden_layers"]}
    share_of_layers = config["num_hidden_layers"] / SHAPES[SHAPE]["num_hidden_layers"]
    group = AbsentGroup(tp_size, testbed.device_type)

    def print_prefill(engine: Engine, label: str) -> None:
        times = [simulate_prefill_ms(engine, group, link, sizes) for link in (NO_LINK, *LINKS)]
        print_row(tp_size, f"Prefill of {sizes.prefill_length:,}{label}", *(f"{ms:.1f}" for ms in times))

    with closing(start_shard(testbed, config, group, sizes)) as engine:
        for batch_size in sizes.batch_sizes:
            ms = 1e3 * time_decode(engine, batch_size, sizes.context_length, sizes.num_steps)
            traffic = count_step(SHAPE, tp_size, batch_size).with_winners
            projected = [ms + share_of_layers * link_ms(traffic, link) for link in LINKS]
            print_row(tp_size, f"Decode, batch of {batch_size}", *(f"{ms:.2f}" for ms in (ms, *projected)))
        print_prefill(engine, "")
        if with_profile:
            print_profile(testbed, "Prefill", lambda: time_prefill(engine, sizes.prefill_length), num_steps=1)

    with mock.patch.object(all_reduce, "MAX_OVERLAP_CHUNKS", 1):
        print_prefill(start_shard(testbed, config, group, sizes), ", no overlap")


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("tp_sizes", type=int, nargs="*", default=TP_SIZES, metavar="TP_SIZE")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--profile", action="store_true", help="also list the prefill's kernels")
    args = parser.parse_args()

    for link in LINKS:
        print(f"Assumed: {link}")
    print_header("TP", "Work", "The shard, ms", *(f"Projected on {link.name}" for link in LINKS))
    for tp_size in args.tp_sizes:
        run_in_new_process(run, Testbed(is_trial=args.trial), tp_size, args.layers, args.profile)


if __name__ == "__main__":
    main()

"""Times one and four streams of a MoE model on a GPU at contexts up to 120k, and its prefill.

    python -m benchmarks.engine.gpu_moe_step

The shape is Qwen3.6-35B-A3B with random weights: routed experts in int4, and the rest in bf16. Only the tiers of 1, 2
and 4 tokens are captured, and the benchmark ends by checking that they give the same tokens under MTP.
"""

from contextlib import closing
from typing import NamedTuple

from benchmarks.common.driver import Driver
from benchmarks.common.experts import count_used_experts, expected_used_experts
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from longstride.bench.step import decode_bytes, moe_layers, time_decode, time_prefill
from longstride.engine.engine import Engine

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
NUM_STREAMS = 4


class Sizes(NamedTuple):
    max_model_len: int
    chunk_size: int | None
    combined_contexts: tuple[int, ...]  # of all streams
    num_steps: int
    prefill_lengths: tuple[int, ...]
    check_prompt_length: int
    check_output_length: int


FULL_SIZES = Sizes(
    max_model_len=131_072,
    chunk_size=None,
    combined_contexts=(8_192, 20_480, 40_960, 81_920, 122_880),
    num_steps=128,
    prefill_lengths=(8_192, 32_768),
    check_prompt_length=1000,
    check_output_length=32,
)
TRIAL_SIZES = Sizes(
    max_model_len=256,
    chunk_size=80,
    combined_contexts=(16,),
    num_steps=1,
    prefill_lengths=(80,),
    check_prompt_length=4,
    check_output_length=5,
)


class DecodeRates(NamedTuple):
    tokens_per_second: float
    bytes_per_second: float


def new_engine(testbed: Testbed, sizes: Sizes, algorithm: str, verify: str = "adaptive") -> Engine:
    return testbed.new_engine(
        testbed.config(SHAPE),
        algorithm,
        speculative_verify=verify,
        cudagraph_capture_sizes=[1, 2, NUM_STREAMS],
        max_running_requests=NUM_STREAMS,
        context_length=sizes.max_model_len,
        chunked_prefill_size=sizes.chunk_size,
    )


def measure_decode(engine: Engine, num_streams: int, combined_context: int, num_steps: int) -> DecodeRates:
    context_length = combined_context // num_streams
    seconds = time_decode(engine, num_streams, context_length, num_steps)
    num_bytes = decode_bytes(engine, num_streams, context_length)
    return DecodeRates(num_streams / seconds, num_bytes / seconds)


def print_decode(engine: Engine, sizes: Sizes, bandwidth: float) -> Shares:
    """Returns the shares at the shortest context."""
    print_header("Combined context", "One stream, tokens/s", "Four", "Ratio", "GB/s, one and four", "Of the limit")
    shares: Shares = {}
    for context in sizes.combined_contexts:
        one = measure_decode(engine, 1, context, sizes.num_steps)
        four = measure_decode(engine, NUM_STREAMS, context, sizes.num_steps)
        share_of_one = one.bytes_per_second / bandwidth
        share_of_four = four.bytes_per_second / bandwidth
        shares.setdefault("35B-A3B, 1 stream", share_of_one)
        shares.setdefault("35B-A3B, 4 streams", share_of_four)

        print_row(
            f"{context:,}",
            f"{one.tokens_per_second:,.0f}",
            f"{four.tokens_per_second:,.0f}",
            f"{four.tokens_per_second / one.tokens_per_second:.2f}",
            f"{one.bytes_per_second / 1e9:,.0f} and {four.bytes_per_second / 1e9:,.0f}",
            f"{share_of_one:.0%} and {share_of_four:.0%}",
        )

    num_used = count_used_experts(engine, NUM_STREAMS)
    num_expected = expected_used_experts(moe_layers(engine.model)[0], NUM_STREAMS)
    print(f"\nFour streams use {num_used:.1f} experts a layer; uniform routing would use {num_expected:.1f}")
    return shares


def print_prefill(engine: Engine, sizes: Sizes) -> None:
    print_header("Prefill of", "Tokens/s")
    for num_tokens in sizes.prefill_lengths:
        seconds = time_prefill(engine, num_tokens)
        print_row(f"{num_tokens:,}", f"{num_tokens / seconds:,.0f}")

    num_used = count_used_experts(engine, engine.capacity.max_batch_tokens)
    print(f"\nA prefill step uses {num_used:.0f} experts a layer")


def generate(engine: Engine, sizes: Sizes) -> list[list[int]]:
    driver = Driver(engine)
    completions = driver.add_seeded(NUM_STREAMS, sizes.check_prompt_length, sizes.check_output_length)
    driver.step_until_done()
    return [completion.output_token_ids for completion in completions]


def run(testbed: Testbed) -> Shares:
    testbed.announce("Qwen3.6-35B-A3B")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    with closing(new_engine(testbed, sizes, "NONE")) as engine:
        shares = print_decode(engine, sizes, testbed.datasheet.bandwidth)
        print_prefill(engine, sizes)
        plain_outputs = generate(engine, sizes)

    for verify in ("adaptive", "fixed"):
        with closing(new_engine(testbed, sizes, "NEXTN", verify)) as engine:
            assert generate(engine, sizes) == plain_outputs
        print(f"With NEXTN and {verify} verify, these tiers give the same tokens")
    return shares


if __name__ == "__main__":
    run(parse_testbed(__doc__))

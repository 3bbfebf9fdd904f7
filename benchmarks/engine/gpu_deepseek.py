"""Times and profiles DeepSeek-V4-Flash's decode and prefill on a GPU, at 4k and 128k tokens.

    python -m benchmarks.engine.gpu_deepseek [--share-experts]

It has random weights, and as many of its first layers as fit. Long contexts are not computed: the cache holds random
numbers, and each request starts near the end of its prompt.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from benchmarks.common.deepseek import new_deepseek_engine
from benchmarks.common.driver import Completion, Driver
from benchmarks.common.experts import bytes_per_expert, count_used_experts
from benchmarks.common.patching import replace_method
from benchmarks.common.profiling import print_profile
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, new_gpu_parser
from longstride.bench.step import moe_layers
from longstride.engine.engine import Engine
from longstride.engine.kv_cache_manager import PrefixHit


class Sizes(NamedTuple):
    batch_sizes: tuple[int, ...]
    context_lengths: tuple[int, ...]
    tail_length: int  # a request that is to decode computes at least this much of its prompt
    chunk_size: int
    num_steps: int
    num_profiled_steps: int


FULL_SIZES = Sizes(
    batch_sizes=(1, 16),
    context_lengths=(4096, 131_072),
    tail_length=64,
    chunk_size=4096,
    num_steps=64,
    num_profiled_steps=4,
)
TRIAL_SIZES = Sizes(
    batch_sizes=(2,),
    context_lengths=(256,),
    tail_length=1,
    chunk_size=16,
    num_steps=1,
    num_profiled_steps=1,
)
MAX_OUTPUT_LENGTH = 128


@contextmanager
def skipping_prefill(driver: Driver, num_requests: int, prompt_length: int, tail_length: int) -> Iterator[Completion]:
    """Adds requests that take whatever their pages hold for all but the tail of their prompts. Yields the last."""
    alignment = driver.engine.capacity.chunk_alignment
    num_skipped = (prompt_length - tail_length) // alignment * alignment
    lock_prefix = driver.engine.scheduler.kv_cache.lock_prefix

    def pretend_cached(*args: Any, **kwargs: Any) -> PrefixHit | None:
        hit = lock_prefix(*args, **kwargs)
        return None if hit is None else PrefixHit(num_skipped, hit.snapshot)

    completions = driver.add_seeded(num_requests, prompt_length)
    with replace_method(lock_prefix, pretend_cached):
        yield completions[-1]
    driver.abort_all()


def fill_cache_with_noise(engine: Engine) -> None:
    cache = engine.runner.cache
    for state in cache.states:
        state.normal_()
    for compressed_kv in cache.compressed_kv:
        compressed_kv.data.normal_()


def weight_bytes_read(engine: Engine, num_used_experts: float) -> float:
    """Returns the bytes of all weights but the embedding and the experts that no token uses."""
    num_bytes: float = engine.weight_bytes - engine.model.embedding.nbytes
    layers = moe_layers(engine.model)
    stored_experts = {weight.data.data_ptr(): weight.nbytes for moe in layers for weight in (moe.gate_up, moe.down)}
    return num_bytes - sum(stored_experts.values()) + num_used_experts * sum(map(bytes_per_expert, layers))


def print_decode(testbed: Testbed, driver: Driver, sizes: Sizes) -> Shares:
    engine = driver.engine
    print_header("Context", "Requests", "Experts a layer", "Weights, GB", "Cache, GB", "ms", "TB/s", "Of the limit")

    shares = {}
    for context_length in sizes.context_lengths:
        for batch_size in sizes.batch_sizes:
            with skipping_prefill(driver, batch_size, context_length, sizes.tail_length) as last_request:
                driver.step_until_decoding(last_request)
                seconds = testbed.time_calls(driver.step, sizes.num_steps)

            num_used_experts = count_used_experts(engine, batch_size)
            weight_bytes = weight_bytes_read(engine, num_used_experts)
            cache_bytes = batch_size * engine.model.cache_traffic(context_length)
            bytes_per_second = (weight_bytes + cache_bytes) / seconds
            share = bytes_per_second / testbed.datasheet.bandwidth
            shares[f"V4-Flash, batch of {batch_size} at {context_length // 1024}k"] = share

            print_row(
                f"{context_length:,}",
                batch_size,
                f"{num_used_experts:.1f}",
                f"{weight_bytes / 1e9:.2f}",
                f"{cache_bytes / 1e9:.2f}",
                f"{seconds * 1e3:.2f}",
                f"{bytes_per_second / 1e12:.2f}",
                f"{share:.0%}",
            )
    return shares


def print_prefill(testbed: Testbed, driver: Driver, sizes: Sizes) -> None:
    print_header(f"A prompt's last {sizes.chunk_size:,} tokens of", "Tokens/s")
    for context_length in sizes.context_lengths:
        with skipping_prefill(driver, 1, context_length, sizes.chunk_size):
            seconds = testbed.time_calls(driver.step, 1)
        print_row(f"{context_length:,}", f"{sizes.chunk_size / seconds:,.0f}")


def print_profiles(testbed: Testbed, driver: Driver, sizes: Sizes) -> None:
    def profile_decode(batch_size: int, context_length: int) -> None:
        with skipping_prefill(driver, batch_size, context_length, sizes.tail_length) as last_request:
            driver.step_until_decoding(last_request)
            title = f"A batch of {batch_size} at {context_length:,} tokens"
            print_profile(testbed, title, driver.step, sizes.num_profiled_steps)

    longest = max(sizes.context_lengths)
    profile_decode(1, min(sizes.context_lengths))
    for batch_size in sizes.batch_sizes:
        profile_decode(batch_size, longest)

    chunk_size = sizes.chunk_size
    with skipping_prefill(driver, 1, longest, chunk_size):
        print_profile(testbed, f"A prompt's last {chunk_size:,} of {longest:,} tokens", driver.step, num_steps=1)


def run(testbed: Testbed, *, share_experts: bool = False) -> Shares:
    testbed.announce("DeepSeek-V4-Flash")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    max_model_len = max(sizes.context_lengths) + MAX_OUTPUT_LENGTH
    engine = new_deepseek_engine(
        testbed,
        "NONE",
        max_requests=max(sizes.batch_sizes),
        max_model_len=max_model_len,
        share_experts=share_experts,
        max_total_tokens=max(sizes.batch_sizes) * max_model_len,
        cudagraph_capture_sizes=list(sizes.batch_sizes),
        chunked_prefill_size=sizes.chunk_size,
    )
    fill_cache_with_noise(engine)

    driver = Driver(engine)
    shares = print_decode(testbed, driver, sizes)
    print_prefill(testbed, driver, sizes)
    print_profiles(testbed, driver, sizes)
    return shares


if __name__ == "__main__":
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--share-experts", action="store_true", help="run all layers, on one set of routed experts")
    arguments = parser.parse_args()
    run(Testbed(is_trial=arguments.trial), share_experts=arguments.share_experts)

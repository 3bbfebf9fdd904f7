"""Serves one request of 128k tokens on a GPU of which a ballast holds all but 24 GB.

    python -m benchmarks.engine.gpu_memory_limit

The shape is Qwen3.6-35B-A3B with random weights, all in int4, and its MTP layer drafts. The 24 GB count all that this
process holds on the GPU, CUDA's own memory included.
"""

import time

from benchmarks.common.driver import Driver
from benchmarks.common.testbed import Shares, Testbed, parse_testbed

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
MEMORY_BYTES = 24e9


def run(testbed: Testbed) -> Shares:
    testbed.announce("A long request in 24 GB")
    total_length = 32 if testbed.is_trial else 131_072
    output_length = 6 if testbed.is_trial else 64

    ballast = testbed.limit_memory(MEMORY_BYTES)
    engine = testbed.new_engine(testbed.config(SHAPE), "NEXTN", quantization="int4", context_length=total_length)

    start = time.perf_counter()
    generation = Driver(engine).generate(1, total_length - output_length, output_length)
    seconds = time.perf_counter() - start

    [sequence] = generation.sequences
    print(
        f"\nIn {MEMORY_BYTES / 1e9:.0f} GB, beside a ballast of {ballast.nbytes / 1e9:.0f} GB: "
        f"a request of {len(sequence):,} tokens in {seconds:.1f} s, "
        f"ending at {generation.tokens_per_second:.0f} tokens/s with {testbed.free_bytes() / 1e9:.2f} GB free"
    )
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))

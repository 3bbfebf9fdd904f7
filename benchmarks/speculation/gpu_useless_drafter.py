"""Measures the worst case of adaptive verify on a GPU: a drafter that is never right, and a policy that must learn so.

    python -m benchmarks.speculation.gpu_useless_drafter

The shape is Qwen3.5-9B in bf16 with random weights. One request samples 384 tokens at each context.
"""

from benchmarks.common.driver import Driver
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.speculation.simulation import drafter_of, reset_policy
from longstride.engine.engine import Engine

SHAPE = "Qwen3.5-9B"


def new_engine(testbed: Testbed, algorithm: str, max_model_len: int) -> Engine:
    """Builds the 9B for a few requests. With DFLASH it has the drafter that is published for it."""
    return testbed.new_engine(
        testbed.config(SHAPE),
        algorithm,
        drafter_config=testbed.config(f"{SHAPE}-DFlash") if algorithm == "DFLASH" else None,
        context_length=max_model_len,
        max_total_tokens=max_model_len,
        max_running_requests=4,
    )


def run(testbed: Testbed) -> Shares:
    testbed.announce("A drafter that is never right")
    context_lengths = (4,) if testbed.is_trial else (1024, 32_768, 131_072)
    output_length = 6 if testbed.is_trial else 384
    max_model_len = 64 if testbed.is_trial else max(context_lengths) + output_length

    plain = Driver(new_engine(testbed, "NONE", max_model_len))
    speculating = []
    for algorithm in ("NGRAM", "DFLASH"):
        engine = new_engine(testbed, algorithm, max_model_len)
        reset_policy(engine, drafter_of(engine), adaptive=True)
        speculating.append(Driver(engine))

    print_header("Context", "Plain, ms a token", "Speed with n-gram", "With a useless DFlash")
    for context_length in context_lengths:
        expected = plain.generate(1, context_length, output_length)
        speed_cells = []
        for driver in speculating:
            generation = driver.generate(1, context_length, output_length)
            assert generation.sequences == expected.sequences
            speed_cells.append(f"{generation.tokens_per_second / expected.tokens_per_second:.3f}")
        print_row(f"{context_length:,}", f"{1e3 / expected.tokens_per_second:.2f}", *speed_cells)
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))

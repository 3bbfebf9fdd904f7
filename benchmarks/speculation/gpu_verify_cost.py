"""Times a round of speculation on a GPU, in plain decode steps, for one request at 1,024 tokens.

    python -m benchmarks.speculation.gpu_verify_cost

The shape is Qwen3.5-9B in bf16 with its DFlash drafter, all with random weights. Every round verifies 16 tokens. The
costs are measured, and the acceptance is simulated.
"""

import statistics
import time
from contextlib import closing
from typing import NamedTuple

from benchmarks.common.driver import Driver
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.speculation.simulation import KnownOutputs, drafter_of, fixed_acceptance
from longstride.engine.engine import Engine

SHAPE = "Qwen3.5-9B"
VERIFY_WIDTH = 16
LABELS = {"NGRAM": "Verify 16 tokens", "DFLASH": "DFlash's draft and verify"}


class Sizes(NamedTuple):
    prompt_length: int
    output_length: int  # enough for the timed rounds, even if they accept every draft token
    plain_output_length: int
    accepted_counts: tuple[int, ...]
    num_timed_rounds: int
    num_repeats: int


FULL_SIZES = Sizes(
    prompt_length=1024,
    output_length=330,
    plain_output_length=32,
    accepted_counts=(0, 5, 15),
    num_timed_rounds=18,
    num_repeats=3,
)
TRIAL_SIZES = Sizes(
    prompt_length=4,
    output_length=8,
    plain_output_length=5,
    accepted_counts=(1,),
    num_timed_rounds=1,
    num_repeats=1,
)


def new_engine(testbed: Testbed, algorithm: str, max_model_len: int, verify: str) -> Engine:
    """Builds the 9B for a few requests. With DFLASH it has the drafter that is published for it."""
    return testbed.new_engine(
        testbed.config(SHAPE),
        algorithm,
        drafter_config=testbed.config(f"{SHAPE}-DFlash") if algorithm == "DFLASH" else None,
        speculative_verify=verify,
        context_length=max_model_len,
        max_total_tokens=max_model_len,
        max_running_requests=4,
    )


def time_round(driver: Driver, sizes: Sizes, expected: list[int]) -> float:
    """Returns the mean seconds of one request's rounds of speculation."""
    [completion] = driver.add_seeded(1, sizes.prompt_length, sizes.output_length)
    driver.step_until_decoding(completion)

    start = time.perf_counter()
    for _ in range(sizes.num_timed_rounds):
        driver.step_until_output()
    seconds = time.perf_counter() - start

    driver.abort_all()
    token_ids = completion.token_ids
    assert token_ids == expected[: len(token_ids)]
    return seconds / sizes.num_timed_rounds


def print_rows(label: str, engine: Engine, plain: Driver, sizes: Sizes, expected: list[int]) -> None:
    for num_accepted in sizes.accepted_counts:
        round_seconds = []
        ratios = []
        for _ in range(sizes.num_repeats):
            with fixed_acceptance(drafter_of(engine), KnownOutputs([expected]), num_accepted):
                seconds = time_round(Driver(engine), sizes, expected)
            plain_run = plain.generate(1, sizes.prompt_length, sizes.plain_output_length)
            round_seconds.append(seconds)
            ratios.append(seconds * plain_run.tokens_per_second)

        milliseconds = statistics.median(round_seconds) * 1e3
        print_row(label, num_accepted, f"{milliseconds:.2f}", f"{statistics.median(ratios):.3f}")


def run(testbed: Testbed) -> Shares:
    testbed.announce("The cost of a round of speculation")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    max_model_len = 64 if testbed.is_trial else 2048

    plain = Driver(new_engine(testbed, "NONE", max_model_len, "fixed"))
    [expected] = plain.generate(1, sizes.prompt_length, sizes.output_length).sequences
    plain_state_bytes = plain.engine.model.cache_spec.slot_bytes()

    for algorithm, label in LABELS.items():
        with closing(new_engine(testbed, algorithm, max_model_len, "fixed")) as engine:
            assert engine.info.max_drafts == VERIFY_WIDTH - 1
            print_header(f"One request at {sizes.prompt_length:,} tokens", "Drafts accepted", "ms", "Plain steps")
            print_rows(label, engine, plain, sizes, expected)
            extra_bytes = engine.model.cache_spec.slot_bytes() - plain_state_bytes

    print(
        f"\nA request's recurrent state takes {plain_state_bytes / 1e6:.1f} MB, "
        f"and {extra_bytes / 1e6:.1f} MB more for {VERIFY_WIDTH - 1} draft tokens"
    )
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))

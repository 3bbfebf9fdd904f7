"""Compares ragged (adaptive) verify with full-width verify on a GPU, for DeepSeek-V4-Flash with DSpark.

    python -m benchmarks.speculation.gpu_ragged_verify

The model has random weights, and as many of its first layers as fit. The costs are measured, and the acceptance is
simulated. Speeds are of the time in which all requests decode. Ragged verify runs twice, the first time to learn.
"""

from typing import NamedTuple

from benchmarks.common.deepseek import new_deepseek_engine
from benchmarks.common.driver import Driver
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.speculation.simulation import KnownOutputs, accept_length, drafter_of, random_acceptance, reset_policy
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.policy.cost_model import CostModel

MIN_CONFIDENCE = 0.3
MAX_CONFIDENCE = 0.95
IS_ADAPTIVE_BY_LABEL = {"full width": False, "ragged, learning": True, "ragged": True}


class Sizes(NamedTuple):
    batch_sizes: tuple[int, ...]
    prompt_length: int
    min_output_length: int
    min_total_output: int  # tokens of all requests together; fewer make the simulated acceptance noisy


FULL_SIZES = Sizes(batch_sizes=(1, 16, 64), prompt_length=256, min_output_length=256, min_total_output=4096)
TRIAL_SIZES = Sizes(batch_sizes=(1,), prompt_length=4, min_output_length=16, min_total_output=16)


def print_rows(driver: Driver, drafter: Drafter, costs: CostModel, batch_size: int, sizes: Sizes) -> None:
    engine = driver.engine
    output_length = max(sizes.min_output_length, sizes.min_total_output // batch_size)
    engine.scheduler.speculator = None  # a second engine would not fit
    plain = driver.generate(batch_size, sizes.prompt_length, output_length)
    print_row(batch_size, "none", 0, 1, f"{plain.tokens_per_second:,.0f}", 1, "")

    with random_acceptance(drafter, KnownOutputs(plain.sequences), MIN_CONFIDENCE, MAX_CONFIDENCE):
        for label, is_adaptive in IS_ADAPTIVE_BY_LABEL.items():
            reset_policy(engine, drafter, adaptive=is_adaptive, costs=costs)
            num_earlier_drafts = engine.stats().num_draft_tokens
            generation = driver.generate(batch_size, sizes.prompt_length, output_length)

            stats = engine.stats()
            drafts_per_round = (stats.num_draft_tokens - num_earlier_drafts) / stats.num_spec_rounds
            print_row(
                batch_size,
                label,
                f"{drafts_per_round:.2f}",
                f"{accept_length(engine):.2f}",
                f"{generation.tokens_per_second:,.0f}",
                f"{generation.tokens_per_second / plain.tokens_per_second:.2f}",
                "yes" if generation.sequences == plain.sequences else "NO",
            )


def run(testbed: Testbed) -> Shares:
    testbed.announce("Ragged against full-width verify")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    max_model_len = sizes.prompt_length + sizes.min_total_output
    engine = new_deepseek_engine(testbed, "DSPARK", max_requests=max(sizes.batch_sizes), max_model_len=max_model_len)
    drafter = drafter_of(engine)
    print(f"Simulated acceptance: each proposal's confidence is uniform from {MIN_CONFIDENCE} to {MAX_CONFIDENCE}")
    print(f"Up to {engine.capacity.draft_tiers[-1]} requests a step get {drafter.num_drafts} draft tokens each")

    print_header("Requests", "Verify", "Drafts a round", "Tokens a round", "Tokens/s", "Times plain", "The same tokens")
    costs = CostModel()
    for batch_size in sizes.batch_sizes:
        print_rows(Driver(engine), drafter, costs, batch_size, sizes)
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))

"""Measures MTP with adaptive verify on a MoE model on a GPU, from 1 to 128 requests.

    python -m benchmarks.speculation.gpu_moe_mtp

The shape is Qwen3.6-35B-A3B with random weights and routed experts in int4. The costs are measured. The acceptance is
simulated, with each draft token right four times in five. The random MTP layer's own drafts give the worst case.
"""

from typing import NamedTuple

from benchmarks.common.driver import Driver, Generation
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.speculation.simulation import KnownOutputs, accept_length, drafter_of, random_acceptance, reset_policy
from longstride.engine.engine import Engine
from longstride.speculation.policy.cost_model import CostModel

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
ACCEPTANCE = 0.8


class Sizes(NamedTuple):
    batch_sizes: tuple[int, ...]
    prompt_length: int
    output_length: int
    max_model_len: int


FULL_SIZES = Sizes(batch_sizes=(1, 8, 32, 128), prompt_length=256, output_length=384, max_model_len=1024)
TRIAL_SIZES = Sizes(batch_sizes=(2,), prompt_length=4, output_length=12, max_model_len=64)


def new_engine(testbed: Testbed, algorithm: str, sizes: Sizes) -> Engine:
    return testbed.new_engine(
        testbed.config(SHAPE),
        algorithm,
        context_length=sizes.max_model_len,
        max_running_requests=max(sizes.batch_sizes),
    )


def measure_gain(engine: Engine, costs: CostModel, sizes: Sizes, plain: Generation) -> str:
    """Repeats a plain run with a new policy, which keeps only the step costs that earlier ones have learnt."""
    reset_policy(engine, drafter_of(engine), adaptive=True, costs=costs)
    generation = Driver(engine).generate(len(plain.sequences), sizes.prompt_length, sizes.output_length)
    assert generation.sequences == plain.sequences

    speedup = generation.tokens_per_second / plain.tokens_per_second
    return f"{speedup:.2f} times, {accept_length(engine):.2f} tokens a round"


def run(testbed: Testbed) -> Shares:
    testbed.announce("MTP on Qwen3.6-35B-A3B")
    sizes = TRIAL_SIZES if testbed.is_trial else FULL_SIZES
    plain_driver = Driver(new_engine(testbed, "NONE", sizes))
    engine = new_engine(testbed, "NEXTN", sizes)
    costs = CostModel()

    print_header("Requests", "Plain, tokens/s", f"With {ACCEPTANCE:.0%} of drafts right (simulated)", "With none right")
    for batch_size in sizes.batch_sizes:
        plain = plain_driver.generate(batch_size, sizes.prompt_length, sizes.output_length)
        with random_acceptance(drafter_of(engine), KnownOutputs(plain.sequences), ACCEPTANCE, ACCEPTANCE):
            simulated_gain = measure_gain(engine, costs, sizes, plain)
        worst_gain = measure_gain(engine, costs, sizes, plain)
        print_row(batch_size, f"{plain.tokens_per_second:,.0f}", simulated_gain, worst_gain)
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))

"""Times a round of speculation on a GPU, in plain decode steps, for one request at 1,024 tokens.

    python -m benchmarks.speculation.gpu_verify_cost [mtp] [dflash] [ngram] [--profile] [--draft-formats auto int4]

A round is a step of the whole engine that verifies every draft token, and then runs the draft model if there is one.
The weights are random. The costs are measured, and the acceptance is simulated. The rows with a grammar have a stand-in
that allows every token, and takes the host 0.1 ms for each bitmask.
"""

import fcntl
import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common.driver import Completion, Driver
from benchmarks.common.patching import replace_method
from benchmarks.common.profiling import print_profile
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, new_gpu_parser
from benchmarks.speculation.simulation import KnownOutputs, drafter_of, fixed_acceptance
from longstride.engine.engine import Engine
from longstride.engine.input_broadcast import Operation
from longstride.engine.protocol import Constraints, TokenBitmask

NUM_WARMUP_ROUNDS = 3
NUM_PROFILED_ROUNDS = 4
SECONDS_PER_BITMASK = 1e-4


class Case(NamedTuple):
    label: str
    shape: str
    algorithm: str
    num_drafts: int


CASES = {
    "mtp": Case("MTP, 3 drafts", "Qwen3.5-27B-FP8", "NEXTN", num_drafts=3),
    "dflash": Case("DFlash, a block of 16", "Qwen3.5-9B", "DFLASH", num_drafts=15),
    "ngram": Case("N-gram, 15 drafts", "Qwen3.5-9B", "NGRAM", num_drafts=15),
}


class Sizes(NamedTuple):
    prompt_length: int
    max_model_len: int
    num_timed_rounds: int
    num_repeats: int


FULL_SIZES = Sizes(prompt_length=1024, max_model_len=2048, num_timed_rounds=16, num_repeats=3)
TRIAL_SIZES = Sizes(prompt_length=4, max_model_len=256, num_timed_rounds=1, num_repeats=1)


class Settings(NamedTuple):
    testbed: Testbed
    is_profiled: bool = False
    lock_file: Path | None = None
    draft_formats: Sequence[str] = ("auto",)

    @property
    def sizes(self) -> Sizes:
        return TRIAL_SIZES if self.testbed.is_trial else FULL_SIZES


class PlainRun(NamedTuple):
    token_ids: list[int]
    step_seconds: float
    grammar_step_seconds: float
    slot_bytes: int


class SlowGrammar:
    """Allows every token, at about the cost of a real grammar."""

    def __init__(self, vocab_size: int) -> None:
        self._num_words = -(-vocab_size // 32)

    def allowed(self, drafts: Sequence[int]) -> list[TokenBitmask]:
        deadline = time.perf_counter() + SECONDS_PER_BITMASK * (1 + len(drafts))
        bitmasks: list[TokenBitmask] = [np.full(self._num_words, -1, np.int32) for _ in range(1 + len(drafts))]
        while time.perf_counter() < deadline:
            pass
        return bitmasks

    def advance(self, token: int) -> None:
        """It has no state."""


def new_engine(settings: Settings, shape: str, algorithm: str, draft_format: str = "auto") -> Engine:
    """Builds an engine for one request. With DFLASH it has the drafter that is published for the shape."""
    testbed = settings.testbed
    gc.collect()  # the previous engine's memory is needed
    return testbed.new_engine(
        testbed.config(shape),
        algorithm,
        drafter_config=testbed.config(f"{shape}-DFlash") if algorithm == "DFLASH" else None,
        speculative_verify="fixed",
        speculative_draft_model_quantization=draft_format,
        context_length=settings.sizes.max_model_len,
        max_total_tokens=settings.sizes.max_model_len,
        max_running_requests=1,
        chunked_prefill_size=256,
        cudagraph_capture_sizes=[1, 4, 16],
    )


@contextmanager
def exclusive(lock_file: Path | None) -> Iterator[None]:
    if lock_file is None:
        yield
        return
    with lock_file.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def decoding(driver: Driver, sizes: Sizes) -> Iterator[Completion]:
    """Gives a request that is past its prefill and its first rounds."""
    [completion] = driver.add_seeded(1, sizes.prompt_length)
    for _ in range(1 + NUM_WARMUP_ROUNDS):
        driver.step_until_output()
    yield completion
    driver.abort_all()


def time_rounds(driver: Driver, sizes: Sizes, expected: list[int]) -> float:
    """Returns the seconds of a round: the median over the repeats of their mean."""
    mean_seconds = []
    for _ in range(sizes.num_repeats):
        with decoding(driver, sizes) as completion:
            start = time.perf_counter()
            for _ in range(sizes.num_timed_rounds):
                driver.step_until_output()
            mean_seconds.append((time.perf_counter() - start) / sizes.num_timed_rounds)
        assert completion.token_ids == expected[: len(completion.token_ids)]
    return statistics.median(mean_seconds)


def time_rounds_with_grammar(driver: Driver, sizes: Sizes, expected: list[int]) -> float:
    engine = driver.engine
    constraints = Constraints(grammar=SlowGrammar(engine.info.vocab_size))
    with replace_method(engine.add, partial(engine.add, constraints=constraints)):
        return time_rounds(driver, sizes, expected)


def print_time(label: str, seconds: float, plain: PlainRun) -> None:
    print_row(label, f"{seconds * 1e3:.2f}", f"{seconds / plain.step_seconds:.3f}")


def profile_rounds(settings: Settings, driver: Driver, title: str) -> None:
    with decoding(driver, settings.sizes):
        print_profile(settings.testbed, title, driver.step_until_output, NUM_PROFILED_ROUNDS)


def run_plain(settings: Settings, case: Case) -> PlainRun:
    sizes = settings.sizes
    num_rounds = 1 + NUM_WARMUP_ROUNDS + sizes.num_timed_rounds
    with closing(new_engine(settings, case.shape, "NONE")) as engine:
        driver = Driver(engine)
        [expected] = driver.generate(1, sizes.prompt_length, num_rounds * (case.num_drafts + 1)).sequences
        with exclusive(settings.lock_file):
            step_seconds = time_rounds(driver, sizes, expected)
            grammar_step_seconds = time_rounds_with_grammar(driver, sizes, expected)
            if settings.is_profiled:
                profile_rounds(settings, driver, "A plain step")
        return PlainRun(expected, step_seconds, grammar_step_seconds, engine.model.cache_spec.slot_bytes())


def run_case(settings: Settings, case: Case, plain: PlainRun, draft_format: str) -> None:
    known = KnownOutputs([plain.token_ids])
    engine = new_engine(settings, case.shape, case.algorithm, draft_format)
    with closing(engine), exclusive(settings.lock_file):
        assert engine.info.max_drafts == case.num_drafts
        driver = Driver(engine)
        print_header(f"{case.label}, {case.shape}, draft format {draft_format}", "ms", "Plain steps")
        print_time("A plain step", plain.step_seconds, plain)
        print_time("The same with a grammar", plain.grammar_step_seconds, plain)
        for num_accepted in (0, case.num_drafts):
            with fixed_acceptance(drafter_of(engine), known, num_accepted):
                seconds = time_rounds(driver, settings.sizes, plain.token_ids)
            print_time(f"A round that accepts {num_accepted}", seconds, plain)
        with fixed_acceptance(drafter_of(engine), known, case.num_drafts):
            seconds = time_rounds_with_grammar(driver, settings.sizes, plain.token_ids)
        print_time("The same with a grammar", seconds, plain)

        extra_bytes = engine.model.cache_spec.slot_bytes() - plain.slot_bytes
        print(
            f"\nRecurrent state: {plain.slot_bytes / 1e6:.1f} MB a request, and {extra_bytes / 1e6:.1f} MB for drafts"
        )

        if settings.is_profiled:
            with fixed_acceptance(drafter_of(engine), known, case.num_drafts // 3):
                profile_rounds(settings, driver, "A round")
            for tier in engine.runner.draft_tiers.values():
                replay = partial(engine.runner.broadcast.launch, Operation.REPLAY, tier.number)
                print_profile(settings.testbed, "Its draft step", replay, NUM_PROFILED_ROUNDS)


def run_cases(settings: Settings, names: Sequence[str]) -> None:
    settings.testbed.announce("The cost of a round of speculation")
    for name in names:
        plain = run_plain(settings, CASES[name])
        for draft_format in settings.draft_formats:
            run_case(settings, CASES[name], plain, draft_format)


def run(testbed: Testbed) -> Shares:
    run_cases(Settings(testbed), list(CASES))
    return {}


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    parser.add_argument("--draft-formats", nargs="+", default=["auto"], help="of the draft model, each in turn")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="to lock while timing, if jobs share the GPU")
    args = parser.parse_args()
    for name in args.cases:
        if name not in CASES:
            parser.error(f"{name} is not one of {', '.join(CASES)}")
    run_cases(Settings(Testbed(is_trial=args.trial), args.profile, args.lock, args.draft_formats), args.cases)


if __name__ == "__main__":
    main()

"""Checks the engine against itself: batching, the prefix cache and speculation must not change a bit."""

from collections.abc import Iterator, Sequence

from longstride.bench.check.result import Finding
from longstride.bench.check.runs import Job, Run, next_turn, run_batched, run_one_by_one
from longstride.engine.engine import Engine

_MIN_USEFUL_ACCEPT_LENGTH = 1.1


def check_batching_and_caching(engine: Engine, jobs: Sequence[Job], solo_runs: Sequence[Run]) -> Iterator[Finding]:
    """Runs the jobs in one batch, first with an empty prefix cache and then with what that has left in it."""
    engine.flush_cache()
    batched_runs = run_batched(engine, jobs)
    yield check_identical("batched, alone", batched_runs, solo_runs)
    yield _check_prefix_cache(engine, jobs, solo_runs)


def check_identical(name: str, runs: Sequence[Run], expected_runs: Sequence[Run]) -> Finding:
    """Checks that two sets of runs have the same output tokens and logprobs, bit for bit."""
    for number, (run, expected) in enumerate(zip(runs, expected_runs, strict=True), start=1):
        if run.output_logprobs != expected.output_logprobs:
            return Finding(name, "FAILED", f"output {number} differs {_describe_difference(run, expected)}")

    num_tokens = sum(len(run.output_logprobs) for run in runs)
    return Finding(name, "ok", f"{num_tokens} tokens and their log-probabilities are identical")


def check_accept_length(engine: Engine) -> Finding:
    """Warns if the engine's drafts have so far been accepted too seldom to pay."""
    stats = engine.stats()
    accept_length = stats.num_spec_tokens / stats.num_spec_rounds
    info = engine.info
    detail = f"{accept_length:.2f} tokens a step with {info.speculative_algorithm}, of at most {info.max_drafts + 1}"
    if accept_length >= _MIN_USEFUL_ACCEPT_LENGTH:
        return Finding("accept length", "ok", detail)

    assert engine.speculator
    if engine.speculator.drafter.has_draft_model:
        advice = "use one that was trained for this model"
    else:
        advice = "it pays only where outputs repeat text"
    return Finding("accept length", "warning", f"{detail}: the drafter earns nothing; {advice}")


def _check_prefix_cache(engine: Engine, jobs: Sequence[Job], solo_runs: Sequence[Run]) -> Finding:
    """Repeats the jobs that the engine has just run, with a second turn of the first."""
    name = "cached, cold"
    if engine.options.disable_radix_cache:
        return Finding(name, "skipped", "--disable-radix-cache is given")

    has_idle_work = True
    while has_idle_work:
        has_idle_work = engine.run_idle_step()

    second_turn = next_turn(jobs[0], solo_runs[0])
    cached_runs = run_batched(engine, [*jobs, second_turn])
    cold_runs = [*solo_runs, *run_one_by_one(engine, [second_turn])]
    finding = check_identical(name, cached_runs, cold_runs)

    num_cached_tokens = sum(run.num_cached_tokens for run in cached_runs)
    if finding.status == "ok" and num_cached_tokens == 0:
        return Finding(name, "warning", "no prompt token came from the cache; raise --max-total-tokens")
    return Finding(name, finding.status, f"{finding.detail}; {num_cached_tokens} prompt tokens came from the cache")


def _describe_difference(run: Run, expected: Run) -> str:
    pairs = zip(run.output_logprobs, expected.output_logprobs, strict=False)
    for number, (entry, expected_entry) in enumerate(pairs, start=1):
        if entry != expected_entry:
            return f"from token {number}"
    return "in length"

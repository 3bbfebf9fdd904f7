"""An exception may leave the engine between any two bytecodes. Later outputs still equal a fresh engine's."""

import random
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import longstride
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.input_broadcast import InputBroadcast
from longstride.engine.kv_cache_manager import KVCacheManager
from longstride.errors import GenerationError, LongstrideError
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.guides import Residues
from tests.engine.test_scheduler import check_ownership
from tests.engines import answers, generate, new_engine, new_request, random_prompt
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import steer, write_pair

SOURCE = str(Path(longstride.__file__).parent)
ERRORS = (TimeoutError, KeyboardInterrupt, MemoryError)

SHARED = random_prompt(70)
JOBS = [
    (SHARED + random_prompt(9, 1), SamplingParams(max_tokens=20, seed=1, logprobs=1)),
    (SHARED + random_prompt(20, 2), SamplingParams(max_tokens=9, seed=2, logprobs=1), Residues),
    (random_prompt(28, 3), SamplingParams(max_tokens=12, seed=3, logit_bias={3: 2.0}, prompt_logprobs=0)),
]


@contextmanager
def tracing(visit, function=None):
    """Calls `visit` with the frame before each bytecode of Longstride's functions, or of that one."""

    def trace(frame, event, _):
        if event == "opcode":
            visit(frame)
        return trace

    def enter(frame, *_):
        code = frame.f_code
        if code is function or (function is None and code.co_filename.startswith(SOURCE)):
            frame.f_trace_opcodes = True
            return trace
        return None

    previous = sys.gettrace()
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(previous)


def raising(error, count):
    """A visitor that raises at its `count`-th call."""
    left = [count]

    def visit(_):
        left[0] -= 1
        if not left[0]:
            raise error

    return visit


def use(engine, requests):
    """Calls every method that changes an engine."""
    for request in requests:
        engine.submit(request)
    for _ in range(5):
        engine.step()
    engine.abort(requests[-1])
    while engine.busy:
        engine.step()
    while engine.run_idle_step():
        pass
    engine.abort_all()


def assert_as_new(engine, expected):
    assert answers(engine, JOBS) == expected
    check_ownership(engine)
    assert (engine.stats().num_used_tokens, engine.scheduler.slots.available) == (0, engine.capacity.num_slots)


@pytest.fixture(scope="module", params=[*ISAS[:1], TRITON_ON_GPU])
def drafting(request, tmp_path_factory):
    """A hybrid model with a drafter, overlapped steps and too few pages; and the outputs of a plain, fresh engine."""
    folder = tmp_path_factory.mktemp("model")
    _, _, options = write_pair(folder, "nextn")
    plain = new_engine(folder, request.param, threads=1, in_flight=1, disable_radix_cache=True)
    limits = {"max_total_tokens": 192, "context_length": 128, "chunked_prefill_size": 64}
    engine = new_engine(folder, request.param, threads=1, in_flight=2, speculative_verify="fixed", **limits, **options)
    return engine, answers(plain, JOBS), [done.tokens for done, _ in generate(plain, JOBS)]


@pytest.mark.parametrize("real_drafts", [True, False])
def test_an_exception_at_any_point_leaves_the_engine_as_new(drafting, real_drafts, monkeypatch):
    engine, expected, truths = drafting
    if not real_drafts:
        monkeypatch.setattr(engine.speculator.drafter, "proposer", None)  # put back afterwards
        steer(engine, truths, accuracy=0.8)
    counts = {}
    engine.flush_cache()
    with tracing(lambda frame: counts.update({frame.f_code: counts.get(frame.f_code, 0) + 1})):
        use(engine, [new_request(engine, *job) for job in JOBS])

    # The function is drawn first, so that rare bookkeeping is hit as often as the hot loops.
    chance, raised = random.Random(real_drafts), 0
    for function in chance.choices(list(counts), k=100):
        engine.flush_cache()
        requests = [new_request(engine, *job) for job in JOBS]
        try:
            with tracing(raising(chance.choice(ERRORS), chance.randint(1, counts[function])), function):
                use(engine, requests)
        except ERRORS:
            raised += 1
        while engine.busy:  # an exception before a call has begun changes nothing
            engine.step()
        assert_as_new(engine, expected)
        assert all(
            request.tokens == truth[: len(request.tokens)] for request, truth in zip(requests, truths, strict=True)
        )
    assert raised > 60


def test_a_second_exception_during_the_reset_is_survived(drafting, monkeypatch):
    engine, expected, _ = drafting

    def fail(_):
        raise MemoryError

    for count in range(1, 90, 4):
        engine.flush_cache()
        engine.submit(request := new_request(engine, *JOBS[0]))
        with monkeypatch.context() as patch, suppress(*ERRORS):
            patch.setattr(engine.runner, "launch", fail)  # after the prompt's pages have entered the prefix tree
            with tracing(raising(KeyboardInterrupt, count), Engine._reset.__code__):
                engine.step()
        assert_as_new(engine, expected)
        assert request.finished and isinstance(request.failure, GenerationError)


def test_aborting_everything_keeps_the_prefix_cache(drafting):
    engine, expected, _ = drafting
    generate(engine, JOBS[:1])
    engine.submit(request := new_request(engine, *JOBS[0]))
    engine.step()
    engine.abort_all()
    assert request.finished and request.failure is None
    assert generate(engine, JOBS[:1])[0][0].cached_tokens == 64
    assert_as_new(engine, expected)


def test_ranks_go_on_after_an_exception_between_steps_and_stop_after_one_inside_a_step(tmp_path):
    write_checkpoint(tmp_path, "llama")
    with threaded_engine(tmp_path, tp=2) as engine:
        expected = answers(engine, JOBS)
        engine.submit(request := new_request(engine, *JOBS[0]))
        engine.step()
        with pytest.raises(TimeoutError), tracing(raising(TimeoutError, 20), KVCacheManager.detach.__code__):
            engine.abort(request)
        assert_as_new(engine, expected)

        with pytest.raises(KeyboardInterrupt), tracing(raising(KeyboardInterrupt, 30), InputBroadcast.act.__code__):
            answers(engine, JOBS)
        with pytest.raises(LongstrideError, match="all ranks have stopped"):
            answers(engine, JOBS)

"""An exception may leave the engine between any two bytecodes. Later outputs still equal a fresh engine's."""

import random
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

import longstride
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.engine.input_broadcast import InputBroadcast
from longstride.engine.kv_cache_manager import KVCacheManager
from longstride.engine.protocol import ErrorCode
from longstride.engine.request import RequestStatus
from longstride.errors import LongstrideError
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engine.grammars import ResidueGrammar
from tests.engine.test_scheduler import check_bookkeeping
from tests.engines import assert_all_free, completions, drain, generate, new_engine, random_prompt, submit
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import replace_proposals, write_target_and_drafter

SOURCE = str(Path(longstride.__file__).parent)
ERRORS = (TimeoutError, KeyboardInterrupt, MemoryError)

SHARED = random_prompt(70)
JOBS = [
    (SHARED + random_prompt(9, 1), SamplingParams(max_tokens=20, seed=1, logprobs=1)),
    (SHARED + random_prompt(20, 2), SamplingParams(max_tokens=9, seed=2, logprobs=1), ResidueGrammar),
    (random_prompt(28, 3), SamplingParams(max_tokens=12, seed=3, logit_bias={3: 2.0}, prompt_logprobs=0)),
]


class Subject(NamedTuple):
    """An engine to interrupt, and what a plain, fresh engine makes of the jobs."""

    engine: Engine
    completions: list
    tokens: list


@contextmanager
def tracing(visit, only_code=None):
    """Calls `visit` with the frame before each bytecode of Longstride's functions, or of that one."""

    def trace(frame, event, _):
        if event == "opcode":
            visit(frame)
        return trace

    def enter(frame, *_):
        code = frame.f_code
        is_traced = code is only_code if only_code else code.co_filename.startswith(SOURCE)
        if not is_traced:
            return None
        frame.f_trace_opcodes = True
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports opcodes only if a frame asked before `settrace`
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(previous)


def raising(error, count):
    """Returns a visitor that raises at its `count`-th call."""

    def visit(_):
        nonlocal count
        count -= 1
        if count == 0:
            raise error

    return visit


def call_every_method(engine, requests):
    """Calls each method that changes an engine, and adds the jobs' requests to `requests`."""
    for job in JOBS:
        requests.append(submit(engine, *job))
    for _ in range(5):
        engine.step()
    engine.abort(requests[-1].request_id)
    drain(engine)
    while engine.run_idle_step():
        pass
    engine.abort_all()


def assert_as_new(engine, expected):
    assert completions(engine, JOBS) == expected
    check_bookkeeping(engine)
    assert_all_free(engine)


@pytest.fixture(scope="module", params=[*ISAS[:1], TRITON_ON_GPU])
def subject(request, tmp_path_factory):
    """A hybrid model with a drafter, overlapped steps and too few pages."""
    folder = tmp_path_factory.mktemp("model")
    _, _, options = write_target_and_drafter(folder, "nextn")
    limits = {"max_total_tokens": 192, "context_length": 128, "chunked_prefill_size": 64}
    engine = new_engine(folder, request.param, threads=1, in_flight=2, speculative_verify="fixed", **limits, **options)

    plain = new_engine(folder, request.param, threads=1, in_flight=1, disable_radix_cache=True)
    tokens = [finished.tokens.tolist() for finished, _ in generate(plain, JOBS)]
    return Subject(engine, completions(plain, JOBS), tokens)


@pytest.mark.parametrize("has_real_drafts", [True, False])
def test_an_exception_at_any_point_leaves_the_engine_as_new(subject, has_real_drafts, monkeypatch):
    engine = subject.engine
    if not has_real_drafts:
        monkeypatch.setattr(engine.speculator.drafter, "new_proposer", None)  # so that it is put back afterwards
        replace_proposals(engine, subject.tokens, accuracy=0.8)
    num_bytecodes = Counter()
    engine.flush_cache()
    with tracing(lambda frame: num_bytecodes.update([frame.f_code])):
        call_every_method(engine, [])

    # The function is drawn first, so that rare bookkeeping is hit as often as the hot loops.
    rng = random.Random(has_real_drafts)
    num_raised = 0
    for code in rng.choices(list(num_bytecodes), k=100):
        engine.flush_cache()
        requests = []
        visit = raising(rng.choice(ERRORS), rng.randint(1, num_bytecodes[code]))
        try:
            with tracing(visit, code):
                call_every_method(engine, requests)
        except ERRORS:
            num_raised += 1

        drain(engine)  # an exception before a call has begun changes nothing
        assert_as_new(engine, subject.completions)
        for request, tokens in zip(requests, subject.tokens, strict=False):
            assert request.finished
            assert request.tokens.tolist() == tokens[: len(request.tokens)]
    assert num_raised > 60


def test_a_second_exception_during_the_reset_is_survived_and_the_request_is_told(subject, monkeypatch):
    engine = subject.engine

    def fail(_):
        raise MemoryError

    for count in range(1, 90, 4):
        engine.flush_cache()
        request = submit(engine, *JOBS[0])
        with monkeypatch.context() as patch, suppress(*ERRORS):
            patch.setattr(engine.runner, "launch", fail)  # after the prompt's pages have entered the prefix tree
            with tracing(raising(KeyboardInterrupt, count), Engine._reset.__code__):
                engine.step()

        assert engine.busy
        [output] = engine.step()
        assert output.request_id == request.request_id
        assert output.finish_reason == "error"
        assert output.error.code is ErrorCode.INTERRUPTED
        assert_as_new(engine, subject.completions)


def test_aborting_everything_keeps_the_prefix_cache(subject):
    engine = subject.engine
    generate(engine, JOBS[:1])
    request = submit(engine, *JOBS[0])
    engine.step()
    engine.abort_all()

    assert request.status is RequestStatus.ABORTED
    assert drain(engine) == []
    [(again, _)] = generate(engine, JOBS[:1])
    assert again.cached_tokens == 64
    assert_as_new(engine, subject.completions)


def test_ranks_go_on_after_an_exception_between_steps_and_stop_after_one_inside_a_step(tmp_path):
    write_checkpoint(tmp_path, "llama")
    with threaded_engine(tmp_path, tp=2) as engine:
        expected = completions(engine, JOBS)
        request = submit(engine, *JOBS[0])
        engine.step()
        with pytest.raises(TimeoutError), tracing(raising(TimeoutError, 20), KVCacheManager.free.__code__):
            engine.abort(request.request_id)
        drain(engine)
        assert_as_new(engine, expected)

        with pytest.raises(KeyboardInterrupt), tracing(raising(KeyboardInterrupt, 30), InputBroadcast.launch.__code__):
            completions(engine, JOBS)
        with pytest.raises(LongstrideError, match="all ranks have stopped"):
            completions(engine, JOBS)

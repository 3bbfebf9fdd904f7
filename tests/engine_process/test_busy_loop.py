"""The engine's side of the socket, on a thread, where a test can watch the engine."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from longstride import LongstrideError, SamplingParams
from longstride.config.error_collector import OptionsError
from longstride.engine.in_process_client import InProcessClient
from longstride.engine_process import busy_loop, messages
from longstride.engine_process.busy_loop import BusyLoop
from longstride.engine_process.channel import Channel
from tests.engines import new_engine, new_request
from tests.server.running import TIMEOUT_SECONDS, wait_until

NUM_TOKENS = 300
WORDY = SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=20)


@pytest.fixture(scope="module")
def engine(folder):
    with closing(new_engine(folder, threads=1, context_length=512)) as engine:
        yield engine


@contextmanager
def running_loop(engine, first_commands=()):
    """Yields the front end's channel and the engine's, with socket buffers that a few steps fill."""
    near, far = socket.socketpair()
    far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with (
        closing(Channel(near, messages.Event)) as front_channel,
        closing(Channel(far, messages.Command)) as engine_channel,
        ThreadPoolExecutor(1) as pool,
    ):
        for command in first_commands:
            front_channel.send(command)
        outcome = pool.submit(BusyLoop(InProcessClient(engine), engine_channel).run)
        try:
            yield front_channel, engine_channel
        finally:
            front_channel.send(messages.Close())
        assert outcome.result(TIMEOUT_SECONDS) is None


def reports_until_finished(channel, request):
    reports = []
    is_finished = False
    while not is_finished:
        report = channel.receive(TIMEOUT_SECONDS)
        reports.append(report)
        is_finished = any(each.request_id == request.request_id and each.finish_reason for each in report.outputs)
    return reports


def test_the_engine_does_not_wait_for_a_reader_and_each_step_is_one_message(engine):
    first = new_request(engine, [5], WORDY)
    second = new_request(engine, [6], WORDY)
    num_tokens_before = engine.stats().num_generated_tokens

    with running_loop(engine, [messages.Add(first), messages.Add(second)]) as (channel, engine_channel):
        wait_until(lambda: engine.stats().num_generated_tokens == num_tokens_before + 2 * NUM_TOKENS)
        assert engine_channel.num_unsent_bytes > 0
        reports = reports_until_finished(channel, second)

    assert len(reports) <= NUM_TOKENS + 1  # the second may have missed the first step
    assert sum(len(report.outputs) for report in reports) == 2 * NUM_TOKENS
    assert reports[-1].stats.num_generated_tokens == num_tokens_before + 2 * NUM_TOKENS


def test_steps_pause_at_the_limit_of_unsent_bytes_and_nothing_is_lost(engine, monkeypatch):
    limit = 2000
    monkeypatch.setattr(busy_loop, "MAX_UNSENT_BYTES", limit)
    request = new_request(engine, [5], WORDY)

    with running_loop(engine, [messages.Add(request)]) as (channel, engine_channel):
        wait_until(lambda: engine_channel.num_unsent_bytes > limit)
        time.sleep(0.1)
        assert engine.busy
        assert engine_channel.num_unsent_bytes < 2 * limit

        monkeypatch.undo()
        reports = reports_until_finished(channel, request)
    assert sum(len(report.outputs) for report in reports) == NUM_TOKENS


def test_steps_go_on_between_the_requests_of_a_batch(engine, monkeypatch):
    monkeypatch.setattr(busy_loop, "COMMAND_SECONDS", 0)
    num_arriving = 20
    running = new_request(engine, [5], SamplingParams(max_tokens=2 * num_arriving, ignore_eos=True))
    arriving = [new_request(engine, [7], SamplingParams(max_tokens=1)) for _ in range(num_arriving)]

    with running_loop(engine, map(messages.Add, [running, *arriving])) as (channel, _):
        reports = reports_until_finished(channel, arriving[-1])
        reports_until_finished(channel, running)

    assert [len(report.outputs) for report in reports] == [1] + [2] * num_arriving


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("error", [LongstrideError("bad \ud800"), OptionsError("one", "two"), MemoryError("full")])
def test_an_exception_keeps_its_type_and_message(error):
    copy = messages.Failed.from_exception(error).to_exception()
    assert type(copy) is type(error)
    assert str(copy) == str(error)


def test_an_exception_that_cannot_be_rebuilt_is_still_named():
    copy = messages.Failed.from_exception(NeedsTwoArguments("this", "that")).to_exception()
    assert "NeedsTwoArguments('this and that')" in str(copy)

"""KV events, read as a router reads them: by position, from plain MessagePack."""

import random
import socket
from contextlib import closing, contextmanager

import pytest
import zmq
from msgspec import msgpack

from longstride import SamplingParams
from longstride.cli.commands.serve import _check_combination
from longstride.config.kv_events import parse_kv_events_config
from longstride.config.options import EngineOptions
from longstride.engine.kv_events.events import AllBlocksCleared, BlockRemoved
from longstride.engine.kv_events.publisher import KVEventPublisher
from longstride.errors import LongstrideError
from longstride.server.settings import ServerSettings
from tests.checkpoints import write_checkpoint
from tests.engines import drain, generate, new_engine, random_prompt, step, submit
from tests.server.running import TIMEOUT_SECONDS

PARAMS = SamplingParams(max_tokens=3, ignore_eos=True)
END_OF_REPLAY = [b"", b"\xff" * 8, b""]


@contextmanager
def connected(kind, endpoint):
    with zmq.Context() as context, context.socket(kind) as peer:
        peer.linger = 0
        peer.rcvtimeo = 1000 * TIMEOUT_SECONDS
        peer.connect(endpoint)
        yield peer


def replay(endpoint, first_number):
    """Returns the numbers and batches that a replay socket gives, after a malformed request."""
    with connected(zmq.DEALER, endpoint) as dealer:
        dealer.send_multipart([b"", b"short"])
        dealer.send_multipart([b"", first_number.to_bytes(8)])
        messages = iter(dealer.recv_multipart, END_OF_REPLAY)
        return [(int.from_bytes(number), msgpack.decode(payload)) for _, number, payload in messages]


class Index:
    """What a router knows: the tokens of the prefix that each hash ends."""

    def __init__(self):
        self.prefixes = {}
        self.events = []

    def apply(self, event):
        self.events.append(event)
        match event:
            case ["BlockStored", hashes, parent, token_ids, block_size, None, "GPU", None, None]:
                assert len(token_ids) == len(hashes) * block_size
                before = () if parent is None else self.prefixes[parent]
                for index, block_hash in enumerate(hashes):
                    assert block_hash not in self.prefixes and 0 <= block_hash < 2**63
                    self.prefixes[block_hash] = (*before, *token_ids[: (index + 1) * block_size])
            case ["BlockRemoved", hashes, "GPU"]:
                for block_hash in hashes:
                    del self.prefixes[block_hash]
            case _:
                assert event == ["AllBlocksCleared"]
                self.prefixes.clear()

    def count_cached_tokens(self, prompt):
        lengths = [len(prefix) for prefix in self.prefixes.values() if prefix == tuple(prompt[: len(prefix)])]
        return max(lengths, default=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


@pytest.fixture
def index(monkeypatch):
    """Gets each event at once, with no socket between."""
    index = Index()
    monkeypatch.setattr(
        KVEventPublisher, "publish", lambda _, event: index.apply(msgpack.decode(msgpack.encode(event)))
    )
    return index


def start_engine(folder, tmp_path, **options):
    config = {"endpoint": f"ipc://{tmp_path}/events"}
    options |= {"context_length": 256, "max_total_tokens": 512, "cudagraph_capture_sizes": [4]}
    return closing(new_engine(folder, threads=1, kv_events_config=config, **options))


def test_the_events_predict_every_hit_through_evictions_flushes_discards_and_resets(folder, tmp_path, index):
    rng = random.Random(0)
    with start_engine(folder, tmp_path) as engine:
        hits = []
        for turn in range(60):
            prompt = random_prompt(rng.randrange(20, 200), seed=rng.randrange(6))
            expected = index.count_cached_tokens(prompt[:-1])
            request = submit(engine, prompt, PARAMS)
            step(engine)
            assert request.cached_tokens == expected
            hits.append(expected)

            if turn == 20:
                engine.flush_cache()
            if turn == 30:
                engine.scheduler.kv_cache.discard_prefix(request)
            if turn == 40:
                engine._reset()
            drain(engine)

    kinds = [event[0] for event in index.events]
    assert sum(map(bool, hits)) > 15
    assert kinds.count("BlockRemoved") > 15
    assert kinds.count("AllBlocksCleared") == 3


def test_a_prefix_that_returns_from_the_host_cache_is_announced_again(folder, tmp_path, index):
    prompts = [random_prompt(200, seed) for seed in range(5)]
    with start_engine(folder, tmp_path, prefix_cache_host_gb=0.01) as engine:
        for prompt in prompts:
            generate(engine, [(prompt, PARAMS)])
        assert index.count_cached_tokens(prompts[0]) == 0
        generate(engine, [(prompts[0], PARAMS)])
        assert index.count_cached_tokens(prompts[0]) == engine.stats().num_host_hit_tokens == 192


def test_salted_requests_cause_no_events(folder, tmp_path, index):
    with start_engine(folder, tmp_path) as engine:
        for seed in [0, 0, 1, 2, 3]:
            generate(engine, [(random_prompt(200, seed), SamplingParams(max_tokens=3, cache_salt="a"))])
        assert engine.stats().num_prefix_hit_tokens > 0
    assert index.events == [["AllBlocksCleared"]]

    with pytest.raises(LongstrideError, match="readers who have no key"):
        _check_combination(ServerSettings(model_names=("m",), api_keys=("k",)), EngineOptions(kv_events_config={}), 1)


def test_messages_are_numbered_and_the_latest_can_be_replayed(tmp_path):
    keys = {
        "endpoint": f"ipc://{tmp_path}/a",
        "replay_endpoint": f"ipc://{tmp_path}/b",
        "topic": "kv",
        "buffer_steps": 2,
    }
    publisher = KVEventPublisher(parse_kv_events_config(keys), dp_rank=1)
    with closing(publisher), connected(zmq.SUB, f"ipc://{tmp_path}/a_dp1") as subscriber:
        subscriber.subscribe("kv")
        while not subscriber.poll(30):  # a subscription takes a moment to arrive
            publisher.publish(AllBlocksCleared())

        received = []
        for block_hash in range(3):
            publisher.publish(BlockRemoved(block_hashes=[block_hash]))
            events = []
            while ["BlockRemoved", [block_hash], "GPU"] not in events:
                topic, number, payload = subscriber.recv_multipart()
                timestamp, events, dp_rank = msgpack.decode(payload)
                assert (topic, len(number), dp_rank) == (b"kv", 8, 1)
            received.append((int.from_bytes(number), [timestamp, events, dp_rank]))

        last_number = received[-1][0]
        assert [number for number, _ in received] == [last_number - 2, last_number - 1, last_number]
        assert replay(f"ipc://{tmp_path}/b_dp1", 0) == received[1:]
        assert replay(f"ipc://{tmp_path}/b_dp1", last_number) == received[2:]


def test_events_are_off_unless_asked_for_and_then_on_loopback():
    for given in [None, {"enable_kv_cache_events": False}, {"publisher": "null"}]:
        assert not EngineOptions(kv_events_config=given).publishes_kv_events

    default = parse_kv_events_config({"enable_kv_cache_events": True, "replay_endpoint": None})
    assert (default.endpoint_for(2), default.binds, default.replay_endpoint_for(2)) == (
        "tcp://127.0.0.1:5559",
        True,
        None,
    )
    assert parse_kv_events_config({"endpoint": "tcp://*:1"}).binds
    assert not parse_kv_events_config({"endpoint": "tcp://router:1"}).binds


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"port": 1}, "has no key 'port'"),
        ({"endpoint": "localhost:5557"}, "endpoint must be like tcp://HOST:PORT"),
        ({"hwm": 0}, "hwm must be a positive integer"),
        ({"publisher": "kafka"}, "publisher must be one of zmq, null"),
    ],
)
def test_a_wrong_key_or_value_is_refused(given, message):
    with pytest.raises(LongstrideError, match=message):
        EngineOptions(kv_events_config=given)


def test_a_port_in_use_is_refused(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = {"endpoint": f"tcp://127.0.0.1:{taken.getsockname()[1]}", "bind": True}
        with pytest.raises(LongstrideError, match=r"cannot publish KV events on .*: Address already in use"):
            new_engine(folder, kv_events_config=config)

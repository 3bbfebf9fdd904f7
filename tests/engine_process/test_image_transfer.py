"""The engine's process gets each image's pixels once, and keeps no more of them than it is allowed."""

import socket
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec import structs

from longstride.config.options import EngineOptions
from longstride.engine_process import messages
from longstride.engine_process.busy_loop import BusyLoop
from longstride.engine_process.channel import Channel
from longstride.engine_process.client import EngineProcessClient
from tests.engine_process.test_prefix_router import request_for
from tests.images import ImagePrompt, Picture

PICTURE_BYTES = Picture(1, 1).pixels().nbytes


@pytest.fixture
def add():
    """Adds a request with some pictures, to an engine with room for two. Returns the number that were sent."""
    near, far = socket.socketpair()
    options = EngineOptions(mm_processor_cache_gb=2 * PICTURE_BYTES / 2**30)
    client = EngineProcessClient(Mock(socket=near), SimpleNamespace(name="", commits={}), options, wait=False)
    channel = Channel(far, messages.Command)
    engine = Mock()
    loop = BusyLoop(engine, channel)

    def add(*seeds, salt=None):
        prompt = ImagePrompt(1, *(Picture(1, 1, seed) for seed in seeds))
        request = structs.replace(request_for(prompt), images=prompt.images, cache_salt=salt)
        client.add(request)

        num_bytes = 0
        for command in iter(channel.receive, None):
            match command:
                case messages.KeepPixels(pixels=pixels):
                    num_bytes += len(pixels)
                case messages.Add(request=sent):
                    num_bytes += sum(len(image.pixels) for image in sent.images)
            loop._run_command(command)

        engine.add.assert_called_with(request)
        assert len(loop._pixels) <= 2
        return num_bytes // PICTURE_BYTES

    with closing(channel):
        yield add
        client.kill()


def test_a_conversations_pictures_are_sent_once(add):
    assert add(0, 0) == 1
    assert add(0, 1) == 1
    assert add(0, 1) == 0
    assert add(1, salt="other") == 1


def test_past_the_limit_only_the_excess_is_sent_again(add):
    assert add(0, 1, 2) == 3
    assert add(0, 1, 2) == 1

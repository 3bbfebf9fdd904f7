import socket
from contextlib import closing

import pytest
from msgspec import Struct

from longstride.engine_process.channel import Channel, ChannelClosedError
from tests.server.running import TIMEOUT_SECONDS

MORE_THAN_A_SOCKET_HOLDS = 4 * 2**20


class Blob(Struct):
    data: bytes


@pytest.fixture
def channels():
    near, far = socket.socketpair()
    with closing(Channel(near, Blob)) as sender, closing(Channel(far, Blob)) as receiver:
        yield sender, receiver


def test_sending_never_waits_and_messages_arrive_whole_and_in_order(channels):
    sender, receiver = channels
    sizes = [0, 10, MORE_THAN_A_SOCKET_HOLDS, 1, 70_000, MORE_THAN_A_SOCKET_HOLDS, 3]
    blobs = [Blob(bytes([index]) * size) for index, size in enumerate(sizes)]

    for blob in blobs:
        sender.send(blob)
    assert sender.num_unsent_bytes > MORE_THAN_A_SOCKET_HOLDS

    assert [receiver.receive(TIMEOUT_SECONDS) for _ in blobs] == blobs
    assert receiver.receive() is None


def test_only_a_message_that_has_begun_is_awaited(channels):
    sender, receiver = channels
    assert receiver.receive(finish_seconds=10**6) is None

    blob = Blob(bytes(MORE_THAN_A_SOCKET_HOLDS))
    sender.send(blob)
    assert receiver.receive(finish_seconds=TIMEOUT_SECONDS) == blob


def test_the_last_message_comes_before_the_end_even_if_the_peer_left_some_unread(channels):
    sender, receiver = channels
    receiver.send(Blob(b"never read"))
    sender.send(Blob(b"last"))
    sender.close()

    assert receiver.receive() == Blob(b"last")
    with pytest.raises(ChannelClosedError):
        receiver.receive()
    receiver.send(Blob(b"dropped"))


def test_closing_does_not_wait_for_a_peer_that_never_reads(channels):
    sender, receiver = channels
    sender.send(Blob(bytes(MORE_THAN_A_SOCKET_HOLDS)))
    sender.close()
    with pytest.raises(ChannelClosedError):
        receiver.receive(TIMEOUT_SECONDS)

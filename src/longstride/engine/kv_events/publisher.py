"""Sends KV events over ZeroMQ, on a thread of its own.

A message has three frames: the topic, its sequence number, and an `EventBatch` in MessagePack. A subscriber that has
missed some sends the first one's number to the replay socket. It gets a number and a batch for each that is still kept,
and then the number -1.
"""

import struct
import threading
import time
from collections import deque
from typing import NamedTuple

import zmq
from msgspec import msgpack

from longstride.config.kv_events import KVEventsConfig
from longstride.engine.kv_events.events import BlockRemoved, EventBatch, KVEvent
from longstride.errors import LongstrideError

BATCH_MILLISECONDS = 10  # the events of this long go into one message
_LINGER_MILLISECONDS = 200  # for the last messages to leave
_MAX_INCOMING_BYTES = 4096  # a subscription or a replay request
_SEQUENCE_NUMBER = struct.Struct(">q")
_END_OF_REPLAY = _SEQUENCE_NUMBER.pack(-1)


class _Message(NamedTuple):
    number: int
    payload: bytes


class KVEventPublisher:
    """Never holds up the engine: ZeroMQ drops what a slow subscriber has no room for."""

    def __init__(self, config: KVEventsConfig, dp_rank: int) -> None:
        self.endpoint = config.endpoint_for(dp_rank)
        replay_endpoint = config.replay_endpoint_for(dp_rank)
        self._topic = config.topic.encode()
        self._dp_rank = dp_rank
        self._unsent: deque[KVEvent] = deque()
        self._sent: deque[_Message] = deque(maxlen=config.buffer_steps if replay_endpoint else 0)
        self._num_sent = 0

        self._context = zmq.Context()
        self._replay_socket = None
        try:
            self._socket = self._open_socket(zmq.PUB, self.endpoint, config.hwm, binds=config.binds)
            if replay_endpoint:
                self._replay_socket = self._open_socket(zmq.ROUTER, replay_endpoint, config.buffer_steps + 1)
        except BaseException:
            self._context.destroy(linger=0)
            raise

        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="longstride-kv-events", daemon=True)
        self._thread.start()

    def publish(self, event: KVEvent) -> None:
        self._unsent.append(event)

    def close(self) -> None:
        self._is_closing.set()
        if threading.current_thread() is not self._thread:  # any thread may collect an engine that was not closed
            self._thread.join()

    def _open_socket(self, kind: int, endpoint: str, max_waiting: int, *, binds: bool = True) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = max_waiting
        socket.maxmsgsize = _MAX_INCOMING_BYTES
        socket.ipv6 = endpoint.startswith("tcp://[")
        try:
            if binds:
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            socket.close(linger=0)
            raise LongstrideError(
                f"cannot publish KV events on {endpoint}: {zmq.strerror(error.errno or 0)}; "
                "choose another endpoint in --kv-events-config"
            ) from None
        return socket

    def _run(self) -> None:
        while not self._is_closing.wait(BATCH_MILLISECONDS / 1000):
            self._send_batch()
            if self._replay_socket and self._replay_socket.poll(0):
                self._replay(self._replay_socket)
        self._send_batch()
        self._context.destroy(linger=_LINGER_MILLISECONDS)

    def _send_batch(self) -> None:
        events = self._take_events()
        if not events:
            return

        message = _Message(self._num_sent, msgpack.encode(EventBatch(time.time(), events, self._dp_rank)))
        self._num_sent += 1
        self._sent.append(message)
        self._socket.send_multipart([self._topic, _SEQUENCE_NUMBER.pack(message.number), message.payload])

    def _take_events(self) -> list[KVEvent]:
        """Consecutive removals become one event."""
        events: list[KVEvent] = []
        for _ in range(len(self._unsent)):
            event = self._unsent.popleft()
            if isinstance(event, BlockRemoved) and events and isinstance(events[-1], BlockRemoved):
                events[-1].block_hashes += event.block_hashes
            else:
                events.append(event)
        return events

    def _replay(self, socket: zmq.Socket[bytes]) -> None:
        """Answers one request, unless it is malformed."""
        client, *request = socket.recv_multipart()
        if [len(frame) for frame in request] != [0, _SEQUENCE_NUMBER.size]:
            return

        (first_number,) = _SEQUENCE_NUMBER.unpack(request[1])
        for message in self._sent:
            if message.number >= first_number:
                socket.send_multipart([client, b"", _SEQUENCE_NUMBER.pack(message.number), message.payload])
        socket.send_multipart([client, b"", _END_OF_REPLAY, b""])

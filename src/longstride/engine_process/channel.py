"""Carries MessagePack messages over one end of a socket pair.

A socket pair has no address, so no other process can reach it and it leaves no file behind. It also ends when the peer
dies, after the peer's last message.
"""

import queue
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack

_LENGTH_PREFIX = struct.Struct("<Q")
_READ_BYTES = 2**16

Incoming = TypeVar("Incoming")


class ChannelClosedError(Exception):
    """The peer has closed its end of the channel, or has died."""


class Channel(Generic[Incoming]):
    """Sends without ever blocking, and receives whole messages in order. One thread at a time uses it.

    What the socket does not take at once is left to a writer thread, which is otherwise asleep.
    """

    def __init__(self, connection: socket.socket, incoming_type: Any) -> None:
        connection.setblocking(False)  # an event loop that watches it would do so in any case
        self._socket = connection
        self._encoder = msgpack.Encoder()
        self._decoder: msgpack.Decoder[Incoming] = msgpack.Decoder(incoming_type)

        self._received = bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

        self._backlog: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()  # None ends the writer
        # Each count has one thread that changes it, so they need no lock.
        self._num_queued_bytes = 0
        self._num_written_bytes = 0
        self._writer = threading.Thread(target=self._write_backlog, name="longstride-channel", daemon=True)
        self._writer.start()

    def fileno(self) -> int:
        """Returns the descriptor to watch for messages. It shows new ones only after `receive` has returned None."""
        return self._socket.fileno()

    @property
    def num_unsent_bytes(self) -> int:
        return self._num_queued_bytes - self._num_written_bytes

    def send(self, message: Struct) -> None:
        """Sends a message, or queues it. If the peer is gone it is dropped, since `receive` reports that."""
        payload = self._encoder.encode(message)
        unsent = memoryview(_LENGTH_PREFIX.pack(len(payload)) + payload)

        if not self.num_unsent_bytes:
            unsent = self._write_some(unsent)
        if unsent:
            self._num_queued_bytes += len(unsent)
            self._backlog.put(unsent)

    def receive(self, timeout: float | None = 0, *, finish_seconds: float = 0) -> Incoming | None:
        """Returns the next message, or None once nothing has come for `timeout` seconds.

        A message that has begun to come is awaited until `finish_seconds` after the call, however short `timeout` is.
        Raises `ChannelClosedError` when the peer is gone and all its messages have been returned.
        """
        finish_time = time.monotonic() + finish_seconds
        while True:
            payload = self._pop_payload()
            if payload is not None:
                return self._decoder.decode(payload)

            wait = timeout
            if self._received and timeout is not None:
                wait = max(timeout, finish_time - time.monotonic())
            if not self._readable.poll(None if wait is None else 1000 * wait):
                return None
            self._read()

    def close(self, timeout: float = 0) -> None:
        """Gives the peer `timeout` seconds to take what is queued, and then closes the socket."""
        self._backlog.put(None)
        self._writer.join(timeout)

        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # ends a write that is still waiting
        self._writer.join()
        self._socket.close()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except ConnectionResetError:  # the peer ended with messages unread
            raise ChannelClosedError from None
        if not data:
            raise ChannelClosedError
        self._received += data

    def _pop_payload(self) -> bytearray | None:
        if len(self._received) < _LENGTH_PREFIX.size:
            return None
        (length,) = _LENGTH_PREFIX.unpack_from(self._received)
        end = _LENGTH_PREFIX.size + length
        if len(self._received) < end:
            return None

        payload = self._received[_LENGTH_PREFIX.size : end]
        del self._received[:end]
        return payload

    def _write_some(self, data: memoryview) -> memoryview:
        """Writes what the socket takes now, and returns the rest."""
        try:
            num_written = self._socket.send(data)
        except BlockingIOError:
            num_written = 0
        except ConnectionError:  # the peer is gone
            num_written = len(data)
        return data[num_written:]

    def _write_backlog(self) -> None:
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)

        for data in iter(self._backlog.get, None):
            unsent = data
            while unsent:
                writable.poll()
                unsent = self._write_some(unsent)
            self._num_written_bytes += len(data)

"""The listening socket. It is opened before the weights load, so that a port in use is reported at once."""

import errno
import resource
import socket
from contextlib import suppress
from ipaddress import ip_address

from longstride.errors import LongstrideError

CLIENT_TIMEOUT_SECONDS = 60  # for a client that has stopped sending its request or reading its response

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Opens the socket."""
    listener = _bind(host, port)

    # Connections inherit these options. Without the first, a token may wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a closed connection otherwise keeps its unread bytes for ever
        timeout_ms = 2 * CLIENT_TIMEOUT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)

    _raise_open_file_limit()
    return listener


def is_loopback(listener: socket.socket) -> bool:
    host = listener.getsockname()[0]
    return ip_address(host).is_loopback


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        return f"{scheme}://[{host}]:{port}"
    return f"{scheme}://{host}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    try:
        candidates = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = candidates[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise LongstrideError(f"port {port} is in use; stop what holds it or choose another with --port") from None
        raise LongstrideError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None


def _raise_open_file_limit() -> None:
    """Each queued request has a connection, and the usual soft limit is 1,024 files."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

"""Takes the port before the weights load, so that a taken one is reported at once."""

import errno
import resource
import socket
from contextlib import suppress
from ipaddress import ip_address

from longstride.errors import LongstrideError

PATIENCE_SECONDS = 60  # with a client that has stopped sending its body or reading its reply


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect early wait in the socket's backlog until the server is ready."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = found[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LongstrideError(f"port {port} is in use; stop what holds it or choose another with --port") from None
        raise LongstrideError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    # Connections inherit this. Without it a token may wait for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a closed connection otherwise keeps its unread bytes for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * PATIENCE_SECONDS)
    # Each queued request has a connection, and the usual soft limit is 1,024 files.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

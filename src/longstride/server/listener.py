"""Takes the port before the weights load, so that a taken one is reported at once."""

import errno
import socket

from longstride.errors import LongstrideError


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect early wait in the socket's backlog until the server is ready."""
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[
            0
        ]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LongstrideError(f"port {port} is in use; stop what holds it or choose another with --port") from None
        raise LongstrideError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    # Connections inherit this. Without it a token may wait for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

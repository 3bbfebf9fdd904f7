"""A minimal HTTP client for loopback. It can send any bytes, and takes little from a server on the same cores."""

import asyncio
import json
from typing import Any, NamedTuple

Json = dict[str, Any]
Body = Json | bytes | None


class Reply(NamedTuple):
    status: int
    content: bytes


def encode_request(route: str, body: Body = None, *, chunked_reply: bool = False) -> bytes:
    """Returns a POST, or without a body a GET. The server closes the connection after its reply.

    With `chunked_reply` it speaks HTTP/1.1, as real clients do. Otherwise it speaks 1.0, which has no chunks.
    """
    method = "GET" if body is None else "POST"
    version = "HTTP/1.1" if chunked_reply else "HTTP/1.0"
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""

    head = (
        f"{method} {route} {version}\r\n"
        "host: localhost\r\n"
        "connection: close\r\n"
        "content-type: application/json\r\n"
        f"content-length: {len(data)}\r\n"
        "\r\n"
    )
    return head.encode() + data


async def fetch(port: int, route: str, body: Body = None) -> Reply:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(encode_request(route, body))
    data = await reader.read()
    writer.close()

    head, _, content = data.partition(b"\r\n\r\n")
    _, status, *_ = head.split()
    return Reply(int(status), content)


def parse_events(content: bytes) -> list[Json]:
    """Returns the chunks of a stream, which must have ended properly."""
    events = [line.removeprefix(b"data: ") for line in content.splitlines() if line.startswith(b"data: ")]
    *chunks, last = events
    assert last == b"[DONE]", content[-300:]
    return [json.loads(chunk) for chunk in chunks]

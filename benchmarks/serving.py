"""What the server's benchmarks share: a server in a process of its own, and a light HTTP client."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil

COMMAND = [sys.executable, "-c", "import sys; from longstride.cli import main; sys.exit(main())", "serve"]


@contextmanager
def server(model, *flags, log=None):
    """Gives its port and its process, and adds its lines to `log`. It must end cleanly on SIGTERM."""
    log = [] if log is None else log
    with subprocess.Popen([*COMMAND, model, "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=log.extend, args=[process.stderr])
        try:
            while not (port := re.search(r"Serving .*:(\d+)$", line := process.stderr.readline())):
                assert line, "".join(log)
                log.append(line)
            reader.start()
            yield int(port[1]), psutil.Process(process.pid)
            process.terminate()
            assert process.wait(30) == 0, "".join(log)
            reader.join()
        finally:
            process.kill()


def request(route, body=None):
    """A POST if there is a body, which may be JSON's values or bytes. HTTP/1.0 replies end with their connection."""
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {route} HTTP/1.0\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data


async def exchange(port, route, body=None):
    """The status and the body of the reply."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request(route, body))
    reply = await reader.read()
    writer.close()
    head, _, content = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]), content


def events(content):
    *parts, done = [line.removeprefix(b"data: ") for line in content.splitlines() if line.startswith(b"data: ")]
    assert done == b"[DONE]", content[-300:]
    return [json.loads(part) for part in parts]

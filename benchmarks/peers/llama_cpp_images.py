"""Races llama.cpp's server to the first token of a 1920 by 1080 screenshot, on the CPU and from the same GGUF files.

    python -m benchmarks.peers.llama_cpp_images MODEL.gguf MMPROJ.gguf --llama-bin FOLDER

Each request has a new PNG, so no cache helps, and is timed over HTTP. The servers take turns, and llama.cpp runs both
with and without flash attention. On a busy machine, use --threads 1 and compare the CPU seconds.
"""

import base64
import io
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_server
from benchmarks.common.tables import format_ratio, print_header, print_row
from benchmarks.peers.llama_cpp import LLAMA_BIN_HELP
from longstride.platform.cores import count_usable_cores

CONTEXT_LENGTH = 4096
SCREEN_SIZE = (1920, 1080)
LINE_HEIGHT = 24


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    num_prompt_tokens: int


def draw_screenshot(seed: int) -> str:
    """Returns a data URL of a page of text, all parts of which differ from those for another seed."""
    image = Image.new("RGB", SCREEN_SIZE, (250 - seed, 250, 250))
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(18)
    for top in range(0, image.height, LINE_HEIGHT):
        draw.text((8, top), f"step {seed}.{top}: the build has passed all of its tests; " * 4, "black", font)

    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def time_first_token(server: Server, image_url: str) -> Timing:
    content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": "Did it pass?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}

    def cpu_time() -> float:
        times = server.process.cpu_times()
        return times.user + times.system

    start_cpu = cpu_time()
    start = time.perf_counter()
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return Timing(time.perf_counter() - start, cpu_time() - start_cpu, response.json()["usage"]["prompt_tokens"])


@contextmanager
def run_llama_server(bin_folder: Path, *flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    command = [str(bin_folder / "llama-server"), "--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, psutil.Process(process.pid), log=[])
            while not _is_ready(server):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} ended with the status {process.returncode}")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


def _is_ready(server: Server) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health").is_success
    return False


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("--llama-bin", type=Path, required=True, help=LLAMA_BIN_HELP)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flash-attn", nargs="+", default=["on", "off"], help="llama.cpp's settings to try")
    args = parser.parse_args()

    flags = ["--mmproj", args.mmproj, "--threads", str(args.threads), "-c", str(CONTEXT_LENGTH)]
    with ExitStack() as stack:
        servers = {"Longstride": stack.enter_context(run_server(args.model, "--device=cpu", *flags))}
        for setting in args.flash_attn:
            llama_server = run_llama_server(args.llama_bin, "-m", args.model, "-fa", setting, *flags)
            servers[f"llama.cpp, -fa {setting}"] = stack.enter_context(llama_server)

        timings: dict[str, list[Timing]] = {name: [] for name in servers}
        for seed in range(args.rounds):
            image_url = draw_screenshot(seed)
            for name, server in servers.items():
                timings[name].append(time_first_token(server, image_url))

    print_header("Server", "Prompt tokens", "First token, s", "Times ours", "CPU seconds")
    our_seconds = [timing.seconds for timing in timings["Longstride"]]
    for name, rounds in timings.items():
        seconds = [timing.seconds for timing in rounds]
        cpu_seconds = statistics.median(timing.cpu_seconds for timing in rounds)
        cells = [f"{statistics.median(seconds):.2f}", format_ratio(seconds, our_seconds), f"{cpu_seconds:.1f}"]
        print_row(name, rounds[0].num_prompt_tokens, *cells)


if __name__ == "__main__":
    main()

"""Launch to first token beside a bare `import torch`, and the peak memory of loading on a CPU. Linux only."""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import time

COMMAND = [sys.executable, "-c", "from longstride.cli import main; main()"]
LOAD = """
import re, sys
from longstride.checkpoint.source import ModelSource
from longstride.startup.build import build_engine
from longstride.config.options import EngineOptions

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

source = ModelSource(sys.argv[1])
source.require("config.json")
interpreter = peak()
engine = build_engine(source, EngineOptions(device="cpu", quantization=sys.argv[2] or None))
print(interpreter, engine.weight_bytes, peak())
"""


def seconds_to_import_torch():
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-uc", "import torch; print()"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        return time.perf_counter() - began


def seconds_to_first_token(model, flags):
    """From starting the server to its answer of one token to a chat request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
    began = time.perf_counter()
    with subprocess.Popen([*COMMAND, "serve", model, "--port", str(port), *flags], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
                try:
                    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
                except ConnectionRefusedError:
                    time.sleep(0.02)
                    continue
                if json.load(connection.getresponse())["usage"]["completion_tokens"] == 1:
                    return time.perf_counter() - began
        finally:
            server.terminate()
    sys.exit(f"`longstride serve {model}` failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Weights | First token, s | `import torch`, s | Ratio | Weights, MiB | Peak above the interpreter |")
    print("|---|---|---|---|---|---|")
    for quantization in ("", "int8", "int4"):
        output = subprocess.check_output([sys.executable, "-c", LOAD, args.model, quantization])
        interpreter, weights, peak = map(int, output.split())
        flags = ["--quantization", quantization] if quantization else []
        rounds = [(seconds_to_first_token(args.model, flags), seconds_to_import_torch()) for _ in range(args.rounds)]
        ours, bare = (statistics.median(side) for side in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        memory = f"{weights / 2**20:.0f} | {(peak - interpreter) / weights:.2f} times"
        print(f"| {quantization or 'as stored'} | {ours:.2f} | {bare:.2f} | {ratio:.2f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()

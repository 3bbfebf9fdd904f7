"""The host's part in a GPU's step.

`card` times --cpu-moe-layers with a GPU's memory capped, at the Qwen3.6-35B-A3B shape with random weights and routed
experts in 4 bits. `tables` times the gathering of Engram's rows, and needs no GPU.
"""

import argparse
import functools
import gc
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from cpu_kernels import Machine
from gpu_moe import submit
from gpu_tools import gpus, header, line
from shapes import SHAPES, write_shape

from longstride.bench.step import time_prefill
from longstride.checkpoint import dummy
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.kernels.cpu import CpuKernels
from longstride.kernels.triton import TritonKernels
from longstride.kernels.triton.offload import host_embedding as host_tables
from longstride.kernels.triton.offload.host_callback import HostCallbacks
from longstride.platform.gpus import find_gpu_platform
from longstride.startup.build import build_engine

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
TINY = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 8}
TINY |= {"num_attention_heads": 2, "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
TINY |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 32, "num_experts_per_tok": 2}
CONTEXT, STREAMS, ROUNDS = 1024, [1, 4], 7


def new_engine(layers, context, threads):
    """Drawing every weight anew would take the host minutes, so it packs the same block again and again."""
    card, draw, drawn = find_gpu_platform("auto"), dummy.random_block, {}

    def random_rows(shape, kind, deviation, generator):
        if generator.device.type == "cpu" and kind.format.quantized:
            return drawn.get(shape) or drawn.setdefault(shape, draw(shape, kind, deviation, generator))
        return draw(shape, kind, deviation, generator)

    gc.collect()  # the engine before this one must leave the card
    options = {"speculative_algorithm": "NONE", "disable_radix_cache": True, "cudagraph_capture_sizes": STREAMS}
    options |= {"context_length": 8 * CONTEXT, "chunked_prefill_size": context, "max_running_requests": max(STREAMS)}
    options = EngineOptions(load_format="dummy", cpu_moe_layers=layers, threads=threads, **options)
    backend = functools.partial(TritonKernels, device=torch.device(card.kind if card else "cpu"))
    with tempfile.TemporaryDirectory() as folder, patch.object(dummy, "random_block", random_rows):
        return build_engine(ModelSource(write_shape(SHAPE, folder)), options, backend=backend)


def fewest_layers(context, threads):
    try:
        new_engine(0, context, threads).close()
    except LongstrideError as error:
        if not (advice := re.search(r"use --cpu-moe-layers (\d+)", str(error))):
            raise
        return int(advice[1])
    return 1


def on_card(arguments, machine):
    context, steps = (2, 2) if arguments.tiny else (CONTEXT, 32)
    if arguments.tiny:
        SHAPES[SHAPE] |= TINY
    else:
        beyond = gpus().api.mem_get_info()[1] - int(arguments.gigabytes * 2**30)
        _ballast = torch.empty(max(0, beyond), dtype=torch.uint8, device=gpus().kind)

    depth, threads = SHAPES[SHAPE]["num_hidden_layers"], arguments.threads
    counts = arguments.layers or sorted({least := fewest_layers(context, threads), (least + depth) // 2, depth})
    header(
        "N", "Streams", "Tokens/s", "Host, GB/s", "Floor, ms", "Times the floor", "Its range", "Guessed",
        "Prefill, tokens/s",
    )  # fmt: skip
    for layers in counts:
        measure(min(layers, depth), context, steps, threads, machine)


def measure(layers, context, steps, threads, machine):
    """The floor counts the experts that the streams take between them on average, if they choose evenly."""
    with closing(new_engine(layers, context, threads)) as engine:
        mixture = engine.model.layers[0][1].mixture
        prefill = context / min(time_prefill(engine, context) for _ in range(2))
        for streams in STREAMS:
            seconds, bandwidths = np.array(rounds(engine, streams, context, steps, machine)).T
            taken = mixture.up.num_experts * (1 - (1 - mixture.top_k / mixture.up.num_experts) ** streams)
            ratios = seconds / (floors := layers * taken * expert_bytes(mixture) / bandwidths)
            line(
                layers, streams, f"{streams / np.median(seconds):.0f}", f"{np.median(bandwidths) / 1e9:.0f}",
                f"{np.median(floors) * 1e3:.2f}", f"{np.median(ratios):.2f}",
                f"{ratios.min():.2f} to {ratios.max():.2f}", f"{guessed(engine, streams, mixture.top_k):.0%}",
                f"{prefill:,.0f}",
            )  # fmt: skip


def rounds(engine, streams, context, steps, machine):
    """The seconds of a step and the bandwidth, in turns, since a shared host's wanders."""
    settling = -(-steps // 4)
    requests, results = submit(engine, streams, context, ROUNDS * (settling + steps) + 4 * streams), []
    while len(requests[-1].tokens) < context + 2:
        engine.step()
    for _ in range(ROUNDS):
        time.sleep(0.01)  # the engine's threads fall asleep
        bandwidth = machine.limits().bytes
        for _ in range(settling):  # the system takes a few steps to give each woken thread a core again
            engine.step()
        began = time.perf_counter()
        for _ in range(steps):
            engine.step()
        results.append(((time.perf_counter() - began) / steps, bandwidth))
    assert not any(request.finished for request in requests)
    for request in requests:
        engine.abort(request.request_id)
    while engine.busy:
        engine.step()
    return results


def guessed(engine, tier, top):
    """Runs a tier's last step again, and gives the share of the host's experts that the layer before had guessed."""
    sent, send = {True: [], False: []}, HostCallbacks.send

    def keeping(callbacks, num_tokens, host_num_tokens, copies, set_flag=True):
        sent[set_flag].append(copies[-1].source.topk(top).indices)
        send(callbacks, num_tokens, host_num_tokens, copies, set_flag=set_flag)

    with patch.object(HostCallbacks, "send", keeping):
        engine.runner.tiers[tier].step()
    hits = [
        (a[:, :, None] == b[:, None]).any(2).float().mean() for a, b in zip(sent[True][1:], sent[False], strict=True)
    ]
    return float(sum(hits)) / len(sent[True])


def expert_bytes(mixture):
    return (mixture.up.nbytes + mixture.down.nbytes) // mixture.up.num_experts


def look_ups(rows=2**22, columns=24):
    """Rows of 256 values and 8 scales, from mapped files that are in memory."""
    header("Tokens looked up", "us", "ns a row")
    with tempfile.TemporaryDirectory() as folder:
        planes = [np.memmap(Path(folder, str(size)), np.uint8, "w+", shape=(rows, size)) for size in (256, 8)]
        for plane in planes:
            plane[:] = 1
        for tokens in (1, 16, 256, 8192):
            pairs = [(np.asarray(plane), np.ones((tokens * columns, plane.shape[1]), np.uint8)) for plane in planes]
            draws = list(np.random.default_rng(0).integers(rows, size=(20, tokens, columns), dtype=np.int32))
            seconds = fastest(lambda p=pairs, d=draws, n=tokens: host_tables.shared_gatherer().gather(p, d.pop(), [n]))
            line(tokens, f"{seconds * 1e6:,.0f}", f"{seconds / tokens / columns * 1e9:.0f}")


def fastest(work):
    times = []
    for _ in range(20):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["card", "tables"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--gigabytes", type=float, default=12, help="the card's memory")
    parser.add_argument("--layers", type=int, nargs="+", help="default: the fewest that fit, all, and half way")
    parser.add_argument("--tiny", action="store_true", help="a trial of `card`, which runs under TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    if arguments.part == "tables":
        return look_ups()
    kernels = CpuKernels(torch.bfloat16, arguments.threads)
    print(f"The host's back end: {kernels.name}")
    on_card(arguments, Machine(kernels.threads))


if __name__ == "__main__":
    main()

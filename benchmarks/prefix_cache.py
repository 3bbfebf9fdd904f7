"""What the prefix cache saves a hybrid model in a chat and in a tool loop. Weights and tokens are random.

Usage: python benchmarks/prefix_cache.py [SHAPE] [QUANTIZATION]

The loop's figures are counts, which a model's size does not change, so it runs on a small one.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from engines import add_request
from shapes import SHAPES

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.startup.build import build_engine

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 1000}


def new_engine(config, quantization):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = EngineOptions(load_format="dummy", quantization=quantization, context_length=32768)
        return closing(build_engine(ModelSource(folder), options))


def text(length):
    return random.choices(range(1000), k=length)


def ask(engine, prompt, length):
    """The finished request, and the seconds to its first token."""
    began = time.perf_counter()
    request = add_request(engine, prompt, SamplingParams(max_tokens=length))
    while not engine.step():
        pass
    seconds = time.perf_counter() - began
    while engine.busy:
        engine.step()
    return request, seconds


def pause(engine):
    while engine.run_idle_step():
        pass


def second_turn(engine):
    """4,000 tokens, an answer of 100 and a question of 30. The seconds for that: cold, at once, and after a pause."""
    engine.flush_cache()
    first, _ = ask(engine, text(4000), 100)
    _, at_once = ask(engine, prompt := first.tokens + text(30), 1)
    other, _ = ask(engine, first.tokens[:3999] + text(1), 100)
    pause(engine)
    _, paused = ask(engine, other.tokens + text(30), 1)
    engine.flush_cache()
    return ask(engine, prompt, 1)[1], at_once, paused


def tool_loop(engine):
    """For each step, the prompt tokens computed beyond those that are new."""
    history, new, extra = text(500), 500, []
    for _ in range(20):
        request, _ = ask(engine, history, 1000)
        extra.append(len(history) - request.cached_tokens - new)
        history = request.tokens + text(new := random.randint(20, 300))
        pause(engine)
    return extra


def main(shape="Qwen3.5-0.8B", quantization=None):
    random.seed(0)
    with new_engine(SHAPES[shape], quantization) as engine:
        cold, at_once, warm = map(statistics.median, zip(*(second_turn(engine) for _ in range(3)), strict=True))
        print(f"{shape} on {engine.runner.kernels.name}: the second turn's first token takes {cold * 1e3:,.0f} ms cold")
        for when, seconds in (("at once", at_once), ("after a pause", warm)):
            print(f"  {when}: {seconds * 1e3:,.1f} ms, {cold / seconds:.1f} times sooner")
    with new_engine(SHAPES["Qwen3.5-0.8B"] | SMALL, quantization) as engine:
        extra, chunk = tool_loop(engine), engine.runner.kernels.gdn_chunk_size
        print(f"Tool loop: at most {max(extra)} tokens a step beyond the new ones, with scan chunks of {chunk}")


if __name__ == "__main__":
    main(*sys.argv[1:])

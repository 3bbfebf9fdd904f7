"""Measures what the prefix cache saves a hybrid model in a chat and in a tool loop. Weights and tokens are random.

    python -m benchmarks.engine.prefix_cache [SHAPE] [--quantization int4]

The chat has a prompt of 4,000 tokens, an output of 100 and a second question of 30. The tool loop's figures are
counts, which a model's size does not change, so it runs on a tiny model.
"""

import random
import statistics
import tempfile
import time
from contextlib import closing
from typing import Any, NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import Completion, Driver
from benchmarks.shapes import SHAPES, Config, shrink, write_config
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.startup.build import build_engine

CHAT_PROMPT_LENGTH = 4000
CHAT_OUTPUT_LENGTH = 100
CHAT_QUESTION_LENGTH = 30
NUM_CHAT_ROUNDS = 3

LOOP_PROMPT_LENGTH = 500
LOOP_OUTPUT_LENGTH = 1000
LOOP_TOOL_RESULT_LENGTHS = range(20, 301)
NUM_LOOP_TURNS = 20


class SecondTurn(NamedTuple):
    """The seconds to the first token of a chat's second turn."""

    cold: float
    at_once: float
    after_pause: float


def new_engine(config: Config, **options: Any) -> Engine:
    engine_options = EngineOptions(load_format="dummy", context_length=32_768, **options)
    with tempfile.TemporaryDirectory() as folder:
        return build_engine(ModelSource(write_config(config, folder)), engine_options)


def complete(driver: Driver, prompt: list[int], output_length: int) -> Completion:
    completion = driver.add(prompt, SamplingParams(max_tokens=output_length))
    driver.step_until_done()
    return completion


def time_first_token(driver: Driver, prompt: list[int]) -> float:
    start = time.perf_counter()
    driver.add(prompt, SamplingParams(max_tokens=1))
    driver.step_until_output()
    seconds = time.perf_counter() - start

    driver.step_until_done()
    return seconds


def pause(engine: Engine) -> None:
    """Lets the engine do its idle prefill, as it would while a user reads or a tool runs."""
    has_idle_work = True
    while has_idle_work:
        has_idle_work = engine.run_idle_step()


def time_second_turn(driver: Driver) -> SecondTurn:
    driver.engine.flush_cache()
    prompt = driver.random_prompt(CHAT_PROMPT_LENGTH)
    question = driver.random_prompt(CHAT_QUESTION_LENGTH)

    first_turn = complete(driver, prompt, CHAT_OUTPUT_LENGTH)
    at_once = time_first_token(driver, first_turn.token_ids + question)

    # Another last token gives another output, and spares the time of a second long prefill.
    other_prompt = prompt[:-1] + driver.random_prompt(1)
    other_turn = complete(driver, other_prompt, CHAT_OUTPUT_LENGTH)
    pause(driver.engine)
    after_pause = time_first_token(driver, other_turn.token_ids + question)

    driver.engine.flush_cache()
    cold = time_first_token(driver, first_turn.token_ids + question)
    return SecondTurn(cold, at_once, after_pause)


def count_recomputed_tokens(driver: Driver) -> list[int]:
    """Returns, for each turn of the tool loop, the prompt tokens that it computes beyond those that are new."""
    rng = random.Random(0)
    history: list[int] = []
    new_tokens = driver.random_prompt(LOOP_PROMPT_LENGTH)

    counts = []
    for _ in range(NUM_LOOP_TURNS):
        completion = complete(driver, history + new_tokens, LOOP_OUTPUT_LENGTH)
        assert completion.prefill
        counts.append(len(history) - completion.prefill.num_cached_tokens)

        history = completion.token_ids
        new_tokens = driver.random_prompt(rng.choice(LOOP_TOOL_RESULT_LENGTHS))
        pause(driver.engine)
    return counts


def print_chat(shape: str, config: Config, quantization: str | None) -> None:
    with closing(new_engine(config, quantization=quantization)) as engine:
        backend = engine.runner.kernels.name
        rounds = [time_second_turn(Driver(engine)) for _ in range(NUM_CHAT_ROUNDS)]

    cold = statistics.median(turn.cold for turn in rounds)
    warm_seconds = {
        "at once": statistics.median(turn.at_once for turn in rounds),
        "after a pause": statistics.median(turn.after_pause for turn in rounds),
    }
    print(f"{shape} on {backend}: the second turn's first token takes {cold * 1e3:,.0f} ms cold")
    for label, seconds in warm_seconds.items():
        print(f"  {label}: {seconds * 1e3:,.1f} ms, {cold / seconds:.1f} times sooner")


def print_tool_loop(quantization: str | None) -> None:
    config = shrink(SHAPES["Qwen3.5-0.8B"])
    with closing(new_engine(config, quantization=quantization)) as engine:
        most = max(count_recomputed_tokens(Driver(engine)))
        chunk_size = engine.runner.kernels.gdn_chunk_size
    print(f"Tool loop: at most {most} tokens a turn beyond the new ones, with GDN chunks of {chunk_size}")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("shape", nargs="?", default="Qwen3.5-0.8B", choices=SHAPES)
    parser.add_argument("--quantization")
    parser.add_argument("--tiny", action="store_true", help="shrink the shape, to see that the benchmark works")
    args = parser.parse_args()

    config = shrink(SHAPES[args.shape]) if args.tiny else SHAPES[args.shape]
    print_chat(args.shape, config, args.quantization)
    print_tool_loop(args.quantization)


if __name__ == "__main__":
    main()

"""Times the returning turns of agents whose conversations the KV cache cannot all hold. Weights and tokens are random.

    python -m benchmarks.engine.agent_traffic [--device cpu] [--conversations 20] [--length 60000] [--dir DIR]

The conversations take turns and grow to their length, with a pause after each turn, in a KV cache that holds a quarter
of them. The host and disk caches are both on. Then each returns with a short tool result, and its first token is timed.
The engine is restarted, and some return again, beside a plain read of their files. Last, some are computed again from
nothing, which is what an evicted turn costs with offload off.
"""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import Driver
from benchmarks.common.tables import print_header, print_row
from benchmarks.shapes import SHAPES, shrink, write_config
from longstride.cache.keys import page_keys, root_key, snapshot_key
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.platform.cores import count_usable_cores
from longstride.platform.gpus import find_gpu_platform
from longstride.startup.build import build_engine
from longstride.startup.offload_setup import MAX_READERS

NUM_GROWING_TURNS = 4
OUTPUT_LENGTH = 8
PAUSE_SECONDS = 0.05
NUM_SAMPLES = 2  # conversations for each measurement but the first
ROOM_TO_GROW = 1.05  # of a conversation's length, for its later turns
WRITE_SECONDS = 600  # a slow disk is minutes behind 20 conversations
CAPTURE_SIZES = (1, 32, 64, 128, 1024)  # those that the turns use, so that the engine starts sooner


class Sizes(NamedTuple):
    shape: str
    quantization: str | None
    num_conversations: int
    length: int
    tool_result_length: int
    host_gb: float


GPU_SIZES = Sizes("Qwen3.5-9B", None, num_conversations=20, length=60_000, tool_result_length=500, host_gb=48)
CPU_SIZES = Sizes("Qwen3.5-0.8B", "int4", num_conversations=8, length=2048, tool_result_length=16, host_gb=1)


class Turn(NamedTuple):
    seconds: float  # to its first token
    prompt: list[int]
    num_cached_tokens: int


class Agents:
    """The conversations, and the engine that serves them now."""

    def __init__(self, sizes: Sizes, engine: Engine) -> None:
        self.sizes = sizes
        self.driver = Driver(engine)
        self.histories: list[list[int]] = [[] for _ in range(sizes.num_conversations)]

    def take_turn(self, conversation: int, num_new_tokens: int | None = None) -> Turn:
        driver = self.driver
        prompt = self.histories[conversation] + driver.random_prompt(num_new_tokens or self.sizes.tool_result_length)
        completion = driver.add(prompt, SamplingParams(max_tokens=OUTPUT_LENGTH, ignore_eos=True))
        start = time.perf_counter()
        driver.step_until_output()
        seconds = time.perf_counter() - start

        driver.step_until_done()
        self.histories[conversation] = completion.token_ids
        self._pause()
        assert completion.prefill
        return Turn(seconds, prompt, completion.prefill.num_cached_tokens)

    def grow(self) -> None:
        for turn in range(1, NUM_GROWING_TURNS + 1):
            for conversation, history in enumerate(self.histories):
                self.take_turn(conversation, self.sizes.length * turn // NUM_GROWING_TURNS - len(history))

    def finish_writes(self) -> None:
        offloader = self.driver.engine.scheduler.kv_cache.offloader
        assert offloader
        offloader.finish_writes(WRITE_SECONDS)

    def _pause(self) -> None:
        end = time.perf_counter() + PAUSE_SECONDS
        has_idle_work = True
        while has_idle_work:
            has_idle_work = self.driver.engine.run_idle_step()
        time.sleep(max(0, end - time.perf_counter()))


def files_of(cache_dir: Path, token_ids: Sequence[int], page_size: int) -> list[Path]:
    """Returns the files that a load of these tokens reads: their pages, and the last state snapshot."""
    [folder] = cache_dir.glob("*/*")
    keys = page_keys(root_key(None), token_ids, page_size)
    stored_keys = [key for key in keys if (folder / key.hex()).exists()]
    snapshot_keys = [snapshot_key(key) for key in keys if (folder / snapshot_key(key).hex()).exists()]
    return [folder / key.hex() for key in snapshot_keys[-1:] + stored_keys]


def drop_from_page_cache(files: Sequence[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_reading(files: Sequence[Path]) -> float:
    """Reads the files with as many threads as the engine does, and neither checks nor keeps their bytes."""
    num_threads = min(MAX_READERS, count_usable_cores())
    buffer_bytes = files[-1].stat().st_size

    def read_share(thread: int) -> None:
        buffer = bytearray(buffer_bytes)
        for file in files[thread::num_threads]:
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    start = time.perf_counter()
    with ThreadPoolExecutor(num_threads) as pool:
        list(pool.map(read_share, range(num_threads)))
    return time.perf_counter() - start


def print_turns(label: str, turns: Sequence[Turn], note: str = "") -> float:
    seconds = statistics.median(turn.seconds for turn in turns)
    cached_share = min(turn.num_cached_tokens / len(turn.prompt) for turn in turns)
    slowest = max(turn.seconds for turn in turns)
    print_row(label, len(turns), f"{cached_share:.1%}", f"{seconds * 1e3:,.0f}", f"{slowest * 1e3:,.0f}", note)
    return seconds


def print_restarted(agents: Agents, cache_dir: Path, conversations: Sequence[int], *, is_cold: bool) -> None:
    turns = []
    read_seconds = []
    for conversation in conversations:
        files = files_of(cache_dir, agents.histories[conversation], agents.driver.engine.capacity.page_size)
        dropped = files if is_cold else []
        drop_from_page_cache(dropped)
        read_seconds.append(time_reading(files))
        if not is_cold:
            read_seconds[-1] = time_reading(files)
        drop_from_page_cache(dropped)
        turns.append(agents.take_turn(conversation))

    reading = statistics.median(read_seconds)
    ratio = statistics.median(turn.seconds for turn in turns) / reading
    label = "restarted, files on disk" if is_cold else "restarted, files in the page cache"
    print_turns(label, turns, f"{ratio:.2f} times the {reading * 1e3:,.0f} ms of reading the files")


def run(sizes: Sizes, device: str, folder: Path, *, is_tiny: bool) -> None:
    config = shrink(SHAPES[sizes.shape]) if is_tiny else SHAPES[sizes.shape]
    cache_dir = folder / "cache"
    context_length = int(sizes.length * ROOM_TO_GROW) + 4 * (sizes.tool_result_length + OUTPUT_LENGTH)
    options = EngineOptions(
        device=device,
        load_format="dummy",
        quantization=sizes.quantization,
        speculative_algorithm="NONE",
        context_length=context_length,
        max_total_tokens=max(context_length, sizes.length * sizes.num_conversations // 4),
        max_running_requests=4,
        cudagraph_capture_sizes=CAPTURE_SIZES,
        prefix_cache_host_gb=sizes.host_gb,
        prefix_cache_dir=str(cache_dir),
    )
    start_engine = partial(build_engine, ModelSource(write_config(config, folder / "model")), options)
    conversations = range(sizes.num_conversations)
    latest = conversations[::-1]  # a disk that is too small for all keeps these

    with closing(start_engine()) as engine:
        agents = Agents(sizes, engine)
        start = time.perf_counter()
        agents.grow()
        stats = engine.stats()
        num_computed = stats.num_prompt_tokens - stats.num_prefix_hit_tokens
        print(f"\n{sizes.num_conversations} conversations of {sizes.length:,} tokens on {engine.runner.kernels.name}")
        print(f"Growing them computed {num_computed:,} prompt tokens in {time.perf_counter() - start:.0f} s\n")

        print_header("Returning turn", "Turns", "Least cached", "First token, median ms", "slowest", "")
        returning = [agents.take_turn(conversation) for conversation in conversations]
        num_from_disk = engine.stats().num_disk_hit_tokens - stats.num_disk_hit_tokens
        host_seconds = print_turns("evicted to the host cache", returning, f"{num_from_disk:,} tokens were from disk")
        print_turns("still on the device", [agents.take_turn(latest[0]) for _ in range(NUM_SAMPLES)])
        agents.finish_writes()

    with closing(start_engine()) as engine:
        agents.driver = Driver(engine)
        print_restarted(agents, cache_dir, latest[:NUM_SAMPLES], is_cold=True)
        print_restarted(agents, cache_dir, latest[NUM_SAMPLES : 2 * NUM_SAMPLES], is_cold=False)

        recomputed = []
        for conversation in latest[:NUM_SAMPLES]:
            engine.flush_cache()
            recomputed.append(agents.take_turn(conversation))
        engine.flush_cache()
        ratio = statistics.median(turn.seconds for turn in recomputed) / host_seconds
        print_turns("computed again", recomputed, f"{ratio:.1f} times as long as from the host cache")


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--conversations", type=int, help="at least 4; default: 20 on a GPU, and 8 on a CPU")
    parser.add_argument("--length", type=int, help="default: 60,000 on a GPU, and 2,048 on a CPU")
    parser.add_argument("--dir", help="a folder on the disk to measure; default: the temporary one")
    parser.add_argument("--tiny", action="store_true", help="shrink the shape, to see that the benchmark works")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    sizes = GPU_SIZES if find_gpu_platform(args.device) else CPU_SIZES
    sizes = sizes._replace(
        num_conversations=args.conversations or sizes.num_conversations, length=args.length or sizes.length
    )
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        run(sizes, args.device, Path(folder), is_tiny=args.tiny)


if __name__ == "__main__":
    main()

"""Times the returning turns of agents whose conversations the KV cache cannot all hold. Weights and tokens are random.

    python -m benchmarks.engine.agent_traffic [--device cpu] [--conversations 20] [--length 60000] [--dir DIR]

The conversations take turns and grow to their length, with a pause after each turn, in a KV cache that holds a quarter
of them. The host and disk caches are both on. Then each returns with a short tool result, and its first token is timed.

Next the caches are emptied and one conversation is computed again, which is what an evicted turn costs with offload
off. The engine is restarted and that conversation returns from its files, beside a plain read of them. So the run waits
for a slow disk to write one conversation, and not all.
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
from longstride.cache.offload.disk_reader import NUM_READERS
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.engine.engine import Engine
from longstride.platform.gpus import find_gpu_platform
from longstride.startup.build import build_engine

NUM_GROWING_TURNS = 4
OUTPUT_LENGTH = 8
PAUSE_SECONDS = 0.02
NUM_REPEATS = 3  # of each measurement on the one conversation
ROOM_TO_GROW = 1.05  # of a conversation's length, for its later turns
WRITE_SECONDS = 600
READ_BUFFER_BYTES = 2**21
CAPTURE_SIZES = (1, 32, 64, 1024)  # those that the turns use, so that the engine starts sooner


class Sizes(NamedTuple):
    shape: str
    quantization: str | None
    length: int
    tool_result_length: int
    host_gb: float
    disk_gb: float


GPU_SIZES = Sizes("Qwen3.5-9B", None, length=60_000, tool_result_length=500, host_gb=52, disk_gb=6)
CPU_SIZES = Sizes("Qwen3.5-0.8B", "int4", length=1024, tool_result_length=8, host_gb=4, disk_gb=1)


class Turn(NamedTuple):
    seconds: float  # to its first token
    load_seconds: float  # of those, until its prefix was on the device and it had a slot
    num_computed_tokens: int
    history: list[int]  # with its output


class Agent:
    """Sends turns to an engine, and pauses after each."""

    def __init__(self, engine: Engine, tool_result_length: int) -> None:
        self.engine = engine
        self._driver = Driver(engine)
        self._tool_result_length = tool_result_length

    def take_turn(self, history: list[int], num_new_tokens: int | None = None) -> Turn:
        driver = self._driver
        prompt = history + driver.random_prompt(num_new_tokens or self._tool_result_length)
        completion = driver.add(prompt, SamplingParams(max_tokens=OUTPUT_LENGTH, ignore_eos=True))
        start = time.perf_counter()
        driver.step_until_output()
        seconds = time.perf_counter() - start

        driver.step_until_done()
        self._pause()
        prefill = completion.prefill
        assert prefill
        return Turn(seconds, prefill.queue_seconds, len(prompt) - prefill.num_cached_tokens, completion.token_ids)

    def finish_writes(self) -> None:
        offloader = self.engine.scheduler.kv_cache.offloader
        assert offloader
        offloader.finish_writes(WRITE_SECONDS)

    def empty_device(self) -> None:
        """Leaves the device's cache as a restart does."""
        self.finish_writes()
        self.engine.scheduler.kv_cache.tree.clear()

    def _pause(self) -> None:
        end = time.perf_counter() + PAUSE_SECONDS
        has_idle_work = True
        while has_idle_work:
            has_idle_work = self.engine.run_idle_step()
        time.sleep(max(0, end - time.perf_counter()))


def files_of(cache_dir: Path, token_ids: Sequence[int], page_size: int) -> list[Path]:
    """Returns the files that a load of these tokens reads: the last state snapshot, and the pages before it."""
    [folder] = cache_dir.glob("*/*")
    keys = page_keys(root_key(None), token_ids, page_size)
    while not (folder / snapshot_key(keys[-1]).hex()).exists():
        keys.pop()
    return [folder / key.hex() for key in [snapshot_key(keys[-1]), *keys]]


def drop_from_page_cache(files: Sequence[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            os.fdatasync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_reading(files: Sequence[Path]) -> float:
    """Reads the files with as many threads as the engine does, and neither checks nor keeps their bytes."""

    def read_share(thread: int, buffer: bytearray) -> None:
        for file in files[thread::NUM_READERS]:
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    buffers = [bytearray(b"x") * READ_BUFFER_BYTES for _ in range(NUM_READERS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(NUM_READERS) as pool:
        list(pool.map(read_share, range(NUM_READERS), buffers))
    return time.perf_counter() - start


def median_seconds(turns: Sequence[Turn]) -> float:
    return statistics.median(turn.seconds for turn in turns)


def print_turns(label: str, turns: Sequence[Turn], note: str = "") -> None:
    most_computed = max(turn.num_computed_tokens for turn in turns)
    slowest = max(turn.seconds for turn in turns)
    load_seconds = statistics.median(turn.load_seconds for turn in turns)
    milliseconds = [f"{seconds * 1e3:,.0f}" for seconds in (median_seconds(turns), slowest, load_seconds)]
    print_row(label, len(turns), f"{most_computed:,}", *milliseconds, note)


def grow(agent: Agent, num_conversations: int, length: int) -> list[list[int]]:
    start = time.perf_counter()
    histories: list[list[int]] = [[] for _ in range(num_conversations)]
    for turn in range(1, NUM_GROWING_TURNS + 1):
        turn_length = length * turn // NUM_GROWING_TURNS
        histories = [agent.take_turn(history, turn_length - len(history)).history for history in histories]

    stats = agent.engine.stats()
    num_computed = stats.num_prompt_tokens - stats.num_prefix_hit_tokens
    print(f"\n{num_conversations} conversations of {length:,} tokens on {agent.engine.runner.kernels.name}")
    print(f"Growing them computed {num_computed:,} prompt tokens in {time.perf_counter() - start:.0f} s")
    return histories


def measure_eviction(agent: Agent, histories: list[list[int]]) -> list[int]:
    """Returns the history that it has computed again, which is then all that the disk cache holds."""
    engine = agent.engine
    print_header("A returning turn", "Turns", "Most tokens computed", "First token, ms", "slowest", "Load, ms", "")
    num_disk_hits = engine.stats().num_disk_hit_tokens
    returning = [agent.take_turn(history) for history in histories]
    stats = engine.stats()
    note = f"{stats.num_disk_hit_tokens - num_disk_hits:,} tokens from disk"
    print_turns("evicted", returning, f"{note}; the host cache holds {stats.host_cache_bytes / 2**30:.1f} GiB")
    print_turns("still on the device", [agent.take_turn(histories[-1]) for _ in range(NUM_REPEATS)])

    engine.flush_cache()
    agent.finish_writes()
    recomputed = agent.take_turn([], len(histories[-1]) - OUTPUT_LENGTH)
    ratio = recomputed.seconds / median_seconds(returning)
    print_turns("computed again", [recomputed], f"{ratio:.1f} times as long as an evicted one")
    agent.finish_writes()
    return recomputed.history


def measure_restart(agent: Agent, history: list[int], files: Sequence[Path], *, is_cold: bool) -> None:
    dropped = files if is_cold else []
    turns = []
    read_seconds = []
    for _ in range(NUM_REPEATS):
        drop_from_page_cache(dropped)
        read_seconds.append(time_reading(files))
        drop_from_page_cache(dropped)
        turns.append(agent.take_turn(history))
        agent.empty_device()

    reading = statistics.median(read_seconds)
    each = ", ".join(f"{seconds * 1e3:,.0f}" for seconds in read_seconds)
    label = "restarted, files on disk" if is_cold else "restarted, files in the page cache"
    print_turns(label, turns, f"{median_seconds(turns) / reading:.2f} times as long as reading the files ({each} ms)")


def run(sizes: Sizes, num_conversations: int, device: str, folder: Path, *, is_tiny: bool) -> None:
    config = shrink(SHAPES[sizes.shape]) if is_tiny else SHAPES[sizes.shape]
    cache_dir = folder / "cache"
    context_length = int(sizes.length * ROOM_TO_GROW) + 2 * (sizes.tool_result_length + OUTPUT_LENGTH)
    options = EngineOptions(
        device=device,
        load_format="dummy",
        quantization=sizes.quantization,
        speculative_algorithm="NONE",
        context_length=context_length,
        max_total_tokens=max(context_length, sizes.length * num_conversations // 4),
        max_running_requests=4,
        cudagraph_capture_sizes=CAPTURE_SIZES,
        prefix_cache_host_gb=sizes.host_gb,
        prefix_cache_dir=str(cache_dir),
        prefix_cache_disk_gb=sizes.disk_gb,
    )
    start_engine = partial(build_engine, ModelSource(write_config(config, folder / "model")), options)

    with closing(start_engine()) as engine:
        agent = Agent(engine, sizes.tool_result_length)
        history = measure_eviction(agent, grow(agent, num_conversations, sizes.length))
        files = files_of(cache_dir, history, engine.capacity.page_size)

    with ThreadPoolExecutor(1) as background:  # the disk catches up while the engine starts
        dropped = background.submit(drop_from_page_cache, files)
        restarted = start_engine()
    with closing(restarted):
        dropped.result()
        agent = Agent(restarted, sizes.tool_result_length)
        measure_restart(agent, history, files, is_cold=True)
        measure_restart(agent, history, files, is_cold=False)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--conversations", type=int, default=20, help="at least 2")
    parser.add_argument("--length", type=int, help="default: 60,000 on a GPU, and 1,024 on a CPU")
    parser.add_argument("--dir", help="a folder on the disk to measure; default: the temporary one")
    parser.add_argument("--tiny", action="store_true", help="shrink the shape, to see that the benchmark works")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    sizes = GPU_SIZES if find_gpu_platform(args.device) else CPU_SIZES
    sizes = sizes._replace(length=args.length or sizes.length)
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        run(sizes, args.conversations, args.device, Path(folder), is_tiny=args.tiny)


if __name__ == "__main__":
    main()

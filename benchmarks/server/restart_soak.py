"""Sends soak.py's traffic to servers that share one disk cache, and kills each at a random moment.

    python -m benchmarks.server.restart_soak [--kills 20] [--servers 2]

Between two starts, some files are damaged or the whole cache is deleted. Every completion must equal that of a server
without a prefix cache, and the folder must stay within its limit.
"""

import asyncio
import random
import shutil
import signal
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.arguments import new_parser
from benchmarks.common.servers import Server, run_tiny_server
from benchmarks.server.raw_http import fetch
from benchmarks.server.soak import CROWDED_FLAGS, SOLO_FLAGS, complete_one_by_one
from benchmarks.server.soak_traffic import Completion, Job, new_jobs, parse_completion
from longstride.cache.offload.files import StoredFile, list_stored_files
from longstride.platform.user_cache import private_folder

CONCURRENCY = 32
REPLIES_BEFORE_KILL = range(20, 300)
HOST_CACHE_MIB = 2
DISK_CACHE_MIB = 8  # less than the traffic writes, so that files are written and evicted all the time
DAMAGED_SHARE = 0.05
DELETION_SHARE = 0.15  # of the restarts
LOST_AFTER_SECONDS = 300


class RestartSoak:
    """Runs one server after another on the cache, and counts what happens."""

    def __init__(self, cache_dir: Path, jobs: list[Job], expected: list[Completion], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.most_bytes = 0
        self._cache_dir = cache_dir
        self._jobs = jobs
        self._expected = expected
        self._rng = random.Random(seed)

    def run(self, num_kills: int) -> None:
        cache_flags = [
            f"--prefix-cache-dir={self._cache_dir}",
            f"--prefix-cache-disk-gb={DISK_CACHE_MIB / 1024}",
            f"--cache-ram={HOST_CACHE_MIB}",
        ]
        for _ in range(num_kills):
            with run_tiny_server(*CROWDED_FLAGS, *cache_flags, "--threads=1", exit_status=-signal.SIGKILL) as server:
                asyncio.run(self._send_until_killed(server))
            server.check_no_traceback()
            self.counts["kills"] += 1
            self._damage_cache()

    async def _send_until_killed(self, server: Server) -> None:
        replies: asyncio.Queue[str] = asyncio.Queue()

        async def run_client() -> None:
            while True:
                replies.put_nowait(await self._send(server.port))

        clients = [asyncio.create_task(run_client()) for _ in range(CONCURRENCY)]
        for _ in range(self._rng.choice(REPLIES_BEFORE_KILL)):
            self.counts[await asyncio.wait_for(replies.get(), LOST_AFTER_SECONDS)] += 1
            self.most_bytes = max(self.most_bytes, sum(file.num_bytes for file in self._files()))
        await self._count_hits(server.port)

        await asyncio.sleep(self._rng.random() / 10)
        assert not any(client.done() for client in clients), "a request was lost"
        server.process.kill()
        for client in clients:
            client.cancel()
        await asyncio.gather(*clients, return_exceptions=True)

    async def _send(self, port: int) -> str:
        index = self._rng.randrange(len(self._jobs))
        route, body = self._jobs[index]
        reply = await fetch(port, route, body)
        is_equal = reply.status == 200 and parse_completion(reply.content) == self._expected[index]
        return "equal" if is_equal else "wrong"

    async def _count_hits(self, port: int) -> None:
        reply = await fetch(port, "/metrics")
        for family in text_string_to_metric_families(reply.content.decode()):
            for sample in family.samples:
                if sample.name == "sglang:cached_tokens_total":
                    self.counts[f"tokens from {sample.labels['cache_source']}"] += int(sample.value)
                elif sample.name == "longstride:failed_cache_loads_total":
                    self.counts["failed loads"] += int(sample.value)

    def _damage_cache(self) -> None:
        if self._rng.random() < DELETION_SHARE:
            shutil.rmtree(self._cache_dir, ignore_errors=True)
            self.counts["deletions"] += 1
            return

        files = self._files()
        for file in self._rng.sample(files, int(len(files) * DAMAGED_SHARE)):
            with suppress(FileNotFoundError), open(file.path, "r+b") as stream:
                stream.seek(self._rng.randrange(max(1, file.num_bytes - 8)))
                stream.write(self._rng.randbytes(8))

    def _files(self) -> list[StoredFile]:
        return list_stored_files(private_folder(self._cache_dir))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--servers", type=int, default=2, help="how many run at once")
    parser.add_argument("--distinct", type=int, default=400, help="how many requests differ; each needs a solo run")
    args = parser.parse_args()

    jobs = new_jobs(args.distinct)
    with run_tiny_server(*SOLO_FLAGS) as server:
        expected = asyncio.run(complete_one_by_one(server.port, jobs))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.servers) as pool:
        soaks = [RestartSoak(Path(folder, "cache"), jobs, expected, seed) for seed in range(args.servers)]
        list(pool.map(lambda soak: soak.run(args.kills // args.servers), soaks))

    counts = sum((soak.counts for soak in soaks), Counter[str]())
    most_mib = max(soak.most_bytes for soak in soaks) / 2**20
    print(dict(sorted(counts.items())))
    print(f"The folder held at most {most_mib:.2f} of its {DISK_CACHE_MIB} MiB")

    assert not counts["wrong"], "a completion was wrong"
    assert most_mib <= DISK_CACHE_MIB, "the folder outgrew its limit"
    assert counts["tokens from host"], "the traffic left the host cache idle"
    assert counts["tokens from storage"], "the traffic left the disk cache idle"


if __name__ == "__main__":
    main()

"""Real routers, set up as docs/replicas.md says, before two servers that each have a network namespace of their own.

    python -m venv /some/folder && /some/folder/bin/pip install smg sglang-router vllm-router
    ROUTERS=/some/folder unshare --map-root-user --net pytest -s tests/deploy/test_routers.py

It needs Linux and `ip`. Nothing that it starts can reach another network. It prints the hit rates.
"""

import os
import random
import string
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.deploy.networks import enter_private_network, new_host
from tests.frontend.vocabularies import write_model
from tests.server.running import LONGSTRIDE, TIMEOUT_SECONDS, server_process

pytestmark = pytest.mark.skipif(not os.environ.get("ROUTERS"), reason="needs ROUTERS")

POLICIES = {"smg": "cache_aware", "sglang_router": "cache_aware", "vllm_router": "consistent_hash"}
PORT = 30000
FLAGS = ["--device=cpu", "--threads=1", "--served-model-name=tiny", "--context-length=1024", "--disable-access-log"]
NUM_USERS = 8
NUM_CONVERSATIONS = 32
NUM_TURNS = 5

http = httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=False)


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS / 2
    while True:
        with suppress(httpx.TransportError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Worker:
    """A server on a host of its own."""

    def __init__(self, host, folder):
        self.url = f"http://{host.address}:{PORT}"
        self._command = [*host.prefix, *LONGSTRIDE, "serve", folder, *FLAGS, f"--host={host.address}", f"--port={PORT}"]
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def wait_until_healthy(self):
        wait_for(lambda: http.get(f"{self.url}/health").is_success)

    def restart(self, *flags):
        self._process.terminate()
        assert self._process.wait(TIMEOUT_SECONDS) == 0
        self._process = subprocess.Popen([*self._command, *flags], stderr=subprocess.DEVNULL)
        self.wait_until_healthy()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def count_prompt_tokens(self):
        return read_counter(self.url, "vllm:prefix_cache_queries_total")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    enter_private_network()
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def workers(folder):
    with ExitStack() as stack:
        workers = []
        for number in (1, 2):
            workers.append(Worker(stack.enter_context(new_host(number)), folder))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.wait_until_healthy()
        yield workers


@contextmanager
def run_router(name, workers, policy=None):
    """Yields its URL once it sends requests to every worker."""
    url = f"http://127.0.0.1:{PORT}"
    command = [
        f"{os.environ['ROUTERS']}/bin/python",
        "-m",
        f"{name}.launch_router",
        f"--policy={policy or POLICIES[name]}",
    ]
    command += ["--host=127.0.0.1", f"--port={PORT}", "--prometheus-host=127.0.0.1", "--log-level=error"]
    command += ["--health-check-interval-secs=1", "--health-failure-threshold=1", "--retry-max-retries=10"]
    command += ["--cb-timeout-duration-secs=1", "--worker-startup-check-interval=1"]
    command += ["--worker-urls", *(worker.url for worker in workers)]

    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=subprocess.DEVNULL) as router:
        try:
            for worker in workers:
                wait_until_routed_to(worker, url)
            yield url
        finally:
            router.kill()


def wait_until_routed_to(worker, url):
    before = worker.count_prompt_tokens()

    def send_new_chats():
        chats = [[{"role": "user", "content": random_text(random, 100)}] for _ in range(4)]
        with ThreadPoolExecutor(len(chats)) as pool:
            list(pool.map(lambda messages: send_chat(url, messages), chats))
        return worker.count_prompt_tokens() > before

    wait_for(send_new_chats)


def read_counter(url, name):
    (line,) = [line for line in http.get(f"{url}/metrics").text.splitlines() if line.startswith(name + "{")]
    return float(line.split()[-1])


def random_text(rng, length):
    return "".join(rng.choices(string.ascii_uppercase, k=length))


def send_chat(url, messages, session=None, **fields):
    headers = {"X-Session-ID": session or random_text(random, 16)}  # vllm-router hashes it
    body = {"model": "tiny", "messages": messages, "max_tokens": 16, "temperature": 0, "ignore_eos": True, **fields}
    return http.post(f"{url}/v1/chat/completions", json=body, headers=headers)


def measure_hit_rate(url, server_urls):
    """Users hold conversations with one system prompt, and pause between turns. Returns the share of cached tokens."""

    def count(name):
        return sum(read_counter(server_url, f"vllm:prefix_cache_{name}_total") for server_url in server_urls)

    def converse(seed):
        rng = random.Random(seed)
        messages = [{"role": "system", "content": random_text(random.Random(-1), 20)}]
        for _ in range(NUM_TURNS):
            messages.append({"role": "user", "content": random_text(rng, 120)})
            reply = send_chat(url, messages, session=f"user {seed}").raise_for_status().json()
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            time.sleep(rng.uniform(0, 0.05))

    for server_url in server_urls:
        http.post(f"{server_url}/flush_cache").raise_for_status()
    hits_before = count("hits")
    queries_before = count("queries")
    with ThreadPoolExecutor(NUM_USERS) as pool:
        list(pool.map(converse, range(NUM_CONVERSATIONS)))
    return (count("hits") - hits_before) / (count("queries") - queries_before)


@pytest.fixture(scope="module")
def single_hit_rate(workers):
    hit_rate = measure_hit_rate(workers[0].url, [workers[0].url])
    print(f"\nOne server: {hit_rate:.3f}")
    assert hit_rate > 0.5
    return hit_rate


def test_two_replicas_keep_the_hit_rate(folder, single_hit_rate):
    with server_process([*LONGSTRIDE, "serve", folder, *FLAGS, "--dp-size=2"]) as (process, url, _):
        hit_rate = measure_hit_rate(url, [url])
        process.terminate()
        assert process.wait() == 0
    print(f"\n--dp-size 2: {hit_rate:.3f}")
    assert hit_rate >= 0.9 * single_hit_rate


@pytest.mark.parametrize(
    ("name", "policy", "keeps_hit_rate"),
    [
        ("smg", "cache_aware", True),
        ("sglang_router", "cache_aware", True),
        ("vllm_router", "consistent_hash", True),
        ("smg", "round_robin", False),  # it shows that the traffic can tell
    ],
)
def test_a_cache_aware_router_keeps_the_hit_rate(workers, single_hit_rate, name, policy, keeps_hit_rate):
    with run_router(name, workers, policy) as url:
        before = [worker.count_prompt_tokens() for worker in workers]
        hit_rate = measure_hit_rate(url, [worker.url for worker in workers])
        sent = [worker.count_prompt_tokens() - count for worker, count in zip(workers, before, strict=True)]

    smaller_share = min(sent) / sum(sent)
    print(f"\n{name}, {policy}: {hit_rate:.3f}, with {smaller_share:.0%} of the tokens on the less used server")
    assert (hit_rate >= 0.9 * single_hit_rate) == keeps_hit_rate
    assert smaller_share > 0.2


@contextmanager
def users_chatting(url):
    """Fails unless every request, streamed or not, gets its whole reply. Yields the list of responses."""
    is_over = threading.Event()
    responses = []

    def keep_chatting(user):
        while not is_over.is_set():
            messages = [{"role": "user", "content": random_text(random, 100)}]
            responses.append(send_chat(url, messages, max_tokens=200, stream=user % 2 == 0))

    with ThreadPoolExecutor(NUM_USERS) as pool:
        users = [pool.submit(keep_chatting, user) for user in range(NUM_USERS)]
        try:
            yield responses
        finally:
            is_over.set()
        for user in users:
            user.result()
    assert [response.text for response in responses if '"finish_reason":"length"' not in response.text] == []


def read_loads(url):
    """Returns what a router knows of each worker's load."""
    loads = http.get(f"{url}/get_loads").raise_for_status().json()
    if "workers" in loads:
        return {entry["worker"]: entry["load"] for entry in loads["workers"]}
    return {entry["worker"]: entry["num_used_tokens"] for entry in loads["loads"]}


@pytest.mark.parametrize("name", POLICIES)
def test_a_rolling_restart_loses_no_request_and_the_router_then_reads_both_loads(workers, name):
    get_load_format = "vllm-router" if name == "vllm_router" else "sglang"
    with run_router(name, workers) as url, users_chatting(url) as responses:
        for worker in workers:
            wait_for(lambda worker=worker: http.get(f"{worker.url}/load").json()["server_load"] > 0)
            worker.restart(f"--get-load-format={get_load_format}")
            wait_until_routed_to(worker, url)
        for worker in workers:
            wait_for(lambda worker=worker: read_loads(url).get(worker.url, -1) > 0)
    print(f"\n{name}: {len(responses)} requests during a rolling restart")

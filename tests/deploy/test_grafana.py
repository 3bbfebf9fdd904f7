"""The Grafana dashboard's queries, run by a real Prometheus that scrapes a busy server.

Set PROMETHEUS to the path of its binary to run this.
"""

import json
import math
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from longstride.server.listener import listen, url_of
from tests.frontend.vocabularies import write_model
from tests.server.running import server_thread, wait_until

DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana.json"
BODY = {"prompt": list(range(3, 203)), "max_tokens": 9, "ignore_eos": True}
MAY_BE_ZERO = {"Open requests", "KV cache in use", "Preemptions", "Draft tokens accepted", "Failed cache loads"}

pytestmark = pytest.mark.skipif(not os.environ.get("PROMETHEUS"), reason="needs PROMETHEUS")


@contextmanager
def prometheus(folder, target_url):
    """Yields a client of a Prometheus that scrapes one server five times a second."""
    job = {"job_name": "longstride", "static_configs": [{"targets": [target_url.removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))

    with listen("127.0.0.1", 0) as free_port:
        url = url_of(free_port)
    command = [os.environ["PROMETHEUS"], f"--web.listen-address={url.removeprefix('http://')}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Server is ready" in line for line in process.stderr)
            with httpx.Client(base_url=url) as client:
                yield client
        finally:
            process.kill()


def evaluate(client, expression):
    """Returns the value of each series, with Grafana's variables filled in."""
    query = expression.replace("$model", "tiny/model").replace("$__rate_interval", "1m")
    response = client.get("/api/v1/query", params={"query": query}).raise_for_status()
    return [float(series["value"][1]) for series in response.json()["data"]["result"]]


def test_every_query_gives_numbers(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    options = {"context_length": 256, "speculative_num_draft_tokens": 4, "speculative_verify": "fixed"}
    options["prefix_cache_dir"] = tmp_path_factory.mktemp("prefixes")
    with server_thread(model, **options) as served, prometheus(tmp_path_factory.mktemp("data"), served.url) as client:

        def has_scraped_traffic():
            served.http.post("/v1/completions", json=BODY).raise_for_status()
            time.sleep(0.1)
            return sum(evaluate(client, "changes(vllm:generation_tokens_total[1m])")) >= 3

        wait_until(has_scraped_traffic)
        for panel in json.loads(DASHBOARD.read_text())["panels"]:
            for target in panel["targets"]:
                values = evaluate(client, target["expr"])
                assert values, target["expr"]
                assert all(map(math.isfinite, values)), target["expr"]
                may_be_zero = panel["title"] in MAY_BE_ZERO or "host_cache_bytes" in target["expr"]
                assert max(values) > 0 or may_be_zero, target["expr"]

import math

import numpy as np
import pytest

from longstride.bench.client import Exchange
from longstride.bench.report import accept_length, as_text, summarise
from longstride.bench.traffic import arrival_times


def spread(report, name):
    return [report[f"{kind}_{name}_ms"] for kind in ("mean", "median", "p90", "p99")]


def test_figures_from_given_times():
    report = summarise(
        [
            Exchange(sent=10, arrivals=[11, 12, 15], ended=15, prompt_tokens=30, tokens=9),
            Exchange(sent=12, arrivals=[15], ended=15, prompt_tokens=10, tokens=1),
            Exchange(sent=13, arrivals=[13.1, 19], ended=20, tokens=50, error="cut off"),
        ]
    )
    assert (report["completed"], report["failed"], report["failures"], report["duration"]) == (2, 1, {"cut off": 1}, 10)
    assert [report[f"{kind}_throughput"] for kind in ("request", "input", "output")] == [0.2, 4, 1]
    assert spread(report, "ttft") == spread(report, "itl") == pytest.approx([2000, 2000, 2800, 2980])
    assert spread(report, "tpot") == [500] * 4
    assert spread(report, "e2e_latency") == pytest.approx([4000, 4000, 4800, 4980])
    rows = [" ".join(line.split()) for line in as_text(report).splitlines()]
    assert {"Time to first token 2,000.00 2,000.00 2,800.00 2,980.00", "1 failed: cut off"} <= set(rows)
    assert not any("Accept" in row for row in rows)


def test_percentiles_are_numpys():
    seconds = np.random.default_rng(0).exponential(size=137)
    report = summarise([Exchange(sent=0, ended=float(each), tokens=1) for each in seconds])
    expected = 1e3 * np.array([seconds.mean(), *np.percentile(seconds, [50, 90, 99])])
    assert spread(report, "e2e_latency") == spread(report, "ttft") == pytest.approx(expected)
    assert spread(report, "tpot") == spread(report, "itl") == [None] * 4


def test_only_chunks_with_output_are_arrivals():
    exchange = Exchange(sent=0)
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": ""}, {"content": "b"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"usage": {"completion_tokens": 7}}]
    for now, chunk in enumerate(chunks):
        exchange.add(chunk, now)
    assert (exchange.arrivals, exchange.text, exchange.tokens) == ([1, 3], "ab", 7)


def test_accept_length():
    before, after = [{"spec_rounds": 10, "spec_tokens": 10}], [{"spec_rounds": 14, "spec_tokens": 22}]
    assert accept_length(before, after) == {"accept_length": 3, "accept_length_over": "this run"}
    peers = [{"avg_spec_accept_length": 2}, {"avg_spec_accept_length": 5}, {"avg_spec_accept_length": None}]
    assert accept_length([], peers) == {"accept_length": 3.5, "accept_length_over": "the server's life"}
    assert accept_length(before, before) == accept_length(before, []) == accept_length([{}], [{}]) == {}


def test_arrivals_are_a_seeded_poisson_process():
    gaps = np.diff(times := arrival_times(5000, 4, seed=0))
    assert (times[0], gaps.mean(), gaps.std()) == pytest.approx((0, 0.25, 0.25), rel=0.05)
    assert times == arrival_times(5000, 4, seed=0) != arrival_times(5000, 4, seed=1)
    assert arrival_times(3, math.inf, seed=0) == [0, 0, 0]

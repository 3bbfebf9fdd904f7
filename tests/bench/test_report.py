"""The figures of a load test, from known times."""

import numpy as np
import pytest

from longstride.bench.client import RequestResult
from longstride.bench.report import format_report, summarize, summarize_acceptance

RESULTS = [
    RequestResult(start_time=10, chunk_times=[11, 12, 15], end_time=15, num_prompt_tokens=30, num_output_tokens=9),
    RequestResult(start_time=12, chunk_times=[15], end_time=15, num_prompt_tokens=10, num_output_tokens=1),
    RequestResult(start_time=13, chunk_times=[13.1, 19], end_time=20, num_output_tokens=50, error="cut off"),
]


def statistics_of(report, latency):
    return [report[f"{statistic}_{latency}_ms"] for statistic in ("mean", "median", "p90", "p99")]


def test_a_failed_request_adds_only_to_the_duration():
    report = summarize(RESULTS)
    assert report["completed"] == 2
    assert report["failed"] == 1
    assert report["failures"] == {"cut off": 1}
    assert report["duration"] == 10

    assert report["request_throughput"] == 0.2
    assert report["input_throughput"] == 4
    assert report["output_throughput"] == 1


def test_latencies_follow_from_the_arrivals():
    report = summarize(RESULTS)
    assert statistics_of(report, "ttft") == pytest.approx([2000, 2000, 2800, 2980])
    assert statistics_of(report, "itl") == statistics_of(report, "ttft")
    assert statistics_of(report, "tpot") == [500] * 4
    assert statistics_of(report, "e2e_latency") == pytest.approx([4000, 4000, 4800, 4980])


def test_the_text_has_the_latencies_and_the_failures():
    text = format_report(summarize(RESULTS))
    rows = [" ".join(line.split()) for line in text.splitlines()]

    assert "Time to first token 2,000.00 2,000.00 2,800.00 2,980.00" in rows
    assert "1 failed: cut off" in rows
    assert "Accept" not in text


def test_percentiles_equal_numpys():
    seconds = np.random.default_rng(0).exponential(size=137)
    results = [RequestResult(start_time=0, end_time=end_time, num_output_tokens=1) for end_time in seconds.tolist()]
    expected = 1e3 * np.array([seconds.mean(), *np.percentile(seconds, [50, 90, 99])])

    report = summarize(results)
    assert statistics_of(report, "ttft") == pytest.approx(expected)
    assert statistics_of(report, "e2e_latency") == statistics_of(report, "ttft")
    assert statistics_of(report, "tpot") == [None] * 4
    assert statistics_of(report, "itl") == [None] * 4


def test_running_totals_give_the_accept_length_of_the_run():
    before = [{"spec_rounds": 10, "spec_tokens": 10}]
    after = [{"spec_rounds": 14, "spec_tokens": 22}]
    assert summarize_acceptance(before, after) == {"accept_length": 3, "accept_length_over": "this run"}

    assert summarize_acceptance(before, before) == {}
    assert summarize_acceptance(before, []) == {}


def test_without_totals_the_accept_length_is_that_of_the_servers_life():
    states = [{"avg_spec_accept_length": length} for length in (2, 5, None)]
    assert summarize_acceptance([], states) == {"accept_length": 3.5, "accept_length_over": "the server's life"}

    assert summarize_acceptance([{}], [{}]) == {}

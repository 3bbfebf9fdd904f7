"""Prometheus metrics, under SGLang's names and labels and under vLLM's. They are put together when scraped."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from longstride.engine.protocol import EngineClient
from longstride.server.request_metrics import Histogram, RequestMetrics
from longstride.server.stats_logger import StatsLogger


class _Peer:
    """Makes metrics with one prefix and one set of labels. A value may be split by one more label."""

    def __init__(self, prefix: str, **labels: str) -> None:
        self._prefix, self._labels = prefix, labels

    def gauge(self, name: str, meaning: str, value: float) -> Metric:
        metric = Metric(f"{self._prefix}:{name}", meaning, "gauge")
        metric.add_sample(metric.name, self._labels, value)
        return metric

    def counter(self, name: str, meaning: str, value: float | Mapping[str, float], by: str = "") -> Metric:
        metric = Metric(f"{self._prefix}:{name}", meaning, "counter")
        for label, part in value.items() if isinstance(value, Mapping) else [("", value)]:
            metric.add_sample(f"{metric.name}_total", self._labels | ({by: label} if by else {}), part)
        return metric

    def histogram(self, name: str, meaning: str, parts: Mapping[str, Histogram], by: str = "") -> Metric:
        metric = Metric(f"{self._prefix}:{name}", meaning, "histogram")
        series = [({by: label}, [part]) for label, part in parts.items()] if by else [({}, list(parts.values()))]
        for extra, summed in series:
            _add_buckets(metric, self._labels | extra, summed)
        return metric


def _add_buckets(metric: Metric, labels: dict[str, str], parts: Sequence[Histogram]) -> None:
    counts = list(accumulate(map(sum, zip(*(part.counts for part in parts), strict=True))))
    for bound, count in zip([*(str(float(bound)) for bound in parts[0].bounds), "+Inf"], counts, strict=True):
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, count)
    metric.add_sample(f"{metric.name}_count", labels, counts[-1])
    metric.add_sample(f"{metric.name}_sum", labels, sum(part.total for part in parts))


# A tally's histogram, what it measures, its name in SGLang, and its name in vLLM.
_HISTOGRAMS = [
    ("first_token", "From arrival to the first token.", "time_to_first_token_seconds", "time_to_first_token_seconds"),
    ("end_to_end", "From arrival to the last token.", "e2e_request_latency_seconds", "e2e_request_latency_seconds"),
    ("token_gap", "Between tokens; those of one step share its time.", "inter_token_latency_seconds", ""),
    ("step_gap", "Between the steps that give an answer tokens.", "", "inter_token_latency_seconds"),
    ("mean_token_gap", "An answer's mean time between tokens.", *["request_time_per_output_token_seconds"] * 2),
    ("queue", "From submission to the first step.", "queue_time_seconds", "request_queue_time_seconds"),
    ("prefill", "From the first step to the first token.", "", "request_prefill_time_seconds"),
    ("decode", "From the first token to the last.", "", "request_decode_time_seconds"),
    ("prompt_length", "Tokens in a prompt.", "prompt_tokens_histogram", "request_prompt_tokens"),
    ("answer_length", "Tokens in an answer.", "generation_tokens_histogram", "request_generation_tokens"),
]
_SPLIT_IN_SGLANG = {"first_token", "end_to_end", "mean_token_gap"}


class _Metrics(Collector):
    def __init__(self, engine: EngineClient, meter: RequestMetrics, pulse: StatsLogger, model_name: str) -> None:
        self._engine, self._pulse = engine, pulse
        self._tallies = {"true": meter.streamed, "false": meter.whole}
        self._vllm = _Peer("vllm", model_name=model_name, engine="0")
        labels = {"model_name": model_name, "engine_type": "unified"}
        self._front = _Peer("sglang", **labels)
        self._scheduler = _Peer("sglang", **labels, tp_rank="0", pp_rank="0", moe_ep_rank="0")

    def collect(self) -> Iterator[Metric]:
        for group in (self._load, self._traffic, self._latency, self._cache, self._speculation):
            yield from group()

    def _load(self) -> Iterator[Metric]:
        stats, sglang, vllm = self._engine.stats(), self._scheduler, self._vllm
        for peer, name in ((sglang, "num_running_reqs"), (vllm, "num_requests_running")):
            yield peer.gauge(name, "Requests that run.", stats.num_running)
        for peer, name in ((sglang, "num_queue_reqs"), (vllm, "num_requests_waiting")):
            yield peer.gauge(name, "Requests that wait.", stats.num_waiting)
        for peer, name in ((sglang, "num_retracted_requests"), (vllm, "num_preemptions")):
            yield peer.counter(name, "Times that a request gave up its memory.", stats.num_preemptions)
        yield vllm.counter(
            "corrupted_requests", "Requests failed by NaN or infinite logits.", stats.num_non_finite_requests
        )
        yield sglang.gauge("gen_throughput", "Tokens generated a second, lately.", self._pulse.recent().throughput)

    def _traffic(self) -> Iterator[Metric]:
        sglang, vllm, tallies = self._front, self._vllm, self._tallies.items()
        for name, meaning, counts in (
            ("prompt_tokens", "Tokens in prompts.", {key: tally.prompt_tokens for key, tally in tallies}),
            ("generation_tokens", "Tokens in answers.", {key: tally.generated_tokens for key, tally in tallies}),
        ):
            yield sglang.counter(name, meaning, counts, by="is_streaming")
            yield vllm.counter(name, meaning, sum(counts.values()))
        streamed, whole = (tally.endings for _, tally in tallies)
        endings = {reason: streamed[reason] + whole[reason] for reason in whole}
        ended = {key: tally.endings.total() for key, tally in tallies}
        yield sglang.counter("num_requests", "Answers that have ended.", ended, by="is_streaming")
        yield sglang.counter("num_aborted_requests", "Answers that were given up.", endings["abort"])
        yield vllm.counter("request_success", "Answers that have ended.", endings, by="finished_reason")

    def _latency(self) -> Iterator[Metric]:
        for field, meaning, sglang_name, vllm_name in _HISTOGRAMS:
            parts = {key: getattr(tally, field) for key, tally in self._tallies.items()}
            if sglang_name:
                sglang = self._scheduler if field == "queue" else self._front
                yield sglang.histogram(sglang_name, meaning, parts, by="is_streaming" * (field in _SPLIT_IN_SGLANG))
            if vllm_name:
                yield self._vllm.histogram(vllm_name, meaning, parts)

    def _cache(self) -> Iterator[Metric]:
        stats, info, sglang, vllm = self._engine.stats(), self._engine.info, self._scheduler, self._vllm
        usage = stats.num_used_tokens / info.kv_cache_tokens
        for peer, name in ((sglang, "token_usage"), (vllm, "kv_cache_usage_perc")):
            yield peer.gauge(name, "The share of the KV cache that running requests hold.", usage)
        yield sglang.gauge("max_total_num_tokens", "Tokens that the KV cache can hold.", info.kv_cache_tokens)
        yield sglang.gauge("num_used_tokens", "Tokens that running requests hold.", stats.num_used_tokens)
        yield sglang.gauge(
            "kv_evictable_tokens", "Tokens that only the prefix cache holds.", stats.num_evictable_tokens
        )
        states = info.max_running_requests if info.has_recurrent_state else 0
        free = min(states, stats.num_free_slots)
        held = 1 - free / states if states else 0
        yield sglang.gauge("mamba_usage", "The share of recurrent states that running requests hold.", held)
        yield sglang.gauge("mamba_available_tokens", "Recurrent states that are free for requests.", free)
        yield sglang.gauge("mamba_evictable_tokens", "Recurrent states in the prefix cache.", stats.num_snapshots)
        hit_rate, hits = self._pulse.recent().hit_rate, "Prompt tokens found in the prefix cache."
        yield sglang.gauge("cache_hit_rate", "The share of prompt tokens found in the prefix cache, lately.", hit_rate)
        yield self._front.counter("cached_tokens", hits, {"device": stats.num_prefix_hit_tokens}, by="cache_source")
        yield vllm.counter("prefix_cache_hits", hits, stats.num_prefix_hit_tokens)
        yield vllm.counter("prefix_cache_queries", "Prompt tokens sought in the prefix cache.", stats.num_prompt_tokens)

    def _speculation(self) -> Iterator[Metric]:
        stats, sglang, vllm = self._engine.stats(), self._scheduler, self._vllm
        recent, rounds = self._pulse.recent(), stats.num_spec_rounds
        places = {str(place): count for place, count in enumerate(stats.num_accepted_by_position)}
        yield sglang.gauge("spec_accept_length", "Tokens that a step gave a request, lately.", recent.accept_length)
        yield sglang.gauge("spec_accept_rate", "The share of drafts that were accepted, lately.", recent.accept_rate)
        yield self._front.counter("spec_verify_calls", "Steps that requests took after their first token.", rounds)
        yield vllm.counter("spec_decode_num_drafts", "Chains of drafts that were verified.", stats.num_verifies)
        yield vllm.counter("spec_decode_num_draft_tokens", "Drafts that were verified.", stats.num_draft_tokens)
        yield vllm.counter("spec_decode_num_accepted_tokens", "Drafts that were accepted.", sum(places.values()))
        yield vllm.counter("spec_decode_num_accepted_tokens_per_pos", "The same, by place.", places, by="position")


def new_registry(engine: EngineClient, meter: RequestMetrics, pulse: StatsLogger, model_name: str) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Metrics(engine, meter, pulse, model_name))
    ProcessCollector(registry=registry)
    return registry

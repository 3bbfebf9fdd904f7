"""The Prometheus metrics, under SGLang's names and labels and under vLLM's. They are put together when scraped."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from longstride.engine.protocol import EngineClient, Stats
from longstride.server.metric_builder import MetricBuilder
from longstride.server.recorder import ResponseKind
from longstride.server.request_metrics import FINISH_REASONS, Histogram, RequestMetrics
from longstride.server.stats_logger import Activity, StatsLogger


class _HistogramSpec(NamedTuple):
    """How one histogram of `OutputStats` is exported."""

    attribute: str
    description: str
    sglang_name: str | None = None
    vllm_name: str | None = None
    is_split_in_sglang: bool = False  # by `is_streaming`
    is_from_sglang_scheduler: bool = False  # so it has the scheduler's labels


_HISTOGRAMS = [
    _HistogramSpec(
        "time_to_first_token",
        "From arrival to the first token.",
        sglang_name="time_to_first_token_seconds",
        vllm_name="time_to_first_token_seconds",
        is_split_in_sglang=True,
    ),
    _HistogramSpec(
        "e2e_latency",
        "From arrival to the last token.",
        sglang_name="e2e_request_latency_seconds",
        vllm_name="e2e_request_latency_seconds",
        is_split_in_sglang=True,
    ),
    _HistogramSpec(
        "inter_token_latency",
        "Between tokens; those of one step share its time.",
        sglang_name="inter_token_latency_seconds",
    ),
    _HistogramSpec(
        "inter_step_latency",
        "Between the steps that give an output tokens.",
        vllm_name="inter_token_latency_seconds",
    ),
    _HistogramSpec(
        "time_per_output_token",
        "An output's mean time between tokens.",
        sglang_name="request_time_per_output_token_seconds",
        vllm_name="request_time_per_output_token_seconds",
        is_split_in_sglang=True,
    ),
    _HistogramSpec(
        "queue_time",
        "From submission to the first step.",
        sglang_name="queue_time_seconds",
        vllm_name="request_queue_time_seconds",
        is_from_sglang_scheduler=True,
    ),
    _HistogramSpec(
        "prefill_time",
        "From the first step to the first token.",
        vllm_name="request_prefill_time_seconds",
    ),
    _HistogramSpec(
        "decode_time",
        "From the first token to the last.",
        vllm_name="request_decode_time_seconds",
    ),
    _HistogramSpec(
        "prompt_length",
        "Tokens in a prompt.",
        sglang_name="prompt_tokens_histogram",
        vllm_name="request_prompt_tokens",
    ),
    _HistogramSpec(
        "output_length",
        "Tokens in an output.",
        sglang_name="generation_tokens_histogram",
        vllm_name="request_generation_tokens",
    ),
]


def new_registry(
    client: EngineClient,
    request_metrics: RequestMetrics,
    stats_logger: StatsLogger,
    response_counts: Mapping[ResponseKind, int],
    model_name: str,
) -> CollectorRegistry:
    """Returns the server's metrics, with the standard ones of this process."""
    registry = CollectorRegistry()
    registry.register(_ServerCollector(client, request_metrics, stats_logger, model_name))
    registry.register(_ResponseCollector(response_counts, model_name))
    ProcessCollector(registry=registry)
    return registry


class _ResponseCollector(Collector):
    """Exports the counts of HTTP responses."""

    def __init__(self, response_counts: Mapping[ResponseKind, int], model_name: str) -> None:
        self._response_counts = response_counts
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name", "endpoint", "method", "status_code"]
        metric = CounterMetricFamily("sglang:http_responses", "HTTP requests that have ended.", labels=labels)

        counts = dict(self._response_counts)  # the event loop may add a key meanwhile
        for kind, count in counts.items():
            metric.add_metric([self._model_name, kind.route, kind.method, str(kind.status)], count)
        yield metric


class _ServerCollector(Collector):
    """Exports the engine's stats and the requests' metrics."""

    def __init__(
        self, client: EngineClient, request_metrics: RequestMetrics, stats_logger: StatsLogger, model_name: str
    ) -> None:
        self._client = client
        self._stats_logger = stats_logger
        self._by_streaming = {"true": request_metrics.streamed, "false": request_metrics.not_streamed}

        # SGLang's scheduler gives its metrics more labels than its front end does.
        labels = {"model_name": model_name, "engine_type": "unified"}
        self._sglang = MetricBuilder("sglang", **labels)
        self._sglang_scheduler = MetricBuilder("sglang", **labels, tp_rank="0", pp_rank="0", moe_ep_rank="0")
        self._vllm = MetricBuilder("vllm", model_name=model_name, engine="0")
        self._longstride = MetricBuilder("longstride", model_name=model_name)  # for what neither of them has

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats()
        recent = self._stats_logger.recent_activity()

        yield from self._collect_load(stats, recent)
        yield from self._collect_replicas(stats)
        yield from self._collect_tokens()
        yield from self._collect_finished_outputs()
        for spec in _HISTOGRAMS:
            yield from self._collect_histogram(spec)
        yield from self._collect_kv_cache(stats)
        yield from self._collect_recurrent_states(stats)
        yield from self._collect_prefix_cache(stats, recent)
        yield from self._collect_speculation(stats, recent)

    def _collect_load(self, stats: Stats, recent: Activity) -> Iterator[Metric]:
        sglang = self._sglang_scheduler
        vllm = self._vllm

        description = "Requests that run."
        yield sglang.gauge("num_running_reqs", description, stats.num_running)
        yield vllm.gauge("num_requests_running", description, stats.num_running)

        description = "Requests that wait."
        yield sglang.gauge("num_queue_reqs", description, stats.num_waiting)
        yield vllm.gauge("num_requests_waiting", description, stats.num_waiting)

        description = "Times that a request was preempted."
        yield sglang.counter("num_retracted_requests", description, stats.num_preemptions)
        yield vllm.counter("num_preemptions", description, stats.num_preemptions)

        description = "Requests failed by NaN or infinite logits."
        yield vllm.counter("corrupted_requests", description, stats.num_non_finite_requests)
        yield sglang.gauge("gen_throughput", "Tokens generated a second, lately.", recent.output_throughput)

    def _collect_replicas(self, stats: Stats) -> Iterator[Metric]:
        is_up = {str(dp_rank): 0 for dp_rank in range(self._client.info.dp_size)}
        num_requests = is_up.copy()
        for dp_rank, replica in stats.of_each_replica().items():
            is_up[str(dp_rank)] = 1
            num_requests[str(dp_rank)] = replica.num_running + replica.num_waiting

        own = self._longstride
        yield own.gauge_by("dp_rank", "replica_up", "1 until the replica fails.", is_up)
        yield own.gauge_by("dp_rank", "replica_requests", "Requests that run or wait on the replica.", num_requests)

    def _collect_tokens(self) -> Iterator[Metric]:
        prompt_tokens = {}
        output_tokens = {}
        for is_streaming, stats in self._by_streaming.items():
            prompt_tokens[is_streaming] = stats.num_prompt_tokens
            output_tokens[is_streaming] = stats.num_output_tokens

        description = "Tokens in prompts."
        yield self._sglang.counter_by("is_streaming", "prompt_tokens", description, prompt_tokens)
        yield self._vllm.counter("prompt_tokens", description, sum(prompt_tokens.values()))

        description = "Tokens in outputs."
        yield self._sglang.counter_by("is_streaming", "generation_tokens", description, output_tokens)
        yield self._vllm.counter("generation_tokens", description, sum(output_tokens.values()))

    def _collect_finished_outputs(self) -> Iterator[Metric]:
        by_streaming = dict.fromkeys(self._by_streaming, 0)
        by_reason = dict.fromkeys(FINISH_REASONS, 0)
        for is_streaming, stats in self._by_streaming.items():
            for reason, count in stats.num_finished.items():
                by_streaming[is_streaming] += count
                by_reason[reason] += count

        description = "Outputs that have ended."
        yield self._sglang.counter_by("is_streaming", "num_requests", description, by_streaming)
        yield self._sglang.counter("num_aborted_requests", "Outputs that were aborted.", by_reason["abort"])
        yield self._vllm.counter_by("finished_reason", "request_success", description, by_reason)

    def _collect_histogram(self, spec: _HistogramSpec) -> Iterator[Metric]:
        by_streaming: dict[str, Histogram] = {}
        for is_streaming, stats in self._by_streaming.items():
            by_streaming[is_streaming] = getattr(stats, spec.attribute)
        both = list(by_streaming.values())

        sglang = self._sglang_scheduler if spec.is_from_sglang_scheduler else self._sglang
        if spec.sglang_name and spec.is_split_in_sglang:
            yield sglang.histogram_by("is_streaming", spec.sglang_name, spec.description, by_streaming)
        elif spec.sglang_name:
            yield sglang.histogram(spec.sglang_name, spec.description, both)
        if spec.vllm_name:
            yield self._vllm.histogram(spec.vllm_name, spec.description, both)

    def _collect_kv_cache(self, stats: Stats) -> Iterator[Metric]:
        sglang = self._sglang_scheduler
        capacity = self._client.info.kv_cache_tokens

        usage = stats.kv_cache_usage(capacity)
        description = "The fraction of the KV cache that running requests hold."
        yield sglang.gauge("token_usage", description, usage)
        yield self._vllm.gauge("kv_cache_usage_perc", description, usage)

        yield sglang.gauge("max_total_num_tokens", "Tokens that the KV cache can hold.", capacity)
        yield sglang.gauge("num_used_tokens", "Tokens that running requests hold.", stats.num_used_tokens)
        description = "Tokens that only the prefix cache holds."
        yield sglang.gauge("kv_evictable_tokens", description, stats.num_evictable_tokens)

        page_size = self._client.info.page_size
        settings = {"block_size": page_size, "num_gpu_blocks": capacity // page_size}
        yield self._vllm.info("cache_config_info", "The KV cache's page size and pages, on any device.", settings)

    def _collect_recurrent_states(self, stats: Stats) -> Iterator[Metric]:
        info = self._client.info
        num_free = 0
        usage = 0.0
        if info.has_recurrent_state:
            num_free = min(stats.num_free_slots, info.max_running_requests)
            usage = 1 - num_free / info.max_running_requests

        sglang = self._sglang_scheduler
        yield sglang.gauge("mamba_usage", "The fraction of recurrent states that running requests hold.", usage)
        yield sglang.gauge("mamba_available_tokens", "Recurrent states that are free for requests.", num_free)
        yield sglang.gauge("mamba_evictable_tokens", "State snapshots in the prefix cache.", stats.num_snapshots)

    def _collect_prefix_cache(self, stats: Stats, recent: Activity) -> Iterator[Metric]:
        description = "The fraction of prompt tokens found in the prefix cache, lately."
        yield self._sglang_scheduler.gauge("cache_hit_rate", description, recent.prefix_hit_rate)

        num_hits = stats.num_prefix_hit_tokens
        hits_by_source = {
            "device": num_hits - stats.num_host_hit_tokens - stats.num_disk_hit_tokens,
            "host": stats.num_host_hit_tokens,
            "storage": stats.num_disk_hit_tokens,
        }
        description = "Prompt tokens found in the prefix cache."
        yield self._sglang.counter_by("cache_source", "cached_tokens", description, hits_by_source)
        yield self._vllm.counter("prefix_cache_hits", description, num_hits)

        description = "Prompt tokens sought in the prefix cache."
        yield self._vllm.counter("prefix_cache_queries", description, stats.num_prompt_tokens)

        own = self._longstride
        yield own.gauge("host_cache_bytes", "What the host cache holds for each rank.", stats.host_cache_bytes)
        yield own.gauge("disk_cache_bytes", "What the disk cache's folder holds.", stats.disk_cache_bytes)
        yield own.counter("failed_cache_loads", "Loads that hung or met a bad file.", stats.num_failed_loads)

    def _collect_speculation(self, stats: Stats, recent: Activity) -> Iterator[Metric]:
        sglang = self._sglang_scheduler
        vllm = self._vllm

        yield sglang.gauge("spec_accept_length", "Tokens that a step gave a request, lately.", recent.accept_length)
        yield sglang.gauge("spec_accept_rate", "The fraction of draft tokens accepted, lately.", recent.accept_rate)
        description = "Steps that requests took after their first token."
        yield self._sglang.counter("spec_verify_calls", description, stats.num_spec_rounds)

        yield vllm.counter("spec_decode_num_drafts", "Proposals that were verified.", stats.num_verifies)
        yield vllm.counter("spec_decode_num_draft_tokens", "Draft tokens that were verified.", stats.num_draft_tokens)

        accepted = stats.num_accepted_by_position
        by_position = {str(position): count for position, count in enumerate(accepted)}
        description = "Draft tokens that were accepted."
        yield vllm.counter("spec_decode_num_accepted_tokens", description, sum(accepted))
        yield vllm.counter_by("position", "spec_decode_num_accepted_tokens_per_pos", description, by_position)

"""Exports one OpenTelemetry span for each request, over OTLP/HTTP. It needs the `otel` extra.

A span is made from its request's record after the response has ended, so tracing adds nothing to a token's path.
"""

import os
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers

from longstride.server.paths import is_routine
from longstride.server.request_record import RequestRecord, Usage

_TRACES_PATH = "/v1/traces"
_EXPORT_TIMEOUT_SECONDS = 5  # a collector that is down delays the server's exit by about this long

_Attributes = dict[str, str | float]


class Tracer:
    """Sends spans in batches, from a thread of the SDK's. They hold no text of a prompt or an output."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + _TRACES_PATH
        exporter = OTLPSpanExporter(endpoint=endpoint, timeout=_EXPORT_TIMEOUT_SECONDS)

        service_name = os.environ.get("OTEL_SERVICE_NAME", "longstride")
        resource = Resource.create({"service.name": service_name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))

        self._tracer = self._provider.get_tracer("longstride")
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def trace_request(self, record: RequestRecord) -> None:
        """Adds the request's span, to the client's trace if it has sent a `traceparent` header."""
        if is_routine(record.path):
            return

        span = self._tracer.start_span(
            f"{record.method_label} {record.route}",
            context=self._propagator.extract(Headers(raw=list(record.headers))),
            kind=SpanKind.SERVER,
            attributes=self._collect_attributes(record),
            start_time=_to_nanoseconds(record.start_time),
        )
        has_failed_output = record.usage is not None and "error" in record.usage.finish_reason.split(",")
        if record.status >= 500 or has_failed_output:
            span.set_status(StatusCode.ERROR)
        span.end(_to_nanoseconds(record.start_time + record.seconds))

    def close(self) -> None:
        """Sends the spans that still wait."""
        self._provider.shutdown()

    def _collect_attributes(self, record: RequestRecord) -> _Attributes:
        attributes: _Attributes = {
            "http.request.method": record.method_label,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "gen_ai.request.id": record.request_id,
        }
        if record.usage is not None:
            attributes["gen_ai.response.model"] = self._model_name
            attributes["gen_ai.latency.e2e"] = record.seconds
            attributes |= _describe_usage(record.usage)
        return attributes


def _describe_usage(usage: Usage) -> _Attributes:
    """The counts have the names of OpenTelemetry's conventions, and the latencies have vLLM's."""
    attributes: _Attributes = {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }
    if usage.queue_seconds is not None:
        attributes["gen_ai.latency.time_in_queue"] = usage.queue_seconds
    if usage.first_token_seconds is not None:
        attributes["gen_ai.latency.time_to_first_token"] = usage.first_token_seconds
    return attributes


def _to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)

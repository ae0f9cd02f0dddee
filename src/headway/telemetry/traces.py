"""OpenTelemetry traces. Spans are made when a request ends, from its record."""

import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headway import __version__
from headway.config.schema import ServerConfig
from headway.telemetry.record import RequestRecord

PATH = "/v1/traces"
NS_PER_MS = 1_000_000
EXPORT_TIMEOUT_S = 3  # a collector that is down delays the exit by this much


class RequestTracer:
    def __init__(self, server: ServerConfig) -> None:
        name = server.otlp_service_name or os.environ.get("OTEL_SERVICE_NAME") or "headway"
        resource = Resource.create({"service.name": name, "service.version": __version__})
        base = server.otlp_endpoint
        url = base and base.rstrip("/").removesuffix(PATH) + PATH
        exporter = OTLPSpanExporter(url, timeout=EXPORT_TIMEOUT_S)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("headway", __version__)

    def add(self, record: RequestRecord) -> None:
        began = int(record.time * 1e9)
        parent = TraceContextTextMapPropagator().extract({"traceparent": record.traceparent or ""})
        attributes: dict[str, str | int | float] = {
            "http.response.status_code": record.status,
            "gen_ai.request.model": record.model,
            "gen_ai.usage.input_tokens": record.input_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "headway.request_id": record.id,
            "headway.tenant": record.tenant,
            "headway.tier": record.tier,
            "headway.tokenize_ms": record.tokenize_ms,
            "headway.queue_ms": record.queue_ms,
            "headway.model_ms": record.model_ms,
            "headway.device_ms": record.device_ms,
        }
        if record.cause:
            attributes["error.type"] = record.cause
        name, kind = "POST", trace.SpanKind.SERVER
        if record.is_routed:
            name, attributes["http.route"] = f"POST {record.route}", record.route
        span = self._tracer.start_span(name, parent, kind, attributes, start_time=began)
        if record.outcome == "failed":
            span.set_status(trace.StatusCode.ERROR)
        # Spans are most of telemetry's cost, so only a request with a traceparent gets phases.
        if record.traceparent and span.is_recording():
            self._add_phases(span, record, began + int(record.receive_ms * NS_PER_MS))
        span.end(began + int(record.total_ms * NS_PER_MS))

    def close(self) -> None:
        self._provider.shutdown()

    def _add_phases(self, span: trace.Span, record: RequestRecord, at: int) -> None:
        parent = trace.set_span_in_context(span)
        phases_ms = (record.tokenize_ms, record.queue_ms, record.model_ms)
        for name, ms in zip(("tokenize", "queue", "model"), phases_ms, strict=True):
            if ms:
                start, at = at, at + int(ms * NS_PER_MS)
                self._tracer.start_span(name, parent, start_time=start).end(at)

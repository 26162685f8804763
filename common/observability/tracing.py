"""OpenTelemetry spans. With no endpoint the SDK is not imported, and `traceparent` is forwarded."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
FLUSH_TIMEOUT_MS = 2000


class Span:
    """A no-op span, for when tracing is off."""

    def __init__(self, traceparent: str = "") -> None:
        self.traceparent = traceparent  # the W3C trace context to send downstream

    def end(
        self, facts: Mapping[str, str], error: str, stages: Iterable[tuple[str, float, float]] = ()
    ) -> None:
        """Each stage is (name, start, duration), in seconds, from the start of the span."""


class Tracer:
    def __init__(self, endpoint: str | None, role: str) -> None:
        self._provider: Any = None
        if endpoint or any(map(os.environ.get, ENDPOINT_VARIABLES)):
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            name = os.environ.get("OTEL_SERVICE_NAME") or f"kvrelay-{role}"
            self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
            self._tracer = self._provider.get_tracer("kvrelay")

    def begin(self, name: str, traceparent: str) -> Span:
        return (
            _RecordedSpan(self._tracer, name, traceparent) if self._provider else Span(traceparent)
        )

    def flush(self) -> None:
        """Exports the pending spans. May block for a long time if the collector is down."""
        if self._provider:
            self._provider.force_flush(FLUSH_TIMEOUT_MS)


class _RecordedSpan(Span):
    def __init__(self, tracer: Any, name: str, traceparent: str) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
        parent = propagator.extract({"traceparent": traceparent})
        self._tracer, self._began_ns = tracer, time.time_ns()
        self._span = tracer.start_span(
            name, parent, trace.SpanKind.SERVER, start_time=self._began_ns
        )
        self._context = trace.set_span_in_context(self._span)
        propagator.inject(carrier, self._context)
        super().__init__(carrier.get("traceparent", ""))

    def end(
        self, facts: Mapping[str, str], error: str, stages: Iterable[tuple[str, float, float]] = ()
    ) -> None:
        from opentelemetry.trace import StatusCode

        for name, start_s, duration_s in stages:
            start_ns = self._began_ns + round(1e9 * start_s)
            stage = self._tracer.start_span(name, self._context, start_time=start_ns)
            stage.end(start_ns + round(1e9 * duration_s))
        self._span.set_attributes({f"kvrelay.{name}": value for name, value in facts.items()})
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()

"""What a server records of each request: histograms, counters, a span and a log line."""

import logging
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram

from common.observability.histogram import LoopHistogram
from common.observability.tracing import Span, Tracer
from common.settings import ServerSettings
from kvrelay.v1.errors_pb2 import ErrorReason

log = logging.getLogger(__name__)

STAGES = (
    "tokenize",
    "encode",
    "queue",
    "fetch",
    "allocate",
    "prefill",
    "transfer",
    "load",
    "held",
    "decode",
)
PLACEMENTS = ("split", "local", "node")
KV_SOURCES = ("decode_node", "host", "file", "redis")
DURATION_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
ITL_BUCKETS = [0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10]
SIZE_BUCKETS = [4.0**power for power in range(7, 18)]
RATE_BUCKETS = [2.0**power for power in range(24, 39)]


class Telemetry:
    """Every series is exported from startup, at zero."""

    def __init__(self, settings: ServerSettings, role: str) -> None:
        self.registry = registry = CollectorRegistry()
        self.tracer = Tracer(settings.otlp_endpoint, role)
        self.has_vllm_metrics = settings.vllm_metrics
        self._level = logging.INFO if settings.log_requests else logging.DEBUG

        def histogram(name: str, text: str, buckets: list[float], *labels: str) -> Histogram:
            return Histogram(f"kvrelay_{name}", text, labels, registry=registry, buckets=buckets)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvrelay_{name}", text, labels, registry=registry)

        self.ttft_s = histogram(
            "first_token_seconds",
            "Time to first token (TTFT), from the request's arrival.",
            DURATION_BUCKETS,
        )
        self.itl_s = LoopHistogram(
            "kvrelay_token_gap_seconds", "Inter-token latency (ITL).", ITL_BUCKETS
        )
        registry.register(self.itl_s)
        self.transfer_bytes = histogram(
            "transfer_size_bytes", "KV bytes sent for one placement.", SIZE_BUCKETS
        )
        self.transfer_rate = histogram(
            "transfer_rate_bytes_per_second",
            "KV bytes sent, divided by their time in flight.",
            RATE_BUCKETS,
        )
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of placed requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were cached or loaded.")
        self.loaded_tokens = counter(
            "kv_loaded_tokens", "Prompt tokens that were loaded instead of computed.", "source"
        )
        self.saved_blocks = counter("kv_saved_blocks", "KV blocks saved to a cache tier.", "tier")
        self.unsaved_blocks = counter("kv_unsaved_blocks", "KV blocks that saving had no time for.")
        self.tier_errors = counter("kv_tier_errors", "Calls that a cache tier failed.", "tier")
        for source in KV_SOURCES:
            self.loaded_tokens.labels(source)
        self.placements = counter("placements", "Placements, by where they ran.", "placement")
        self.retries = counter("retries", "Lease attempts that failed with a decode node fault.")
        self.fallbacks = counter("fallbacks", "Local placements because no node took the request.")
        self.failovers = counter("failovers", "Times that a request's decode node failed.")
        self.preemptions = counter("evictions", "Preemptions: a request gave up its KV blocks.")
        self._stage_s = histogram("stage_seconds", "Time in each stage.", DURATION_BUCKETS, "stage")
        self._ended = counter("requests_ended", "Requests or leases ended, with any outcome.")
        self._errors = counter("errors", "Requests or leases that ended in an error.", "reason")
        for stage in STAGES if role == "prefill" else ():
            self._stage_s.labels(stage)
        for placement in PLACEMENTS if role == "prefill" else ():
            self.placements.labels(placement)
        for name in ErrorReason.keys()[1:]:
            self._errors.labels(_label(name))

    def add_tier(self, name: str) -> None:
        for counter in (self.loaded_tokens, self.saved_blocks, self.tier_errors):
            counter.labels(name)

    def count_error(self, reason: int) -> str:
        """Counts one error, and returns the label of its `ErrorReason`."""
        self._errors.labels(label := _label(ErrorReason.Name(reason))).inc()
        return label

    def note_end(
        self,
        facts: Mapping[str, str],
        reason: int,
        span: Span,
        stages: Iterable[tuple[str, float, float]] = (),
    ) -> None:
        """Records a request that has ended. `reason` is an `ErrorReason`, or 0 for success."""
        error = self.count_error(reason) if reason else ""
        self._ended.inc()
        for name, _, duration_s in (stages := list(stages)):
            self._stage_s.labels(name).observe(duration_s)
        span.end(facts, error, stages)
        if log.isEnabledFor(self._level):
            text = " ".join(
                f"{name}={value}" for name, value in facts.items() if name != "request_id"
            )
            log.log(
                self._level, "request %s: %s", facts["request_id"], text, extra={"facts": facts}
            )


def _label(name: str) -> str:
    return name.removeprefix("ERROR_REASON_").lower()

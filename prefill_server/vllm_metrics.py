"""`--vllm-metrics`: vLLM's latency histograms and token counters, for existing dashboards."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import Metric

from common.observability.histogram import LoopHistogram
from common.observability.telemetry import DURATION_BUCKETS, ITL_BUCKETS, Telemetry
from prefill_server.request import Request

TOKEN_BUCKETS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
# vLLM's parts of a request's time, each with the stages that it covers.
PHASES = {
    "queue": ("queue", "allocate"),
    "prefill": ("fetch", "prefill"),
    "decode": ("transfer", "load", "decode"),
    "inference": ("fetch", "prefill", "transfer", "load", "decode"),
}
HISTOGRAMS = {
    "e2e_request_latency_seconds": ("Time from a request's arrival to its end.", DURATION_BUCKETS),
    "request_time_per_output_token_seconds": ("A request's mean ITL.", ITL_BUCKETS),
    "request_prompt_tokens": ("Tokens in a request's prompt.", TOKEN_BUCKETS),
    "request_generation_tokens": ("Tokens in a request's output.", TOKEN_BUCKETS),
    **{
        f"request_{phase}_time_seconds": (
            f"Time in these stages: {', '.join(stages)}.",
            DURATION_BUCKETS,
        )
        for phase, stages in PHASES.items()
    },
}


class VllmMetrics:
    """A Prometheus collector. The per-request histograms cover the requests that finished."""

    def __init__(
        self, telemetry: Telemetry, *, model: str, running: Callable[[], Iterable[Request]]
    ) -> None:
        self._labels, self._running = {"model_name": model}, running
        self._histograms = {
            name: LoopHistogram(name, text, buckets) for name, (text, buckets) in HISTOGRAMS.items()
        }
        self._sources: dict[str, Any] = self._histograms | {
            "time_to_first_token_seconds": telemetry.ttft_s,
            "inter_token_latency_seconds": telemetry.itl_s,
            "prompt_tokens": telemetry.prompt_tokens,
            "prefix_cache_queries": telemetry.prompt_tokens,
            "prefix_cache_hits": telemetry.cached_tokens,
            "num_preemptions": telemetry.preemptions,
        }
        self._ended_tokens, self._finished = 0, {"stop": 0, "length": 0}

    def note_end(self, request: Request) -> None:
        output, totals_s = request.output, request.timeline.totals_s()
        self._ended_tokens += output.output_tokens
        if not output.finished:
            return
        for choice in output.choices:
            self._finished[choice.finish_reason or "stop"] += 1
        values: dict[str, float] = {
            f"request_{phase}_time_seconds": sum(totals_s.get(stage, 0) for stage in stages)
            for phase, stages in PHASES.items()
        }
        values["e2e_request_latency_seconds"] = request.timeline.elapsed_s
        values["request_prompt_tokens"] = len(request.prompt)
        values["request_generation_tokens"] = output.output_tokens
        if output.length > 1:
            mean_s = values["request_decode_time_seconds"] / (output.length - 1)
            values["request_time_per_output_token_seconds"] = mean_s
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        for name, source in self._sources.items():
            (own,) = source.collect()
            family = Metric(f"vllm:{name}", own.documentation, own.type)
            for sample in own.samples:
                suffix = sample.name.removeprefix(own.name)
                family.add_sample(family.name + suffix, self._labels | sample.labels, sample.value)
            yield family
        tokens = self._ended_tokens + sum(it.output.output_tokens for it in self._running())
        generated = Metric("vllm:generation_tokens", "Output tokens, wherever decoded.", "counter")
        generated.add_sample(f"{generated.name}_total", self._labels, tokens)
        finished = Metric("vllm:request_success", "Choices that finished.", "counter")
        for reason, count in self._finished.items():
            labels = self._labels | {"finished_reason": reason}
            finished.add_sample(f"{finished.name}_total", labels, count)
        yield from (generated, finished)

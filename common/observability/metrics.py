"""The metrics that are read from a server at scrape time, and its periodic summary line."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    Metric,
)

TRANSPORTS = ("ucx", "grpc")

Sample = tuple[str, str, dict[str, str], float]  # its family, name, labels and value


@dataclass(frozen=True)
class MetricsSnapshot:
    blocks_used: int = 0
    blocks_capacity: int = 0
    requests_running: int = 0
    requests_waiting: int = 0
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    draft_tokens_proposed: int = 0
    draft_tokens_accepted: int = 0
    transferred_bytes: Counter[str] = field(default_factory=Counter)
    usable_nodes: int | None = None  # set only on a prefill server that uses decode nodes
    nodes_cache_use: float = 0.0  # the fraction of the usable nodes' KV blocks in use
    block_size: int = 0


def summary(before: MetricsSnapshot, now: MetricsSnapshot, seconds: float) -> str:
    """The log line for the `seconds` between two snapshots. Empty if the server was idle."""
    prefilled = now.prompt_tokens_computed - before.prompt_tokens_computed
    generated = now.tokens_generated - before.tokens_generated
    moved = now.transferred_bytes.total() - before.transferred_bytes.total()
    if not (prefilled or generated or now.requests_running or now.requests_waiting):
        return ""
    proposed = now.draft_tokens_proposed - before.draft_tokens_proposed
    accepted = now.draft_tokens_accepted - before.draft_tokens_accepted
    return (
        f"{now.requests_running} running, {now.requests_waiting} waiting, "
        f"KV {now.blocks_used / now.blocks_capacity:.0%} used; a second: "
        f"{prefilled / seconds:.1f} prompt tokens, {generated / seconds:.1f} generated, "
        f"{moved / seconds / 1e6:.1f} MB of KV"
    ) + (f"; {accepted / proposed:.0%} of {proposed} draft tokens accepted" if proposed else "")


def families(now: MetricsSnapshot, info: dict[str, str]) -> Iterator[Metric]:
    yield InfoMetricFamily("kvrelay", "This server's role, model and version.", info)
    for name, text, value in (
        ("kv_blocks_used", "KV blocks that a request, lease or session holds.", now.blocks_used),
        ("kv_blocks_capacity", "KV blocks in the pool.", now.blocks_capacity),
        ("requests_running", "Requests being computed or relayed.", now.requests_running),
        ("requests_waiting", "Requests queued, or waiting for blocks or KV.", now.requests_waiting),
    ):
        yield GaugeMetricFamily(f"kvrelay_{name}", text, value)
    for name, text, value in (
        ("prompt_tokens_computed", "Prompt tokens prefilled here.", now.prompt_tokens_computed),
        ("generated_tokens", "Tokens sampled here.", now.tokens_generated),
        ("speculative_proposed_tokens", "Draft tokens verified here.", now.draft_tokens_proposed),
        ("speculative_accepted_tokens", "Draft tokens accepted here.", now.draft_tokens_accepted),
    ):
        yield CounterMetricFamily(f"kvrelay_{name}", text, value)
    if now.usable_nodes is not None:
        text = "Decode nodes that can take requests."
        yield GaugeMetricFamily("kvrelay_decode_nodes_usable", text, now.usable_nodes)
    moved = CounterMetricFamily(
        "kvrelay_transfer_bytes", "KV bytes sent or received.", labels=["transport"]
    )
    for transport in TRANSPORTS:
        moved.add_metric([transport], now.transferred_bytes[transport])
    yield moved


def vllm_families(now: MetricsSnapshot, model: str) -> Iterator[Metric]:
    """The vLLM metrics that inference gateways and autoscalers read."""
    # A prefill server's own pool is nearly empty even while its decode nodes are full.
    use = max(now.blocks_used / max(1, now.blocks_capacity), now.nodes_cache_use)
    pool = {"block_size": str(now.block_size), "num_gpu_blocks": str(now.blocks_capacity)}
    for name, text, value, labels in (
        ("num_requests_waiting", "As kvrelay_requests_waiting.", now.requests_waiting, {}),
        ("num_requests_running", "As kvrelay_requests_running.", now.requests_running, {}),
        ("kv_cache_usage_perc", "KV cache usage, here or on the decode nodes (0 to 1).", use, {}),
        ("gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", use, {}),
        ("cache_config_info", "The size of this server's KV pool.", 1, pool),
    ):
        gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name", *labels])
        gauge.add_metric([model, *labels.values()], value)
        yield gauge


def samples_of(registry: CollectorRegistry) -> list[Sample]:
    return [
        (family.name, sample.name, sample.labels, sample.value)
        for family in registry.collect()
        for sample in family.samples
    ]


def render_sum(registry: CollectorRegistry, others: Iterable[list[Sample]]) -> bytes:
    """The registry's metrics, plus the counters and histograms of other processes."""
    by_name = {family.name: family for family in registry.collect()}
    totals: dict[tuple[Any, ...], float] = {}
    for family in by_name.values():
        totals |= {(family.name, it.name, *it.labels.items()): it.value for it in family.samples}
        family.samples = []
    for family_name, name, labels, value in (sample for it in others for sample in it):
        key = (family_name, name, *labels.items())
        totals[key] = totals.get(key, 0) + value
    for (family_name, name, *pairs), value in totals.items():
        by_name[family_name].add_sample(name, dict(pairs), value)
    merged: Any = SimpleNamespace(collect=by_name.values)
    return generate_latest(merged)

"""Finds the best mix of nodes for a machine or a rate, from one node's goodput in each role."""

import math
from dataclasses import dataclass

WORTH_SPLITTING = 1.05  # Within the prediction's error, one server is the simpler thing to run.


@dataclass(frozen=True)
class Capacities:
    """Requests a second."""

    prefill: float
    decode: float
    local: float
    local_size: int  # how many nodes' cores a local server takes


@dataclass(frozen=True)
class Layout:
    goodput_per_s: float
    prefill_nodes: int = 0
    decode_nodes: int = 0
    local_servers: int = 0

    def __str__(self) -> str:
        if self.local_servers:
            return f"{self.local_servers} local server{'s' * (self.local_servers > 1)}"
        return f"{self.prefill_nodes} prefill + {self.decode_nodes} decode"


def for_machine(each: Capacities, nodes: int) -> list[Layout]:
    """The best split of `nodes`, and no split. The better comes first."""
    servers = max(1, nodes // each.local_size)
    local = Layout(servers * each.local, local_servers=servers)
    splits = [_split(each, prefill, nodes - prefill) for prefill in range(1, nodes)]
    if not splits:
        return [local]
    split = max(splits, key=lambda layout: layout.goodput_per_s)
    return (
        [split, local]
        if split.goodput_per_s > WORTH_SPLITTING * local.goodput_per_s
        else [local, split]
    )


def for_rate(each: Capacities, rate: float) -> list[Layout]:
    """The smallest layout of each kind that sustains `rate`. The smaller comes first."""
    layouts = []
    if each.local:
        servers = math.ceil(rate / each.local)
        layouts.append(Layout(servers * each.local, local_servers=servers))
    if each.prefill and each.decode:
        layouts.append(_split(each, math.ceil(rate / each.prefill), math.ceil(rate / each.decode)))
    return sorted(
        layouts,
        key=lambda it: it.prefill_nodes + it.decode_nodes + it.local_servers * each.local_size,
    )


def _split(each: Capacities, prefill: int, decode: int) -> Layout:
    return Layout(min(prefill * each.prefill, decode * each.decode), prefill, decode)

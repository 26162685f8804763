"""Picks a decode node: weighted round-robin, with prefix-cache and routing-key affinity."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from load_balancer.node import Node

# A node with affinity is preferred until its weight is this many times lower than that of the
# round-robin pick, which is when it has a little over twice the load.
AFFINITY = 5.0
MAX_HINTS = 100_000

Why = Literal["balanced", "prefix", "routing_key"]


@dataclass(frozen=True)
class Hints:
    """The keys that give a request affinity to a node that has served similar requests."""

    routing_key: str = ""
    block_keys: Sequence[bytes] = ()  # opaque hashes, each of the prompt up to a block's end


def idleness(node: Node) -> float:
    """A node's weight. Load is squared, since a plain inverse would let an imbalance persist."""
    free_fraction = (node.load.free_blocks + 1) / (node.load.total_blocks + 1)
    return free_fraction / (1 + node.requests) ** 2


class Rotation:
    """Smooth weighted round-robin, at a cost that does not grow with the fleet.

    Each visit adds to a node's credit its weight divided by the highest recent weight, and a node
    is picked when its credit reaches 1. Least-loaded routing would be worse: prefill servers do not
    know of each other, so all would pile onto the same node until its next load report.
    """

    def __init__(self, nodes: Sequence[Node], weight: Callable[[Node], float]) -> None:
        self._nodes, self._weight = nodes, weight
        self._cursor = 0
        self._last_lap_best = self._lap_best = 0.0

    def next(self, accept: Callable[[Node], bool]) -> Node | None:
        # Three laps suffice: the rest of this one, one to find the highest weight, and one in which
        # the node with that weight is picked.
        for _ in range(3 * len(self._nodes)):
            if self._cursor >= len(self._nodes):
                self._cursor, self._last_lap_best, self._lap_best = 0, self._lap_best, 0.0
            node = self._nodes[self._cursor]
            self._cursor += 1
            if accept(node):
                weight = self._weight(node)
                self._lap_best = max(self._lap_best, weight)
                node.credit += weight / max(self._lap_best, self._last_lap_best)
                if node.credit >= 1:
                    node.credit -= 1
                    return node
        return None


class Balancer:
    def __init__(self, nodes: Sequence[Node], weighted: bool) -> None:
        self._nodes, self._weighted = nodes, weighted
        self._rotation = Rotation(nodes, idleness if weighted else lambda _: 1.0)
        self._last_node: OrderedDict[Hashable, Node] = OrderedDict()  # least recent first

    @property
    def takes_hints(self) -> bool:
        return self._weighted and len(self._nodes) > 1

    def pick(self, accept: Callable[[Node], bool], hints: Hints) -> tuple[Node, Why] | None:
        if (due := self._rotation.next(accept)) is None:
            return None
        if not self._weighted:
            return due, "balanced"
        holder = self.holder(hints)
        affinities: dict[Why, Node | None] = {
            "routing_key": self._last_node.get(hints.routing_key),
            "prefix": holder[0] if holder else None,
        }
        for why, node in affinities.items():
            if node and accept(node) and AFFINITY * idleness(node) >= idleness(due):
                return node, why
        return due, "balanced"

    def holder(self, hints: Hints) -> tuple[Node, int] | None:
        """The node that was last sent a long prefix of the prompt, and how many blocks it had."""
        keys = hints.block_keys
        # Only a prefix of at least half the prompt saves enough to be worth an imbalance.
        for blocks in range(len(keys), max(0, len(keys) - 1) // 2, -1):
            if node := self._last_node.get(keys[blocks - 1]):
                return node, blocks
        return None

    def remember(self, node: Node, hints: Hints) -> None:
        """Records affinity to `node`. If its cache later evicts the prefix, all the KV is sent."""
        for key in filter(None, [*reversed(hints.block_keys), hints.routing_key]):
            self._last_node[key] = node
            self._last_node.move_to_end(key)
        while len(self._last_node) > MAX_HINTS:
            self._last_node.popitem(last=False)

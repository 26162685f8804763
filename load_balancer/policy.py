"""Which node gets the next request."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from load_balancer.node import Node

# A familiar node is preferred until it weighs this many times less than the node whose turn it is:
# until it has a little over twice the load.
AFFINITY = 5.0
MAX_HINTS = 100_000

Why = Literal["balanced", "prefix", "routing_key"]


@dataclass(frozen=True)
class Hints:
    """What may tie a request to a node that has served its like."""

    routing_key: str = ""
    block_keys: Sequence[bytes] = ()  # opaque, each covering the prompt up to its block's end


def idleness(node: Node) -> float:
    """Squared, because weights merely inverse to the load would let an imbalance last."""
    room = (node.load.free_blocks + 1) / (node.load.total_blocks + 1)
    return room / (1 + node.requests) ** 2


class Rotation:
    """Smooth weighted round-robin, at a cost that does not grow with the fleet.

    Each visit earns a node its weight over the highest weight lately seen, and a whole credit buys
    a request. Prefill servers do not know of each other: if each took the idlest node, all would
    pile on it until its next report, whereas shares spread them.
    """

    def __init__(self, nodes: Sequence[Node], weight: Callable[[Node], float]) -> None:
        self._nodes, self._weight = nodes, weight
        self._cursor = 0
        self._last_lap_best = self._lap_best = 0.0

    def next(self, accept: Callable[[Node], bool]) -> Node | None:
        # The rest of this lap, one to learn the highest weight, and one in which that node wins.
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
        # A prefix counts from half of the prompt: less saves too little to be worth an imbalance.
        keys = hints.block_keys
        halves = reversed(keys[(len(keys) - 1) // 2 :])
        holder = next(filter(None, map(self._last_node.get, halves)), None)
        familiar: dict[Why, Node | None] = {
            "routing_key": self._last_node.get(hints.routing_key),
            "prefix": holder,
        }
        for why, node in familiar.items():
            if node and accept(node) and AFFINITY * idleness(node) >= idleness(due):
                return node, why
        return due, "balanced"

    def remember(self, node: Node, hints: Hints) -> None:
        """A hint may outlive the node's cache. Following it then costs only the usual transfer."""
        for key in filter(None, [*reversed(hints.block_keys), hints.routing_key]):
            self._last_node[key] = node
            self._last_node.move_to_end(key)
        while len(self._last_node) > MAX_HINTS:
            self._last_node.popitem(last=False)

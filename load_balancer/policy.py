"""Picks a decode node: weighted round-robin, with prefix-cache and routing-key affinity."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from load_balancer.node import Node
from load_balancer.rendezvous import Rendezvous

# A node with affinity is preferred until its weight is this many times lower than that of the
# round-robin pick, which is when it has a little over twice the load.
AFFINITY = 5.0
MAX_HINTS = 100_000
MIN_GAIN_BLOCKS = 8  # for affinity to a node that has less than half of a prompt
# Up to this many nodes, all are asked for their cached prefix. In a larger fleet, each prefix of
# 2^k blocks (an anchor) is rendezvous-hashed to HOMES nodes, and only those are asked.
MAX_ASKED = 16
ANCHORS, HOMES = 6, 2
KEY_HOMES = 4  # A routing key goes to the first of these that can take the request.

Why = Literal["balanced", "prefix", "routing_key"]


@dataclass(frozen=True)
class Hints:
    """The keys that give a request affinity to a node that has served similar requests."""

    routing_key: str = ""
    block_keys: Sequence[bytes] = ()  # opaque hashes, each of the prompt up to a block's end
    held: Mapping[Node, int] = field(default_factory=dict)  # leading blocks, as each node answered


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
        self._rendezvous = Rendezvous(nodes)
        self._last_node: OrderedDict[bytes, Node] = OrderedDict()  # least recent first

    @property
    def takes_hints(self) -> bool:
        return self._weighted and len(self._nodes) > 1

    def pick(self, accept: Callable[[Node], bool], hints: Hints) -> tuple[Node, Why] | None:
        if (next_in_turn := self._rotation.next(accept)) is None:
            return None
        for node, why in self._affinities(accept, hints, next_in_turn) if self._weighted else ():
            if AFFINITY * idleness(node) >= idleness(next_in_turn):
                return node, why
        return next_in_turn, "balanced"

    def likely_holders(self, hints: Hints) -> list[Node]:
        """The nodes that are worth asking how much of the prompt they hold."""
        if len(self._nodes) <= MAX_ASKED:
            return list(self._nodes)
        keys = [*_anchors(hints.block_keys), *filter(None, [hints.routing_key.encode()])]
        homes = [node for key in keys for node in self._rendezvous.homes(key, HOMES)]
        last = self._last_sent(hints.block_keys)
        return list(dict.fromkeys([*homes, last[0]] if last else homes))

    def holder(self, accept: Callable[[Node], bool], hints: Hints) -> tuple[Node, int] | None:
        """The node that has the most of the prompt, and how many blocks.

        A node that was last sent more counts too: it may still be receiving it, or cannot be asked.
        """
        last = self._last_sent(hints.block_keys)
        claims = [(node, blocks) for node, blocks in hints.held.items() if blocks and accept(node)]
        claims += [last] if last and accept(last[0]) else []
        return max(claims, key=lambda claim: (claim[1], idleness(claim[0])), default=None)

    def remember(self, node: Node, hints: Hints) -> None:
        for key in reversed(hints.block_keys):
            self._last_node[key] = node
            self._last_node.move_to_end(key)
        while len(self._last_node) > MAX_HINTS:
            self._last_node.popitem(last=False)

    def _affinities(
        self, accept: Callable[[Node], bool], hints: Hints, next_in_turn: Node
    ) -> Iterator[tuple[Node, Why]]:
        if hints.routing_key:
            homes = self._rendezvous.homes(hints.routing_key.encode(), KEY_HOMES)
            if home := next(filter(accept, homes), None):
                yield home, "routing_key"
        if holder := self.holder(accept, hints):
            node, blocks = holder
            is_most = 2 * blocks >= len(hints.block_keys)
            if is_most or blocks - hints.held.get(next_in_turn, 0) >= MIN_GAIN_BLOCKS:
                yield node, "prefix"
        if len(self._nodes) > MAX_ASKED and hints.block_keys:
            homes = self._rendezvous.homes(_anchors(hints.block_keys)[-1], HOMES)
            if home := max(filter(accept, homes), key=idleness, default=None):
                yield home, "balanced"

    def _last_sent(self, keys: Sequence[bytes]) -> tuple[Node, int] | None:
        """The node that this server last sent at least half of the prompt, and how many blocks."""
        for blocks in range(len(keys), max(0, len(keys) - 1) // 2, -1):
            if node := self._last_node.get(keys[blocks - 1]):
                return node, blocks
        return None


def _anchors(keys: Sequence[bytes]) -> list[bytes]:
    return [keys[2**power - 1] for power in range(len(keys).bit_length())][-ANCHORS:]

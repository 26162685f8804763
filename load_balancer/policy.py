"""Which node gets the next request."""

from collections.abc import Callable, Sequence

from load_balancer.node import Node

Weight = Callable[[Node], float]


def equal_weight(node: Node) -> float:
    return 1.0


def idleness(node: Node) -> float:
    """Squared, because weights merely inverse to the load would let an imbalance last."""
    room = (node.load.free_blocks + 1) / (node.load.total_blocks + 1)
    return room / (1 + node.requests) ** 2


WEIGHTS: dict[str, Weight] = {"round-robin": equal_weight, "weighted": idleness}


def pick(candidates: Sequence[Node], weight: Weight) -> Node:
    """Smooth weighted round-robin: each earns its share, and the richest pays for the request.

    Prefill servers do not know of each other. If each took the idlest node, all would pile on it
    until its next report; shares spread them. Equal weights give plain round-robin.
    """
    weights = [weight(node) for node in candidates]
    total = sum(weights)
    for node, share in zip(candidates, weights, strict=True):
        node.credit += share / total
    chosen = max(candidates, key=lambda node: node.credit)
    chosen.credit -= 1
    return chosen

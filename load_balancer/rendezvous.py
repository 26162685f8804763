"""Rendezvous hashing: every prefill server ranks the nodes alike for a key, and shares nothing."""

import hashlib
from collections.abc import Sequence

import numpy as np

from load_balancer.node import Node

MIXERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))  # SplitMix64's


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


class Rendezvous:
    """A node is known by its address, so the servers must be given the same addresses."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._hashed = nodes, list[Node]()
        self._seeds = np.zeros(0, np.uint64)

    def homes(self, key: bytes, count: int) -> list[Node]:
        """The key's first nodes, in order. A node that joins or leaves moves only its own keys."""
        if self._hashed != self._nodes:
            self._hashed = list(self._nodes)
            seeds = [_hash(str(node.address).encode()) for node in self._hashed]
            self._seeds = np.array(seeds, np.uint64)
        scores = self._seeds ^ np.uint64(_hash(key))
        for mixer in MIXERS:
            scores = (scores ^ scores >> np.uint64(30)) * mixer
        best = np.argpartition(scores, count)[:count] if count < len(scores) else range(len(scores))
        return [self._hashed[index] for index in sorted(best, key=scores.item)]

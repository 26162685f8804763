"""What a look-up found for one request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from load_balancer.node import Node


class KVSource(Protocol):
    @property
    def name(self) -> str:
        """The `source` label of its metrics."""

    async def load(self, blocks: Mapping[bytes, int]) -> list[bytes]:
        """Fills the blocks, by their keys, and returns the keys that it could.

        It never raises, and nothing writes to the blocks once it has returned.
        """


@dataclass
class KVOffer:
    sources: dict[bytes, KVSource] = field(default_factory=dict)  # the nearest, by block key
    tokens: int = 0  # that need no computing here, with those sources
    tokens_without_nodes: int = 0
    held: dict[Node, int] = field(default_factory=dict)  # the leading blocks that each node has
    failures: int = 0

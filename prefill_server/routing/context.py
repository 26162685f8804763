"""What all of a server's placements share."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from common.observability.telemetry import Telemetry
from common.tasks import Tasks
from engine.engine import Engine
from prefill_server.routing.wait_queue import WaitQueue
from serving.tensor_parallel.leader import TPLeader


@dataclass
class RoutingContext:
    engine: Engine
    block_size: int
    vocab_size: int
    fingerprint: Mapping[str, str]
    telemetry: Telemetry
    ranks: TPLeader
    checksums: bool
    deliveries: int = 0  # of tokens to requests, which show that the server is serving
    sent_bytes: Counter[str] = field(default_factory=Counter)
    wait_queue: WaitQueue = field(default_factory=WaitQueue)
    _tasks: Tasks = field(default_factory=Tasks)

    def spawn(self, work: Any) -> None:
        """Runs what must finish even if its request is cancelled."""
        self._tasks.spawn(work)

    async def settle(self, timeout_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

"""What all of a server's placements share."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from common.observability.telemetry import Telemetry
from common.pauses import PauseDetector
from common.tasks import Tasks
from engine.client import EngineClient
from prefill_server.reuse.rates import LoadRates
from prefill_server.routing.placement_metrics import PlacementMetrics
from prefill_server.routing.wait_queue import WaitQueue
from prefill_server.slow_readers import UnreadLogprobs
from serving.ranks import Ranks


@dataclass(frozen=True, kw_only=True)
class RoutingContext:
    engine: EngineClient
    ranks: Ranks
    vocab_size: int
    block_bytes: int  # of one rank
    fingerprint: Mapping[str, str]
    checksums: bool  # --transfer-checksum
    target_itl_s: float | None
    telemetry: Telemetry
    metrics: PlacementMetrics
    wait_queue: WaitQueue = field(default_factory=WaitQueue)
    unread_logprobs: UnreadLogprobs = field(default_factory=UnreadLogprobs)
    load_rates: LoadRates = field(default_factory=LoadRates)
    pauses: PauseDetector = field(default_factory=PauseDetector)
    cleanup: Tasks = field(default_factory=Tasks)  # must finish even if its request is cancelled

    @property
    def block_size(self) -> int:
        return self.engine.config.block_size

    async def wait_for_cleanup(self, timeout_s: float) -> None:
        if self.cleanup:
            await asyncio.wait(self.cleanup, timeout=timeout_s)

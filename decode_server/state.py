"""What all of a decode node's stage streams share."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from common.errors import RequestFailure
from common.observability.telemetry import Telemetry
from common.protocol import mismatch
from decode_server.leases import LeaseTable
from decode_server.receivers import Receivers
from decode_server.token_feed import TokenFeedWriter
from decode_server.wait_queue import WaitQueue
from engine.client import EngineClient
from engine.config import ModelInfo
from engine.distributed.sharding import HeadRoute, head_routes
from engine.kv_cache.returns import routes_back
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from serving.adapters import AdapterRegistry
from serving.ranks import Ranks
from serving.tiers.tiers import Tiers
from serving.weights.served import ServedWeights


@dataclass(kw_only=True)
class NodeState:
    model: ModelInfo
    engine: EngineClient
    leases: LeaseTable
    wait_queue: WaitQueue
    weights: ServedWeights
    block_bytes: int  # over all ranks
    ranks: Ranks
    tiers: Tiers
    adapters: AdapterRegistry
    telemetry: Telemetry
    draining: bool = False
    is_changing_weights: bool = False
    receivers: Mapping[str, Receivers] = field(default_factory=dict)  # by transport
    feeds: dict[int, TokenFeedWriter] = field(default_factory=dict)  # by their id
    transferred_bytes: Counter[str] = field(default_factory=Counter)  # by transport

    def __post_init__(self) -> None:
        self.refresh_receivers()

    def refresh_receivers(self) -> None:
        """The pools' regions change when the node wakes."""
        self.receivers = {name: Receivers(name, self.ranks) for name in self.ranks.info.endpoints}

    def check_weights(self, fingerprint: pb.Fingerprint) -> None:
        """Raises unless the node can use its KV pool now, with the caller's weights."""
        if self.is_changing_weights or self.weights.state.asleep:
            message = "it is asleep, or its weights are being changed"
            raise RequestFailure(errors.ERROR_REASON_NODE_FULL, message)
        if difference := mismatch(fingerprint.parts, self.weights.fingerprint):
            raise RequestFailure(errors.ERROR_REASON_FINGERPRINT_MISMATCH, difference)

    def head_routes(self, request: pb.Allocate) -> list[HeadRoute]:
        """From the ranks of the request's prefill server to this node's."""
        return head_routes(request.ranks or 1, self.ranks.info.count, self.model.kv_heads)

    def routes_back(self, prefill_ranks: int) -> list[HeadRoute]:
        count, kv_heads = self.ranks.info.count, self.model.kv_heads
        return routes_back(prefill_ranks=prefill_ranks, decode_ranks=count, kv_heads=kv_heads)

    async def checksum(self, request: pb.Allocate, blocks: list[int]) -> int:
        parts = [(route.target, route.target_heads) for route in self.head_routes(request)]
        return await self.ranks.checksum(blocks, parts)

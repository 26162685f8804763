"""The decode role: `DecodeService` over one engine."""

import asyncio
import contextlib
import math
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, generate_latest

from common.errors import RequestFailure, invalid_field
from common.latency.wire import load_message
from common.observability.metrics import MetricsSnapshot
from common.protocol import HEARTBEAT_INTERVAL_S, mismatch
from common.rpc import failures_as_status, send_status
from common.settings import DecodeSettings
from decode_server.cached_kv import CachedKV
from decode_server.leases import LeaseTable, Revoked
from decode_server.stage_stream import HungUp, InboxItem, StageHandler
from decode_server.state import NodeState
from decode_server.token_feed import TokenFeedWriter
from decode_server.wait_queue import WaitQueue
from decode_server.weight_changes import NodeWeightsAdmin
from engine.distributed.sharding import head_routes
from engine.models.lora import MAX_BYTES, AdapterFiles
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1.decode_pb2_grpc import add_DecodeServiceServicer_to_server
from serving.core import ServerCore
from serving.weights.served import WeightsChange
from serving.weights.switcher import WeightSwitcher


class DecodeServer:
    answer_http = None

    def __init__(
        self,
        settings: DecodeSettings,
        core: ServerCore,
        *,
        leases: LeaseTable,
        wait_queue: WaitQueue,
        why_weights_are_fixed: str = "",
    ) -> None:
        ranks, layout = core.ranks, core.model.kv_layout
        self._settings, self._boot_id = settings, uuid.uuid4().hex
        routes = head_routes(1, ranks.info.count, core.model.kv_heads)
        heads = sum(len(route.target_heads) for route in routes)
        self._node = NodeState(
            model=core.model,
            engine=core.engine,
            leases=leases,
            wait_queue=wait_queue,
            weights=core.weights,
            block_bytes=layout.layers * layout.head_bytes * heads,
            ranks=ranks,
            tiers=core.tiers,
            adapters=core.adapters,
            telemetry=core.telemetry,
        )
        self._cached_kv = CachedKV(self._node)
        self._why_weights_are_fixed = why_weights_are_fixed
        self.weights_admin = NodeWeightsAdmin(
            self._node,
            WeightSwitcher(core),
            is_busy=lambda: bool(leases.leases) or self._cached_kv.is_copying,
        )
        self._ticker = asyncio.create_task(self._tick())

    async def Relay(self, requests: AsyncIterator[pb.RelayRequest], context: Any) -> None:
        inbox: asyncio.Queue[InboxItem] = asyncio.Queue()
        reader = asyncio.create_task(_forward(requests, inbox))
        try:
            async with failures_as_status(context):
                allocate = await self._read_allocate(inbox)
                try:
                    with self._node.adapters.holding(allocate.adapter):
                        await StageHandler(
                            self._node,
                            allocate,
                            cached_kv=self._cached_kv,
                            inbox=inbox,
                            send=context.write,
                        ).run()
                except RequestFailure as failure:
                    # With `linger`, the reason goes in the stream and the prefill server closes it.
                    # If we closed it during their write, grpcio would report that, not our status.
                    if not allocate.linger:
                        raise
                    ended = pb.Ended(reason=failure.reason, message=str(failure))
                    await context.write(pb.RelayResponse(ended=ended))
                if allocate.linger:
                    await asyncio.wait([reader], timeout=self._settings.lease_timeout)
        finally:
            reader.cancel()

    async def Follow(self, requests: AsyncIterator[pb.FollowRequest], context: Any) -> None:
        feed, feed_id = TokenFeedWriter(), None
        try:
            async with failures_as_status(context):
                async for request in requests:
                    if feed_id is None:
                        self._node.feeds[feed_id := request.feed_id] = feed
                        await context.write(pb.FollowResponse())
                    else:
                        message = await feed.take()
                        if request.wants_load:
                            message.load.CopyFrom(load_message(self._node.engine.load))
                        await context.write(message)
        finally:
            if feed_id is not None:
                self._node.feeds.pop(feed_id, None)

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        node, config = self._node, self._node.engine.config
        if not node.engine.live:
            await send_status(context, grpc.StatusCode.INTERNAL, "the engine has died or is stuck")
        offers = [offer for receivers in node.receivers.values() for offer in receivers.offers]
        return pb.GetStatusResponse(
            boot_id=self._boot_id,
            fingerprint=pb.Fingerprint(parts=node.weights.fingerprint),
            requests=len(node.leases.leases) - len(node.wait_queue),
            free_blocks=config.num_blocks - node.engine.stats.blocks_used,
            total_blocks=config.num_blocks,
            max_request_tokens=node.model.max_request_tokens,
            transports=offers if node.ranks.info.count == 1 else [],
            rank_transports=offers,
            adapters=node.adapters.digests,
            draining=node.draining,
            stalled=bool(node.engine.stalled_s),
            max_choices=config.max_num_seqs,
            logits_processors=node.model.logits_processors,
            paused=node.engine.paused,
            skips_expired_blocks=True,
            restricts_tokens=True,
            returns_cache=True,
            asleep=node.weights.state.asleep,
            weights_changed_at_unix_ms=node.weights.state.changed_at_ms,
            load=load_message(node.engine.load),
        )

    async def LookUpCache(
        self, request: pb.LookUpCacheRequest, context: Any
    ) -> pb.LookUpCacheResponse:
        async with failures_as_status(context):
            return await self._cached_kv.look_up(request)

    async def ReturnCache(
        self, request: pb.ReturnCacheRequest, context: Any
    ) -> pb.ReturnCacheResponse:
        async with failures_as_status(context):
            return await self._cached_kv.return_blocks(request)

    async def PutAdapter(
        self, pieces: AsyncIterator[pb.PutAdapterRequest], context: Any
    ) -> pb.PutAdapterResponse:
        async with failures_as_status(context):
            name, config, weights = "", b"", bytearray()
            async for piece in pieces:
                name, config = name or piece.name, config or piece.config
                weights += piece.weights
                if len(weights) > MAX_BYTES:
                    raise invalid_field(f"weights must be at most {MAX_BYTES:,} bytes")
            files = AdapterFiles(config, bytes(weights))
            await self._node.adapters.install(name, files, beside_other_versions=True)
        return pb.PutAdapterResponse()

    async def DropAdapter(
        self, request: pb.DropAdapterRequest, context: Any
    ) -> pb.DropAdapterResponse:
        async with failures_as_status(context):
            await self._node.adapters.unload_version(request.name, request.digest)
        return pb.DropAdapterResponse()

    async def ChangeWeights(
        self, requests: AsyncIterator[pb.ChangeWeightsRequest], context: Any
    ) -> None:
        steps = aiter(requests)

        async def next_step(kind: str) -> pb.ChangeWeightsRequest:
            if not ((request := await anext(steps, None)) and request.HasField(kind)):
                raise invalid_field(f"the stream's next message must be {kind}")
            return request

        async with failures_as_status(context):
            change = self._checked_change((await next_step("stage")).stage)
            async with self.weights_admin.join(change, caller := object()) as shared:
                response = pb.ChangeWeightsResponse(digest=(await shared.staged()).info.digest)
                await context.write(response)
                for kind, step in (("drain", shared.drain), ("commit", shared.commit)):
                    await next_step(kind)
                    await step(caller)
                    await context.write(response)

    @property
    def live(self) -> bool:
        return self._node.engine.live

    @property
    def why_not_ready(self) -> str:
        if self._node.draining or not self.live:
            return "draining" if self.live else "the engine has failed"
        return "the engine makes no progress" if self._node.engine.stalled_s else ""

    def recent_requests(self) -> list[dict[str, str]]:
        return self._node.leases.recent()

    async def deep_health_check(self) -> tuple[bool, str]:
        return True, "ready; a prefill server's deep check generates a token"

    def metrics_snapshot(self) -> MetricsSnapshot:
        leases = self._node.leases.leases
        running = sum(lease.generating for lease in leases.values())
        return self._node.engine.metrics_snapshot(
            running=running,
            waiting=len(leases) - running,
            transferred_bytes=self._node.transferred_bytes,
        )

    async def scrape(self, registry: CollectorRegistry) -> bytes:
        return generate_latest(registry)

    def register(self, server: grpc.aio.Server) -> list[str]:
        add_DecodeServiceServicer_to_server(self, server)
        return ["kvrelay.v1.DecodeService"]

    async def drain(self, grace_s: float) -> None:
        self._node.draining, leases = True, self._node.leases.leases
        clock = asyncio.get_running_loop().time
        deadline = clock() + grace_s
        while leases and clock() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        for lease in leases.values():
            lease.notify(Revoked("it is shutting down"))

    def _checked_change(self, stage: pb.StageWeights) -> WeightsChange:
        own = self._node.weights.fingerprint
        if difference := mismatch({**stage.fingerprint.parts, "weights": own["weights"]}, own):
            raise RequestFailure(errors.ERROR_REASON_FINGERPRINT_MISMATCH, difference)
        if self._why_weights_are_fixed:
            raise RequestFailure(errors.ERROR_REASON_DISABLED, self._why_weights_are_fixed)
        return WeightsChange(
            sleep=stage.sleep,
            path=stage.path,
            digest=stage.digest,
            called_at_ms=stage.called_at_unix_ms,
        )

    async def _read_allocate(self, inbox: asyncio.Queue[InboxItem]) -> pb.Allocate:
        """Waits in beats, so that a pause of this process does not use up the timeout."""
        for _ in range(math.ceil(self._settings.lease_timeout / HEARTBEAT_INTERVAL_S)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_INTERVAL_S):
                    first = await inbox.get()
                if isinstance(first, pb.RelayRequest) and first.HasField("allocate"):
                    return first.allocate
                if isinstance(first, RequestFailure):
                    raise first
                break
        raise invalid_field("a stream must open with allocate")

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)
            self._node.leases.tick()
            self._node.wait_queue.tick()


async def _forward(
    requests: AsyncIterator[pb.RelayRequest], inbox: asyncio.Queue[InboxItem]
) -> None:
    try:
        async for request in requests:
            inbox.put_nowait(request)
    except RequestFailure as failure:
        inbox.put_nowait(failure)
    finally:
        inbox.put_nowait(HungUp())

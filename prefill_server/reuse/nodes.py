"""A decode node as a source of KV: the look-up, and the puts back into this server's pool."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import grpc

from kv_transfer.interface import STALL_TIMEOUT_S
from kvrelay.v1 import decode_pb2 as pb
from load_balancer.node import Node
from prefill_server.routing.connections import Connection
from prefill_server.routing.context import RoutingContext

log = logging.getLogger(__name__)

LOOKUP_TIMEOUT_S = 3.0
MAX_KEYS = 65_536  # in one call, which keeps it under gRPC's 4 MiB
# A node gives up sooner on its own engine, its tiers and a stalled connection. Giving up here costs
# the connection, and the other requests' puts on it, so this is only for a node that is silent.
RETURN_TIMEOUT_S, SLOWEST_BYTES_PER_S = STALL_TIMEOUT_S + 6, 20e6


@dataclass(frozen=True, eq=False)
class NodeSource:
    node: Node
    connection: Connection
    context: RoutingContext
    name = "decode_node"

    async def look_up(self, chain: Sequence[bytes]) -> pb.LookUpCacheResponse:
        request = pb.LookUpCacheRequest(hashes=chain[:MAX_KEYS])
        try:
            found: pb.LookUpCacheResponse = await self.connection.stub.LookUpCache(
                request, timeout=LOOKUP_TIMEOUT_S
            )
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            return pb.LookUpCacheResponse()
        return found

    async def load(self, blocks: Mapping[bytes, int]) -> list[bytes]:
        pairs, filled = iter(blocks.items()), []
        while self.connection.link_set.open and (some := dict(itertools.islice(pairs, MAX_KEYS))):
            filled += await self._load(some)
        return filled

    async def _load(self, blocks: Mapping[bytes, int]) -> list[bytes]:
        context, link_set = self.context, self.connection.link_set
        request = pb.ReturnCacheRequest(
            fingerprint=pb.Fingerprint(parts=context.fingerprint),
            transport=link_set.transport,
            ranks=context.ranks.info.count,
            links=[
                pb.ReturnLink(epoch=epoch, region=pb.Region(address=at, key=bytes.fromhex(key)))
                for epoch, at, key in link_set.returns.values()
            ],
            pool_blocks=context.engine.config.num_blocks,
            keys=blocks,
            blocks=blocks.values(),
            wants_checksum=context.checksums,
        )
        # Other requests' blocks may be ahead of these on the connection.
        timeout_s = RETURN_TIMEOUT_S + context.load_rates.pending_bytes / SLOWEST_BYTES_PER_S
        # A task of its own, because grpcio cancels whoever awaits a call on a channel that closes.
        returning = asyncio.ensure_future(self._call(request, timeout_s))
        await asyncio.wait([returning])
        if returning.cancelled() or returning.exception():
            error = None if returning.cancelled() else returning.exception()
            cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else "it is gone"
            log.warning("decode node %s did not return its KV: %s", self.node.address, cause)
            await context.ranks.fence_links(link_set, "a return of KV did not end")
            return []
        response = returning.result()
        filled = list(itertools.compress(blocks, response.filled))
        if context.checksums:
            parts = [(route.source, route.source_heads) for route in link_set.returns]
            if response.checksum != await context.ranks.checksum(
                [blocks[it] for it in filled], parts
            ):
                log.warning("KV from decode node %s failed its checksum", self.node.address)
                return []
        return filled

    async def _call(
        self, request: pb.ReturnCacheRequest, timeout_s: float
    ) -> pb.ReturnCacheResponse:
        response: pb.ReturnCacheResponse = await self.connection.stub.ReturnCache(
            request, timeout=timeout_s
        )
        return response

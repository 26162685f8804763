"""The node's cached KV, as prefill servers see it: look-ups, returns, and loads from its tiers."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncIterator, Sequence

from common.errors import RequestFailure, invalid_field
from common.protocol import mismatch
from common.settings import MAX_RANKS
from common.tasks import Tasks
from decode_server.state import NodeState
from engine import messages
from engine.kv_cache.prefix import HASH_BYTES
from engine.kv_cache.returns import ReturnLink
from engine.plan import block_runs
from kv_transfer.interface import Region, TransferError
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from serving.tiers.tiers import TierSource

TIER_LOOKUP_S = 0.1  # The prefill server does not wait much longer for the whole answer.
HOLD_TIMEOUT_S = 2.0  # for the engine to end its step
MAX_KEY_BYTES = HASH_BYTES + 5


class CachedKV:
    def __init__(self, node: NodeState) -> None:
        self._node, self._engine, self._prefix = node, node.engine, node.engine.prefix
        self._copying = Tasks()  # must end before their blocks are freed, even if no one waits

    async def look_up(self, request: pb.LookUpCacheRequest) -> pb.LookUpCacheResponse:
        if any(len(key) != HASH_BYTES for key in request.hashes):
            raise invalid_field(f"each of hashes must have {HASH_BYTES} bytes")
        chain = request.hashes[: self._node.model.context_length // self._engine.config.block_size]
        blocks = with_tiers = self._prefix.count_resumable(chain, self._engine.is_cached)
        if self._node.tiers.sources:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIER_LOOKUP_S):
                    with_tiers = await self._count_with_tiers(chain)
        return pb.LookUpCacheResponse(blocks=blocks, blocks_with_tiers=with_tiers)

    async def return_blocks(self, request: pb.ReturnCacheRequest) -> pb.ReturnCacheResponse:
        self._check(request)
        return await self._copying.shielded(self._return_blocks(request))

    async def restore(self, chain: Sequence[bytes]) -> None:
        """Brings a prompt's prefix from the tiers into the pool, before the node computes it."""

        async def restore() -> None:
            count = await self._count_with_tiers(chain)
            if count * self._engine.config.block_size > self._engine.cached_tokens(chain):
                async with self._holding(self._prefix.needed(chain, count)):
                    pass

        await self._copying.shielded(restore())

    async def _return_blocks(self, request: pb.ReturnCacheRequest) -> pb.ReturnCacheResponse:
        node, targets = self._node, dict(zip(request.keys, request.blocks, strict=True))
        links = [
            ReturnLink.of(it.epoch, Region(it.region.address, it.region.key))
            for it in request.links
        ]
        async with self._holding(list(targets)) as held:
            sources = [held[key] for key in targets if key in held]
            runs = block_runs(array("i", sources), [targets[key] for key in targets if key in held])
            try:
                size_bytes = await node.ranks.return_blocks(
                    node.receivers[request.transport].own,
                    transport=request.transport,
                    prefill_ranks=request.ranks,
                    links=links,
                    runs=runs,
                    pool_blocks=request.pool_blocks,
                )
            except TransferError as error:
                raise RequestFailure(errors.ERROR_REASON_TRANSFER_FAILED, str(error)) from None
            node.transferred_bytes[request.transport] += size_bytes
            response = pb.ReturnCacheResponse(filled=[key in held for key in request.keys])
            if request.wants_checksum:
                parts = [
                    (it.source, it.source_heads) for it in node.ranks.routes_back(request.ranks)
                ]
                response.checksum = await node.ranks.checksum(sources, parts)
        return response

    @contextlib.asynccontextmanager
    async def _holding(self, keys: list[bytes]) -> AsyncIterator[dict[bytes, int]]:
        """Yields the blocks of those keys that the pool has, or that the tiers could load."""
        engine, answer = self._engine, asyncio.Queue[messages.Event]()
        found = await self._node.tiers.lookup([key for key in keys if not engine.is_cached(key)])
        source_of = {key: source for source in reversed(found) for key in found[source]}
        job_id, blocks = engine.open_job(answer.put_nowait), dict[bytes, int]()
        try:
            engine.send(messages.Hold(job_id, keys, loadable=set(source_of)))
            held = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_TIMEOUT_S):
                    held = await answer.get()
            if isinstance(held, messages.Held):
                blocks |= held.cached
                for source in found:
                    wanted = {
                        key: it for key, it in held.to_load.items() if source_of[key] is source
                    }
                    blocks |= await self._load(job_id, source, wanted) if wanted else {}
            yield blocks
        finally:
            engine.release(job_id)
            self._node.wait_queue.note_room()

    async def _load(
        self, job_id: int, source: TierSource, blocks: dict[bytes, int]
    ) -> dict[bytes, int]:
        filled = {key: blocks[key] for key in await source.load(blocks)}
        self._engine.send(messages.Commit(job_id, set(filled)))
        tokens = sum(len(key) == HASH_BYTES for key in filled) * self._engine.config.block_size
        self._node.telemetry.loaded_tokens.labels(source.name).inc(tokens)
        return filled

    async def _count_with_tiers(self, chain: Sequence[bytes]) -> int:
        found = await self._node.tiers.lookup(self._prefix.candidates(chain))
        stored = {key for keys in found.values() for key in self._prefix.with_pages(keys)}
        return self._prefix.count_resumable(
            chain, lambda key: key in stored or self._engine.is_cached(key)
        )

    def _check(self, request: pb.ReturnCacheRequest) -> None:
        node = self._node
        if difference := mismatch(request.fingerprint.parts, node.fingerprint):
            raise RequestFailure(errors.ERROR_REASON_FINGERPRINT_MISMATCH, difference)
        if request.transport not in node.receivers:
            raise invalid_field(f"transport must be one of {', '.join(node.receivers)}")
        if not 0 < request.ranks <= MAX_RANKS:
            raise invalid_field(f"ranks must be from 1 to {MAX_RANKS}")
        if len(request.links) != (count := len(node.ranks.routes_back(request.ranks))):
            raise invalid_field(f"links must have {count} entries")
        if not len(request.keys) == len(set(request.keys)) == len(request.blocks):
            raise invalid_field("keys must differ, and blocks must have an entry for each")
        if max(map(len, request.keys), default=0) > MAX_KEY_BYTES:
            raise invalid_field(f"each of keys must have at most {MAX_KEY_BYTES} bytes")
        if max(request.blocks, default=0) >= request.pool_blocks:
            raise invalid_field("blocks must be under pool_blocks")

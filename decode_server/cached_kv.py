"""The node's cached KV, as prefill servers see it: look-ups, returns, and loads from its tiers."""

import asyncio
import contextlib
from array import array
from collections.abc import AsyncIterator, Collection, Sequence

from common.errors import RequestFailure, invalid_field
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

TIER_LOOKUP_S = 0.1  # The prefill server does not wait much longer for the whole answer.
LOAD_TIMEOUT_S = 2.0  # A load from the tiers then goes on, but nothing waits for it.
HOLD_TIMEOUT_S = 2.0  # for the engine to end its step
MAX_KEY_BYTES = HASH_BYTES + 5


class CachedKV:
    def __init__(self, node: NodeState) -> None:
        self._node, self._engine, self._prefix = node, node.engine, node.engine.prefix
        self._copying = Tasks()  # must end before their blocks are freed, even if no one waits

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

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

        count = await self._count_with_tiers(chain)
        if count * self._engine.config.block_size > self._engine.cached_tokens(chain):
            await self._load_missing(self._prefix.needed(chain, count))

    async def _return_blocks(self, request: pb.ReturnCacheRequest) -> pb.ReturnCacheResponse:
        node, targets = self._node, dict(zip(request.keys, request.blocks, strict=True))
        links = [
            ReturnLink.of(it.epoch, Region(it.region.address, it.region.key))
            for it in request.links
        ]
        await self._load_missing(list(targets))
        async with self._holding(list(targets)) as (_, answer):
            held = answer.cached
            sources = [held[key] for key in targets if key in held]
            runs = block_runs(array("i", sources), [targets[key] for key in targets if key in held])
            try:
                size_bytes = await node.ranks.return_blocks(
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
                parts = [(it.source, it.source_heads) for it in node.routes_back(request.ranks)]
                response.checksum = await node.ranks.checksum(sources, parts)
        return response

    @contextlib.asynccontextmanager
    async def _holding(
        self, keys: list[bytes], loadable: Collection[bytes] = ()
    ) -> AsyncIterator[tuple[int, messages.Held]]:
        """Yields the job's id and its blocks, which are none if the engine has no room or time."""
        events, held = asyncio.Queue[messages.Event](), messages.Held({}, {})
        job_id = self._engine.open_job(events.put_nowait)
        try:
            self._engine.send(messages.Hold(job_id, keys, loadable))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_TIMEOUT_S):
                    event = await events.get()
                held = event if isinstance(event, messages.Held) else held
            yield job_id, held
        finally:
            self._engine.release(job_id)
            self._node.wait_queue.note_room()

    async def _load_missing(self, keys: list[bytes]) -> None:
        """Loads into the prefix cache those of the blocks that only the tiers have."""
        if self._node.tiers.sources and not all(map(self._engine.is_cached, keys)):
            await asyncio.wait([self._copying.spawn(self._load(keys))], timeout=LOAD_TIMEOUT_S)

    async def _load(self, keys: list[bytes]) -> None:
        engine = self._engine
        found = await self._node.tiers.lookup([key for key in keys if not engine.is_cached(key)])
        source_of = {key: source for source in reversed(found) for key in found[source]}
        async with self._holding(keys, loadable=set(source_of)) as (job_id, held):
            for source in found:
                wanted = {key: it for key, it in held.to_load.items() if source_of[key] is source}
                filled = await source.load(wanted) if wanted else []
                engine.send(messages.Commit(job_id, set(filled)))
                tokens = sum(len(key) == HASH_BYTES for key in filled) * engine.config.block_size
                self._node.telemetry.loaded_tokens.labels(source.name).inc(tokens)

    async def _count_with_tiers(self, chain: Sequence[bytes]) -> int:
        stored = set[bytes]().union(*(await self._node.tiers.find_prefixes(chain)).values())
        return self._prefix.count_resumable(
            chain, lambda key: key in stored or self._engine.is_cached(key)
        )

    def _check(self, request: pb.ReturnCacheRequest) -> None:
        node = self._node
        node.check_weights(request.fingerprint)
        if request.transport not in node.receivers:
            raise invalid_field(f"transport must be one of {', '.join(node.receivers)}")
        if not 0 < request.ranks <= MAX_RANKS:
            raise invalid_field(f"ranks must be from 1 to {MAX_RANKS}")
        if len(request.links) != (count := len(node.routes_back(request.ranks))):
            raise invalid_field(f"links must have {count} entries")
        if not len(request.keys) == len(set(request.keys)) == len(request.blocks):
            raise invalid_field("keys must differ, and blocks must have an entry for each")
        if max(map(len, request.keys), default=0) > MAX_KEY_BYTES:
            raise invalid_field(f"each of keys must have at most {MAX_KEY_BYTES} bytes")
        if max(request.blocks, default=0) >= request.pool_blocks:
            raise invalid_field("blocks must be under pool_blocks")

"""A server's cache tiers, over all its TP ranks. A block is held only if every rank has it."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from common.errors import RequestFailure
from common.observability.telemetry import Telemetry
from engine.client import EngineClient
from engine.event_stream import EventStream
from engine.messages import Saved
from engine.output import CacheEvent, EngineOutput
from kvrelay.v1.errors_pb2 import ERROR_REASON_INTERNAL
from serving.ranks import Ranks
from serving.weights.served import ServedWeights

log = logging.getLogger(__name__)

# A block cannot be evicted from the pool until it is saved. One that has waited this long for its
# turn is given back unsaved, so that a slow store cannot keep requests from the pool.
MAX_SAVE_WAIT_S = 2.0
SAVE_BYTES, SAVE_BLOCKS = 16 << 20, 64  # the most in one call of a connector
GATHER_S = 0.4  # Several steps' blocks go in one call, since each call interrupts a CPU's step.
MAX_LOOKUP_S = 1.0
MAX_SNAPSHOTS = 3

TierEvents = EventStream[tuple[str, CacheEvent]]  # each with its tier's name


@dataclass(frozen=True, eq=False)
class TierSource:
    """One tier, as a place from which to load."""

    name: str
    index: int
    ranks: Ranks
    weights: ServedWeights

    async def load(self, blocks: Mapping[bytes, int]) -> list[bytes]:
        """Fills the blocks, by their keys, and returns the keys that it could. Never cancel it."""
        keys = self.weights.to_tier_keys(blocks)
        by_rank = await self.ranks.call_tiers(
            "load", tier=self.index, keys=keys, blocks=[*blocks.values()]
        )
        return list(itertools.compress(blocks, map(all, zip(*by_rank, strict=True))))


class Tiers:
    """Saves each block that enters the prefix cache to every tier that lacks it."""

    def __init__(
        self,
        *,
        engine: EngineClient,
        ranks: Ranks,
        weights: ServedWeights,
        block_bytes: int,
        events: TierEvents,
        telemetry: Telemetry,
        on_room: Callable[[], None] = lambda: None,
    ) -> None:
        """`block_bytes` are one rank's. `on_room` is called when saved blocks are given back."""
        self.sources = [
            TierSource(name=name, index=index, ranks=ranks, weights=weights)
            for index, name in enumerate(ranks.info.tiers)
        ]
        self._named = weights.to_tier_keys
        self.events, self._engine, self._ranks = events, engine, ranks
        self._telemetry, self._on_room = telemetry, on_room
        self._piece_blocks = min(SAVE_BLOCKS, max(1, SAVE_BYTES // block_bytes))
        self._clock = asyncio.get_running_loop().time
        self._has_fallen_behind = False
        for source in self.sources:
            telemetry.add_tier(source.name)
        self._saving = asyncio.create_task(self._save_all()) if self.sources else None

    async def lookup(self, keys: Sequence[bytes]) -> dict[TierSource, list[bytes]]:
        """The keys that each tier holds, nearest tier first."""
        if not (self.sources and keys):
            return {}
        try:
            async with asyncio.timeout(MAX_LOOKUP_S):
                by_rank = await self._ranks.call_tiers("lookup", keys=self._named(keys))
        except TimeoutError:
            log.debug("the cache tiers did not look up %d keys in time", len(keys))
            return {}
        if not by_rank:
            return {}
        return {
            source: list(itertools.compress(keys, map(all, zip(*found, strict=True))))
            for source, *found in zip(self.sources, *by_rank, strict=True)
        }

    async def find_prefixes(self, chain: Sequence[bytes]) -> dict[TierSource, list[bytes]]:
        """What each tier holds for these block hashes: blocks, and its last few whole snapshots."""
        prefix = self._engine.prefix
        found = await self.lookup(prefix.candidates(chain)) if self.sources else {}
        last = (prefix.snapshots_among(keys)[-MAX_SNAPSHOTS:] for keys in found.values())
        pages = [page for key in set[bytes]().union(*last) for page in prefix.state_keys(key)]
        with_pages = await self.lookup(pages)  # This also keeps a snapshot's pages equally old.
        return {source: found[source] + with_pages.get(source, []) for source in found}

    async def clear(self) -> None:
        """Call it after flushing the prefix cache, so that no older block is saved later."""
        if not self.sources:
            return
        await self.finish_saving()
        outcomes = await self._ranks.call_tiers("clear") or [["a rank is gone"] * len(self.sources)]
        causes = [*zip(*outcomes, strict=True)]
        for source, by_rank in zip(self.sources, causes, strict=True):
            if not any(by_rank):
                self.events.publish((source.name, CacheEvent("cleared", [])))
        if cause := next(filter(None, itertools.chain(*causes)), ""):
            raise RequestFailure(ERROR_REASON_INTERNAL, cause)

    def note_new_weights(self) -> None:
        """The entries stay until they are evicted, but no key reaches them now."""
        for source in self.sources:
            self.events.publish((source.name, CacheEvent("cleared", [])))

    async def finish_saving(self) -> None:
        """Waits for the blocks that the engine has offered so far."""
        if self._saving:
            self._engine.saves.put_nowait(done := asyncio.Event())
            await done.wait()

    async def _save_all(self) -> None:
        saves = self._engine.saves
        while True:
            offers = [first := await saves.get()]
            if isinstance(first, tuple) and saves.empty() and self._may_gather(first[1]):
                await asyncio.sleep(GATHER_S)
            offers += [saves.get_nowait() for _ in range(saves.qsize())]
            if steps := [it for it in offers if isinstance(it, tuple)]:
                await self._save(steps[0][0], [output for _, output in steps])
            for offer in offers:
                if isinstance(offer, asyncio.Event):
                    offer.set()

    def _may_gather(self, output: EngineOutput) -> bool:
        has_room = self._engine.stats.blocks_used < self._engine.config.num_blocks / 2
        return has_room and len(output.to_save) < self._piece_blocks

    async def _save(self, offered_at: float, outputs: list[EngineOutput]) -> None:
        pairs = (pair for output in outputs for pair in output.to_save.items())
        while piece := list(itertools.islice(pairs, self._piece_blocks)):
            if self._clock() - offered_at < MAX_SAVE_WAIT_S:
                await self._save_piece(dict(piece))
            else:
                self._note_unsaved(len(piece))
            self._engine.send(Saved([block for _, block in piece]))
            self._on_room()
        for it in (retained for output in outputs for retained in output.retained):
            if self._clock() - offered_at < 2 * MAX_SAVE_WAIT_S:
                retention = {"priority": it.priority, "duration_s": it.duration_s}
                await self._ranks.call_tiers("retain", keys=self._named(it.keys), **retention)

    async def _save_piece(self, blocks: Mapping[bytes, int]) -> None:
        by_rank = await self._ranks.call_tiers(
            "save", keys=self._named(blocks), blocks=[*blocks.values()]
        )
        for source, *saved in zip(self.sources, *by_rank, strict=True):
            if keys := list(itertools.compress(blocks, map(any, zip(*saved, strict=True)))):
                self._telemetry.saved_blocks.labels(source.name).inc(len(keys))
                self.events.publish((source.name, CacheEvent("stored", keys)))

    def _note_unsaved(self, blocks: int) -> None:
        self._telemetry.unsaved_blocks.inc(blocks)
        if not self._has_fallen_behind:
            self._has_fallen_behind = True
            log.info("saving KV has fallen behind, so some is skipped: see kv_unsaved_blocks_total")

"""Looks up a request's KV on the decode nodes and in the tiers, and picks what is worth loading."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from common.latency.costs import Work
from common.tasks import Tasks
from engine.kv_cache.block_pool import BlockHashes
from kvrelay.v1.decode_pb2 import LookUpCacheResponse
from load_balancer.node import Node
from prefill_server.request import Request
from prefill_server.reuse.nodes import NodeSource
from prefill_server.reuse.offer import KVOffer, KVSource
from prefill_server.routing.connections import Connections
from prefill_server.routing.context import RoutingContext
from serving.tiers.tiers import Tiers

NODE_PATIENCE_S = 0.25
# A load takes none of the engine's time, so it may take this much longer than computing would.
LOAD_SLACK_S = 0.05

Found = tuple[KVSource, Iterable[bytes]]


class KVFinder:
    def __init__(self, context: RoutingContext, connections: Connections, tiers: Tiers) -> None:
        self._context, self._connections, self._tiers = context, connections, tiers
        self._engine, self._prefix = context.engine, context.engine.prefix
        self._asking = Tasks()
        self._overdue = Counter[Node]()  # look-ups. A node is not asked again while it has one.

    async def look_up(self, request: Request, nodes: Iterable[Node], *, to_route: bool) -> KVOffer:
        """`to_route` asks the nodes even if this server has the whole prompt."""
        chains = self._chains(request)
        if not (chain := chains[0]):
            return KVOffer()
        lacks_some = self._prefix.count_resumable(chain, self._engine.is_cached) < len(chain)
        asked = filter(self._may_ask, nodes if lacks_some or to_route else ())
        sources = [NodeSource(it, self._connections.of(it), self._context) for it in asked]
        asking = {source: self._asking.spawn(source.look_up(chain)) for source in sources}
        keys = dict.fromkeys(key for it in chains for key in it) if self._tiers.sources else {}
        in_tiers: list[Found] = [*(await self._tiers.find_prefixes(list(keys))).items()]
        return self._offer(chain, in_tiers, answers=await self._answers(asking))

    def _chains(self, request: Request) -> list[Sequence[bytes]]:
        """For each distinct output, the hashes of the blocks that its prefill could skip."""
        size, readout = self._context.block_size, request.output.readout
        known, chains = request.block_keys(size), []
        for output in dict.fromkeys(map(tuple, request.output.unfinished_outputs().values())):
            tokens = [*request.prompt, *output]
            chain = BlockHashes(request.cache_extras, size, known).of(tokens) if output else known
            chains.append(chain[: (readout.first if readout else len(tokens) - 1) // size])
        return chains

    def _may_ask(self, node: Node) -> bool:
        """A draining node is asked too: its streams take their KV with them."""
        is_reachable = not node.why_unusable or (node.draining and self._connections.is_open(node))
        is_doubtful = node.why_suspect or node.stalled or self._overdue[node]
        return node.returns_cache and is_reachable and not is_doubtful

    async def _answers(
        self, asking: dict[NodeSource, asyncio.Future[LookUpCacheResponse]]
    ) -> dict[NodeSource, LookUpCacheResponse]:
        if asking:
            await asyncio.wait(asking.values(), timeout=NODE_PATIENCE_S)
        for source, task in asking.items():
            if not task.done():
                self._note_overdue(source.node, task)
        return {
            it: task.result() for it, task in asking.items() if task.done() and not task.cancelled()
        }

    def _note_overdue(self, node: Node, task: asyncio.Future[LookUpCacheResponse]) -> None:
        def answered(_: object) -> None:
            self._overdue -= Counter([node])

        self._overdue[node] += 1
        task.add_done_callback(answered)

    def _offer(
        self,
        chain: Sequence[bytes],
        in_tiers: list[Found],
        *,
        answers: dict[NodeSource, LookUpCacheResponse],
    ) -> KVOffer:
        """Prefers host memory, then a node's pool, then this server's stores, then a node's."""
        able = [source for source in answers if source.connection.link_set.returns]

        def best_node(field: str) -> list[Found]:
            counts = {it: min(getattr(answers[it], field), len(chain)) for it in able}
            best = max(able, key=lambda it: (counts[it], -it.node.requests), default=None)
            return [(best, self._prefix.needed(chain, counts[best]))] if best else []

        near = [found for found in in_tiers if found[0].name == "host"]
        far = [found for found in in_tiers if found[0].name != "host"]
        offer = KVOffer()
        count = self._count(chain, offer.sources)
        for source, keys in (*near, *best_node("blocks"), *far, *best_node("blocks_with_tiers")):
            sources = dict.fromkeys(keys, source) | offer.sources
            more = self._count(chain, sources) if len(sources) > len(offer.sources) else count
            if more == count or self._is_faster_to_load(source, chain, range(count, more)):
                offer.sources, count = sources, more
        stored = self._count(chain, {key for _, keys in in_tiers for key in keys}, local=False)
        size = self._context.block_size
        offer.tokens = count * size
        offer.tokens_without_nodes = min(count, stored) * size
        # What a node has only in a store that this server has too is no reason to go there.
        offer.held = {
            source.node: it.blocks_with_tiers if it.blocks_with_tiers > stored else it.blocks
            for source, it in answers.items()
        }
        return offer

    def _count(self, chain: Sequence[bytes], keys: Collection[bytes], local: bool = True) -> int:
        is_cached = self._engine.is_cached
        return self._prefix.count_resumable(
            chain, lambda it: it in keys or (local and is_cached(it))
        )

    def _is_faster_to_load(self, source: KVSource, chain: Sequence[bytes], gained: range) -> bool:
        context, size = self._context, self._context.block_size
        needed = set(self._prefix.needed(chain, gained.stop))
        blocks = len(needed.difference(self._prefix.needed(chain, gained.start)))
        work = Work.of_prompt(gained.start * size, gained.stop * size)
        load_s = context.load_rates.seconds(source.name, blocks * context.block_bytes)
        return load_s <= self._engine.load.costs.step_s(work) + LOAD_SLACK_S

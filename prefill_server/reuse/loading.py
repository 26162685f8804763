"""Fills the blocks that the engine has reserved for a request's loadable prefix."""

import asyncio
from collections import defaultdict

from engine import messages
from prefill_server.reuse.offer import KVOffer, KVSource
from prefill_server.routing.context import RoutingContext

MAX_FAILURES = 2  # After so many incomplete loads, a request computes what it still lacks.


async def load_reserved(
    context: RoutingContext, offer: KVOffer, *, job_id: int, reserved: messages.Reserved
) -> bool:
    """True if every block was filled. Otherwise the job must be reserved again.

    What was filled enters the prefix cache either way, and the rest leaves the offer. The job must
    keep its blocks until this returns.
    """
    by_source = defaultdict[KVSource, dict[bytes, int]](dict)
    for key, block in reserved.to_load.items():
        by_source[offer.sources[key]][key] = block

    async def load(source: KVSource, blocks: dict[bytes, int]) -> list[bytes]:
        with context.load_rates.timing(source.name, len(blocks) * context.block_bytes):
            return await source.load(blocks)

    loads = await asyncio.gather(*(load(*pair) for pair in by_source.items()))
    filled = {key for keys in loads for key in keys}
    context.engine.send(messages.Commit(job_id, filled))
    tokens_a_block = reserved.loaded_blocks * context.block_size / len(reserved.to_load)
    for source, keys in zip(by_source, loads, strict=True):
        context.telemetry.loaded_tokens.labels(source.name).inc(round(len(keys) * tokens_a_block))
    if lost := reserved.to_load.keys() - filled:
        offer.failures += 1
        kept = offer.sources.items() if offer.failures < MAX_FAILURES else ()
        offer.sources = {key: source for key, source in kept if key not in lost}
    return not lost

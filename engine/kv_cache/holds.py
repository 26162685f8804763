"""Holds: cached blocks that a server keeps from eviction while it copies them in or out."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from engine.kv_cache.block_pool import BlockPool


@dataclass(frozen=True, slots=True)
class HeldBlocks:
    """Blocks by their keys."""

    cached: dict[bytes, int]
    empty: dict[bytes, int]  # to be loaded. They enter the prefix cache once they are.

    def commit(self, pool: BlockPool, keys: Collection[bytes]) -> None:
        for key, block in self.empty.items():
            if key in keys:
                pool.commit(block, key)

    def release(self, pool: BlockPool) -> None:
        pool.release([*self.cached.values(), *self.empty.values()])


def find_cached(pool: BlockPool, keys: Iterable[bytes]) -> dict[bytes, int]:
    return {key: block for key in keys if (block := pool.find(key)) is not None}

"""One TP rank's tiers, nearest first. Arguments and results are plain, so rank 0 can call them."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from serving.tiers.tier import Tier

ENTRY_KEY = re.compile(r"((?:[0-9a-f]{2})+)-\d+-\d+")


def entry_key(key: str, heads: range) -> str:
    """`key` is a block's, in hex. Ranks that hold the same KV heads share their entries."""
    return f"{key}-{heads.start}-{heads.stop}"


def block_keys(entry_keys: Iterable[str]) -> Iterator[bytes]:
    """Skips what is no entry's key, such as a stray file's name."""
    found = filter(None, map(ENTRY_KEY.fullmatch, entry_keys))
    return (bytes.fromhex(it[1]) for it in found)


@dataclass(frozen=True)
class RankTiers:
    tiers: Sequence[Tier] = ()
    heads: range = range(0)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        names = ("lookup", "load", "save", "retain", "clear")
        return {f"tiers.{name}": getattr(self, name) for name in names}

    async def lookup(self, keys: list[str]) -> list[list[bool]]:
        named = self._named(keys)
        return await asyncio.gather(*(tier.lookup(named) for tier in self.tiers))

    async def load(self, tier: int, keys: list[str], blocks: list[int]) -> list[bool]:
        return await self.tiers[tier].load(self._named(keys), blocks)

    async def save(self, keys: list[str], blocks: list[int]) -> list[list[bool]]:
        named = self._named(keys)
        return await asyncio.gather(*(tier.save(named, blocks) for tier in self.tiers))

    async def retain(self, keys: list[str], priority: int, duration_s: float) -> None:
        named = self._named(keys)
        await asyncio.gather(*(tier.retain(named, priority, duration_s) for tier in self.tiers))

    async def clear(self) -> list[str]:
        """For each tier, why it could not be cleared, or ""."""
        clearing = (tier.clear() for tier in self.tiers)
        return [str(it or "") for it in await asyncio.gather(*clearing, return_exceptions=True)]

    def _named(self, keys: list[str]) -> list[str]:
        return [entry_key(key, self.heads) for key in keys]

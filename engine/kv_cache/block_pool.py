"""Who holds which KV block, and which blocks are cached under which key. Touches no tensor."""

import copy
import hashlib
import heapq
import math
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from engine.messages import CacheKeyExtras

ORDINARY_PRIORITY = 50
EXPIRY_GRAIN_S = 0.25  # Retention is looked over no more often than this.

Change = Literal["stored", "removed", "cleared"]


def shared_blocks(prompt_tokens: int, block_size: int) -> int:
    """The blocks that all of a request's choices have in common, whatever their outputs."""
    return (prompt_tokens - 1) // block_size


def room_for_each(pool_blocks: int, block_size: int, prompt_tokens: int, choices: int) -> int:
    """The most tokens, the prompt's included, that each choice can have in an empty pool."""
    shared = min(pool_blocks, shared_blocks(prompt_tokens, block_size))
    return (shared + (pool_blocks - shared) // choices) * block_size


class BlockKeys:
    """The keys of a sequence's whole blocks. Each covers its origin and tokens, up to its end."""

    def __init__(self, cache_extras: CacheKeyExtras, block_size: int) -> None:
        self._block_size, self._images = block_size, cache_extras.images
        self._last = hashlib.sha256(b"salt:" + cache_extras.salt.encode()).digest()
        if cache_extras.adapter:
            self._last = hashlib.sha256(
                b"adapter:" + self._last + cache_extras.adapter.encode()
            ).digest()
        self._keys: list[bytes] = []

    def of(self, tokens: list[int]) -> list[bytes]:
        """`tokens` may only grow from one call to the next."""
        size = self._block_size
        for start in range(len(self._keys) * size, len(tokens) - size + 1, size):
            block = array("i", tokens[start : start + size]).tobytes()
            for first, digest in self._images:
                block += digest if start <= first < start + size else b""
            self._last = hashlib.sha256(b"block:" + self._last + block).digest()
            self._keys.append(self._last)
        return self._keys

    def fork(self) -> "BlockKeys":
        twin = copy.copy(self)
        twin._keys = self._keys.copy()
        return twin


class BlockPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.on_change: Callable[[Change, bytes], None] = lambda change, key: None
        self._holders = [0] * capacity
        self._blank = list(range(capacity))  # a heap: lowest first makes runs of neighbours
        # Blocks that are only cached, by priority. Within one, the least recent is first.
        self._idle: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._retained: dict[int, tuple[int, float]] = {}  # (priority, until)
        self._now, self._next_expiry = 0.0, math.inf

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def keys(self) -> list[bytes]:
        return list(self._block_of)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, shared: Sequence[int], new: int, spare: int = 0) -> list[int] | None:
        """Holds `shared` and `new` more blocks, or nothing if that leaves under `spare` free."""
        revived = {block for block in shared if not self._holders[block]}
        if len(revived) + new + spare > self.free:
            return None
        for block in revived:
            self._wake(block)
        blocks = [*shared, *sorted(self._take_unheld() for _ in range(new))]
        for block in blocks:
            self._holders[block] += 1
        self.used += len(revived) + new
        return blocks

    def commit(self, block: int, key: bytes) -> None:
        """Offers a whole, valid block to the prefix cache. It must never change afterwards."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            self.on_change("stored", key)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prompt's tail is evicted before the prefix that it is useless without.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self.used -= 1
                if block in self._key_of:
                    self._idle[self._priority(block)][block] = None
                else:
                    heapq.heappush(self._blank, block)

    def retain(self, blocks: Sequence[int], priority: int, duration_s: float) -> None:
        """Gives cached blocks a priority for a while, unless they have a higher one."""
        wish = (priority, self._now + duration_s)
        self._next_expiry = min(self._next_expiry, wish[1])
        for block in reversed(blocks):
            self._rank(block, max(wish, self._retained.get(block, wish)))

    def set_time(self, now: float) -> None:
        self._now = now
        if now >= self._next_expiry:
            for block in [block for block, wish in self._retained.items() if wish[1] <= now]:
                self._rank(block, None)
            soonest = min((until for _, until in self._retained.values()), default=math.inf)
            self._next_expiry = max(soonest, now + EXPIRY_GRAIN_S)

    def clear(self) -> int:
        """Empties the prefix cache, and returns how many blocks it had. Holders keep theirs."""
        count = len(self._key_of)
        self._blank += (block for idle in self._idle.values() for block in idle)
        heapq.heapify(self._blank)
        for table in (self._idle, self._block_of, self._key_of, self._retained):
            table.clear()
        self.on_change("cleared", b"")
        return count

    def _priority(self, block: int) -> int:
        return self._retained[block][0] if block in self._retained else ORDINARY_PRIORITY

    def _rank(self, block: int, wish: tuple[int, float] | None) -> None:
        if idle := not self._holders[block]:
            self._wake(block)
        if wish:
            self._retained[block] = wish
        else:
            del self._retained[block]
        if idle:
            self._idle[self._priority(block)][block] = None

    def _wake(self, block: int) -> None:
        priority = self._priority(block)
        del self._idle[priority][block]
        if not self._idle[priority]:
            del self._idle[priority]

    def _take_unheld(self) -> int:
        if self._blank:
            return heapq.heappop(self._blank)
        block = next(iter(self._idle[min(self._idle)]))
        self._wake(block)
        self._retained.pop(block, None)
        del self._block_of[key := self._key_of.pop(block)]
        self.on_change("removed", key)
        return block

"""Reference counts of KV blocks, and the prefix cache with its eviction. Touches no tensor."""

import contextlib
import copy
import hashlib
import math
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from engine.kv_cache.empty_runs import EmptyRuns
from engine.messages import CacheKeyExtras

DEFAULT_PRIORITY = 50
EXPIRY_GRAIN_S = 0.25  # the least time between two scans for expired retention
# An allocation evicts more blocks than it needs while that may give it runs of GOOD_RUN_BLOCKS.
# The prefix cache gives up at most MAX_EMPTY_SHARE of the pool for this.
GOOD_RUN_BLOCKS = 32
MAX_EMPTY_SHARE = 1 / 32

CacheChange = Literal["stored", "removed", "cleared"]
OnCacheChange = Callable[[CacheChange, bytes], None]


class BlockHashes:
    """The prefix cache's keys for a sequence's full blocks: a hash chain over extras and tokens."""

    def __init__(
        self, cache_extras: CacheKeyExtras, block_size: int, known: Sequence[bytes] = ()
    ) -> None:
        """`known` are the first keys, if they have been computed already."""
        self._block_size, self._images = block_size, cache_extras.images
        self._last = hashlib.sha256(b"salt:" + cache_extras.salt.encode()).digest()
        if cache_extras.adapter:
            self._last = hashlib.sha256(
                b"adapter:" + self._last + cache_extras.adapter.encode()
            ).digest()
        self._keys = list(known)
        self._last = self._keys[-1] if known else self._last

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

    def fork(self) -> "BlockHashes":
        forked = copy.copy(self)
        forked._keys = self._keys.copy()
        return forked


class BlockPool:
    def __init__(self, capacity: int, on_change: OnCacheChange = lambda change, key: None) -> None:
        self.capacity = capacity
        self.used = 0
        self.draft_kv_tokens: dict[int, int] = {}  # by block: see draft_index.py
        self._on_change = on_change
        self._ref_counts = [0] * capacity
        self._empty = EmptyRuns(capacity)
        self._max_spare_empty = int(capacity * MAX_EMPTY_SHARE)
        # Cached blocks that nobody holds, by priority. Each priority is in LRU order.
        self._evictable: dict[int, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._block_of: dict[bytes, int] = {}
        self.has = self._block_of.__contains__
        self._key_of: dict[int, bytes] = {}
        self._retained: dict[int, tuple[int, float]] = {}  # (priority, until)
        self._now, self._next_expiry = 0.0, math.inf

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def keys(self) -> list[bytes]:
        return list(self._block_of)

    def is_used(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    @contextlib.contextmanager
    def as_if_cached(self, blocks: Mapping[bytes, int]) -> Iterator[None]:
        """Lets `find` and `match` see blocks that are in use, and are about to be loaded."""
        self._block_of |= blocks
        try:
            yield
        finally:
            for key in blocks:
                del self._block_of[key]

    def take(
        self, shared: Sequence[int], new: int, spare: int = 0, *, after: int | None = None
    ) -> list[int] | None:
        """References `shared` and allocates `new` more. None if under `spare` would stay free.

        The new blocks lie in as few runs as it can manage, starting next to `after` if it can.
        """
        revived = {block for block in shared if not self._ref_counts[block]}
        if len(revived) + new + spare > self.free:
            return None
        for block in revived:
            self._unlist(block)
        blocks = [*shared, *self._allocate(new, after)] if new else list(shared)
        for block in blocks:
            self._ref_counts[block] += 1
        self.used += len(revived) + new
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a reference to blocks that are in use or cached."""
        self.take(blocks, new=0)

    def commit(self, block: int, key: bytes) -> None:
        """Adds a full, valid block to the prefix cache. It must never change afterwards."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            self._on_change("stored", key)

    def release(self, blocks: Sequence[int]) -> None:
        emptied = []
        # In reverse, so that a prompt's tail is evicted before the prefix that it depends on.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                self.used -= 1
                if block in self._key_of:
                    self._evictable[self._priority(block)][block] = None
                else:
                    emptied.append(block)
        self._empty.add(emptied)

    def retain(self, blocks: Sequence[int], priority: int, duration_s: float) -> None:
        """Sets cached blocks' eviction priority for a while, unless they have a higher one."""
        retention = (priority, self._now + duration_s)
        self._next_expiry = min(self._next_expiry, retention[1])
        for block in reversed(blocks):
            self._set_retention(block, max(retention, self._retained.get(block, retention)))

    def set_time(self, now: float) -> None:
        self._now = now
        if now >= self._next_expiry:
            for block in [
                block for block, retention in self._retained.items() if retention[1] <= now
            ]:
                self._set_retention(block, None)
            soonest = min((until for _, until in self._retained.values()), default=math.inf)
            self._next_expiry = max(soonest, now + EXPIRY_GRAIN_S)

    def clear(self) -> int:
        """Empties the prefix cache, and returns how many blocks it had. Blocks in use stay."""
        count = len(self._key_of)
        self._empty.add([block for evictable in self._evictable.values() for block in evictable])
        for table in (self._evictable, self._block_of, self._key_of, self._retained):
            table.clear()
        self._on_change("cleared", b"")
        return count

    def _priority(self, block: int) -> int:
        return self._retained[block][0] if block in self._retained else DEFAULT_PRIORITY

    def _set_retention(self, block: int, retention: tuple[int, float] | None) -> None:
        if evictable := not self._ref_counts[block]:
            self._unlist(block)
        if retention:
            self._retained[block] = retention
        else:
            del self._retained[block]
        if evictable:
            self._evictable[self._priority(block)][block] = None

    def _unlist(self, block: int) -> None:
        priority = self._priority(block)
        del self._evictable[priority][block]
        if not self._evictable[priority]:
            del self._evictable[priority]

    def _allocate(self, count: int, after: int | None) -> list[int]:
        empty = self._empty
        while empty.blocks < count:
            self._evict(count - empty.blocks)
        # Blocks that are evicted early stay empty until their neighbours join them in a long run.
        # The limit on each call keeps its cost independent of the pool's size.
        limit = count + min(self._max_spare_empty, empty.blocks + GOOD_RUN_BLOCKS)
        while empty.blocks < limit and not empty.has_runs(count, min(count, GOOD_RUN_BLOCKS)):
            if not self._evictable or min(self._evictable) > DEFAULT_PRIORITY:
                break  # A retained block is evicted only when its room is needed.
            self._evict(min(limit - empty.blocks, GOOD_RUN_BLOCKS))
        blocks = empty.take(count, after)
        for block in blocks if self.draft_kv_tokens else ():
            self.draft_kv_tokens.pop(block, None)
        return blocks

    def _evict(self, count: int) -> None:
        """Empties up to `count` of the least recently used blocks of the lowest priority."""
        evictable = self._evictable[priority := min(self._evictable)]
        blocks = [evictable.popitem(last=False)[0] for _ in range(min(count, len(evictable)))]
        if not evictable:
            del self._evictable[priority]
        for block in blocks:
            self._retained.pop(block, None)
            del self._block_of[key := self._key_of.pop(block)]
            self._on_change("removed", key)
        self._empty.add(blocks)

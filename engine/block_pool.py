"""Who holds which KV block, and which blocks are cached under which key. Touches no tensor."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockKeys:
    """The keys of a sequence's whole blocks. Each covers the salt and every token up to its end."""

    def __init__(self, salt: str, block_size: int) -> None:
        self._block_size = block_size
        self._last = hashlib.sha256(b"salt:" + salt.encode()).digest()
        self._keys: list[bytes] = []

    def of(self, tokens: list[int]) -> list[bytes]:
        """`tokens` may only grow from one call to the next."""
        size = self._block_size
        for start in range(len(self._keys) * size, len(tokens) - size + 1, size):
            block = array("i", tokens[start : start + size]).tobytes()
            self._last = hashlib.sha256(b"block:" + self._last + block).digest()
            self._keys.append(self._last)
        return self._keys


class BlockPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._holders = [0] * capacity
        self._blank = list(range(capacity))  # a heap: lowest first makes runs of neighbours
        self._idle: OrderedDict[int, None] = OrderedDict()  # only cached; least recent first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.capacity - self.used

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
        revived = [block for block in shared if not self._holders[block]]
        if len(revived) + new + spare > self.free:
            return None
        for block in revived:
            del self._idle[block]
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

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prompt's tail is evicted before the prefix that it is useless without.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self.used -= 1
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    heapq.heappush(self._blank, block)

    def _take_unheld(self) -> int:
        if self._blank:
            return heapq.heappop(self._blank)
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block

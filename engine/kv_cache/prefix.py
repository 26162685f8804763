"""Which cached blocks let a sequence resume at a block boundary, wherever they are held.

A **chain** is a sequence's block hashes. Each cache group's block, and each page of a recurrent
state, has a key that is the chain's hash and a suffix.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from engine.kv_cache.groups import CacheGroups, first_block

Has = Callable[[bytes], bool]
HASH_BYTES = 32


def group_key(key: bytes, group: int) -> bytes:
    return key + bytes([group]) if group else key


class PrefixKeys:
    def __init__(self, groups: CacheGroups, block_size: int) -> None:
        self._windows, self._block_size = groups.windows, block_size
        self._pages = [bytes([len(groups)]) + it.to_bytes(4) for it in range(groups.state_blocks)]

    def state_keys(self, key: bytes) -> list[bytes]:
        """The keys of the snapshot at the end of the block with this hash."""
        return [key + page for page in self._pages]

    def count_full(self, chain: Sequence[bytes], has: Has) -> int:
        """The leading blocks that are held for every group of full attention."""
        count = len(chain)
        for group, window in enumerate(self._windows):
            if not window:
                keys = _of_group(chain[:count], group)
                count = len(list(itertools.takewhile(has, keys)))
        return count

    def count_resumable(self, chain: Sequence[bytes], has: Has) -> int:
        """How many leading blocks need no computing.

        Full attention needs all of them, a sliding window only the last, and recurrent layers a
        snapshot at their end.
        """
        count = self.count_full(chain, has)
        sliding = [pair for pair in enumerate(self._windows) if pair[1]]
        while True:
            while count and not all(has(chain[count - 1] + page) for page in self._pages):
                count -= 1
            missing = (
                index
                for group, window in sliding
                for index in reversed(range(self.first_needed(window, count), count))
                if not has(group_key(chain[index], group))
            )
            if (gap := next(missing, None)) is None:
                return count
            count = gap

    def needed(self, chain: Sequence[bytes], count: int) -> list[bytes]:
        """The keys of the blocks from which a sequence resumes after `count` blocks."""
        keys: list[bytes] = []
        for group, window in enumerate(self._windows):
            keys += _of_group(chain[self.first_needed(window, count) : count], group)
        return keys + self.state_keys(chain[count - 1]) if count else keys

    def candidates(self, chain: Iterable[bytes]) -> list[bytes]:
        """The keys to look up in a store. A snapshot's first page stands for all of it."""
        suffixes = [group_key(b"", group) for group in range(len(self._windows))] + self._pages[:1]
        return [key + suffix for key in chain for suffix in suffixes]

    def snapshots_among(self, candidates: Iterable[bytes]) -> list[bytes]:
        """The hashes of the blocks at whose ends they were taken."""
        return [key[:HASH_BYTES] for key in candidates if key[HASH_BYTES:] in self._pages[:1]]

    def first_needed(self, window: int, count: int) -> int:
        return first_block(window, count * self._block_size, self._block_size)


def _of_group(chain: Sequence[bytes], group: int) -> Iterable[bytes]:
    return (group_key(key, group) for key in chain) if group else chain

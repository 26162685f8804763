"""Which tokens have KV in the draft pool.

That pool has a block for each block of the main pool, under the same number. So a draft's KV is
allocated, shared, cached and evicted with the first cache group's, and needs no table of its own.
It may be missing or wrong at no cost but speed.
"""

from engine.kv_cache.block_pool import BlockPool
from engine.scheduler.sequence import Sequence


class DraftIndex:
    def __init__(self, pool: BlockPool, *, block_size: int, groups: int) -> None:
        self._pool, self._tokens = pool, pool.draft_kv_tokens
        self._block_size, self._groups = block_size, groups

    def count(self, sequence: Sequence) -> int:
        """Its leading tokens that have draft KV."""
        while (at := sequence.draft_blocks * self._groups) < len(sequence.blocks):
            if (tokens := self._tokens.get(sequence.blocks[at], 0)) < self._block_size:
                return sequence.draft_blocks * self._block_size + tokens
            sequence.draft_blocks += 1
        return sequence.draft_blocks * self._block_size

    def mark(self, sequence: Sequence, start: int, end: int) -> None:
        size = self._block_size
        for index in range(start // size, -(-end // size)):
            block, tokens = sequence.blocks[index * self._groups], min(size, end - index * size)
            self._tokens[block] = max(tokens, self._tokens.get(block, 0))

    def mark_received(self, sequence: Sequence) -> None:
        """For the blocks that a prefill server has filled, before they enter the prefix cache."""
        for start in range(0, length := len(sequence.tokens), self._block_size):
            if not self._pool.is_cached(sequence.blocks[start // self._block_size * self._groups]):
                self.mark(sequence, start, min(length, start + self._block_size))

    def empty_blocks(self, sequence: Sequence, end: int) -> list[int]:
        """The blocks without any draft KV, among the blocks of its first `end` tokens."""
        blocks = sequence.blocks[:: self._groups][
            sequence.draft_blocks : -(-end // self._block_size)
        ]
        return [block for block in blocks if block not in self._tokens]

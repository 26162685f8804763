"""Gives the pool's blocks to sequences and sessions, and takes them back."""

import itertools
from array import array

from engine.kv_cache.block_pool import ORDINARY_PRIORITY, BlockPool, shared_blocks
from engine.messages import BlockTable, Reserved
from engine.scheduler.sequence import Job, Sequence


class KVCacheManager:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.pool, self.block_size = BlockPool(blocks), block_size
        self._open_pins: set[int] = set()
        self._kept: dict[int, list[int]] = {}  # by keeper, the one used longest ago first

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached(self, sequence: Sequence, max_tokens: int) -> list[int]:
        return self.pool.match(sequence.keys.of(sequence.tokens)[: max_tokens // self.block_size])

    def admit(self, job: Job, receiving: bool, spare: int) -> Reserved | None:
        """Gives every sequence its blocks, or none of them any."""
        shared = shared_blocks(len(job.input.prompt), self.block_size)
        layouts = []  # (sequence, blocks from the cache, blocks from the stem, new blocks)
        for sequence in job.sequences.values():
            # Computing needs the logits of its last token, and of those that are read. Receiving
            # may share every whole block, and needs a slot for the token that follows.
            length = len(sequence.tokens)
            reusable = length if receiving else job.readout.first if job.readout else length - 1
            cached = self.cached(sequence, reusable)
            borrowed = 0 if sequence is job.stem else max(0, shared - len(cached))
            new = self.blocks_for(length + receiving) - len(cached) - borrowed
            layouts.append((sequence, cached, borrowed, new))
        from_cache = [block for _, cached, _, _ in layouts for block in cached]
        taken = self._take(from_cache, sum(new for *_, new in layouts), spare)
        if taken is None:
            return None
        fresh, stem, tables = iter(taken[len(from_cache) :]), layouts[0][0], []
        for sequence, cached, borrowed, new in layouts:
            self.pool.take(lent := stem.blocks[len(cached) : len(cached) + borrowed], 0)
            sequence.blocks.extend([*cached, *lent, *itertools.islice(fresh, new)])
            given, filled = len(cached) + borrowed, self.blocks_for(len(sequence.tokens))
            sequence.computed = given * self.block_size
            tables.append(
                BlockTable(sequence.choices[0], given, list(sequence.blocks[given:filled]))
            )
        return Reserved(tables, {key: list(it.blocks) for key, it in job.sequences.items()})

    def make_writable(self, sequence: Sequence, position: int) -> bool:
        """Sees that it alone holds the block for `position`. False if none can be had."""
        index, blocks = position // self.block_size, sequence.blocks
        if index < len(blocks) and not self.pool.is_shared(blocks[index]):
            return True
        if not (taken := self._take([], 1, spare=0)):
            return False
        if index < len(blocks):
            self.pool.release([blocks[index]])
            sequence.copy, blocks[index] = (blocks[index], taken[0]), taken[0]
        else:
            blocks.append(taken[0])
        return True

    def fork(self, parent: Sequence, choice: int, token: int) -> Sequence:
        """Shares all of its parent's blocks, until it writes to the last."""
        self.pool.take(parent.blocks, 0)
        return Sequence(
            *(parent.job, [choice], [*parent.tokens, token], parent.keys.fork()),
            blocks=array("i", parent.blocks),
            computed=parent.computed,
            matcher=parent.matcher and parent.matcher.fork(),
        )

    def advance(self, sequence: Sequence, computed: int) -> None:
        for index in range(sequence.computed // self.block_size, computed // self.block_size):
            self.pool.commit(sequence.blocks[index], sequence.keys.of(sequence.tokens)[index])
        sequence.computed = computed

    def leave_in_cache(self, sequence: Sequence) -> None:
        """Carries out a job's wishes for its blocks, as it ends."""
        job = sequence.job
        if not (job.input.retention or job.pin_id in self._open_pins):
            return
        cached = self.cached(sequence, len(sequence.tokens))
        for wish in job.input.retention:
            first = 0 if wish.priority > ORDINARY_PRIORITY else self.blocks_for(wish.start)
            blocks = cached[first : self.blocks_for(wish.end)]
            self.pool.retain(blocks, wish.priority, wish.duration_s)
        if job.pin_id is not None and job.pin_id in self._open_pins:
            self.pool.take(cached, 0)
            self.pool.release(self._kept.pop(job.pin_id, ()))
            self._kept[job.pin_id] = cached

    def open_pin(self, pin_id: int) -> None:
        self._open_pins.add(pin_id)

    def close_pin(self, pin_id: int) -> None:
        self._open_pins.discard(pin_id)
        self.pool.release(self._kept.pop(pin_id, ()))

    def flush(self) -> int:
        """Empties the prefix cache, and returns how many blocks it had."""
        while self._kept:
            self.pool.release(self._kept.popitem()[1])
        return self.pool.clear()

    def _take(self, shared: list[int], new: int, spare: int) -> list[int] | None:
        """A session's blocks go back to the cache rather than keep a request waiting."""
        while (blocks := self.pool.take(shared, new, spare)) is None and self._kept:
            if self.pool.free + sum(map(len, self._kept.values())) < new + spare:
                break  # It would wait all the same.
            self.pool.release(self._kept.pop(next(iter(self._kept))))
        return blocks

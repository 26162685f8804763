"""Allocates KV blocks to sequences and sessions, reusing those that the prefix cache has."""

import itertools
from array import array

from engine.kv_cache.block_pool import DEFAULT_PRIORITY, BlockPool, shared_blocks
from engine.messages import BlockTable, Reserved
from engine.scheduler.sequence import Job, Sequence


class KVCacheManager:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self.block_size = pool, block_size
        self._open_pins: set[int] = set()
        self._pinned: dict[int, list[int]] = {}  # blocks by pin id, least recently used first

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached(self, sequence: Sequence, max_tokens: int) -> list[int]:
        """The prefix cache's blocks for up to `max_tokens` of the sequence's first tokens."""
        return self.pool.match(sequence.keys.of(sequence.tokens)[: max_tokens // self.block_size])

    def admit(self, job: Job, *, receiving: bool, spare: int) -> Reserved | None:
        """Allocates blocks for all of a job's sequences, or for none."""
        shared = shared_blocks(len(job.input.prompt), self.block_size)
        layouts = []  # (sequence, blocks from the cache, blocks from the lead, new blocks)
        for sequence in job.sequences.values():
            # A prefill must compute the last token and any readout rows, to get their logits. A
            # receiving job can reuse every full block, but needs a slot for the next token too.
            length = len(sequence.tokens)
            reusable = length if receiving else job.readout.first if job.readout else length - 1
            cached = self.cached(sequence, reusable)
            borrowed = 0 if sequence is job.lead else max(0, shared - len(cached))
            new = self.blocks_for(length + receiving) - len(cached) - borrowed
            layouts.append((sequence, cached, borrowed, new))
        from_cache = [block for _, cached, _, _ in layouts for block in cached]
        taken = self._take(from_cache, sum(new for *_, new in layouts), spare)
        if taken is None:
            return None
        fresh, lead, tables = iter(taken[len(from_cache) :]), layouts[0][0], []
        for sequence, cached, borrowed, new in layouts:
            self.pool.share(lent := lead.blocks[len(cached) : len(cached) + borrowed])
            sequence.blocks.extend([*cached, *lent, *itertools.islice(fresh, new)])
            ready, filled = len(cached) + borrowed, self.blocks_for(len(sequence.tokens))
            sequence.num_computed_tokens = ready * self.block_size
            tables.append(
                BlockTable(sequence.choices[0], ready, list(sequence.blocks[ready:filled]))
            )
        return Reserved(tables, {key: list(it.blocks) for key, it in job.sequences.items()})

    def make_writable(self, sequence: Sequence, position: int) -> bool:
        """Gives `position` an unshared block, by copy-on-write. False if none is free."""
        index, blocks = position // self.block_size, sequence.blocks
        if index < len(blocks) and not self.pool.is_shared(blocks[index]):
            return True
        if not (taken := self._take([], 1, spare=0, after=blocks[index - 1] if index else None)):
            return False
        if index < len(blocks):
            self.pool.release([blocks[index]])
            sequence.copy, blocks[index] = (blocks[index], taken[0]), taken[0]
        else:
            blocks.append(taken[0])
        return True

    def fork(self, parent: Sequence, choice: int, token: int) -> Sequence:
        """A child with one more token. It shares its parent's blocks until it writes to one."""
        self.pool.share(parent.blocks)
        return Sequence(
            job=parent.job,
            choices=[choice],
            tokens=[*parent.tokens, token],
            keys=parent.keys.fork(),
            blocks=array("i", parent.blocks),
            num_computed_tokens=parent.num_computed_tokens,
            matcher=parent.matcher and parent.matcher.fork(),
        )

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Marks tokens as computed, and adds the blocks that are now full to the prefix cache."""
        for index in range(
            sequence.num_computed_tokens // self.block_size, num_computed_tokens // self.block_size
        ):
            self.pool.commit(sequence.blocks[index], sequence.keys.of(sequence.tokens)[index])
        sequence.num_computed_tokens = num_computed_tokens

    def leave_in_cache(self, sequence: Sequence) -> None:
        """Applies a job's cache retention and session pin, as it ends."""
        job = sequence.job
        if not (job.input.retention or job.pin_id in self._open_pins):
            return
        cached = self.cached(sequence, len(sequence.tokens))
        for retention in job.input.retention:
            # A block is useless without its prefix, so a raised priority starts at block 0.
            first = 0 if retention.priority > DEFAULT_PRIORITY else self.blocks_for(retention.start)
            blocks = cached[first : self.blocks_for(retention.end)]
            self.pool.retain(blocks, retention.priority, retention.duration_s)
        if job.pin_id is not None and job.pin_id in self._open_pins:
            self.pool.share(cached)
            self.pool.release(self._pinned.pop(job.pin_id, ()))
            self._pinned[job.pin_id] = cached

    def open_pin(self, pin_id: int) -> None:
        self._open_pins.add(pin_id)

    def close_pin(self, pin_id: int) -> None:
        self._open_pins.discard(pin_id)
        self.pool.release(self._pinned.pop(pin_id, ()))

    def flush(self) -> int:
        """Empties the prefix cache, and returns how many blocks it had."""
        while self._pinned:
            self.pool.release(self._pinned.popitem()[1])
        return self.pool.clear()

    def _take(
        self, shared: list[int], new: int, spare: int, after: int | None = None
    ) -> list[int] | None:
        """Unpins sessions, least recently used first, rather than keep a request waiting."""
        while (blocks := self.pool.take(shared, new, spare, after=after)) is None and self._pinned:
            if self.pool.free + sum(map(len, self._pinned.values())) < new + spare:
                break  # Unpinning all of them would not be enough.
            self.pool.release(self._pinned.pop(next(iter(self._pinned))))
        return blocks

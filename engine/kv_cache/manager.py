"""Allocates KV blocks to sequences and sessions, reusing those that the prefix cache has.

A sequence's `blocks` interleave its cache groups' tables: with n groups, group g's table is
`blocks[g::n]`.

A sliding window's group holds only the blocks that the next step needs. For a long prompt it gets
one step's worth, and each block that it frees pays for one further on. So that a block is sure to
become free, it enters the prefix cache only then, until the whole prompt has its blocks.
"""

import itertools
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import DEFAULT_PRIORITY, BlockPool
from engine.kv_cache.capacity import shared_blocks
from engine.kv_cache.groups import NO_BLOCK, first_block, working_blocks
from engine.kv_cache.holds import HeldBlocks, find_cached
from engine.kv_cache.prefix import PrefixKeys, group_key
from engine.kv_cache.states import StateManager
from engine.messages import BlockTable, Reserved, Retained
from engine.plan import Chunk
from engine.scheduler.sequence import Job, Sequence


@dataclass(frozen=True, kw_only=True)
class _TablePlan:
    """The parts of one group's table for one sequence, in order. The numbers count blocks."""

    skipped: int  # behind the window
    cached: list[int]
    borrowed: int  # from the job's lead
    new: int
    later: range  # a gap among the new blocks, counted from the first, to fill as the window slides

    @property
    def ready(self) -> int:
        return self.skipped + len(self.cached) + self.borrowed


class KVCacheManager:
    def __init__(self, pool: BlockPool, config: SchedulerConfig) -> None:
        self.pool, self.block_size = pool, config.block_size
        self._token_budget = config.token_budget
        self._windows, self._slides = config.groups.windows, config.groups.slides
        self.num_groups = len(self._windows)
        self._prefix = prefix = PrefixKeys(config.groups, config.block_size)
        self.states = StateManager(pool, config, prefix) if config.groups.state_blocks else None
        self.holds: dict[int, HeldBlocks] = {}  # by job id
        self._open_pins: set[int] = set()
        self._pinned: dict[int, list[int]] = {}  # blocks by pin id, least recently used first

    @property
    def reclaimable(self) -> int:
        """Blocks in use that are given up as soon as a request needs them."""
        return self.states.reclaimable if self.states else 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def count_cached(self, sequence: Sequence, loadable: Collection[bytes] = ()) -> int:
        """How many leading blocks of a prefill need no computing, if those keys are loaded."""
        has = self.pool.has
        chain = self._reusable(sequence)
        return self._prefix.count_resumable(
            chain, (lambda key: has(key) or key in loadable) if loadable else has
        )

    def hold(
        self, job_id: int, keys: Collection[bytes], *, loadable: Collection[bytes], spare: int
    ) -> HeldBlocks | None:
        """Holds those that are cached, and allocates for those that can be loaded."""
        cached = find_cached(self.pool, keys)
        missing = [key for key in keys if key not in cached and key in loadable]
        if (taken := self._take([*cached.values()], len(missing), spare)) is None:
            return None
        empty = dict(zip(missing, taken[len(cached) :], strict=True))
        # To make room, `_take` may have put a rolling snapshot in the cache under those keys.
        for key, block in find_cached(self.pool, missing).items():
            self.pool.release([empty.pop(key)])
            self.pool.share([block])
            cached[key] = block
        held = self.holds[job_id] = HeldBlocks(cached, empty)
        return held

    def release_hold(self, job_id: int) -> None:
        if held := self.holds.pop(job_id, None):
            held.release(self.pool)

    def admit(self, job: Job, *, receiving: bool, spare: int) -> Reserved | None:
        """Allocates blocks for all of a job's sequences, or for none.

        A prefill resumes after its `loadable` blocks, which the server then has to fill.
        """
        assert job.lead
        if not job.loadable:
            return self._allocate(job, receiving=receiving, spare=spare)
        shared, keys = shared_blocks(len(job.input.prompt), self.block_size), dict[bytes, None]()
        for sequence in job.sequences.values():
            count = self.count_cached(sequence, job.loadable)
            if sequence is job.lead or count >= shared:
                keys |= dict.fromkeys(self._prefix.needed(self._reusable(sequence), count))
        own_blocks = self.count_cached(job.lead)
        if not (held := self.hold(job.id, keys, loadable=job.loadable, spare=spare)):
            return None
        with self.pool.as_if_cached(held.empty):
            reserved = self._allocate(job, receiving=False, spare=spare)
        if not reserved:
            self.release_hold(job.id)
            return None
        loaded_blocks = reserved.cached_blocks - own_blocks
        return replace(reserved, to_load=held.empty, loaded_blocks=loaded_blocks)

    def _allocate(self, job: Job, *, receiving: bool, spare: int) -> Reserved | None:
        plans = {it: self._plan_tables(it, receiving=receiving) for it in job.sequences.values()}
        every_plan = list(itertools.chain(*plans.values()))
        from_cache = [block for plan in every_plan for block in plan.cached]
        new, states = sum(plan.new for plan in every_plan), None
        if self.states:
            ready = {sequence: by_group[0].ready for sequence, by_group in plans.items()}
            states = self.states.plan_admission(ready, receiving=receiving)
            from_cache += itertools.chain(*states.snapshots.values())
            new += states.new
        if (taken := self._take(from_cache, new, spare)) is None:
            return None
        fresh, lead, tables = iter(taken[len(from_cache) :]), next(iter(plans)), []
        for sequence, by_group in plans.items():
            columns = []
            for group, plan in enumerate(by_group):
                step, first = self.num_groups, plan.ready - plan.borrowed
                lent = lead.blocks[first * step + group : plan.ready * step : step]
                self.pool.share(lent)
                own = list(itertools.islice(fresh, plan.new))
                own[plan.later.start : plan.later.start] = [NO_BLOCK] * len(plan.later)
                columns.append([*[NO_BLOCK] * plan.skipped, *plan.cached, *lent, *own])
                unwritten = columns[-1][plan.ready : self.blocks_for(len(sequence.tokens))]
                tables.append(BlockTable(sequence.choices[0], plan.ready, unwritten, group))
            sequence.blocks.extend(itertools.chain(*zip(*columns, strict=True)))
            sequence.blocks_to_come = sum(len(plan.later) for plan in by_group)
            sequence.num_computed_tokens = min(plan.ready for plan in by_group) * self.block_size
        if self.states and states:
            self.states.admit(states, fresh)
            for it in plans:
                tables.append(BlockTable(it.choices[0], 0, list(it.state or ()), self.num_groups))
                if not receiving:
                    chain = it.keys.of(it.tokens)[: shared_blocks(len(it.tokens), self.block_size)]
                    branch = self._prefix.count_full(chain, self.pool.has)
                    self.states.want_snapshots(it, branch=branch)
        plan = every_plan[0]
        return Reserved(tables, cached_blocks=len(plan.cached) if receiving else plan.ready)

    def make_writable(self, sequence: Sequence, chunk: Chunk) -> bool:
        """Gives a decode unshared blocks, by copy-on-write. False if too few are free."""
        states = self.states
        if states and not states.make_writable(sequence, partial(self._take, [], spare=0)):
            return False
        blocks, groups = sequence.blocks, self.num_groups
        index = chunk.start // self.block_size * groups
        if index < len(blocks) and not self.pool.is_shared(blocks[index]):
            return True
        after = blocks[index - groups] if index else None
        if not (taken := self._take([], groups, spare=0, after=after)):
            return False
        self.pool.release(old := blocks[index : index + groups])
        chunk.copies = list(zip(old, taken, strict=False))
        if old and old[0] in self.pool.draft_kv_tokens:
            self.pool.draft_kv_tokens[taken[0]] = self.pool.draft_kv_tokens[old[0]]
        blocks[index : index + groups] = array("i", taken)
        return True

    def extend_draft(self, sequence: Sequence, chunk: Chunk, *, spare: int) -> bool:
        """Makes room for one more token of a decode, from free blocks only, until `roll_back`."""
        blocks, groups = sequence.blocks, self.num_groups
        is_full = (chunk.start + len(chunk.tokens)) // self.block_size * groups == len(blocks)
        taken = (
            self.pool.take((), new=groups, spare=spare, after=blocks[-groups]) if is_full else []
        )
        if taken is None:
            return False
        if self.states and not self.states.extend_draft(sequence, chunk, spare=spare):
            self.pool.release(taken)
            return False
        blocks.extend(taken)
        return True

    def roll_back(self, sequence: Sequence, end: int) -> None:
        """Drops the draft tokens from `end` on. Their slots in the last block are overwritten."""
        if self.states:
            self.states.roll_back(sequence, end)
        kept = self.blocks_for(end) * self.num_groups
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def fork(self, parent: Sequence, choice: int, token: int) -> Sequence:
        """A child with one more token. It shares its parent's blocks until it writes to one."""
        self.pool.share(self._held(parent))
        child = Sequence(
            job=parent.job,
            choices=[choice],
            tokens=[*parent.tokens, token],
            keys=parent.keys.fork(),
            blocks=array("i", parent.blocks),
            num_computed_tokens=parent.num_computed_tokens,
            matcher=parent.matcher and parent.matcher.fork(),
        )
        if self.states:
            self.states.fork(parent, child)
        return child

    def free(self, sequence: Sequence) -> None:
        if self.states:
            self.states.free(sequence)
        self.pool.release(self._held(sequence))

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Marks tokens as computed, caches the blocks that are now full, and slides the windows."""
        before, size = sequence.num_computed_tokens, self.block_size
        sequence.num_computed_tokens = num_computed_tokens
        if self.states:
            self.states.advance(sequence)
        if before // size == num_computed_tokens // size and not self._slides:
            return
        filled = range(before // size, num_computed_tokens // size)
        was_waiting = sequence.blocks_to_come
        if self._slides:
            self._slide(sequence, before)
        for group, window in enumerate(self._windows if filled or was_waiting else ()):
            if not (window and was_waiting):
                self._commit(sequence, group, filled)
            elif not sequence.blocks_to_come:
                self._commit(sequence, group, range(first_block(window, before, size), filled.stop))

    def leave_in_cache(self, sequence: Sequence) -> list[Retained]:
        """Applies a job's cache retention and session pin, as it ends."""
        job, retained = sequence.job, list[Retained]()
        if not (job.input.retention or job.pin_id in self._open_pins):
            return retained
        if self.states:
            self.states.release_rolling(sequence)
        chain = sequence.keys.of(sequence.tokens)
        for retention in job.input.retention:
            # A block is useless without its prefix, so a raised priority starts at block 0.
            first = 0 if retention.priority > DEFAULT_PRIORITY else self.blocks_for(retention.start)
            named = self._prefix.candidates(chain[first : self.blocks_for(retention.end)])
            for key in self._prefix.snapshots_among(filter(self.pool.has, named)):
                named += self._prefix.state_keys(key)
            found = find_cached(self.pool, named)
            self.pool.retain([*found.values()], retention.priority, retention.duration_s)
            retained.append(Retained([*found], retention.priority, retention.duration_s))
        if job.pin_id is not None and job.pin_id in self._open_pins:
            count = self._prefix.count_resumable(chain, self.pool.has)
            self.pool.share(cached := self.pool.match(self._prefix.needed(chain, count)))
            self.pool.release(self._pinned.pop(job.pin_id, ()))
            self._pinned[job.pin_id] = cached
        return retained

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

    def _plan_tables(self, sequence: Sequence, *, receiving: bool) -> list[_TablePlan]:
        job, length, size = sequence.job, len(sequence.tokens), self.block_size
        shared = shared_blocks(len(job.input.prompt), size)
        borrows_to = 0 if sequence is job.lead else shared
        lends = sequence is job.lead and len(job.sequences) > 1
        if receiving:
            # It can reuse any full block, and needs a slot for the next token too.
            reusable, resumes_at = length // size, self._window_end(sequence)
        else:
            reusable = self.count_cached(sequence)
            resumes_at = max(reusable, borrows_to) * size
        keys, plans = sequence.keys.of(sequence.tokens), []
        for group, window in enumerate(self._windows):
            skipped = first_block(window, resumes_at, size)
            cached = self._match(keys[skipped:reusable], group)
            ready = max(skipped + len(cached), borrows_to)
            missing, later = self.blocks_for(length + receiving) - ready, range(0)
            if window and not receiving:  # What the lead lends must be there from the start.
                end = self._prefix.first_needed(window, shared) - ready if lends else missing
                later = range(working_blocks(window, self._token_budget, size), end)
            plans.append(
                _TablePlan(
                    skipped=skipped,
                    cached=cached,
                    borrowed=ready - skipped - len(cached),
                    new=missing - len(later),
                    later=later,
                )
            )
        return plans

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        """The chain of the blocks that a prefill may skip."""
        job, size = sequence.job, self.block_size
        # It must compute the last token and any readout rows, to get their logits.
        count = (job.readout.first if job.readout else len(sequence.tokens) - 1) // size
        if sequence is job.lead and len(job.sequences) > 1 and (self._slides or self.states):
            count = min(count, shared_blocks(len(job.input.prompt), size))
        return sequence.keys.of(sequence.tokens)[:count]

    def _window_end(self, sequence: Sequence) -> int:
        """A decode node gets the window before this position, and all that follows it."""
        job = sequence.job
        if sequence is job.lead and len(job.sequences) > 1:
            return shared_blocks(len(job.input.prompt), self.block_size) * self.block_size
        return len(sequence.tokens)

    def _slide(self, sequence: Sequence, before: int) -> None:
        """Moves the blocks that fell behind a window to the prefix cache."""
        job, blocks, groups = sequence.job, sequence.blocks, self.num_groups
        position = sequence.num_computed_tokens
        if job.run and job.run.destination:  # Puts may be reading the blocks after this.
            position = min(position, self._window_end(sequence))
        for group, window in enumerate(self._windows):
            stop = first_block(window, position, self.block_size)
            if not (behind := range(first_block(window, before, self.block_size), stop)):
                continue
            self._commit(sequence, group, behind)
            places = slice(behind.start * groups + group, stop * groups, groups)
            free_before = self.pool.free
            self.pool.release([block for block in blocks[places] if block != NO_BLOCK])
            blocks[places] = array("i", [NO_BLOCK] * len(behind))
            if sequence.blocks_to_come:
                ahead = range(stop * groups + group, len(blocks), groups)
                gaps = (at for at in ahead if blocks[at] == NO_BLOCK)
                self._fill(sequence, list(itertools.islice(gaps, self.pool.free - free_before)))

    def _fill(self, sequence: Sequence, gaps: list[int]) -> None:
        taken = self.pool.take((), len(gaps))
        assert taken is not None
        for at, block in zip(gaps, taken, strict=True):
            sequence.blocks[at] = block
        sequence.blocks_to_come -= len(gaps)

    def _commit(self, sequence: Sequence, group: int, indices: range) -> None:
        keys = sequence.keys.of(sequence.tokens)
        for index in indices:
            if (block := sequence.blocks[index * self.num_groups + group]) != NO_BLOCK:
                self.pool.commit(block, group_key(keys[index], group))

    def _match(self, keys: Iterable[bytes], group: int) -> list[int]:
        return self.pool.match((group_key(key, group) for key in keys) if group else keys)

    def _held(self, sequence: Sequence) -> "array[int] | list[int]":
        return [it for it in sequence.blocks if it != NO_BLOCK] if self._slides else sequence.blocks

    def _take(
        self, shared: list[int], new: int, spare: int, after: int | None = None
    ) -> list[int] | None:
        """Gives up rolling snapshots, and then unpins sessions, rather than keep a request waiting.

        Sessions go least recently used first.
        """
        while (blocks := self.pool.take(shared, new=new, spare=spare, after=after)) is None:
            held_back = self.reclaimable + sum(map(len, self._pinned.values()))
            if not held_back or self.pool.free + held_back < new + spare:
                break  # Giving up all of them would not be enough.
            if self.states and self.reclaimable:
                self.states.reclaim()
            else:
                self.pool.release(self._pinned.pop(next(iter(self._pinned))))
        return blocks

"""Allocates the states of recurrent layers, and keeps snapshots of them in the prefix cache.

A sequence updates its own state in place, so it can resume only where a **snapshot** was taken.
A state is as large as thousands of tokens' KV, so snapshots are taken only at the block boundaries
where a later prompt is likely to resume, and only if the pool has room.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import BlockPool
from engine.kv_cache.capacity import shared_blocks
from engine.kv_cache.prefix import PrefixKeys
from engine.plan import Chunk, ChunkState, StateWrite
from engine.scheduler.sequence import Sequence

# A chat template may end a prompt with a few tokens, such as "<think>", that the next turn omits.
TEMPLATE_TAIL_TOKENS = 8
MIN_INTERVAL_BLOCKS = 64  # between the snapshots along a long prompt
# A prompt chunk writes its own state, and up to five snapshots: at an interval, a branch, the
# template's tail, the end and a hand-over. A draft token takes a write too, so at most five verify.
MAX_WRITES_PER_CHUNK = 6


@dataclass(slots=True)
class _Record:
    """What a sequence holds besides its own state. Positions count tokens."""

    source: "array[int] | None" = None  # a snapshot or a parent's state, for its next chunk to read
    wanted: set[int] = field(default_factory=set)  # where its prompt should leave snapshots
    handover: StateWrite | None = None  # the snapshot from which the job's other sequences resume
    reading: "array[int] | None" = None  # `source`, until that chunk has run
    writing: list[StateWrite] = field(default_factory=list)  # snapshots, until their chunk has run
    # While a draft is verified: the state before each of its tokens, and snapshots among them.
    before_drafts: list[StateWrite] = field(default_factory=list)
    draft_snapshots: list[StateWrite] = field(default_factory=list)


@dataclass(slots=True)
class _Rolling:
    """A decoding sequence's latest snapshot. It is overwritten, so it is not in the cache yet."""

    blocks: "array[int]"
    position: int


@dataclass(frozen=True, slots=True)
class StatePlan:
    """The blocks that a job's states need for it to be admitted."""

    resumes_at: dict[Sequence, int]  # in blocks
    snapshots: dict[Sequence, list[int]]  # from the prefix cache
    awaiting_lead: list[
        Sequence
    ]  # that resume from a state which the job's lead has yet to compute
    new: int


class StateManager:
    def __init__(self, pool: BlockPool, config: SchedulerConfig, prefix: PrefixKeys) -> None:
        self._pool, self._block_size = pool, config.block_size
        self._size, self._prefix = config.groups.state_blocks, prefix
        # So these snapshots add at most half to a prompt's share of the prefix cache.
        self._interval = max(MIN_INTERVAL_BLOCKS, 2 * self._size) * self._block_size
        self._records: dict[Sequence, _Record] = {}
        self._rolling: dict[Sequence, _Rolling] = {}
        self._unwritten_forks: set[Sequence] = set()

    @property
    def reclaimable(self) -> int:
        return len(self._rolling) * self._size

    @property
    def owed(self) -> int:
        """The blocks that forks need for their next step."""
        return len(self._unwritten_forks) * self._size

    def find(self, key: bytes) -> list[int]:
        """The snapshot taken at the end of the block with this key, if all of it is cached."""
        blocks = self._pool.match(self._prefix.state_keys(key))
        return blocks if len(blocks) == self._size else []

    def plan_admission(self, resumes_at: dict[Sequence, int], *, receiving: bool) -> StatePlan:
        snapshots = {
            sequence: self.find(sequence.keys.of(sequence.tokens)[count - 1])
            for sequence, count in resumes_at.items()
            if count and not receiving
        }
        awaiting_lead = [sequence for sequence, blocks in snapshots.items() if not blocks]
        new = (len(resumes_at) + bool(awaiting_lead)) * self._size
        return StatePlan(resumes_at, snapshots, awaiting_lead, new)

    def admit(self, plan: StatePlan, fresh: Iterator[int]) -> None:
        """The caller has referenced the plan's snapshots, and `fresh` has its new blocks."""
        for sequence in plan.resumes_at:
            sequence.state = array("i", itertools.islice(fresh, self._size))
            self._records[sequence] = _Record(array("i", plan.snapshots.get(sequence, ())) or None)
        if plan.awaiting_lead:
            lead, blocks = next(iter(plan.resumes_at)), array("i", fresh)
            position = plan.resumes_at[plan.awaiting_lead[0]] * self._block_size
            self._records[lead].handover = StateWrite(position, blocks)
            for waiting in plan.awaiting_lead:
                self._pool.share(blocks)
                self._records[waiting].source = blocks

    def want_snapshots(self, sequence: Sequence, *, branch: int) -> None:
        """`branch` is how many of its blocks an earlier prompt had too, such as a system prompt."""
        size, length = self._block_size, len(sequence.tokens)
        ends = (shared_blocks(it, size) for it in (length, length + 1 - TEMPLATE_TAIL_TOKENS))
        self._records[sequence].wanted = {count * size for count in (branch, *ends)}

    def fork(self, parent: Sequence, child: Sequence) -> None:
        assert parent.state
        self._pool.share(parent.state)
        self._records[child] = _Record(source=parent.state)
        self._unwritten_forks.add(child)

    def make_writable(self, sequence: Sequence, take: Callable[[int], list[int] | None]) -> bool:
        """Gives a fork a state of its own: its parent's, if no other fork has yet to read that."""
        if sequence.state:
            return True
        record = self._records[sequence]
        assert record.source
        if not self._pool.is_shared(record.source[0]):
            sequence.state, record.source = record.source, None
        elif taken := take(self._size):
            sequence.state = array("i", taken)
        else:
            return False
        self._unwritten_forks.remove(sequence)
        return True

    def plan_chunk(self, sequence: Sequence, chunk: Chunk, *, spare: int) -> ChunkState:
        """Snapshots take only blocks that leave `spare` free."""
        record, end, own = self._records[sequence], chunk.start + len(chunk.tokens), sequence.state
        assert own
        source = record.source or own
        if record.source:
            record.reading, record.source = record.source, None
        if sequence in sequence.job.prefilling:
            snapshots = self._prompt_snapshots(record, range(chunk.start + 1, end + 1), spare)
        elif end % self._block_size or sequence.job.input.beam_width:
            snapshots = []
        else:
            snapshots = self._roll(sequence, end, spare)
        return ChunkState(source, [*snapshots, StateWrite(end, own)])

    def extend_draft(self, sequence: Sequence, chunk: Chunk, *, spare: int) -> bool:
        """A state cannot be rewound, so the step keeps the one before each draft token."""
        assert chunk.state
        record, (*writes, (end, own)) = self._records[sequence], chunk.state.writes
        count = 1 if (end + 1) % self._block_size else 2
        if len(writes) + count >= MAX_WRITES_PER_CHUNK:
            return False
        if not (taken := self._pool.take((), new=count * self._size, spare=spare)):
            return False
        record.before_drafts.append(StateWrite(end, array("i", taken[: self._size])))
        writes.append(record.before_drafts[-1])
        if count == 2:
            record.draft_snapshots.append(StateWrite(end + 1, array("i", taken[self._size :])))
            writes.append(record.draft_snapshots[-1])
        chunk.state.writes = [*writes, StateWrite(end + 1, own)]
        return True

    def roll_back(self, sequence: Sequence, end: int) -> None:
        """Keeps the state at `end`, and the last snapshot up to there."""
        record = self._records[sequence]
        assert sequence.state
        for position, blocks in record.before_drafts:
            if position == end:
                sequence.state, blocks = blocks, sequence.state
            self._pool.release(blocks)
        for position, blocks in record.draft_snapshots:
            if position > end:
                self._pool.release(blocks)
                continue
            if older := self._rolling.get(sequence):
                self._pool.release(older.blocks)
            self._rolling[sequence] = _Rolling(blocks, position)
        record.before_drafts, record.draft_snapshots = [], []

    def advance(self, sequence: Sequence) -> None:
        """Call it when a chunk has run."""
        record = self._records[sequence]
        if record.reading:
            self._pool.release(record.reading)
            record.reading = None
        while record.writing:
            self._cache(sequence, *record.writing.pop(0))

    def release_rolling(self, sequence: Sequence) -> None:
        if not (rolling := self._rolling.pop(sequence, None)):
            return
        if rolling.position <= sequence.num_computed_tokens:
            self._cache(sequence, rolling.position, rolling.blocks)
        else:  # A step that has not completed is overwriting it.
            self._pool.release(rolling.blocks)

    def reclaim(self) -> None:
        """Leaves one sequence's rolling snapshot to the prefix cache, which may evict it."""
        self.release_rolling(next(iter(self._rolling)))

    def free(self, sequence: Sequence) -> None:
        self.release_rolling(sequence)
        self._unwritten_forks.discard(sequence)
        record = self._records.pop(sequence)
        drafts = (*record.before_drafts, *record.draft_snapshots)
        writes = (it.blocks for it in (*record.writing, *drafts, record.handover) if it)
        for blocks in (sequence.state, record.source, record.reading, *writes):
            self._pool.release(blocks or ())

    def _prompt_snapshots(self, record: _Record, positions: range, spare: int) -> list[StateWrite]:
        wanted = {*record.wanted, positions[-1] // self._interval * self._interval}
        if record.handover and record.handover.position in positions:
            wanted.discard(record.handover.position)
            record.writing.append(record.handover)
            record.handover = None
        for position in sorted((it for it in wanted if it in positions), reverse=True):
            if taken := self._pool.take((), new=self._size, spare=spare):
                record.writing.append(StateWrite(position, array("i", taken)))
        record.writing.sort()
        return record.writing

    def _roll(self, sequence: Sequence, position: int, spare: int) -> list[StateWrite]:
        if rolling := self._rolling.get(sequence):
            rolling.position = position
        elif taken := self._pool.take((), new=self._size, spare=spare):
            rolling = self._rolling[sequence] = _Rolling(array("i", taken), position)
        return [StateWrite(position, rolling.blocks)] if rolling else []

    def _cache(self, sequence: Sequence, position: int, blocks: "array[int]") -> None:
        key = sequence.keys.of(sequence.tokens)[position // self._block_size - 1]
        for block, page_key in zip(blocks, self._prefix.state_keys(key), strict=True):
            self._pool.commit(block, page_key)
        self._pool.release(blocks)

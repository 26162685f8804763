"""Decides who holds blocks and what each step computes. Plain data: no tensor, thread or clock."""

import heapq
from array import array
from dataclasses import dataclass, field

from engine.block_pool import BlockKeys, BlockPool
from engine.messages import (
    Command,
    Event,
    Evicted,
    Load,
    NoRoom,
    Park,
    Receive,
    Release,
    Reserve,
    Reserved,
    Run,
    Token,
)
from engine.plan import Chunk, Draw, Shipment, block_runs

# A prompt gets its turn, and so its blocks and its lease, when at most this many steps of work are
# ahead of it. Any sooner it would only hold memory, and miss a prefix that is about to be cached.
LOOKAHEAD_STEPS = 2


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: list[int]
    keys: BlockKeys
    arrived_at: float
    due: int = 0  # its rank among prompts, lowest first
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0  # leading tokens whose KV is in `blocks`
    shipped: int = 0  # leading blocks that the destination has, or has been sent
    generated: int = 0
    parked: bool = False
    run: Run | None = None


class Scheduler:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        max_sequences: int,
        step_tokens: int,
        stall_tokens: int | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self._block_size = block_size
        self.max_sequences = min(max_sequences, step_tokens)  # so that all can decode each step
        self.step_tokens = step_tokens
        self._stall_tokens = stall_tokens or step_tokens
        self._events: list[tuple[int, Event]] = []
        self._waiting: dict[int, Sequence] = {}
        self._holding: dict[int, Sequence] = {}
        self._prompts: dict[int, Sequence] = {}  # admitted, and not yet computed
        self._decoding: dict[int, Sequence] = {}
        # A heap of (due, id). An entry whose sequence has gone is dropped when it surfaces.
        self._admission_order: list[tuple[int, int]] = []

    def handle(self, command: Command) -> None:
        sequence_id = command.sequence_id
        match command:
            case Reserve():
                self._enqueue(self._new_sequence(command), command.resumed)
            case Receive():
                # Every whole block may be shared, and the token that follows needs a slot.
                sequence, length = self._new_sequence(command), len(command.tokens)
                if not self._admit(sequence, reusable=length, slots=length + 1):
                    self._events.append((sequence_id, NoRoom()))
            case Load():
                sequence = self._holding[sequence_id]
                self._advance(sequence, len(sequence.tokens))
            case Run():
                self._start(self._holding[sequence_id], command)
            case Park():
                self._holding[sequence_id].parked = True
            case Release():
                self._drop(sequence_id)

    def plan(self) -> list[Chunk]:
        """The next step: a token for each decoding sequence, then prompts up to the budget."""
        self._grow_or_evict()
        self._admit_waiting()
        chunks = [self._chunk(sequence, 1) for sequence in self._decoding.values()]
        budget = self.step_tokens - len(chunks)
        if chunks:  # Streams wait for this step, so it stays short.
            budget = min(budget, self._stall_tokens)
        for sequence in sorted(self._prompts.values(), key=lambda sequence: sequence.due):
            if sequence.run and budget:
                chunks.append(self._chunk(sequence, budget))
                budget -= len(chunks[-1].tokens)
        return chunks

    def plan_ahead(self, running: list[Chunk]) -> list[Chunk]:
        """The decode step after `running`, whose tokens are not known yet.

        It is empty while there are prompts, which it would delay, or if it could need an eviction.
        A sequence that `running` turns out to stop wastes its row.
        """
        self._admit_waiting()
        if self._prompts or self.pool.free < len(self._decoding):
            return []
        drawing = (chunk.sequence_id for chunk in running if chunk.draw)
        unknown = {sequence_id: -1 - row for row, sequence_id in enumerate(drawing)}
        chunks = []
        for sequence in self._decoding.values():
            run, ahead = sequence.run, int(sequence.id in unknown)
            assert run is not None
            start, position = sequence.computed + ahead, sequence.generated + ahead
            if position < run.sampling.max_tokens:
                self._grow(sequence, start + 1)
                tokens = [unknown.get(sequence.id, sequence.tokens[-1])]
                draw = Draw(run.sampling, run.choice, position)
                chunks.append(Chunk(sequence.id, tokens, start, sequence.blocks, draw))
        return chunks

    def complete(self, chunks: list[Chunk], sampled: list[int]) -> None:
        """Takes the result of the oldest plan: a token for each chunk that had a draw."""
        tokens = iter(sampled)
        for chunk in chunks:
            token = next(tokens) if chunk.draw else None
            if sequence := self._holding.get(chunk.sequence_id):
                if sequence.id in self._prompts and sequence.run and not sequence.run.probe:
                    self.prompt_tokens_computed += len(chunk.tokens)
                self._advance(sequence, chunk.start + len(chunk.tokens))
                if token is not None:
                    self._append(sequence, token)

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        return events

    def empty_copy(self) -> "Scheduler":
        return Scheduler(
            self.pool.capacity,
            self._block_size,
            self.max_sequences,
            self.step_tokens,
            self._stall_tokens,
        )

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _new_sequence(self, command: Reserve | Receive) -> Sequence:
        keys = BlockKeys(command.salt, self._block_size)
        return Sequence(command.sequence_id, list(command.tokens), keys, command.arrived_at)

    def _enqueue(self, sequence: Sequence, resumed: bool) -> None:
        """Ranks a prompt by when it would finish if it ran now, counted in prompt tokens.

        A short prompt overtakes a long one, but only until the engine has done as much as the
        long one needs.
        """
        cached = len(self.pool.match(sequence.keys.of(sequence.tokens))) * self._block_size
        work = len(sequence.tokens) - cached
        sequence.due = 0 if resumed else self.prompt_tokens_computed + work
        self._waiting[sequence.id] = sequence
        heapq.heappush(self._admission_order, (sequence.due, sequence.id))

    def _admit(self, sequence: Sequence, reusable: int, slots: int) -> bool:
        """Gives it blocks for `slots` tokens, the first `reusable` from the cache if they are."""
        if len(self._holding) >= self.max_sequences:
            return False
        shared = self.pool.match(sequence.keys.of(sequence.tokens)[: reusable // self._block_size])
        new = self.blocks_for(slots) - len(shared)
        # A block is left for each decoding sequence, or a newcomer would be evicted at once.
        blocks = self.pool.take(shared, new, spare=len(self._decoding))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.computed = len(shared) * self._block_size
        self._holding[sequence.id] = sequence
        self._events.append((sequence.id, Reserved(blocks, len(shared))))
        return True

    def _admit_waiting(self) -> None:
        while self._admission_order:
            if sequence := self._waiting.get(self._admission_order[0][1]):
                earlier = (it for it in self._prompts.values() if it.due <= sequence.due)
                ahead = sum(len(it.tokens) - it.computed for it in earlier if not it.parked)
                if ahead > LOOKAHEAD_STEPS * self.step_tokens:
                    return
                # The last token is always computed, because its logits are needed.
                length = len(sequence.tokens)
                if not self._admit(sequence, reusable=length - 1, slots=length):
                    return
                self._prompts[sequence.id] = self._waiting.pop(sequence.id)
            heapq.heappop(self._admission_order)

    def _start(self, sequence: Sequence, run: Run) -> None:
        sequence.run, sequence.generated, sequence.parked = run, run.generated, False
        if run.next_token is not None:
            sequence.tokens.append(run.next_token)
            self._decoding[sequence.id] = sequence
        if run.destination:
            sequence.shipped = run.destination.cached_blocks

    def _grow(self, sequence: Sequence, slots: int) -> bool:
        if slots <= len(sequence.blocks) * self._block_size:
            return True
        sequence.blocks.extend(blocks := self.pool.take((), 1) or ())
        return bool(blocks)

    def _grow_or_evict(self) -> None:
        for sequence in list(self._decoding.values()):
            while sequence.id in self._decoding and not self._grow(sequence, sequence.computed + 1):
                youngest = max(self._decoding.values(), key=lambda it: (it.arrived_at, it.id)).id
                self._drop(youngest)
                self._events.append((youngest, Evicted()))

    def _chunk(self, sequence: Sequence, most_tokens: int) -> Chunk:
        run, start = sequence.run, sequence.computed
        assert run is not None
        tokens = sequence.tokens[start : start + most_tokens]
        chunk, end = Chunk(sequence.id, tokens, start, sequence.blocks), start + len(tokens)
        if end == len(sequence.tokens):
            chunk.draw = Draw(run.sampling, run.choice, sequence.generated)
        if destination := run.destination:
            # A partial block goes once, with the last chunk.
            first, last = sequence.shipped, len(chunk.blocks)
            if not chunk.draw:
                last = end // self._block_size
            if last > first:
                skipped = destination.cached_blocks
                targets = destination.blocks[first - skipped : last - skipped]
                chunk.shipment = Shipment(
                    destination, block_runs(chunk.blocks[first:last], targets)
                )
                sequence.shipped = last
        return chunk

    def _advance(self, sequence: Sequence, computed: int) -> None:
        for index in range(sequence.computed // self._block_size, computed // self._block_size):
            self.pool.commit(sequence.blocks[index], sequence.keys.of(sequence.tokens)[index])
        sequence.computed = computed

    def _append(self, sequence: Sequence, token: int) -> None:
        run = sequence.run
        assert run is not None
        self._prompts.pop(sequence.id, None)
        sequence.tokens.append(token)
        sequence.generated += 1
        self.tokens_generated += not run.probe
        self._events.append((sequence.id, Token(token)))
        if run.destination:
            return  # Puts may still be reading its blocks: it keeps them until it is released.
        if token in run.sampling.stop_token_ids or sequence.generated >= run.sampling.max_tokens:
            self._drop(sequence.id)
        else:
            self._decoding[sequence.id] = sequence

    def _drop(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id, None)
        self._prompts.pop(sequence_id, None)
        self._decoding.pop(sequence_id, None)
        if sequence := self._holding.pop(sequence_id, None):
            self.pool.release(sequence.blocks)

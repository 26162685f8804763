"""Decides who holds blocks and what each step computes. Plain data: no tensor, thread or clock."""

import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator

from engine import messages
from engine.kv_cache.block_pool import shared_blocks
from engine.kv_cache.manager import KVCacheManager
from engine.messages import BeamCandidate, Command, Event, Reserve, Run, Token
from engine.plan import Chunk, SampleRequest
from engine.scheduler import beam_step
from engine.scheduler.sequence import Job, Sequence

# A prompt gets its turn, and so its blocks and its lease, when at most this many steps of work are
# ahead of it. Any sooner it would only hold memory, and miss a prefix that is about to be cached.
LOOKAHEAD_STEPS = 2
STEPS_A_PRIORITY = 2  # the head start that one level of priority gives a prompt
BY_ADAPTER = operator.attrgetter("adapter")  # Neighbouring rows read its weights together.
DUE_AT_ONCE = -(2**62)


class Scheduler:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        max_num_seqs: int,
        token_budget: int,
        max_stall_tokens: int | None = None,
    ) -> None:
        self.kv_cache = KVCacheManager(blocks, block_size)
        self.pool, self.block_size = self.kv_cache.pool, block_size
        self.prompt_tokens_computed = 0
        self.tokens_generated = 0
        self.max_num_seqs = min(max_num_seqs, token_budget)  # so that all can decode each step
        self.token_budget = token_budget
        self.waiting: dict[int, Job] = {}
        self.admitted: dict[int, Job] = {}
        self._num_sequences = 0
        self._max_stall_tokens = max_stall_tokens or token_budget
        self._events: list[tuple[int, Event]] = []
        self._prompts: dict[int, Job] = {}  # admitted, and not yet computed
        self._decoding: dict[Sequence, None] = {}
        # A heap of (due, id). An entry whose job has gone is dropped when it surfaces.
        self._admission_order: list[tuple[int, int]] = []

    def handle(self, command: Command) -> None:
        job_id = command.job_id
        match command:
            case Reserve():
                self._enqueue(command)
            case messages.Receive():
                (job := Job(job_id, command.input)).lay_out(self.block_size)
                if not self._admit(job, receiving=True):
                    self._events.append((job_id, messages.NoRoom()))
            case messages.PinSession():
                self.kv_cache.open_pin(job_id)
            case messages.Load():
                for sequence in self.admitted[job_id].sequences.values():
                    self.kv_cache.advance(sequence, len(sequence.tokens))
            case Run():
                self._start(self.admitted[job_id], command)
            case messages.Park():
                self.admitted[job_id].parked = True
            case messages.Stop():
                stopped = self._sequence(job_id, command.choice)
                if stopped and stopped in self._decoding and not stopped.job.input.beam_width:
                    self._end(stopped)
            case messages.Release():
                self.kv_cache.close_pin(job_id)
                self._drop(job_id)

    def plan(self) -> list[Chunk]:
        """The next step: a token for each decoding sequence, then prompts up to the budget."""
        self._grow_or_preempt()
        self._admit_waiting()
        chunks = [sequence.decode_chunk(sequence.tokens[-1]) for sequence in self._decoding]
        chunks.sort(key=BY_ADAPTER)
        budget, sampled = self.token_budget - len(chunks), self.max_num_seqs - len(chunks)
        if chunks:  # Streams wait for this step, so it stays short.
            budget = min(budget, self._max_stall_tokens)
        for sequence in self._runnable_prompts():
            if not (budget and sampled):
                break
            chunks.append(chunk := sequence.prompt_chunk(budget, sampled, self.block_size))
            budget, sampled = budget - len(chunk.tokens), sampled - len(chunk.sampled_rows)
        return chunks

    def plan_overlapped(self, running: list[Chunk]) -> list[Chunk]:
        """The decode step after `running`, whose tokens are not known yet.

        It is empty while there are prompts, which it would delay, if it could need an eviction, or
        if a draw needs more than the sampler. A sequence that `running` stops wastes its row.
        """
        self._admit_waiting()
        if self._prompts or self.pool.free < len(self._decoding):
            return []
        if not all(sequence.job.started.sampling.plain for sequence in self._decoding):
            return []
        drawing = (
            (chunk.job_id, request.choice) for chunk in running for request in chunk.sample_requests
        )
        unknown = {name: -1 - row for row, name in enumerate(drawing)}
        chunks = []
        for sequence in self._decoding:
            token = unknown.get((sequence.job.id, sequence.choices[0]), sequence.tokens[-1])
            ahead = int(token < 0)
            if sequence.generated + ahead < sequence.job.started.sampling.max_tokens:
                self.kv_cache.make_writable(sequence, sequence.computed + ahead)
                chunks.append(sequence.decode_chunk(token, ahead))
        return chunks

    def complete(self, chunks: list[Chunk], sampled: list[int]) -> None:
        """Takes the result of the oldest plan: a token for each of its draws."""
        tokens = iter(sampled)
        for chunk in chunks:
            sequence = self._sequence(chunk.job_id, chunk.choice)
            if sequence and sequence in self._decoding and chunk.sample_requests[0].sampling.plain:
                self._decode(sequence, chunk.sample_requests[0], next(tokens))
                continue
            drawn = list(zip(chunk.sample_requests, tokens, strict=False))
            if sequence:
                self.kv_cache.advance(sequence, chunk.start + len(chunk.tokens))
                if sequence in sequence.job.prompts:
                    self._note_prompt(sequence, chunk)
                if drawn:
                    self._take_tokens(sequence, drawn)

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        return events

    def uses(self, adapter: str) -> bool:
        jobs = (*self.waiting.values(), *self.admitted.values())
        return any(job.input.cache_extras.adapter == adapter for job in jobs)

    def empty_copy(self) -> "Scheduler":
        return Scheduler(
            self.pool.capacity,
            self.block_size,
            self.max_num_seqs,
            self.token_budget,
            self._max_stall_tokens,
        )

    def _sequence(self, job_id: int, choice: int) -> Sequence | None:
        job = self.admitted.get(job_id)
        return job.sequences.get(choice) if job and not job.rejected else None

    def _enqueue(self, command: Reserve) -> None:
        """Ranks a prompt by when it would finish if it ran now, counted in prompt tokens.

        A short or urgent prompt overtakes another, but only until the engine has done as much as
        the difference.
        """
        job = Job(command.job_id, command.input, command.readout, command.pin_id)
        job.lay_out(self.block_size)
        assert job.stem
        length = len(job.stem.tokens)
        cached = self.kv_cache.cached(job.stem, job.readout.first if job.readout else length)
        work = length - len(cached) * self.block_size
        work += command.priority * STEPS_A_PRIORITY * self.token_budget
        job.due = DUE_AT_ONCE if command.resumed else self.prompt_tokens_computed + work
        self.waiting[job.id] = job
        heapq.heappush(self._admission_order, (job.due, job.id))

    def _admit(self, job: Job, receiving: bool) -> bool:
        if self._num_sequences + job.num_sequences > self.max_num_seqs:
            return False
        # A block is left for each decoding sequence, or a newcomer would be evicted at once.
        if reserved := self.kv_cache.admit(job, receiving, spare=len(self._decoding)):
            self.admitted[job.id] = job
            self._num_sequences += job.num_sequences
            self._events.append((job.id, reserved))
        return bool(reserved)

    def _admit_waiting(self) -> None:
        while self._admission_order:
            if job := self.waiting.get(self._admission_order[0][1]):
                earlier = (it for it in self._prompts.values() if it.due <= job.due)
                ahead = sum(it.tokens_left for it in earlier if not it.parked)
                if ahead > LOOKAHEAD_STEPS * self.token_budget or not self._admit(job, False):
                    return
                job.prompts = list(job.sequences.values())
                self._prompts[job.id] = self.waiting.pop(job.id)
            heapq.heappop(self._admission_order)

    def _runnable_prompts(self) -> Iterator[Sequence]:
        for job in sorted(self._prompts.values(), key=lambda job: job.due):
            assert job.stem
            shared = shared_blocks(len(job.input.prompt), self.block_size) * self.block_size
            if job.run:
                yield from job.prompts if job.stem.computed >= shared else [job.stem]

    def _start(self, job: Job, run: Run) -> None:
        job.run, job.parked, loaded = run, False, list(job.sequences.values())
        for sequence in loaded:
            sequence.matcher = run.matcher and run.matcher.fork()
        if run.outputs is not None:
            parents = {tuple(it.tokens[len(job.input.prompt) :]): it for it in loaded}
            outputs = run.outputs.items()
            self._fork(job, loaded, [(parents[tuple(it[:-1])], n, it[-1]) for n, it in outputs])
        for sequence, total in zip(job.sequences.values(), run.beam_totals, strict=False):
            sequence.total = total

    def _grow_or_preempt(self) -> None:
        for sequence in list(self._decoding):
            while sequence in self._decoding:
                if self.kv_cache.make_writable(sequence, sequence.computed):
                    break
                jobs = (it.job for it in self._decoding)
                youngest = max(jobs, key=lambda job: (job.input.arrived_at, job.id)).id
                self._drop(youngest)
                self._events.append((youngest, messages.Preempted()))

    def _note_prompt(self, sequence: Sequence, chunk: Chunk) -> None:
        job = sequence.job
        if not job.started.probe:
            self.prompt_tokens_computed += len(chunk.tokens)
        if chunk.readout and chunk.readout.result:
            self._events.append((job.id, chunk.readout.result))
        if sequence.computed == len(sequence.tokens):
            job.prompts.remove(sequence)
            if not job.prompts:
                del self._prompts[job.id]
            if not chunk.sample_requests:
                self._events.append((job.id, messages.Computed()))
                self._drop(job.id)

    def _decode(self, sequence: Sequence, request: SampleRequest, token: int) -> None:
        """`_take_tokens` for the usual case, which is most of what a step costs the host."""
        self.kv_cache.advance(sequence, sequence.computed + 1)
        self._events.append((sequence.job.id, Token(token, request.choice)))
        self.tokens_generated += not sequence.job.started.probe
        if (
            token in request.sampling.stop_token_ids
            or request.position + 1 >= request.sampling.max_tokens
        ):
            self._end(sequence)
        else:
            sequence.tokens.append(token)

    def _take_tokens(self, sequence: Sequence, drawn: list[tuple[SampleRequest, int]]) -> None:
        job, run = sequence.job, sequence.job.started
        if error := next((request.error for request, _ in drawn if request.error), ""):
            return self._reject(job, error)
        if run.sampling.beam_width:
            return self._take_proposals(sequence, beam_step.propose(drawn[0][0], sequence.total))
        self._events += [
            (job.id, Token(token, request.choice, request.logprobs)) for request, token in drawn
        ]
        self.tokens_generated += 0 if run.probe else len(drawn)
        if run.destination:
            return  # Puts may still be reading its blocks: it keeps them until it is released.
        stops, last = run.sampling.stop_token_ids, sequence.generated + 1 >= run.sampling.max_tokens
        going_on = [
            (sequence, request.choice, token) for request, token in drawn if token not in stops
        ]
        if last or not going_on:
            self._end(sequence)
        elif len(drawn) > 1:
            self._fork(job, [sequence], going_on)
        else:
            sequence.tokens.append(drawn[0][1])
            self._decoding[sequence] = None

    def _take_proposals(self, beam: Sequence, proposals: list[BeamCandidate]) -> None:
        job = beam.job
        job.proposals[beam.choices[0]] = proposals
        if len(job.proposals) < len(job.sequences):
            return
        candidates = beam_step.select(
            itertools.chain(*job.proposals.values()), job.input.beam_width
        )
        job.proposals.clear()
        self._events.append((job.id, messages.BeamStep(candidates)))
        self.tokens_generated += len(candidates)
        if job.started.destination:
            return
        if not (going_on := [candidate for candidate in candidates if not candidate.ends]):
            return self._drop(job.id)
        children = [(job.sequences[it.parent], n, it.token_id) for n, it in enumerate(going_on)]
        self._fork(job, job.sequences.values(), children)
        for sequence, candidate in zip(job.sequences.values(), going_on, strict=True):
            sequence.total = candidate.total

    def _fork(
        self, job: Job, old: Iterable[Sequence], children: list[tuple[Sequence, int, int]]
    ) -> None:
        """Replaces sequences with new ones, each given as its parent, its choice and its token."""
        forks = [self.kv_cache.fork(*child) for child in children]
        for sequence in list(old):
            self._remove(sequence)
        for sequence in forks:
            job.sequences[sequence.choices[0]] = sequence
            self._decoding[sequence] = None

    def _reject(self, job: Job, cause: str) -> None:
        """Leaves its blocks, which puts may be reading, for its release."""
        self._events.append((job.id, messages.Rejected(cause)))
        self._prompts.pop(job.id, None)
        job.rejected = True
        for sequence in job.sequences.values():
            self._decoding.pop(sequence, None)

    def _end(self, sequence: Sequence) -> None:
        if len(sequence.job.sequences) > 1:
            self._remove(sequence)
        else:
            self._drop(sequence.job.id)

    def _remove(self, sequence: Sequence) -> None:
        del sequence.job.sequences[sequence.choices[0]]
        self._decoding.pop(sequence, None)
        self.pool.release(sequence.blocks)

    def _drop(self, job_id: int) -> None:
        self._prompts.pop(job_id, None)
        if job := self.admitted.pop(job_id, None):
            self._num_sequences -= job.num_sequences
            self.kv_cache.leave_in_cache(next(iter(job.sequences.values())))
            for sequence in list(job.sequences.values()):
                self._remove(sequence)
        if job := job or self.waiting.pop(job_id, None):
            job.sequences, job.prompts, job.stem = {}, [], None  # They refer back to it.

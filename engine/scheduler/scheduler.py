"""Continuous batching with chunked prefill and preemption. It uses no tensor, thread or clock.

Each step gives every decoding sequence one token, and spends the rest of its token budget on
prompts.
"""

import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from engine import messages
from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import BlockPool, OnCacheChange
from engine.kv_cache.capacity import shared_blocks
from engine.kv_cache.draft_index import DraftIndex
from engine.kv_cache.holds import find_cached
from engine.kv_cache.manager import KVCacheManager
from engine.messages import Event, JobCommand, Reserve, Run, Token
from engine.plan import GREEDY, Chunk, SampleRequest
from engine.sampling.params import Grammar, GrammarMatcher
from engine.scheduler import beam_step
from engine.scheduler.chunk_budget import ChunkBudget
from engine.scheduler.grammar_gate import GrammarGate
from engine.scheduler.overlap import RunningStep
from engine.scheduler.sequence import Job, Sequence

# A prompt is admitted, and so gets its blocks and its lease, when at most this many steps of work
# are ahead of it. Any sooner it would only hold memory, and miss a prefix about to be cached.
LOOKAHEAD_STEPS = 2
STEPS_PER_PRIORITY = 2  # One priority level counts as this many steps' token budget of prompt.
BY_ADAPTER = operator.attrgetter("adapter")  # Adjacent rows share one read of LoRA weights.
FRONT_OF_QUEUE = -(2**62)
NOTHING_RUNNING = RunningStep([], decoding=())


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        *,
        find_grammar: Callable[[int], Grammar | None] = lambda grammar_id: None,
        on_cache_change: OnCacheChange = lambda change, key: None,
        step_costs: Callable[[], StepCosts] = StepCosts,
    ) -> None:
        self.pool = BlockPool(config.num_blocks, on_cache_change)
        self.kv_cache = KVCacheManager(self.pool, config)
        self.draft_index = DraftIndex(
            self.pool, block_size=config.block_size, groups=len(config.groups)
        )
        self.block_size, self.max_num_seqs = config.block_size, config.max_num_seqs
        self.token_budget = config.token_budget
        self.prompt_tokens_computed = 0
        self.tokens_generated = self.draft_tokens_proposed = self.draft_tokens_accepted = 0
        self.waiting: dict[int, Job] = {}
        self.admitted: dict[int, Job] = {}
        self.retained: list[messages.Retained] = []  # since the engine last took them
        self.has_blocks_to_fill = False  # whether an untaken event gives a server blocks to write
        self._unsaved: set[int] = set()  # blocks that are held until the tiers have them
        self._num_sequences = 0
        self._config, self._find_grammar, self._step_costs = config, find_grammar, step_costs
        self._waiting_work = Work()
        self._events: list[tuple[int, Event]] = []
        self._prefilling: dict[int, Job] = {}  # admitted, and still in prefill
        self._decoding: dict[Sequence, None] = {}
        self._gates: dict[Job, GrammarGate] = {}  # of the running jobs that have a grammar
        # A heap of (virtual finish, id). An entry whose job has gone is dropped when it surfaces.
        self._admission_order: list[tuple[int, int]] = []

    def handle(self, command: JobCommand) -> None:
        """A command for a job that is gone is an error for that job alone."""
        if isinstance(command, messages.PinSession):
            return self.kv_cache.open_pin(command.pin_id)
        if isinstance(command, messages.UnpinSession):
            return self.kv_cache.close_pin(command.pin_id)
        if isinstance(command, messages.Saved):
            self._unsaved.difference_update(command.blocks)
            return self.pool.release(command.blocks)
        job_id = command.job_id
        match command:
            case messages.Hold():
                self._hold(command)
            case messages.Commit():
                if held := self.kv_cache.holds.get(job_id):
                    held.commit(self.pool, command.keys)
            case Reserve():
                self._enqueue(command)
            case messages.Receive():
                job = Job(job_id, command.input, is_remote=True)
                job.create_sequences(self.block_size)
                if not self._admit(job, receiving=True):
                    self._events.append((job_id, messages.NoRoom()))
            case messages.Adopt():
                self._prepare_prompt(
                    job := Job(job_id, command.input, is_remote=True), command.priority
                )
                if not self._admit(job, receiving=False):
                    self._events.append((job_id, messages.NoRoom()))
            case messages.Load() | Run() | messages.Park() if job_id not in self.admitted:
                cause = f"{type(command).__name__} came for a job that holds no blocks"
                self._events.append((job_id, messages.Rejected(cause)))
            case messages.Load():
                for sequence in self.admitted[job_id].sequences.values():
                    if command.has_draft_kv:
                        self.draft_index.mark_received(sequence)
                    self.kv_cache.advance(sequence, len(sequence.tokens))
            case Run():
                self._start(self.admitted[job_id], command)
            case messages.Park():
                self.admitted[job_id].parked = True
            case messages.Stop():
                found = self.admitted.get(job_id)
                stopped = found.sequences.get(command.choice) if found else None
                if stopped and stopped in self._decoding and not stopped.job.input.beam_width:
                    self._end(stopped)
            case messages.Release():
                self._drop(job_id)

    def request_masks(self) -> list[Future[None]]:
        """Starts on the next step's grammar masks. Call it before `plan` and `settle`."""
        updates = (
            gate.request_masks(
                [(it.matcher, it.tokens) for it in job.sequences.values() if it.matcher]
            )
            for job, gate in self._gates.items()
        )
        return [update for update in updates if update]

    def plan(self) -> list[Chunk]:
        """The next step: a token for each decoding sequence, then prompts up to the budget."""
        self._poll_gates()
        decodes = self._grow_or_preempt()
        self._admit_waiting(NOTHING_RUNNING)
        return self._with_prompts(decodes, NOTHING_RUNNING)

    def plan_overlapped(self, chunks: list[Chunk]) -> list[Chunk]:
        """Overlap scheduling: the step after `chunks`, whose tokens are not known yet.

        The plan is empty if it could need a preemption. `settle` it when `chunks` have completed.
        """
        running = RunningStep(chunks, decoding=self._decoding, with_grammar=self._gates)
        self._admit_waiting(running)
        starting, placeholders, decodes = running.starting(), running.placeholders, []
        if self.pool.free < self._spare_blocks() + len(starting) * self.kv_cache.num_groups:
            return []
        for sequence in self._without_late_masks([*self._decoding, *starting]):
            job, placeholder = sequence.job, placeholders.get(sequence, 0)
            if job in running.jobs_sitting_out or (placeholder and job.input.beam_width):
                continue
            has_decoded = sequence.used_chunk is not None
            if not (chunk := sequence.decode_chunk(placeholder)):
                continue
            is_writable = has_decoded and chunk.start % self.block_size  # It has begun that block.
            if is_writable or self.kv_cache.make_writable(sequence, chunk):
                decodes.append(chunk)
        return self._with_prompts(decodes, running)

    def settle(self, chunks: list[Chunk]) -> None:
        """Before an overlapped plan samples: voids the rows of ended sequences and late masks."""
        self._poll_gates()
        late = {job for job, gate in self._gates.items() if not gate.is_open}
        for chunk in chunks:
            sequence = chunk.sequence
            assert sequence
            if sequence.has_ended or (late and sequence.job in late and sequence in self._decoding):
                chunk.is_void, chunk.sample_requests = True, [GREEDY] * len(chunk.sample_requests)

    @property
    def runs_prompts(self) -> bool:
        return any(job.run for job in self._prefilling.values())

    def decoding_sequences(self, chunks: list[Chunk]) -> list[Sequence]:
        """The sequence of each chunk of a new plan, or none if it has a prompt."""
        sequences = [it for chunk in chunks if (it := self.sequence_of(chunk)) in self._decoding]
        return sequences if len(sequences) == len(chunks) else []

    def add_draft_token(self, sequence: Sequence, chunk: Chunk, token: int) -> bool:
        """Extends a planned decode, if free blocks allow it. No row need follow a stop token."""
        if token in sequence.job.run_command.sampling.stop_token_ids:
            return False
        if has_room := self.kv_cache.extend_draft(sequence, chunk, spare=self._spare_blocks()):
            sequence.add_draft_token(chunk, token)
        return has_room

    def complete(self, chunks: list[Chunk], sampled: list[int]) -> None:
        """Applies the result of the oldest plan: one token for each of its sample requests."""
        tokens, decoding = iter(sampled), self._decoding
        for chunk in chunks:
            requests, sequence = chunk.sample_requests, chunk.sequence
            if sequence in decoding and not (chunk.draft_tokens or chunk.is_void):
                self._decode(sequence, chunk, next(tokens))
                continue
            own = list(itertools.islice(tokens, len(requests)))
            if not (sequence := self.sequence_of(chunk)):
                continue
            if chunk.draft_tokens:
                self._verify(sequence, chunk, own)
                continue
            self.kv_cache.advance(sequence, chunk.start + len(chunk.tokens))
            self._note_prompt(sequence, chunk)
            if own:
                self._take_tokens(sequence, list(zip(requests, own, strict=True)))

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events, self.has_blocks_to_fill = self._events, [], False
        return events

    def hold_for_saving(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """Holds cached blocks until the tiers have saved them, unless decodes need the room."""
        cached, spare = find_cached(self.pool, keys), self._spare_blocks()
        held = {
            key: block
            for key, block in cached.items()
            if self.pool.take([block], new=0, spare=0 if self.pool.is_used(block) else spare)
        }
        self._unsaved.update(held.values())
        return held

    def load(self) -> EngineLoad:
        work, streams, context_tokens = self._waiting_work, 0, 0
        for job in self._prefilling.values():
            for it in job.prefilling:
                work = work.plus(Work.of_prompt(it.num_computed_tokens, len(it.tokens)))
        for job in self.admitted.values():
            if job.is_remote or (job.run and not job.run.destination):
                for it in job.sequences.values():
                    streams += (choices := len(it.choices))
                    context_tokens += choices * len(it.tokens)
        free_blocks = self.pool.free + self.kv_cache.reclaimable - self._spare_blocks()
        return EngineLoad(
            costs=self._step_costs(),
            work=work.plus(Work(streams=streams, context_tokens=context_tokens)),
            free_tokens=self._config.room_in(free_blocks) - self._waiting_work.prompt_tokens,
            free_sequences=self.max_num_seqs - self._num_sequences,
            token_budget=self.token_budget,
        )

    @property
    def is_idle(self) -> bool:
        """Whether no block is in use, except by the sessions' pins."""
        return not (self.waiting or self.admitted or self.kv_cache.holds or self._unsaved)

    def uses(self, adapter: str) -> bool:
        jobs = (*self.waiting.values(), *self.admitted.values())
        return any(job.input.cache_extras.adapter == adapter for job in jobs)

    def target_itl_s(self) -> float | None:
        targets = (job.input.target_itl_s for job in self.admitted.values())
        return min(filter(None, targets), default=None)

    def sequence_of(self, chunk: Chunk) -> Sequence | None:
        """None if it has ended since the chunk was planned, or the chunk is void."""
        sequence = chunk.sequence
        return sequence if sequence and not (sequence.has_ended or chunk.is_void) else None

    def _spare_blocks(self) -> int:
        """Kept free for the decoding sequences' next tokens, or a new job would be preempted."""
        states = self.kv_cache.states
        return len(self._decoding) * self.kv_cache.num_groups + (states.owed if states else 0)

    def _with_prompts(self, chunks: list[Chunk], running: RunningStep) -> list[Chunk]:
        """Completes a plan that has its decodes."""
        chunks.sort(key=BY_ADAPTER)
        if self._prefilling:
            chunks += self._plan_prompts(chunks, running)
        # States come last, so that no snapshot's blocks are reclaimed before its step.
        if states := self.kv_cache.states:
            spare = self._spare_blocks()
            for chunk in chunks:
                assert chunk.sequence
                chunk.state = states.plan_chunk(chunk.sequence, chunk, spare=spare)
        return chunks

    def _plan_prompts(self, decodes: list[Chunk], running: RunningStep) -> list[Chunk]:
        budget = ChunkBudget(
            self._config,
            decodes=decodes,
            costs=self._step_costs(),
            target_itl_s=self.target_itl_s(),
            expects_streams=any(job.expects_streams for job in self._prefilling.values()),
        )
        chunks = []
        for sequence in filter(running.may_continue, self._runnable_prompts()):
            start = sequence.num_computed_tokens + running.prompt_tokens(sequence)
            if not (max_tokens := budget.tokens_at(start)):
                break
            chunk = sequence.prompt_chunk(
                start=start,
                max_tokens=max_tokens,
                max_sampled=budget.logit_rows,
                block_size=self.block_size,
            )
            chunks.append(chunk)
            budget.spend(chunk)
        return chunks

    def _poll_gates(self) -> None:
        for job, gate in list(self._gates.items()):
            if error := gate.poll():
                self._reject(job, error)

    def _awaits_masks(self, job: Job) -> bool:
        return job in self._gates and not self._gates[job].is_open

    def _without_late_masks(self, sequences: list[Sequence]) -> list[Sequence]:
        return (
            [it for it in sequences if not self._awaits_masks(it.job)] if self._gates else sequences
        )

    def _enqueue(self, command: Reserve) -> None:
        job = Job(command.job_id, command.input, readout=command.readout, pin_id=command.pin_id)
        job.loadable = command.loadable
        self._prepare_prompt(job, command.priority)
        if command.front_of_queue:
            job.virtual_finish = FRONT_OF_QUEUE
        self.waiting[job.id] = job
        self._waiting_work = self._waiting_work.plus(job.queued_work)
        heapq.heappush(self._admission_order, (job.virtual_finish, job.id))

    def _dequeue(self, job_id: int) -> Job | None:
        if job := self.waiting.pop(job_id, None):
            self._waiting_work = self._waiting_work.minus(job.queued_work)
        return job

    def _prepare_prompt(self, job: Job, priority: int) -> None:
        """Creates a job's sequences, and orders it by when it would finish, in prompt tokens.

        So a shorter prompt overtakes a longer one, but cannot starve it: once the engine has
        computed as many tokens as their difference, newcomers queue behind the longer one.
        """
        job.create_sequences(self.block_size)
        assert job.lead
        length = len(job.lead.tokens)
        cached = self.kv_cache.count_cached(job.lead, job.loadable)
        job.queued_work = Work.of_prompt(cached * self.block_size, length)
        handicap = priority * STEPS_PER_PRIORITY * self.token_budget
        job.virtual_finish = self.prompt_tokens_computed + job.queued_work.prompt_tokens + handicap

    def _admit(self, job: Job, *, receiving: bool) -> bool:
        if self._num_sequences + job.num_sequences > self.max_num_seqs:
            return False
        if reserved := self.kv_cache.admit(job, receiving=receiving, spare=self._spare_blocks()):
            self.admitted[job.id] = job
            self._num_sequences += job.num_sequences
            self._events.append((job.id, reserved))
            self.has_blocks_to_fill |= receiving or bool(reserved.to_load)
            if not receiving:
                job.prefilling = list(job.sequences.values())
                self._prefilling[job.id] = job
        return bool(reserved)

    def _hold(self, command: messages.Hold) -> None:
        job_id, spare = command.job_id, self._spare_blocks()
        held = self.kv_cache.hold(job_id, command.keys, loadable=command.loadable, spare=spare)
        answer = messages.Held(held.cached, held.empty) if held else messages.NoRoom()
        self._events.append((job_id, answer))
        self.has_blocks_to_fill |= bool(held and held.empty)

    def _admit_waiting(self, running: RunningStep) -> None:
        passed = []
        while self._admission_order:
            job = self.waiting.get(self._admission_order[0][1])
            if job and job.loadable and self._is_being_loaded(job):
                passed.append(self._admission_order[0])
            elif job and self._is_due(job, running) and self._admit(job, receiving=False):
                self._dequeue(job.id)
            elif job:
                break
            heapq.heappop(self._admission_order)
        for entry in passed:
            heapq.heappush(self._admission_order, entry)

    def _is_due(self, job: Job, running: RunningStep) -> bool:
        ahead = sum(
            len(sequence.tokens) - sequence.num_computed_tokens - running.prompt_tokens(sequence)
            for it in self._prefilling.values()
            if it.virtual_finish <= job.virtual_finish and not (it.parked or self._awaits_masks(it))
            for sequence in it.prefilling
        )
        return ahead <= LOOKAHEAD_STEPS * self.token_budget

    def _is_being_loaded(self, job: Job) -> bool:
        """Whether another job is loading its prefix, which will then be a cache hit."""
        for job_id, held in self.kv_cache.holds.items():
            first, other = next(iter(held.empty), b""), self.admitted.get(job_id)
            if first in job.loadable and other and not (other.parked or self.pool.has(first)):
                return True
        return False

    def _runnable_prompts(self) -> Iterator[Sequence]:
        for job in sorted(self._prefilling.values(), key=lambda job: job.virtual_finish):
            assert job.lead
            shared = shared_blocks(len(job.input.prompt), self.block_size) * self.block_size
            if job.run and not self._awaits_masks(job):
                yield from job.prefilling if job.lead.num_computed_tokens >= shared else [job.lead]

    def _start(self, job: Job, run: Run) -> None:
        self.kv_cache.release_hold(job.id)
        loaded = list(job.sequences.values())
        if run.grammar_id is not None:
            if not (grammar := self._find_grammar(run.grammar_id)):
                return self._reject(job, "its grammar has been discarded")
            speculation = (
                None if run.destination or job.input.beam_width else self._config.speculation
            )
            self._gates[job] = GrammarGate(
                grammar(), len(job.input.prompt), speculation.max_tokens if speculation else 0
            )
            for sequence in loaded:
                sequence.matcher = GrammarMatcher()
        job.run, job.parked = run, False
        if run.outputs is not None:
            parents = {tuple(it.tokens[len(job.input.prompt) :]): it for it in loaded}
            outputs = run.outputs.items()
            self._fork(job, loaded, [(parents[tuple(it[:-1])], n, it[-1]) for n, it in outputs])
        for sequence, cum_logprob in zip(job.sequences.values(), run.beam_totals, strict=False):
            sequence.cum_logprob = cum_logprob

    def _grow_or_preempt(self) -> list[Chunk]:
        """Gives each decoding sequence a slot for its next token, preempting the latest jobs.

        Returns the decodes that have one. If blocks are about to be saved and freed, others wait.
        """
        decodes = []
        # Skip jobs with late grammar masks: a copy-on-write's source could be freed first.
        for sequence in self._without_late_masks(list(self._decoding)):
            while sequence in self._decoding and (chunk := sequence.decode_chunk()):
                if self.kv_cache.make_writable(sequence, chunk):
                    decodes.append(chunk)
                    break
                if not all(map(self.pool.is_shared, self._unsaved)):
                    break
                jobs = (it.job for it in self._decoding)
                latest = max(jobs, key=lambda job: (job.input.arrived_at, job.id)).id
                self._drop(latest)
                self._events.append((latest, messages.Preempted()))
        return [chunk for chunk in decodes if chunk.sequence in self._decoding]

    def _note_prompt(self, sequence: Sequence, chunk: Chunk) -> None:
        job = sequence.job
        if not job.run_command.probe:
            self.prompt_tokens_computed += len(chunk.tokens)
        if chunk.readout and chunk.readout.result:
            self._events.append((job.id, chunk.readout.result))
        if sequence.num_computed_tokens == len(sequence.tokens):
            job.prefilling.remove(sequence)
            if not job.prefilling:
                del self._prefilling[job.id]
            if not chunk.sample_requests:
                self._events.append((job.id, messages.Computed()))
                self._drop(job.id)

    def _decode(self, sequence: Sequence, chunk: Chunk, token: int) -> None:
        """A fast path of `_take_tokens`, since decodes are most of the host's work."""
        self.kv_cache.advance(sequence, chunk.start + 1)
        job, request = sequence.job, chunk.sample_requests[0]
        sampling = request.sampling
        if request.error or sampling.beam_width:
            return self._take_tokens(sequence, [(request, token)])
        self._events.append((job.id, Token(token, request.choice, request.logprobs)))
        self.tokens_generated += not (job.run and job.run.probe)
        if token in sampling.stop_token_ids or request.position + 1 >= sampling.max_tokens:
            self._end(sequence)
        else:
            sequence.tokens.append(token)
            sequence.used_chunk = None if chunk.copies else chunk

    def _verify(self, sequence: Sequence, chunk: Chunk, sampled: list[int]) -> None:
        """Takes the samples up to the first that differs from the draft, each as a decode would."""
        accepted = chunk.accepted(sampled)
        if not sequence.job.run_command.probe:
            self.draft_tokens_proposed += chunk.draft_tokens
            self.draft_tokens_accepted += accepted
        self.kv_cache.roll_back(sequence, chunk.start + accepted + 1)
        for sample in zip(chunk.sample_requests[: accepted + 1], sampled, strict=False):
            if sequence in self._decoding:
                self.kv_cache.advance(sequence, sequence.num_computed_tokens + 1)
                self._take_tokens(sequence, [sample])

    def _take_tokens(self, sequence: Sequence, samples: list[tuple[SampleRequest, int]]) -> None:
        job, run = sequence.job, sequence.job.run_command
        if error := next((request.error for request, _ in samples if request.error), ""):
            return self._reject(job, error)
        if run.sampling.beam_width:
            return self._take_beam_candidates(sequence, samples[0][0])
        self._events += [
            (job.id, Token(token, request.choice, request.logprobs)) for request, token in samples
        ]
        self.tokens_generated += 0 if run.probe else len(samples)
        if run.destination:
            return  # Puts may still be reading its blocks, so it keeps them until `Release`.
        stops, last = run.sampling.stop_token_ids, sequence.generated + 1 >= run.sampling.max_tokens
        continuing = [
            (sequence, request.choice, token) for request, token in samples if token not in stops
        ]
        if last or not continuing:
            self._end(sequence)
        elif len(samples) > 1:
            self._fork(job, [sequence], continuing)
        else:
            sequence.tokens.append(samples[0][1])
            self._decoding[sequence] = None

    def _take_beam_candidates(self, beam: Sequence, request: SampleRequest) -> None:
        job = beam.job
        job.sampled_beams.append((request, beam.cum_logprob))
        if len(job.sampled_beams) < len(job.sequences):
            return
        candidates = beam_step.select(job.sampled_beams, job.input.beam_width)
        job.sampled_beams.clear()
        self._events.append((job.id, messages.BeamStep(candidates)))
        self.tokens_generated += len(candidates)
        if job.run_command.destination:
            return
        if not (continuing := [candidate for candidate in candidates if not candidate.ends]):
            return self._drop(job.id)
        children = [(job.sequences[it.parent], n, it.token_id) for n, it in enumerate(continuing)]
        self._fork(job, job.sequences.values(), children)
        for sequence, candidate in zip(job.sequences.values(), continuing, strict=True):
            sequence.cum_logprob = candidate.total

    def _fork(
        self, job: Job, old: Iterable[Sequence], children: list[tuple[Sequence, int, int]]
    ) -> None:
        """Replaces the `old` sequences with children, each given as (parent, choice, token)."""
        forks = [self.kv_cache.fork(*child) for child in children]
        for sequence in list(old):
            self._remove(sequence)
        for sequence in forks:
            job.sequences[sequence.choices[0]] = sequence
            self._decoding[sequence] = None

    def _reject(self, job: Job, cause: str) -> None:
        """Stops a job. It keeps its blocks until `Release`, because puts may be reading them."""
        self._events.append((job.id, messages.Rejected(cause)))
        self._prefilling.pop(job.id, None)
        self._close_gate(job)
        for sequence in job.sequences.values():
            sequence.has_ended = True
            self._decoding.pop(sequence, None)

    def _close_gate(self, job: Job) -> None:
        if gate := self._gates.pop(job, None):
            gate.close()

    def _end(self, sequence: Sequence) -> None:
        if len(sequence.job.sequences) > 1:
            self._remove(sequence)
        else:
            self._drop(sequence.job.id)

    def _remove(self, sequence: Sequence) -> None:
        del sequence.job.sequences[sequence.choices[0]]
        sequence.has_ended, sequence.used_chunk = True, None  # breaks the reference cycle
        self._decoding.pop(sequence, None)
        self.kv_cache.free(sequence)

    def _drop(self, job_id: int) -> None:
        self.kv_cache.release_hold(job_id)
        self._prefilling.pop(job_id, None)
        if job := self.admitted.pop(job_id, None):
            self._num_sequences -= job.num_sequences
            self._close_gate(job)
            retained = self.kv_cache.leave_in_cache(next(iter(job.sequences.values())))
            self.retained += retained if self._config.saves_blocks else ()
            for sequence in list(job.sequences.values()):
                self._remove(sequence)
        if job := job or self._dequeue(job_id):
            job.sequences, job.prefilling, job.lead = {}, [], None  # breaks the reference cycles

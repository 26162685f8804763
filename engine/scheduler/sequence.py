"""The scheduler's record of a job and its sequences, and the chunk that each needs next."""

from array import array
from collections import abc
from dataclasses import dataclass, field

from common.latency.costs import Work
from engine.kv_cache.block_pool import BlockHashes
from engine.messages import InputEmbeddings, JobInput, PromptReadout, Run
from engine.plan import Chunk, ChunkReadout, PushChunk, SampleRequest, block_runs
from engine.sampling.params import GrammarMatcher


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One list of tokens and its KV. Choices that have not diverged yet share a sequence."""

    job: "Job"
    choices: list[int]  # The first one identifies the sequence.
    tokens: list[int]
    keys: BlockHashes
    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # see kv_cache/manager.py
    blocks_to_come: int = 0  # that its prompt will get as its sliding windows free others
    state: "array[int] | None" = None  # its recurrent layers' blocks: see kv_cache/states.py
    num_computed_tokens: int = 0  # whose KV is in `blocks`, or will be before its next chunk
    pushed_blocks: int = 0  # leading blocks that the destination has, or has been sent
    draft_blocks: int = 0  # leading blocks that are known to be full in the draft pool
    matcher: GrammarMatcher | None = None
    cum_logprob: float = 0.0  # a beam's cumulative logprob
    # A decode that has completed. Reusing it takes a quarter of the time of making a new one.
    used_chunk: Chunk | None = None
    has_ended: bool = False  # or its job has been rejected

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.input.prompt)

    @property
    def output_tokens_left(self) -> int:
        return self.job.run_command.sampling.max_tokens - self.generated

    def decode_chunk(self, placeholder: int = 0) -> Chunk | None:
        """The chunk for its next decode.

        With overlap scheduling, a negative `placeholder` stands for the token being sampled, and
        the result is None if that token reaches `max_tokens`.
        """
        job, tokens, run = self.job, self.tokens, self.job.run
        assert run
        start = len(tokens) - (not placeholder)
        position = start + 1 - len(job.input.prompt)
        if placeholder and position >= run.sampling.max_tokens:
            return None
        if chunk := self.used_chunk:
            self.used_chunk = None
            chunk.tokens[0], chunk.start = placeholder or tokens[-1], start
            chunk.sample_requests[0].position = position
            return chunk
        return Chunk(
            job_id=job.id,
            tokens=[placeholder or tokens[-1]],
            start=start,
            blocks=self.blocks,
            sample_requests=[self._sample_request(self.choices[0], position=position)],
            sequence=self,
            adapter=job.input.cache_extras.adapter,
        )

    def add_draft_token(self, chunk: Chunk, token: int) -> None:
        """Extends its decode's chunk by a row, which samples as if the draft had been output."""
        request = self._sample_request(self.choices[0], position=self.generated + len(chunk.tokens))
        if self.matcher:
            request.matcher = GrammarMatcher(mask=self.matcher.forced[chunk.draft_tokens][1])
        chunk.tokens.append(token)
        chunk.draft_tokens, request.draft = chunk.draft_tokens + 1, chunk.tokens[1:]
        chunk.sample_requests = [*chunk.sample_requests, request]

    def prompt_chunk(
        self, *, start: int, max_tokens: int, max_sampled: int, block_size: int
    ) -> Chunk:
        """The next piece of a chunked prefill. At most `max_sampled` of its rows need logits."""
        job, sampling = self.job, self.job.run_command.sampling
        if readout := job.readout:
            max_tokens = min(max_tokens, max(0, readout.first - start) + max_sampled)
        tokens = self.tokens[start : start + max_tokens]
        chunk = Chunk(job.id, tokens, start, self.blocks, sequence=self)
        chunk.adapter = job.input.cache_extras.adapter
        chunk.input_embeddings = [
            InputEmbeddings(max(0, at), it.rows[max(0, -at) : len(tokens) - at])
            for it in job.input.input_embeddings
            if -len(it.rows) < (at := it.start - start) < len(tokens)
        ]
        is_last = start + len(tokens) == len(self.tokens)
        if is_last and sampling.max_tokens:
            chunk.sample_requests = [
                self._sample_request(choice, position=self.generated) for choice in self.choices
            ]
        if readout:
            chunk.readout = self._readout_rows(readout, start, start + len(tokens))
        # A partial block is pushed only once, with the last chunk.
        end = start + len(tokens)
        last = -(-end // block_size) if is_last else end // block_size
        chunk.push_chunk = self._push_chunk(last, with_state=is_last)
        return chunk

    def _sample_request(self, choice: int, *, position: int) -> SampleRequest:
        return SampleRequest(
            sampling=self.job.run_command.sampling,
            choice=choice,
            position=position,
            history=self.tokens,
            matcher=self.matcher,
        )

    def _readout_rows(self, readout: PromptReadout, start: int, end: int) -> ChunkReadout | None:
        # A row gives the logprob of the next token, so the prompt's last row gives none.
        first = max(start, readout.first)
        end = min(end, len(self.tokens) - bool(readout.logprobs_params))
        if first >= end:
            return None
        next_tokens = self.tokens[first + 1 : end + 1]
        return ChunkReadout(range(first - start, end - start), readout.logprobs_params, next_tokens)

    def _push_chunk(self, last: int, *, with_state: bool) -> PushChunk | None:
        destination = self.job.run_command.destination
        if not destination:
            return None
        tables, runs = [it for it in destination.tables if it.choice == self.choices[0]], []
        draft_runs = []
        if self.state:
            targets = tables.pop().blocks
            runs += block_runs(self.state, targets) if with_state else []
        for table in tables:
            first, skipped = max(self.pushed_blocks, table.cached_blocks), table.cached_blocks
            if first < last:
                groups = len(tables)
                sources = self.blocks[first * groups + table.group : last * groups : groups]
                runs += (own := block_runs(sources, table.blocks[first - skipped : last - skipped]))
                draft_runs += own if destination.takes_draft_kv and not table.group else []
        self.pushed_blocks = last
        return PushChunk(destination.push_id, runs, draft_runs) if runs else None


@dataclass(slots=True, eq=False, weakref_slot=True)
class Job:
    id: int
    input: JobInput
    readout: PromptReadout | None = None
    pin_id: int | None = None
    loadable: abc.Collection[bytes] = ()
    virtual_finish: int = 0  # its place among the prompts, lowest first
    queued_work: Work = field(default_factory=Work)  # its prompt, while it waits for blocks
    is_remote: bool = False  # another server's request, which decodes here
    parked: bool = False
    run: Run | None = None
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by their first choice
    prefilling: list[Sequence] = field(default_factory=list)  # those still in prefill
    lead: Sequence | None = None  # computes the prompt blocks that all the sequences share
    sampled_beams: list[tuple[SampleRequest, float]] = field(default_factory=list)  # with totals

    @property
    def num_sequences(self) -> int:
        """The most sequences that it can have at once."""
        return max(len(self.input.outputs), self.input.beam_width)

    @property
    def expects_streams(self) -> bool:
        """Whether its prefill can add to an ITL: it resumes an output, or runs on a node."""
        return self.is_remote or (
            bool(self.input.target_itl_s) and any(self.input.outputs.values())
        )

    @property
    def run_command(self) -> Run:
        assert self.run is not None
        return self.run

    def create_sequences(self, block_size: int) -> None:
        """Creates one sequence for each distinct output."""
        by_output: dict[tuple[int, ...], list[int]] = {}
        for choice, output in self.input.outputs.items():
            by_output.setdefault(tuple(output), []).append(choice)
        keys = BlockHashes(self.input.cache_extras, block_size, self.input.block_keys)
        keys.of(self.input.prompt)
        for tokens, choices in by_output.items():
            sequence = Sequence(self, choices, [*self.input.prompt, *tokens], keys.fork())
            self.sequences[choices[0]] = sequence
        self.lead = next(iter(self.sequences.values()))

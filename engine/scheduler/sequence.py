"""What the scheduler knows of a job, and the chunks that its sequences need next."""

from array import array
from dataclasses import dataclass, field

from engine.kv_cache.block_pool import BlockKeys
from engine.messages import Given, Pick, Reading, Run, Work
from engine.plan import Chunk, Draw, Read, Shipment, block_runs
from engine.sampling.params import Guide


@dataclass(slots=True, eq=False)
class Sequence:
    """One list of tokens and its KV. Choices that have not diverged yet share a sequence."""

    job: "Job"
    choices: list[int]  # the first names it
    tokens: list[int]
    keys: BlockKeys
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0  # leading tokens whose KV is in `blocks`, or will be before it runs
    shipped: int = 0  # leading blocks that the destination has, or has been sent
    copy: tuple[int, int] | None = None  # due before its next chunk
    guide: Guide | None = None
    total: float = 0.0  # a beam's log probability

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.work.prompt)

    def decode_chunk(self, token: int, ahead: int = 0) -> Chunk:
        """`ahead` counts its tokens that the running step has yet to give."""
        job, choice, copy = self.job, self.choices[0], self.copy
        self.copy = None
        draw = Draw(job.started.sampling, choice, self.generated + ahead, self.tokens, self.guide)
        start, adapter = self.computed + ahead, job.work.origin.adapter
        return Chunk(job.id, [token], start, self.blocks, [draw], choice, copy, adapter=adapter)

    def prompt_chunk(self, most_tokens: int, most_sampled: int, block_size: int) -> Chunk:
        job, start, sampling = self.job, self.computed, self.job.started.sampling
        if reading := job.reading:
            most_tokens = min(most_tokens, max(0, reading.first - start) + most_sampled)
        tokens = self.tokens[start : start + most_tokens]
        chunk = Chunk(job.id, tokens, start, self.blocks, choice=self.choices[0])
        chunk.adapter = job.work.origin.adapter
        chunk.given = [
            Given(max(0, at), it.rows[max(0, -at) : len(tokens) - at])
            for it in job.work.given
            if -len(it.rows) < (at := it.start - start) < len(tokens)
        ]
        is_last = start + len(tokens) == len(self.tokens)
        if is_last and sampling.max_tokens:
            chunk.draws = [
                Draw(sampling, choice, self.generated, self.tokens, self.guide)
                for choice in self.choices
            ]
        if reading:
            chunk.read = self._read(reading, start, start + len(tokens))
        # A partial block goes once, with the last chunk.
        whole_blocks = len(self.blocks) if is_last else (start + len(tokens)) // block_size
        chunk.shipment = self._shipment(whole_blocks)
        return chunk

    def _read(self, reading: Reading, start: int, end: int) -> Read | None:
        # A row scores the token after it, so the prompt's last row has none to score.
        first, end = max(start, reading.first), min(end, len(self.tokens) - bool(reading.scoring))
        if first >= end:
            return None
        next_tokens = self.tokens[first + 1 : end + 1]
        return Read(range(first - start, end - start), reading.scoring, next_tokens)

    def _shipment(self, last: int) -> Shipment | None:
        destination = self.job.started.destination
        if not destination:
            return None
        table = destination.tables[self.choices[0]]
        first, skipped = max(self.shipped, table.cached_blocks), table.cached_blocks
        if last <= first:
            return None
        self.shipped, targets = last, table.blocks[first - skipped : last - skipped]
        return Shipment(destination.shipping, block_runs(self.blocks[first:last], targets))


@dataclass(slots=True, eq=False)
class Job:
    id: int
    work: Work
    reading: Reading | None = None
    keeper: int | None = None
    due: int = 0  # its rank among prompts, lowest first
    parked: bool = False
    rejected: bool = False
    run: Run | None = None
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by their first choice
    prompts: list[Sequence] = field(default_factory=list)  # not computed to their end yet
    stem: Sequence | None = None  # the one that computes the blocks that all share
    proposals: dict[int, list[Pick]] = field(default_factory=dict)  # by beam, for this step

    @property
    def seats(self) -> int:
        """How many sequences it may come to have."""
        return max(len(self.work.outputs), self.work.beam_width)

    @property
    def started(self) -> Run:
        assert self.run is not None
        return self.run

    @property
    def tokens_left(self) -> int:
        return sum(len(sequence.tokens) - sequence.computed for sequence in self.prompts)

    def lay_out(self, block_size: int) -> None:
        """Makes a sequence for each distinct output."""
        by_output: dict[tuple[int, ...], list[int]] = {}
        for choice, output in self.work.outputs.items():
            by_output.setdefault(tuple(output), []).append(choice)
        (keys := BlockKeys(self.work.origin, block_size)).of(self.work.prompt)
        for tokens, choices in by_output.items():
            sequence = Sequence(self, choices, [*self.work.prompt, *tokens], keys.fork())
            self.sequences[choices[0]] = sequence
        self.stem = next(iter(self.sequences.values()))

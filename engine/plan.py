"""One step's work, as the scheduler hands it to the worker."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.latency.costs import Work
from engine.kv_cache.layout import BlockRuns
from engine.messages import InputEmbeddings, PooledStates, PromptLogprobs
from engine.sampling.params import GrammarMatcher, Logprobs, LogprobsParams, SamplingParams

if TYPE_CHECKING:
    from engine.scheduler import sequence as scheduler

# One token for each sample request. While a GPU runs the step, a function that waits for them.
SampledTokens = list[int] | Callable[[], list[int]]
# Launches the sampling of a step whose forward pass has been launched. It reads the step's sample
# requests only now, so their histories and grammar masks can include the step before.
LaunchSampling = Callable[[], SampledTokens]


@dataclass(frozen=True, slots=True, kw_only=True)
class BeamCandidates:
    """The tokens that may extend one beam. As arrays, because a step has `beam_width` squared."""

    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float32]  # after penalties
    raw_logprobs: NDArray[np.float32]


@dataclass(slots=True)
class SampleRequest:
    """One token to sample. The worker fills in the last three fields."""

    sampling: SamplingParams
    choice: int
    position: int  # in the choice's output
    history: Sequence[int] = ()  # the prompt and the output, up to `draft`
    matcher: GrammarMatcher | None = None
    draft: Sequence[int] = ()  # the draft tokens that must be accepted for this sample to count

    logprobs: Logprobs | None = None
    candidates: BeamCandidates | None = None
    error: str = ""

    @property
    def prompt(self) -> list[int]:
        return list(self.history[: len(self.history) + len(self.draft) - self.position])

    @property
    def output(self) -> list[int]:
        return [*self.history[len(self.history) + len(self.draft) - self.position :], *self.draft]


GREEDY = SampleRequest(SamplingParams(max_tokens=1), choice=0, position=0)


@dataclass(slots=True)
class ChunkReadout:
    """Prompt rows whose logprobs or hidden states are wanted. The worker fills in `result`."""

    rows: range  # within the chunk
    logprobs_params: LogprobsParams | None
    next_tokens: list[int]

    result: PromptLogprobs | PooledStates | None = None


@dataclass(slots=True)
class PushChunk:
    """The blocks that a step pushes to a decode node, each layer as soon as it is written."""

    push_id: int
    runs: BlockRuns
    draft_runs: BlockRuns = field(default_factory=list)  # of the draft pool, after the step


class StateWrite(NamedTuple):
    """Where the recurrent layers' state goes, once it has taken in the tokens before `position`."""

    position: int
    blocks: "array[int]"


@dataclass(slots=True)
class ChunkState:
    source: "array[int]"  # the state before the chunk. It is not read at position 0.
    writes: list[StateWrite]  # in order. Only the last, at the chunk's end, may be to `source`.


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is one token, and then any draft tokens."""

    job_id: int
    tokens: list[int]  # -1 - n stands for the nth token that the running step will sample
    start: int
    blocks: "array[int]"  # its cache groups' block tables, interleaved
    sample_requests: Sequence[SampleRequest] = ()  # of the last row, or with a draft of each row
    sequence: "scheduler.Sequence | None" = None  # for the scheduler alone
    copies: Sequence[tuple[int, int]] = ()  # copy-on-write before the step: (source, target)
    readout: ChunkReadout | None = None
    push_chunk: PushChunk | None = None
    adapter: str = ""
    input_embeddings: Sequence[InputEmbeddings] = ()  # counted from the chunk's start
    state: ChunkState | None = None  # if the model has recurrent layers
    draft_tokens: int = 0
    is_void: bool = False  # a decode that overlap scheduling launched, whose token is dropped

    def accepted(self, sampled: list[int]) -> int:
        """How many draft tokens, from the first on, equal the samples before them."""
        count = self.draft_tokens
        return next((n for n in range(count) if self.tokens[n + 1] != sampled[n]), count)

    @property
    def sampled_rows(self) -> list[int]:
        """The rows whose logits or hidden states are used."""
        if self.draft_tokens:
            return list(range(len(self.tokens)))
        last = [len(self.tokens) - 1] if self.sample_requests else []
        return [*self.readout.rows, *last] if self.readout else last


def step_work(chunks: list[Chunk]) -> Work:
    """What the cost model knows of a step. Any chunk of one token counts as a decode."""
    lengths = [chunk.start for chunk in chunks if len(chunk.tokens) == 1]
    work = Work(streams=len(lengths), context_tokens=sum(lengths))
    for chunk in chunks if len(lengths) < len(chunks) else ():
        if chunk.draft_tokens:
            work = work.plus(Work.of_streams(1, chunk.start))
            work = work.plus(draft_work(chunk.start, chunk.draft_tokens))
        elif len(chunk.tokens) > 1:
            work = work.plus(Work.of_prompt(chunk.start, chunk.start + len(chunk.tokens)))
    return work


def draft_work(position: int, tokens: int = 1) -> Work:
    """A draft token is sampled as a decode is, but shares its sequence's read of the KV."""
    return Work(prompt_pairs=tokens * position, streams=tokens)


def block_runs(sources: "array[int]", targets: list[int]) -> BlockRuns:
    """Merges blocks that are adjacent in both pools into runs, each of which is one put."""
    runs: BlockRuns = []
    for source, target in zip(sources, targets, strict=True):
        if runs:
            first_source, first_target, count = runs[-1]
            if (source, target) == (first_source + count, first_target + count):
                runs[-1] = (first_source, first_target, count + 1)
                continue
        runs.append((source, target, 1))
    return runs

"""One step's work, as the scheduler hands it to the worker."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.kv_cache.push import KVPush, Runs
from engine.messages import InputEmbeddings, PooledStates, PromptLogprobs
from engine.sampling.params import GrammarMatcher, Logprobs, LogprobsParams, SamplingParams

# A token for each draw. A step that is still running gives a wait for them.
SampledTokens = list[int] | Callable[[], list[int]]


@dataclass(slots=True)
class SampleRequest:
    """All that fixes a token besides its logits, and what the worker finds besides the token."""

    sampling: SamplingParams
    choice: int
    position: int  # in the choice's output
    history: Sequence[int] = ()  # the prompt and the output
    matcher: GrammarMatcher | None = None

    logprobs: Logprobs | None = None
    candidates: Sequence[tuple[int, float, Logprobs | None]] = ()  # a beam's, with their logprobs
    error: str = ""

    @property
    def output(self) -> list[int]:
        return list(self.history[len(self.history) - self.position :])


@dataclass(slots=True)
class ChunkReadout:
    """Rows of a prompt whose scores or states are wanted, and what the worker finds of them."""

    rows: range  # within the chunk
    logprobs_params: LogprobsParams | None
    next_tokens: list[int]

    result: PromptLogprobs | PooledStates | None = None


@dataclass(slots=True)
class PushChunk:
    """Blocks to push as each layer finishes."""

    push: KVPush
    runs: Runs


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode step is a chunk of one token."""

    job_id: int
    tokens: list[int]  # -1 - n stands for the nth token that the running step will sample
    start: int
    blocks: "array[int]"
    sample_requests: Sequence[SampleRequest] = ()  # from the last token's logits
    choice: int = 0  # names its sequence within the job
    copy: tuple[int, int] | None = None  # a block to copy to another before the step
    readout: ChunkReadout | None = None
    push_chunk: PushChunk | None = None
    adapter: str = ""
    input_embeddings: Sequence[InputEmbeddings] = ()  # counted from the chunk's start

    @property
    def sampled_rows(self) -> list[int]:
        """Those whose logits or states are used."""
        last = [len(self.tokens) - 1] if self.sample_requests else []
        return [*self.readout.rows, *last] if self.readout else last


def block_runs(sources: "array[int]", targets: list[int]) -> Runs:
    """Joins blocks that are neighbours in both pools."""
    runs: Runs = []
    for source, target in zip(sources, targets, strict=True):
        if runs:
            first_source, first_target, count = runs[-1]
            if (source, target) == (first_source + count, first_target + count):
                runs[-1] = (first_source, first_target, count + 1)
                continue
        runs.append((source, target, 1))
    return runs

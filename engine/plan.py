"""One step's work, as the scheduler hands it to the worker."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.kv_cache.push import Runs, Shipping
from engine.messages import Given, Pooled, Scored
from engine.sampling.params import Guide, Sampling, Scores, Scoring

# A token for each draw. A step that is still running gives a wait for them.
Sampled = list[int] | Callable[[], list[int]]


@dataclass(slots=True)
class Draw:
    """All that fixes a token besides its logits, and what the worker finds besides the token."""

    sampling: Sampling
    choice: int
    position: int  # in the choice's output
    history: Sequence[int] = ()  # the prompt and the output
    guide: Guide | None = None

    scores: Scores | None = None
    candidates: Sequence[tuple[int, float, Scores | None]] = ()  # a beam's, with their logprobs
    error: str = ""

    @property
    def output(self) -> list[int]:
        return list(self.history[len(self.history) - self.position :])


@dataclass(slots=True)
class Read:
    """Rows of a prompt whose scores or states are wanted, and what the worker finds of them."""

    rows: range  # within the chunk
    scoring: Scoring | None
    next_tokens: list[int]

    result: Scored | Pooled | None = None


@dataclass(slots=True)
class Shipment:
    """Blocks to push as each layer finishes."""

    shipping: Shipping
    runs: Runs


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode step is a chunk of one token."""

    job_id: int
    tokens: list[int]  # -1 - n stands for the nth token that the running step will sample
    start: int
    blocks: "array[int]"
    draws: Sequence[Draw] = ()  # from the last token's logits
    choice: int = 0  # names its sequence within the job
    copy: tuple[int, int] | None = None  # a block to copy to another before the step
    read: Read | None = None
    shipment: Shipment | None = None
    adapter: str = ""
    given: Sequence[Given] = ()  # counted from the chunk's start

    @property
    def sampled_rows(self) -> list[int]:
        """Those whose logits or states are used."""
        last = [len(self.tokens) - 1] if self.draws else []
        return [*self.read.rows, *last] if self.read else last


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

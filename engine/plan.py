"""One step's work, as the scheduler hands it to the worker."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

from engine.messages import Destination, Sampling

# A token for each chunk that has a draw. A step that is still running gives a wait for them.
Sampled = list[int] | Callable[[], list[int]]


@dataclass(slots=True)
class Draw:
    """All that fixes a token besides its logits."""

    sampling: Sampling
    choice: int
    position: int  # in the choice's output


@dataclass(slots=True)
class Shipment:
    """Blocks to push as each layer finishes: runs of (source block, target block, count)."""

    destination: Destination
    runs: list[tuple[int, int, int]]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode step is a chunk of one token."""

    sequence_id: int
    tokens: list[int]  # -1 - n stands for the nth token that the running step will sample
    start: int
    blocks: "array[int]"
    draw: Draw | None = None  # set if the last token's logits are sampled
    shipment: Shipment | None = None


def block_runs(sources: "array[int]", targets: list[int]) -> list[tuple[int, int, int]]:
    """Joins blocks that are neighbours in both pools."""
    runs: list[tuple[int, int, int]] = []
    for source, target in zip(sources, targets, strict=True):
        if runs:
            first_source, first_target, count = runs[-1]
            if (source, target) == (first_source + count, first_target + count):
                runs[-1] = (first_source, first_target, count + 1)
                continue
        runs.append((source, target, 1))
    return runs

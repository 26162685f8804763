"""Picks tokens. A token depends only on its logits, the seed, the choice and its position."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import Draw

GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32, and means the same
FLAT_ABOVE = 1e30  # and likewise a higher one

Row = NDArray[np.float32]


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    # Row by row, in numpy: a row stays in the cache, and numpy's sort and argmax are vectorised.
    return [_draw(row, draw) for row, draw in zip(logits.cpu().numpy(), draws, strict=True)]


def uniform(draw: Draw) -> float:
    """A number in [0, 1) from a hash, so that any server can go on from any position."""
    counter = struct.pack("<qII", draw.sampling.seed, draw.choice, draw.position)
    return (int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()) >> 11) / 2**53


def _draw(logits: Row, draw: Draw) -> int:
    """Ties with the last token that top-k or top-p keeps are kept too."""
    sampling, best = draw.sampling, int(logits.argmax())
    if sampling.temperature < GREEDY_BELOW or not np.isfinite(peak := logits[best]):
        return best
    temperature, tokens = np.float32(min(sampling.temperature, FLAT_ABOVE)), None

    def weigh(some: Row) -> Row:
        with np.errstate(over="ignore"):
            weights: Row = np.exp((some - peak) / temperature)
        return weights

    if 0 < (count := sampling.top_k) < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        logits = logits[tokens]
    weights = weigh(logits)
    if sampling.top_p < 1:
        # Tokens under this weight cannot add up to what is cut off, so they need no sorting.
        total = float(weights.sum())
        likely = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
        # Ranked by logit, not weight: a huge temperature makes all weights equal.
        ranked = np.sort(logits[likely])[::-1].copy()
        rank = weigh(ranked).cumsum(dtype=np.float64)[:-1].searchsorted(sampling.top_p * total)
        kept = likely[logits[likely] >= ranked[rank]]
        weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
    totals = weights.cumsum(dtype=np.float64)
    chosen = int(totals.searchsorted(uniform(draw) * totals[-1], side="right"))
    return chosen if tokens is None else int(tokens[chosen])

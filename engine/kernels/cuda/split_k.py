"""Divides the decodes' keys into splits, by the length of each one's context.

A few rows then still fill the GPU, and one long context does not hold up a batch of short ones.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SPLITS = 32  # of one row's keys
TARGET_PROGRAMS = 512  # that a small batch aims to launch: a few for each SM of a large GPU
# In a large batch, a split is twice the mean context, but at least this long.
MIN_LONG_SPLIT = 1024


def max_pieces(rows: int, width: int) -> int:
    """The most splits that so many rows have in all. Each takes `width` programs."""
    return min(rows * MAX_SPLITS, rows + max(TARGET_PROGRAMS // width, rows // 2))


def max_merges(rows: int, width: int) -> int:
    """The most rows that have several splits."""
    return max(1, min(rows, max(TARGET_PROGRAMS // width, rows // 2) // 2))


def plan_splits(lengths: NDArray[Any], width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Takes each row's context length. Returns the pieces, and the rows to merge.

    A piece is a row, one of its splits, and how many it has. A row to merge is that row, its first
    piece, and how many it has.
    """
    total, rows = int(lengths.sum()), np.arange(len(lengths))
    span = min(
        total / max(1, TARGET_PROGRAMS // width),
        max(MIN_LONG_SPLIT, 2 * total / max(1, len(lengths))),
    )
    splits = np.maximum(1, np.minimum(MAX_SPLITS, lengths // (span or 1))).astype(np.int64)
    by_row = np.array([rows, splits.cumsum() - splits, splits]).T
    pieces = by_row.repeat(splits, axis=0)
    pieces[:, 1] = np.arange(len(pieces)) - pieces[:, 1]
    return pieces, by_row[splits > 1]

"""A plan, flattened into the index arrays that kernels read."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

from engine.plan import Chunk

ARRAYS = ("tokens", "positions", "slots", "row_starts", "table_starts", "tables", "sampled_rows")


class Batch:
    """One row for each token of each chunk. Every array is int32."""

    def __init__(self, chunks: Sequence[Chunk], block_size: int) -> None:
        self.tokens = array("i")
        self.positions = array("i")
        self.slots = array("i")  # block * block_size + offset: where a row's KV goes
        self.tables = array("i")  # the sequences' block tables, one after another
        self.table_starts = array("i", accumulate((len(c.blocks) for c in chunks), initial=0))
        self.row_starts = array("i", accumulate((len(c.tokens) for c in chunks), initial=0))
        self.sampled_rows = array("i")
        self.needs_states = any(chunk.read and not chunk.read.scoring for chunk in chunks)
        for chunk in chunks:
            blocks, positions = chunk.blocks, range(chunk.start, chunk.start + len(chunk.tokens))
            for row in chunk.sampled_rows:
                self.sampled_rows.append(len(self.tokens) + row)
            self.tokens.extend(chunk.tokens)
            self.positions.extend(positions)
            self.slots.extend(
                [blocks[p // block_size] * block_size + p % block_size for p in positions]
            )
            self.tables.extend(blocks)

    @property
    def sequences(self) -> int:
        return len(self.row_starts) - 1

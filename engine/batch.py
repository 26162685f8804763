"""A plan, flattened into the index arrays that kernels read."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from engine.kv_cache.groups import ONE_GROUP, CacheGroups, first_block
from engine.messages import InputEmbeddings
from engine.plan import Chunk

ARRAYS = (
    *("tokens", "positions", "slots", "row_starts", "table_starts", "tables", "sampled_rows"),
    *("state_starts", "states"),
)


class Batch:
    """One step's input: a row for each token of each chunk. Every array is int32.

    `slots` and `table_starts` have a part for each cache group, one after another.

    With recurrent layers, `states` has pairs of a row and the start of a state's blocks in
    `tables`. A sequence's pairs begin at its `state_starts`. The first is the state to read, and
    each other is written with the state that precedes its row.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        block_size: int,
        adapter_slots: Mapping[str, int] | None = None,
        groups: CacheGroups = ONE_GROUP,
    ) -> None:
        self.tokens = array("i")
        self.positions = array("i")
        self.slots = array("i")  # block * block_size + offset: where a row's KV goes
        self.tables = array("i")  # the sequences' block tables, one after another
        self.table_starts = array("i")
        self.row_starts = array("i", accumulate((len(c.tokens) for c in chunks), initial=0))
        self.sampled_rows = array("i")  # the rows whose logits or hidden states are needed
        self.needs_states = any(
            chunk.readout and not chunk.readout.logprobs_params for chunk in chunks
        )
        self.copies = [pair for chunk in chunks for pair in chunk.copies]
        self.adapters = array("i")  # each row's LoRA slot, or -1. Empty if no row has one.
        if adapter_slots and any(chunk.adapter in adapter_slots for chunk in chunks):
            for chunk in chunks:
                self.adapters.extend([adapter_slots.get(chunk.adapter, -1)] * len(chunk.tokens))
        self.input_embeddings: list[InputEmbeddings] = []
        for chunk in chunks:
            for span in chunk.input_embeddings:
                self.input_embeddings.append(
                    InputEmbeddings(len(self.tokens) + span.start, span.rows)
                )
            for row in chunk.sampled_rows:
                self.sampled_rows.append(len(self.tokens) + row)
            self.tokens.extend(chunk.tokens)
            self.positions.extend(range(chunk.start, chunk.start + len(chunk.tokens)))
        for group, window in enumerate(groups.windows):
            for chunk in chunks:
                table = chunk.blocks[group :: len(groups)] if len(groups) > 1 else chunk.blocks
                self._add_table(chunk, table, window=window, block_size=block_size)
            self.table_starts.append(len(self.tables))
        self.states, self.state_starts = array("i"), array("i", [0])
        for chunk, first_row in zip(
            chunks if groups.state_blocks else (), self.row_starts, strict=False
        ):
            self._add_states(chunk, first_row)

    def _add_states(self, chunk: Chunk, first_row: int) -> None:
        assert chunk.state
        for position, blocks in ((chunk.start, chunk.state.source), *chunk.state.writes):
            self.states.extend((first_row + position - chunk.start, len(self.tables)))
            self.tables.extend(blocks)
        self.state_starts.append(len(self.states) // 2)

    def _add_table(
        self, chunk: Chunk, table: "array[int]", *, window: int, block_size: int
    ) -> None:
        positions = range(chunk.start, chunk.start + len(chunk.tokens))
        self.slots.extend([table[p // block_size] * block_size + p % block_size for p in positions])
        self.table_starts.append(len(self.tables))
        if window and (first := first_block(window, chunk.start, block_size)):
            # Kernels read whole tiles of keys, and weigh those behind the window by 0. A freed
            # block may hold NaN, which survives that, so one of this sequence's stands in for it.
            table = table[first : first + 1] * first + table[first:]
        self.tables.extend(table)

    @property
    def sequences(self) -> int:
        return len(self.row_starts) - 1

    def insert_embeddings(self, embedded: torch.Tensor) -> None:
        for span in self.input_embeddings:
            embedded[span.start : span.start + len(span.rows)] = torch.from_numpy(span.rows)

    def pack(self) -> tuple[dict[str, Any], list[bytes]]:
        """Serialises the batch for the other TP ranks: a JSON header, and the arrays' bytes."""
        spans = [(it.start, len(it.rows)) for it in self.input_embeddings]
        arrays = [getattr(self, name) for name in (*ARRAYS, "adapters")]
        arrays += [it.rows for it in self.input_embeddings]
        header = {
            "needs_states": self.needs_states,
            "copies": self.copies,
            "input_embeddings": spans,
        }
        return header, [it.tobytes() for it in arrays]

    @classmethod
    def unpack(cls, header: dict[str, Any], parts: Sequence[bytes]) -> "Batch":
        batch, remaining = cls([], block_size=1), iter(parts)
        for name in (*ARRAYS, "adapters"):
            setattr(batch, name, array("i", next(remaining)))
        batch.needs_states, batch.copies = header["needs_states"], header["copies"]
        for (start, rows), data in zip(header["input_embeddings"], remaining, strict=True):
            batch.input_embeddings.append(
                InputEmbeddings(start, np.frombuffer(data, np.float32).reshape(rows, -1).copy())
            )
        return batch

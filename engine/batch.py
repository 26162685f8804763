"""A plan, flattened into the index arrays that kernels read."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.device import upload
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
        self.tokens = array("i", [token for chunk in chunks for token in chunk.tokens])
        self.slots = array("i")  # block * block_size + offset: where a row's KV goes
        self.tables = array("i")  # the sequences' block tables, one after another
        self.table_starts = array("i")
        self.copies = [pair for chunk in chunks if chunk.copies for pair in chunk.copies]
        self.adapters = array("i")  # each row's LoRA slot, or -1. Empty if no row has one.
        if adapter_slots and any(chunk.adapter in adapter_slots for chunk in chunks):
            for chunk in chunks:
                self.adapters.extend([adapter_slots.get(chunk.adapter, -1)] * len(chunk.tokens))
        # What follows is in arrays, since a loop over hundreds of decodes would slow every step.
        lengths = np.array([len(chunk.tokens) for chunk in chunks], np.int32)
        starts = np.array([chunk.start for chunk in chunks], np.int32)
        self.row_starts = _to_array(row_starts := _offsets(lengths))
        sequences = np.arange(len(chunks)).repeat(lengths)  # of each row
        positions = np.arange(len(sequences)) + (starts - row_starts[:-1])[sequences]
        self.positions = _to_array(positions)
        self._add_outputs(chunks)
        blocks, offsets = np.divmod(positions, block_size)
        for group, window in enumerate(groups.windows):
            tables = [chunk.blocks for chunk in chunks]
            if (count := len(groups)) > 1:
                tables = [table[group::count] for table in tables]
            if window:
                firsts = (first_block(window, chunk.start, block_size) for chunk in chunks)
                tables = list(map(_without_freed_blocks, tables, firsts))
            table_starts = _offsets(np.array(list(map(len, tables)), np.int32))
            data = b"".join(tables)
            written = np.frombuffer(data, np.int32)[table_starts[sequences] + blocks]
            self.slots += _to_array(written * block_size + offsets)
            self.table_starts += _to_array(table_starts + len(self.tables))
            self.tables.frombytes(data)
        self.states, self.state_starts = array("i"), array("i", [0])
        for chunk, first_row in zip(
            chunks if groups.state_blocks else (), self.row_starts, strict=False
        ):
            self._add_states(chunk, first_row)

    def _add_outputs(self, chunks: Sequence[Chunk]) -> None:
        """Sets the rows whose logits or hidden states are needed, and the input embeddings."""
        self.sampled_rows = array("i")
        self.input_embeddings: list[InputEmbeddings] = []
        self.needs_hidden_states = False
        for chunk, first_row in zip(chunks, self.row_starts, strict=False):
            if chunk.sample_requests and not (chunk.readout or chunk.draft_tokens):
                self.sampled_rows.append(first_row + len(chunk.tokens) - 1)
            else:
                self.sampled_rows.extend(first_row + row for row in chunk.sampled_rows)
                self.needs_hidden_states |= bool(
                    chunk.readout and not chunk.readout.logprobs_params
                )
            if spans := chunk.input_embeddings:
                self.input_embeddings += (
                    InputEmbeddings(first_row + it.start, it.rows) for it in spans
                )

    def _add_states(self, chunk: Chunk, first_row: int) -> None:
        assert chunk.state
        for position, blocks in ((chunk.start, chunk.state.source), *chunk.state.writes):
            self.states.extend((first_row + position - chunk.start, len(self.tables)))
            self.tables.extend(blocks)
        self.state_starts.append(len(self.states) // 2)

    @property
    def sequences(self) -> int:
        return len(self.row_starts) - 1

    def insert_embeddings(self, embedded: torch.Tensor) -> None:
        for span in self.input_embeddings:
            embedded[span.start : span.start + len(span.rows)] = upload(span.rows, embedded.device)

    def pack(self) -> tuple[dict[str, Any], list[bytes]]:
        """Serialises the batch for the other TP ranks: a JSON header, and the arrays' bytes."""
        spans = [(it.start, len(it.rows)) for it in self.input_embeddings]
        arrays = [getattr(self, name) for name in (*ARRAYS, "adapters")]
        arrays += [it.rows for it in self.input_embeddings]
        header = {
            "needs_hidden_states": self.needs_hidden_states,
            "copies": self.copies,
            "input_embeddings": spans,
        }
        return header, [it.tobytes() for it in arrays]

    @classmethod
    def unpack(cls, header: dict[str, Any], parts: Sequence[bytes]) -> "Batch":
        batch, remaining = cls([], block_size=1), iter(parts)
        for name in (*ARRAYS, "adapters"):
            setattr(batch, name, array("i", next(remaining)))
        batch.needs_hidden_states, batch.copies = header["needs_hidden_states"], header["copies"]
        for (start, rows), data in zip(header["input_embeddings"], remaining, strict=True):
            batch.input_embeddings.append(
                InputEmbeddings(start, np.frombuffer(data, np.float32).reshape(rows, -1).copy())
            )
        return batch


def _without_freed_blocks(table: "array[int]", first: int) -> "array[int]":
    """Kernels read whole tiles of keys, and weigh those behind the window by 0.

    A freed block may hold NaN, which survives that, so one of this sequence's stands in for it.
    """
    return table[first : first + 1] * first + table[first:]


def _offsets(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Where each of some adjacent parts starts, and then where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def _to_array(values: NDArray[Any]) -> "array[int]":
    return array("i", values.astype(np.int32, copy=False).tobytes())

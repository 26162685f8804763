"""A step's index arrays at fixed addresses on the device, where CUDA graphs can read them."""

import time
from typing import Any

import numpy as np
import torch

from engine.batch import ARRAYS, Batch
from engine.kernels.cuda import split_k
from engine.kv_cache.states import MAX_WRITES_PER_CHUNK
from engine.kv_cache.storage import KVStorage

# A padding row attends to nothing, writes no KV and has no adapter.
PADDING = {"tokens": 0, "positions": 0, "sampled_rows": 0, "slots": -1, "adapters": -1}
BY_GROUP = ("slots", "table_starts")  # These arrays have a part for each cache group.
# `counts` has the numbers of split-K pieces, query tiles, sequences, and rows to merge.
DERIVED = ("counts", "tiles", "row_sequences", "pieces", "merges")


class Staging:
    """Filled through one pinned buffer, in one copy."""

    def __init__(
        self,
        storage: KVStorage,
        *,
        max_rows: int,
        max_sequences: int,
        max_tokens: int,
        split_width: int,
    ) -> None:
        section = (max_rows + 4) // 4 * 4  # keeps every array aligned to 16 bytes
        sizes = {name: section for name in (*ARRAYS, "adapters", *DERIVED) if name != "tables"}
        groups = len(storage.shape.groups)
        sizes |= dict.fromkeys(BY_GROUP, groups * section)
        state_blocks = storage.shape.groups.state_blocks
        states = max_sequences * (1 + MAX_WRITES_PER_CHUNK) if state_blocks else 0
        tables = groups * max_sequences * -(-max_tokens // storage.shape.block_size)
        sizes |= {"state_starts": section if states else 4, "states": 4 * -(-states // 2)}
        sizes |= {
            "pieces": 4 * split_k.max_pieces(max_rows, split_width),
            "merges": 4 * split_k.max_merges(max_rows, split_width),
        }
        sizes |= {"counts": 4, "tiles": 2 * section, "tables": tables + states * state_blocks}
        self._storage, self._split_width = storage, split_width
        self._host = torch.zeros(sum(sizes.values()), dtype=torch.int32, pin_memory=storage.on_gpu)
        self._device = torch.zeros_like(self._host, device=storage.tensor.device)
        self._tables_start = len(self._host) - sizes["tables"]  # They come last.
        self._on_host = {
            name: part.numpy().reshape(groups if name in BY_GROUP else 1, -1)
            for name, part in zip(sizes, self._host.split(list(sizes.values())), strict=True)
        }
        self._copied = storage.when_written()
        self.arrays = dict(zip(sizes, self._device.split(list(sizes.values())), strict=True))
        self.arrays["sampled_tokens"] = self._device.new_zeros(max_rows)  # the sampler fills it

    def fill(self, batch: Batch, decoding: int, tiles: list[int], padded_rows: int) -> None:
        """`decoding` counts the leading sequences that are not in `tiles`."""
        ends = np.frombuffer(batch.row_starts, np.int32)[: decoding + 1]
        row_sequences = np.arange(decoding).repeat(ends[1:] - ends[:-1])
        lengths = np.array(batch.positions)[ends[1:] - 1] + 1
        pieces, merges = split_k.plan_splits(lengths[row_sequences], self._split_width)
        derived: dict[str, Any] = {
            "counts": [len(pieces), len(tiles) // 2, batch.sequences, len(merges)],
            "tiles": tiles,
            "row_sequences": row_sequences,
            "pieces": pieces.ravel(),
            "merges": merges.ravel(),
        }
        # Wait for the last host-to-device copy before reusing the pinned buffer: with overlap
        # scheduling, the last step may not have started yet.
        while not self._copied():
            time.sleep(1e-4)
        for name, parts in self._on_host.items():
            values = derived[name] if name in derived else getattr(batch, name)
            if length := len(values) // len(parts):
                parts[:, :length] = np.asarray(values).reshape(-1, length)
            if length < padded_rows and name in PADDING:
                parts[:, length:padded_rows] = PADDING[name]
        used = self._tables_start + len(batch.tables)
        self._device[:used].copy_(self._host[:used], non_blocking=True)
        self._copied = self._storage.when_written()

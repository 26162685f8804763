"""Rows that differ in their matrix: experts and adapters. No size here depends on the data."""

from collections.abc import Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.triton import matmul as triton_matmul
from engine.kernels.interface import LoRAWeights

COLUMN_TILE, INPUT_TILE_BYTES = 64, 128
RANK_STEP = 16


class Grouping:
    def __init__(self, groups: Tensor, count: int, dot_type: Any) -> None:
        """`groups` has each row's, or -1 for none."""
        ordered, self._order = groups.flatten().long().sort()
        self._starts = torch.searchsorted(ordered, torch.arange(count + 1, device=groups.device))
        self._dot_type = dot_type

    def multiply(self, x: Tensor, stack: Tensor, total: Tensor | None = None) -> Tensor:
        """Several rows in turn may share a row of `x`. One of no group is left as it is."""
        rows, (count, outputs, inputs) = len(self._order), stack.shape
        out = x.new_empty(rows, outputs) if total is None else total
        if rows:
            row_tile = 16 if rows <= 16 * count else 64
            grid = (rows // row_tile + min(rows, count), triton.cdiv(outputs, COLUMN_TILE))
            triton_matmul.grouped_matmul[grid](
                *(x, stack, out, self._order, self._starts, count, outputs, inputs),
                *(rows // len(x), total is not None, triton.next_power_of_2(count)),
                *(row_tile, COLUMN_TILE, INPUT_TILE_BYTES // x.itemsize, self._dot_type),
                num_stages=3,
            )
        return out


class LoRAStacks:
    """For each matrix, every slot's change, padded with zeros to one rank."""

    def __init__(self, like: Tensor) -> None:
        self.slots = 0
        self.by_matrix: dict[Any, LoRAWeights] = {}
        self._like = like
        self._deltas: dict[int, Mapping[Any, LoRAWeights]] = {}

    def set(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> None:
        """Changes nothing if memory runs out."""
        every = self._deltas | {slot: deltas}
        slots, stacks = max(every) + 1, {}
        for matrix in {matrix for changed in every.values() for matrix in changed}:
            given = {slot: changed[matrix] for slot, changed in every.items() if matrix in changed}
            rank = -(-max(len(it.down) for it in given.values()) // RANK_STEP) * RANK_STEP
            some = next(iter(given.values()))
            down = self._like.new_zeros(slots, rank, some.down.shape[1])
            up = self._like.new_zeros(slots, len(some.up), rank)
            for at, it in given.items():
                down[at, : len(it.down)], up[at, :, : len(it.down)] = it.down, it.up
            stacks[matrix] = LoRAWeights(down, up)
        self._deltas, self.slots, self.by_matrix = every, slots, stacks

"""Grouped GEMM, for MoE and LoRA. No size depends on the data, so CUDA graphs can capture it."""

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
    """Rows sorted into `count` groups, each of which is multiplied by a matrix of its own."""

    def __init__(self, groups: Tensor, count: int, dot_type: Any) -> None:
        """`groups` has each row's group, or -1 for none."""
        self.groups = groups.flatten().long()
        ordered, self.order = self.groups.sort()
        self.starts = torch.searchsorted(ordered, torch.arange(count + 1, device=groups.device))
        self._count, self._dot_type = count, dot_type

    def max_tiles(self, row_tile: int) -> int:
        """A bound on the row tiles, none of which spans two groups."""
        return len(self.order) // row_tile + min(len(self.order), self._count)

    def multiply(self, x: Tensor, stack: Tensor, total: Tensor | None = None) -> Tensor:
        """Adds to `total`, if given. Rows in no group are not written.

        If `x` has fewer rows than the grouping, consecutive rows share one: a token's top-k routes.
        """
        rows, (count, outputs, inputs) = len(self.order), stack.shape
        out = x.new_empty(rows, outputs) if total is None else total
        if rows:
            row_tile = 16 if rows <= 16 * count else 64
            grid = (self.max_tiles(row_tile), triton.cdiv(outputs, COLUMN_TILE))
            triton_matmul.grouped_matmul[grid](
                x,
                stack,
                out,
                order=self.order,
                starts=self.starts,
                GROUPS=count,
                OUTPUTS=outputs,
                INPUTS=inputs,
                REPEATS=rows // len(x),
                ADD=total is not None,
                GROUP_TILE=triton.next_power_of_2(count),
                ROW_TILE=row_tile,
                COLUMN_TILE=COLUMN_TILE,
                INPUT_TILE=INPUT_TILE_BYTES // x.itemsize,
                DOT_TYPE=self._dot_type,
                num_stages=3,
            )
        return out


class LoRAStacks:
    """For each matrix, the deltas of all slots in one stack, padded with zeros to one LoRA rank."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.slots = 0
        self.by_matrix: dict[Any, LoRAWeights] = {}
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._deltas: dict[int, Mapping[Any, LoRAWeights]] = {}

    def set(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> bool:
        """Returns whether the stacks have moved. Changes nothing if memory runs out."""
        by_slot = {at: it for at, it in (self._deltas | {slot: deltas}).items() if it}
        moves = not (by_slot and self._fits(slot, deltas))
        if moves:
            self.slots, self.by_matrix = self._allocate(by_slot)
        for at in by_slot if moves else [slot]:
            self._write(at, by_slot.get(at, {}))
        self._deltas = by_slot
        return moves

    def _fits(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> bool:
        return slot < self.slots and all(
            matrix in self.by_matrix and len(it.down) <= self.by_matrix[matrix].down.shape[1]
            for matrix, it in deltas.items()
        )

    def _allocate(
        self, by_slot: Mapping[int, Mapping[Any, LoRAWeights]]
    ) -> tuple[int, dict[Any, LoRAWeights]]:
        """The slots double, so that most loads find room."""
        slots, stacks = triton.next_power_of_2(max(by_slot, default=0) + 1), {}
        for matrix in {matrix for adapter in by_slot.values() for matrix in adapter}:
            loras = [it[matrix] for it in by_slot.values() if matrix in it]
            rank = -(-max(len(it.down) for it in loras) // RANK_STEP) * RANK_STEP
            stacks[matrix] = LoRAWeights(
                down=self._like.new_zeros(slots, rank, loras[0].down.shape[1]),
                up=self._like.new_zeros(slots, len(loras[0].up), rank),
            )
        return slots, stacks

    def _write(self, slot: int, deltas: Mapping[Any, LoRAWeights]) -> None:
        for matrix, stack in self.by_matrix.items():
            down, up = stack.down[slot].zero_(), stack.up[slot].zero_()
            if lora := deltas.get(matrix):
                down[: len(lora.down)], up[:, : len(lora.down)] = lora.down, lora.up

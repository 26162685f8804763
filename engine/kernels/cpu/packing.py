"""Weights in the layout that csrc/matmul.h describes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.native import ITEM_PANELS


@dataclass(frozen=True, eq=False)
class Matrix:
    panels: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


class Stack:
    """The experts' matrices, and the table of their addresses that the C kernels read."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self.matrices = matrices
        self.addresses = torch.tensor([matrix.panels.data_ptr() for matrix in matrices])


@dataclass(frozen=True)
class Packer:
    lanes: int
    dtype: torch.dtype
    keep: Callable[[Tensor], Tensor]  # makes the contiguous tensor that the matrix will hold

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        parts = 1 + gated
        outputs = len(weight) // parts
        columns = 2 * self.lanes // parts  # of one panel, for each of gate and up if gated

        def panels(matrix: Tensor) -> Tensor:
            """The matrix as [panel, vector, lane, input]."""
            halves = matrix.reshape(parts, outputs, -1)
            if padding := -outputs % (ITEM_PANELS * columns):
                halves = functional.pad(halves, (0, 0, 0, padding))
            return (
                torch.unflatten(halves, 1, (-1, columns))
                .transpose(0, 1)
                .reshape(-1, 2, self.lanes, halves.shape[-1])
            )

        order = (0, 3, 2, 1) if self.dtype == torch.bfloat16 else (0, 3, 1, 2)
        packed = self.keep(panels(weight.to(self.dtype)).permute(order))
        if bias is not None:
            bias = self.keep(panels(bias.to(self.dtype).float()))
        return Matrix(packed, bias, inputs=weight.shape[1], outputs=outputs, gated=gated)

"""Reads one rank's share of a checkpoint's projections, and notes where each has gone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, Matrix
from engine.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Span:
    """One dimension of a projection, and the part of it that this rank holds."""

    size: int
    held: slice

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, slice(0, size))

    @classmethod
    def of(cls, total: int, part: range, unit: int = 1) -> "Span":
        return cls(total * unit, slice(part.start * unit, part.stop * unit))

    def __len__(self) -> int:
        return int(self.held.stop - self.held.start)


@dataclass(frozen=True)
class LoRATarget:
    """Where a projection lies in a matrix, for adapters to find."""

    matrix: Matrix
    inputs: Span
    outputs: Span
    first_row: int
    matrix_rows: int


class Projections:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.lora_targets: dict[str, LoRATarget] = {}
        self._checkpoint, self._kernels = checkpoint, kernels

    def weights(self, inputs: Span, outputs: Mapping[str, Span]) -> Tensor:
        """Projections of the same input, one under the other."""
        return torch.cat(
            [
                self._checkpoint.tensor(f"{name}.weight", it.size, inputs.size)[
                    it.held, inputs.held
                ]
                for name, it in outputs.items()
            ]
        )

    def matrix(
        self, inputs: Span, outputs: Mapping[str, Span], biased: bool, gated: bool = False
    ) -> Matrix:
        weight, bias, read = self.weights(inputs, outputs), None, self._checkpoint.tensor
        if biased:
            bias = torch.cat(
                [read(f"{name}.bias", it.size)[it.held] for name, it in outputs.items()]
            )
            if inputs.held.start:  # The ranks' results are added up, so only the first adds it.
                bias = None
        matrix = (self._kernels.gated_matrix if gated else self._kernels.matrix)(weight, bias)
        row = 0
        for name, span in outputs.items():
            self.lora_targets[name] = LoRATarget(matrix, inputs, span, row, len(weight))
            row += len(span)
        return matrix

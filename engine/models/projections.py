"""Reads one TP rank's shard of linear projections, and records each as a target for LoRA."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.interface import AnyWeight, Kernels, Matrix
from engine.models.checkpoint import Checkpoint
from engine.quantization.rounding import quantize
from engine.quantization.weight import Format, stack_rows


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
    """Where a checkpoint's projection lies within a matrix, which may fuse several."""

    matrix: Matrix
    inputs: Span
    outputs: Span
    first_row: int
    matrix_rows: int


@dataclass(frozen=True)
class LoRATargets:
    """A model, as its adapters see it. Both members take the names of the model with its head."""

    projections: Mapping[str, LoRATarget]
    base_weight: Callable[[str], Tensor | None]

    def find(self, module: str) -> LoRATarget | None:
        """An adapter of the base model alone names its modules without their first part."""
        without_prefix = (
            it for name, it in self.projections.items() if name.partition(".")[2] == module
        )
        return self.projections.get(module) or next(without_prefix, None)


class Projections:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, format: Format | None) -> None:
        self._format = format
        self.lora_targets: dict[str, LoRATarget] = {}
        self._checkpoint, self._kernels = checkpoint, kernels

    def weights(self, inputs: Span, outputs: Mapping[str, Span]) -> AnyWeight:
        """Fuses projections of the same input, by stacking their rows."""
        parts = []
        for name, span in outputs.items():
            weight = self._checkpoint.tensor(f"{name}.weight", span.size, inputs.size)
            parts.append(weight[span.held])
        if self._format:  # Whole rows are rounded, so that every TP size has the same weights.
            return stack_rows(
                [quantize(it, self._format).slice_inputs(inputs.held) for it in parts]
            )
        return torch.cat([it[:, inputs.held] for it in parts])

    def matrix(
        self, inputs: Span, outputs: Mapping[str, Span], biased: bool, gated: bool = False
    ) -> Matrix:
        weight, bias, read = self.weights(inputs, outputs), None, self._checkpoint.tensor
        if biased:
            bias = torch.cat(
                [read(f"{name}.bias", it.size)[it.held] for name, it in outputs.items()]
            )
            if (
                inputs.held.start
            ):  # The output is all-reduced, so only the first rank adds the bias.
                bias = None
        matrix = (self._kernels.gated_matrix if gated else self._kernels.matrix)(weight, bias)
        row = 0
        for name, span in outputs.items():
            self.lora_targets[name] = LoRATarget(
                matrix, inputs=inputs, outputs=span, first_row=row, matrix_rows=len(weight)
            )
            row += len(span)
        return matrix
